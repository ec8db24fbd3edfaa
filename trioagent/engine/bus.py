"""Delivers a run's events to its subscribers, each through a queue of its own.

Publishing never waits, so clean-up can always announce itself. A queue's size is a high-water
mark instead: the turn calls `room` between steps, and waits there, cancellably, for slow readers.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Generic, Literal, Self, TypeVar, cast

import trio
from msgspec.structs import replace

from trioagent.schema.events import Event, Lagged, ReasoningChunk, StreamChunk, Subagent

EventT_co = TypeVar("EventT_co", bound=Event, covariant=True)
WhenFull = Literal["wait", "join", "drop"]

_READS_PER_CHECKPOINT = 64


class Subscription(Generic[EventT_co]):
    """An async iterator of events. Those already queued stay readable after it is closed."""

    def __init__(
        self, wants: Callable[[Event], bool], buffer: int, when_full: WhenFull, answers: bool
    ) -> None:
        self._wants = wants
        self._buffer = buffer
        self._when_full = when_full
        self._answers = answers
        self._queue: deque[Event] = deque()
        self._missed = 0
        self._reads = 0
        self._closed = False
        self._readers = trio.lowlevel.ParkingLot()
        self._writers = trio.lowlevel.ParkingLot()

    def __aiter__(self) -> Self:
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> EventT_co:
        # A full checkpoint costs as much as decoding a chunk, so a backlog is read in bursts.
        self._reads += 1
        if self._reads % _READS_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        while not self._queue:
            if self._closed:
                raise StopAsyncIteration
            await self._readers.park()
        if self._missed:
            missed, self._missed = self._missed, 0
            return cast(EventT_co, Lagged(missed))
        event = self._queue.popleft()
        if self._writers and len(self._queue) < self._buffer:
            self._writers.unpark_all()
        return cast(EventT_co, event)

    def _put(self, event: Event) -> None:
        if self._closed or not self._wants(event):
            return
        if self._when_full == "drop" and len(self._queue) >= self._buffer:
            self._queue.popleft()
            self._missed += 1
        self._queue.append(event)
        if self._readers:
            self._readers.unpark_all()

    def _take_all(self) -> deque[Event]:
        taken, self._queue = self._queue, deque()
        self._writers.unpark_all()
        return taken

    def _is_full(self) -> bool:
        if len(self._queue) < self._buffer or self._closed or self._when_full == "drop":
            return False
        if self._when_full == "join":
            self._queue = deque(_joined(list(run)) for _, run in groupby(self._queue, _join_key))
        return len(self._queue) >= self._buffer

    def _close(self) -> None:
        self._closed = True
        self._readers.unpark_all()
        self._writers.unpark_all()


def _join_key(event: Event) -> object:
    """Equal for neighbouring events that can become one."""
    if isinstance(event, Subagent):
        return event.session, _join_key(event.event)
    if isinstance(event, StreamChunk | ReasoningChunk):
        return type(event), event.turn
    return object()


def _joined(run: list[Event]) -> Event:
    first = run[0]
    if isinstance(first, Subagent):
        return replace(first, event=_joined([cast(Subagent, each).event for each in run]))
    if len(run) > 1:
        return replace(first, text="".join(cast(StreamChunk, each).text for each in run))
    return first


class Bus:
    """With a `parent`, events also reach the parent's subscribers, as `wrap` makes them."""

    def __init__(
        self, parent: "Bus | None" = None, wrap: Callable[[Event], Event | None] | None = None
    ) -> None:
        self._parent = parent
        self._wrap = wrap
        self._subscriptions: tuple[Subscription[Event], ...] = ()
        self._departures = trio.lowlevel.ParkingLot()
        self._closed = False

    def subscribe(self, subscription: Subscription[Event], backlog: Sequence[Event]) -> None:
        self._subscriptions += (subscription,)
        for event in backlog:
            subscription._put(event)
        if self._closed:
            subscription._close()

    def unsubscribe(self, subscription: Subscription[Event]) -> None:
        subscription._close()
        self._subscriptions = tuple(s for s in self._subscriptions if s is not subscription)
        self._departures.unpark_all()

    def publish(self, event: Event) -> None:
        for subscription in self._subscriptions:
            subscription._put(event)
        if self._parent and self._wrap and (wrapped := self._wrap(event)):
            self._parent.publish(wrapped)

    async def room(self) -> None:
        """Raise if cancelled, and wait while any subscriber is full."""
        await trio.lowlevel.checkpoint_if_cancelled()
        for subscription in self._subscriptions:
            while subscription._is_full():
                await subscription._writers.park()
                await trio.lowlevel.checkpoint_if_cancelled()
        if self._parent:
            await self._parent.room()

    def can_answer(self, request: Event) -> bool:
        return any(s._answers and not s._closed and s._wants(request) for s in self._subscriptions)

    async def wait_until_nobody_can_answer(self, request: Event) -> None:
        while self.can_answer(request):
            await self._departures.park()

    def close(self) -> None:
        self._closed = True
        for subscription in self._subscriptions:
            subscription._close()
