"""One session's run, kept open for as long as anyone needs it."""

import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import trio

from trioagent.engine.bus import Subscription
from trioagent.engine.errors import AgentError, open_plain_nursery
from trioagent.engine.run import Run
from trioagent.schema import events as ev

logger = logging.getLogger("trioagent")


class Round(Subscription[ev.Event]):
    """Keeps the events that the history does not show yet, and holds requests open for clients.

    It sees each event as it is published, so the two always add up to the whole turn.
    """

    def __init__(self) -> None:
        super().__init__(lambda event: True, 1, "wait", answers=True)
        self.events: list[ev.Event] = []
        self.busy = False
        self.last_event_at = trio.current_time()
        self.ended = trio.Event()

    def _put(self, event: ev.Event) -> None:
        self.last_event_at = trio.current_time()
        match event:
            case ev.StreamChunk() | ev.ReasoningChunk():
                if self.events and isinstance(self.events[-1], ev.ToolDone):
                    self.events = []
                self.events.append(event)
            case ev.ToolStart() | ev.ToolDone():
                self.events.append(event)
            case ev.StreamDone() | ev.Retrying() | ev.TurnEnd():
                self.events = []
            case ev.Busy() | ev.Idle():
                self.busy = isinstance(event, ev.Busy)

    def _close(self) -> None:
        self.ended.set()


class Hosted:
    run: Run[Any, Any]

    def __init__(self) -> None:
        self.owner: str | None = None
        self.round = Round()
        self.seats = 0
        self.vacant_since = trio.current_time()
        self.error: Exception | None = None
        self.opened = trio.Event()  # or failed to
        self.closed = trio.Event()
        self.closing = False
        self._staying = trio.CancelScope()

    def close(self) -> None:
        self.closing = True
        self._staying.cancel()

    async def serve(
        self, open: Callable[[], AbstractAsyncContextManager[Run[Any, Any]]], idle_timeout: float
    ) -> None:
        try:
            async with open_plain_nursery() as nursery, open() as self.run:
                self.run._core.bus.subscribe(self.round, [])
                self.opened.set()
                nursery.start_soon(self._resume)
                with self._staying:
                    await self._until_unneeded(idle_timeout)
                self.closing = True
                self.run.suspend_requests()
        except Exception as error:  # one session's trouble must not end the others
            self.error = error
            if self.opened.is_set():
                logger.exception("A session's run failed")
        finally:
            self.closing = True
            self.opened.set()
            self.closed.set()

    async def _resume(self) -> None:
        with suppress(AgentError):  # its events say what happened
            await self.run.resume()

    async def _until_unneeded(self, idle_timeout: float) -> None:
        while not self.round.ended.is_set():
            left = (
                max(self.vacant_since, self.round.last_event_at)
                + idle_timeout
                - trio.current_time()
            )
            needed = self.seats or (self.round.busy and not self.run.requests)
            if left <= 0 and not needed:
                return
            with trio.move_on_after(left if left > 0 else idle_timeout):
                await self.round.ended.wait()
