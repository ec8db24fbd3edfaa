"""Closes the async generators that the SDK's HTTP client drops half read.

Left alone, each costs a `ResourceWarning` and a Trio system task that outlives the connection.
The SDK gives no handle on them, but Python gives a generator the finalizer that is installed when
it starts. So ours is installed for just the steps of the connection's tasks; no other task, and
no warning filter, is touched.
"""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakSet

import trio
from trio.lowlevel import Task

CLOSE_SECONDS = 1


class _Adopter(trio.abc.Instrument):
    def __init__(self) -> None:
        self.started: WeakSet[AsyncGenerator[Any, Any]] = WeakSet()
        self.abandoned: list[AsyncGenerator[Any, Any]] = []
        self._owner = trio.lowlevel.current_task()
        self._usual_hooks = sys.get_asyncgen_hooks()
        self._installed = False

    def before_task_step(self, task: Task) -> None:
        while task is not self._owner:
            if task.parent_nursery is None:
                return
            task = task.parent_nursery.parent_task
        self._installed = True
        sys.set_asyncgen_hooks(self.started.add, self.abandoned.append)

    def after_task_step(self, task: Task) -> None:
        self.restore()

    def restore(self) -> None:
        if self._installed:
            self._installed = False
            sys.set_asyncgen_hooks(*self._usual_hooks)

    async def close_abandoned(self) -> None:
        with trio.move_on_after(CLOSE_SECONDS, shield=True):
            while self.abandoned:  # closing one abandons those that it was reading
                await self.abandoned.pop().aclose()


@asynccontextmanager
async def adopt_generators() -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Own the generators that this task and its descendants start, and close them on exit.

    Gives a function that closes those dropped so far.
    """
    adopter = _Adopter()
    trio.lowlevel.add_instrument(adopter)
    try:
        yield adopter.close_abandoned
    finally:
        trio.lowlevel.remove_instrument(adopter)
        adopter.restore()
        adopter.abandoned.extend(adopter.started)
        await adopter.close_abandoned()
