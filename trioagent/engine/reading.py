"""What a stored session holds, without opening a run on it."""

from typing import Any, Generic

from msgspec import Struct
from typing_extensions import TypeVar

from trioagent.engine.agent import Agent
from trioagent.engine.services import Store
from trioagent.engine.state import State
from trioagent.engine.tickets import as_reply
from trioagent.schema.events import Reply, Request
from trioagent.schema.messages import HistoryItem, Usage
from trioagent.schema.records import TurnEnded

OutputT = TypeVar("OutputT", default=str)


class SessionView(Struct, Generic[OutputT], frozen=True):
    """`replies` has each message's latest, by id. `unfinished` ids are open or queued, in order."""

    history: list[HistoryItem]
    usage: Usage
    replies: dict[str, Reply[OutputT]]
    requests: list[Request]
    unfinished: list[str]


async def read_session(
    agent: Agent[Any, OutputT], store: Store, session: str
) -> SessionView[OutputT]:
    """Read a session, even one that a run has open. The view is empty if there is none."""
    state, replies = State(), dict[str, Reply[OutputT]]()
    for record in await store.records(session):
        if isinstance(record, TurnEnded):
            for id, ending in state.open_turn.endings(record).items():
                replies[id] = as_reply(agent, id, ending, [])
        state.apply(record)
    requests = state.turn.open_requests if state.turn else []
    return SessionView(state.history, state.usage, replies, requests, state.unfinished)
