"""`trioagent chat`: read a line, show its turn, and again."""

import json
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import trio

import trioagent
from trioagent import AgentError, Event, Run
from trioagent.cli.asking import answer
from trioagent.cli.loading import Setup
from trioagent.cli.terminal import Lines, explain, remark, say

FAREWELLS = ("/exit", "exit", "quit", "bye")


async def chat_loop(setup: Setup) -> int:
    async with setup.open() as run:
        chat = Chat(run)
        if sys.stdin.isatty():
            remark(f"trioagent, with {run.model.id}. Ctrl-C interrupts; Ctrl-D leaves.")
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(chat.cancel_on, signals)
                    await chat.converse()
                    nursery.cancel_scope.cancel()
            except* BrokenPipeError:
                raise BrokenPipeError from None
    return int(chat.failed and not sys.stdin.isatty())


class Chat:
    def __init__(self, run: Run[Any, Any]) -> None:
        self._run = run
        self._lines = Lines()
        self._step = trio.CancelScope()
        self._mid_line = False
        self._over = False
        self.failed = False

    async def cancel_on(self, signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            self._step.cancel()
            self._over |= not sys.stdin.isatty()  # Ctrl-C ends a script

    async def converse(self) -> None:
        while not self._over:
            with trio.CancelScope() as self._step:
                line = await self._lines.read("> ")
                if line is None or line.strip().lower() in FAREWELLS:
                    return
                if line.strip():
                    await self._take_turn(line)
            if self._step.cancelled_caught:
                self._mid_line = False
                remark("\n[interrupted]")

    async def _take_turn(self, line: str) -> None:
        try:
            async with self._run.stream(line, answers=True) as events:
                async for event in events:
                    await self._show(event)
        except (AgentError, ValueError) as error:
            self.failed = True
            remark(f"Error: {explain(error.failure) if isinstance(error, AgentError) else error}")

    async def _show(self, event: Event) -> None:
        if isinstance(event, trioagent.StreamChunk):
            say(event.text)
            self._mid_line = not event.text.endswith("\n")
            return
        if self._mid_line and not isinstance(event, trioagent.ReasoningChunk):
            say("\n")
            self._mid_line = False
        match event:
            case trioagent.ConfirmRequest() | trioagent.AskRequest():
                await answer(self._run, event, self._lines)
            case trioagent.ToolStart(name=name, arguments=arguments):
                remark(f"[{name} {json.dumps(arguments, ensure_ascii=False)[:200]}]")
            case trioagent.ToolDone(name=name, ok=False, output=output):
                remark(f"[{name}: {output[:200]}]")
            case trioagent.Retrying(failure=failure, delay=delay):
                remark(f"[trying again in {delay:.0f} s: {explain(failure)}]")
            case trioagent.TaskComplete(summary=summary):
                say(f"{summary}\n")
            case trioagent.TurnEnd(outcome="limit"):
                remark("[the turn stopped at a limit]")
            case trioagent.Fatal():
                self._over = True
