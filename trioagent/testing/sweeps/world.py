"""The store, the model and the tools of a trial: each is watched, and can be made to fail."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio
from trio.testing import MockClock

from trioagent.engine.context import ToolContext
from trioagent.engine.errors import AgentError
from trioagent.engine.model import ModelRequest
from trioagent.engine.services import Append, OnDelta
from trioagent.engine.state import State
from trioagent.schema.events import Delta
from trioagent.schema.failures import ProviderFailed, ToolFailed
from trioagent.schema.messages import ModelResponse, ToolCall
from trioagent.schema.records import CallStarted, Record
from trioagent.stores.in_memory import InMemoryStore
from trioagent.testing.scripted import Answer, Responder, ScriptedProvider
from trioagent.testing.sweeps.scenario import Entered, Life, Scenario, Trial
from trioagent.transcripts.player import recorded_result

INJECTED = "injected by the sweep"


class Lines:
    """A script, pinned to turns and rounds when first played, so that no fault can shift it."""

    def __init__(self, script: Sequence[Answer | Responder] | Responder) -> None:
        self._script = script
        self._pinned: dict[tuple[str, str, int], Answer | Responder] = {}
        self.learning = True
        self.problem: str | None = None

    def at(self, session: str, turn: str, round: int) -> Answer | Responder:
        if callable(self._script):
            return self._script
        key = session, turn, round
        if self.learning and key not in self._pinned:
            if len(self._pinned) == len(self._script):
                self.problem = f"The script has no step for request {len(self._pinned) + 1}."
                return ProviderFailed(self.problem)
            self._pinned[key] = self._script[len(self._pinned)]
        # A round that only the fault brought about gets the script's last word.
        return self._pinned.get(key, self._script[-1])


class World(InMemoryStore):
    def __init__(self, scenario: Scenario, lines: Lines, trial: Trial, clock: MockClock) -> None:
        super().__init__()
        self._scenario = scenario
        self._lines = lines
        self._trial = trial
        self._clock = clock
        self._threads = 0
        self._states: dict[str, State] = {}
        trial._logs = self._logs
        self.life = Life()
        self.failing_writes = 0.0
        self.next_call_fails: ProviderFailed | None = None

    def mark_fault(self) -> None:
        if self._trial._events_before_fault is None:
            self._trial._events_before_fault = len(self.life.events)

    @asynccontextmanager
    async def claim(self, session: str) -> AsyncIterator[Append]:
        life, state = self.life, self._states.setdefault(session, State())
        async with super().claim(session) as append:

            async def slow_append(records: Sequence[Record]) -> None:
                await trio.lowlevel.checkpoint()  # so that a fault can land on either side
                if self.failing_writes:
                    self.failing_writes -= 1
                    self.mark_fault()
                    raise OSError(INJECTED)
                if not life.crashed:
                    await append(records)
                    for record in records:
                        state.apply(record)
                await trio.lowlevel.checkpoint()

            yield slow_append

    async def complete(
        self, request: ModelRequest, on_delta: OnDelta | None = None
    ) -> ModelResponse:
        async def pass_on(delta: Delta) -> None:
            self._fail_if_due()
            if on_delta:
                await on_delta(delta)

        if not self.life.crashed:
            self.life.requests.append(request)
        self._fail_if_due()
        turn = self._states[request.session].turn
        place = (turn.id, turn.spend.rounds) if turn else ("", 0)
        provider = ScriptedProvider([self._lines.at(request.session, *place)])
        response = await provider.complete(request, pass_on)
        self._fail_if_due()
        return response

    def _fail_if_due(self) -> None:
        if failure := self.next_call_fails:
            self.next_call_fails = None
            self.mark_fault()
            raise AgentError(failure)

    async def call_tool(
        self, context: ToolContext[Any], call: ToolCall, run: Callable[[], Awaitable[Any]]
    ) -> Any:
        tool, log = context._tool, self._logs.get(context.session, [])
        entered = Entered(
            context.session,
            context.turn,
            call,
            repeatable=tool.idempotent or tool.resumable,
            was_stored=any(isinstance(r, CallStarted) and r.id == call.id for r in reversed(log)),
            after_fault=self._trial._events_before_fault is not None,
        )
        self.life.entered.append(entered)
        if self._scenario._results is not None:
            value = self._recorded(context, call)
        else:
            value = await (run() if tool._is_async else self._in_thread(run, entered))
        entered.returned = True
        return value

    def _recorded(self, context: ToolContext[Any], call: ToolCall) -> object:
        same_tool = [each for each in self._scenario._results or () if each[0].name == call.name]
        for recorded, end in sorted(same_tool, key=lambda each: each[0].id != call.id):
            if recorded.id == call.id or recorded.arguments == call.arguments:
                return recorded_result(context, end)
        raise AgentError(ToolFailed("The recording has no result for this call.", call.name))

    async def _in_thread(self, run: Callable[[], Awaitable[Any]], entered: Entered) -> Any:
        """While a thread works, every task waits; the clock must not take that for a hang."""
        self._threads += 1
        self._clock.autojump_threshold = math.inf
        try:
            return await run()
        except trio.Cancelled:  # a thread cannot be cancelled, so it never started
            self.life.entered.remove(entered)
            raise
        finally:
            self._threads -= 1
            self._clock.autojump_threshold = math.inf if self._threads else 0
