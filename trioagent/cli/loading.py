"""From flags to a run."""

import dataclasses
import importlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import click
import platformdirs

from trioagent import Agent, Model, Run, open_run, open_services
from trioagent.cli.terminal import plain
from trioagent.records import SessionCreated, TurnEnded, TurnStarted
from trioagent.stores import SessionStore, SQLiteStore
from trioagent.transcripts import TranscriptError

NO_MODEL = """\
No model is set. Choose one in any of these ways:
  --model openrouter:anthropic/claude-sonnet-4.5    with OPENROUTER_API_KEY set
  --model anthropic:NAME, openai:NAME, google:NAME  with that vendor's API key variable set
  --model ollama:NAME                               for a local Ollama
  --model openai-chat:NAME --base-url URL           for any Chat Completions server
  --agent MODULE:NAME                               for an Agent of your own
  TRIOAGENT_MODEL=PREFIX:NAME                       in the environment"""


class BadSetup(click.ClickException):
    exit_code = 2

    def __init__(self, message: object) -> None:
        super().__init__(plain(str(message)))


@dataclasses.dataclass(frozen=True)
class Setup:
    """The flags that all commands share."""

    model: str | None = None
    base_url: str | None = None
    agent: str | None = None
    record: str | None = None
    db: str | None = None
    session: str | None = None
    latest: bool = False

    def load_agent(self) -> Agent[Any, Any]:
        if self.agent:
            agent = import_agent(self.agent)
        elif name := self.model or os.environ.get("TRIOAGENT_MODEL", "").strip():
            agent = Agent(name)
        else:
            raise BadSetup(NO_MODEL)
        model = agent.model
        if self.model:
            # An address or a key that was meant for one service must not go to another.
            chosen = Model(self.model)
            same_service = chosen.prefix == model.prefix
            model = dataclasses.replace(model, id=chosen.id, price=None) if same_service else chosen
        if self.base_url:
            model = dataclasses.replace(model, base_url=self.base_url)
        return agent.replace(model=model)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Run[Any, Any]]:
        async with AsyncExitStack() as stack:
            try:
                agent = self.load_agent()
                store = database(self.db)
                services = await stack.enter_async_context(
                    open_services(store=store, record=self.record)
                )
                session = await self._choose_session(store, agent)
                run = await stack.enter_async_context(open_run(agent, services, session=session))
            except (ValueError, TypeError, TranscriptError) as error:
                raise BadSetup(error) from None
            yield run

    async def _choose_session(self, store: SessionStore, agent: Agent[Any, Any]) -> str | None:
        if self.latest and self.session is not None:
            raise BadSetup("Give --session or --continue, not both.")
        if self.latest:
            for info in await store.sessions():
                if info.agent == agent.name and info.user is None:
                    return info.id
            raise BadSetup(f"There is no session of {agent.name!r} to continue.")
        log = await store.records(self.session) if self.session else []
        turns = [each for each in log if isinstance(each, TurnStarted | TurnEnded)]
        # Without its tools, the open turn's calls would all fail, approved or not.
        if (
            turns
            and isinstance(turns[-1], TurnStarted)
            and isinstance(log[0], SessionCreated)
            and log[0].agent != agent.name
        ):
            raise BadSetup(
                f"Session {self.session!r} has an open turn of the agent {log[0].agent!r}: "
                "name it with --agent."
            )
        return self.session


def database(path: str | None, *, must_exist: bool = False) -> SQLiteStore:
    store = SQLiteStore(path or platformdirs.user_data_path("trioagent") / "sessions.db")
    if must_exist and not store.path.exists():
        raise BadSetup(f"There is no database at {store.path}.")
    return store


def import_agent(reference: str) -> Agent[Any, Any]:
    path, _, name = reference.rpartition(":")
    if not path or not name:
        raise BadSetup(f"--agent takes MODULE:NAME, such as my_bot:agent, not {reference!r}.")
    folder = ""
    if path.endswith(".py") or os.sep in path:
        folder, path = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(path)
    except Exception as error:
        raise BadSetup(f"Cannot load {path}: {type(error).__name__}: {error}") from None
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        agents = ", ".join(key for key, value in vars(module).items() if isinstance(value, Agent))
        raise BadSetup(f"{path} has no Agent named {name!r}. Its agents: {agents or 'none'}.")
    return agent
