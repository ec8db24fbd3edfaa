"""Stores that last as long as the process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from trioagent.engine.errors import AgentError
from trioagent.engine.services import Append
from trioagent.engine.state import State
from trioagent.schema.failures import SessionBusy
from trioagent.schema.records import OpenRequest, Record


class InMemoryStore:
    """The default `Store`. It keeps every session until it is dropped itself."""

    def __init__(self) -> None:
        self._logs: dict[str, list[Record]] = {}
        self._claimed: set[str] = set()

    @asynccontextmanager
    async def claim(self, session: str) -> AsyncIterator[Append]:
        if session in self._claimed:
            raise AgentError(SessionBusy(f"Session {session!r} is open in another run.", session))

        async def append(records: Sequence[Record]) -> None:
            self._logs.setdefault(session, []).extend(records)

        self._claimed.add(session)
        try:
            yield append
        finally:
            self._claimed.remove(session)

    async def records(self, session: str) -> list[Record]:
        await trio.lowlevel.checkpoint()
        return list(self._logs.get(session, ()))

    async def open_requests(self) -> list[OpenRequest]:
        await trio.lowlevel.checkpoint()
        found = []
        for session, log in self._logs.items():
            state = State(log)
            for asked in state.turn.requests.values() if state.turn else ():
                opened, user = asked.opened, state.created.user if state.created else None
                if asked.answer is None and not opened.forwarded:
                    found.append(OpenRequest(session, user, opened.request, opened.time))
        return sorted(found, key=lambda each: each.opened)


class InMemoryMemory:
    """The default `MemoryStore`."""

    def __init__(self) -> None:
        self._entries: dict[str | None, list[str]] = {}

    async def entries(self, user: str | None) -> list[str]:
        await trio.lowlevel.checkpoint()
        return list(self._entries.get(user, ()))

    async def remember(self, user: str | None, entry: str) -> bool:
        await trio.lowlevel.checkpoint()
        entries = self._entries.setdefault(user, [])
        if is_new := entry not in entries:
            entries.append(entry)
        return is_new

    async def forget(self, user: str | None, entry: str) -> bool:
        await trio.lowlevel.checkpoint()
        entries = self._entries.get(user, [])
        if found := entry in entries:
            entries.remove(entry)
        return found
