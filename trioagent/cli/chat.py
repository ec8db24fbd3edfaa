"""`trioagent chat`: read a line, show its turn, and again."""

import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import trio

from trioagent import AgentError, AskRequest, ConfirmRequest, Fatal, Run
from trioagent.cli.asking import agreed, answer
from trioagent.cli.loading import Setup
from trioagent.cli.printing import Printer
from trioagent.cli.resuming import QUEUED, WAITING, carry_on
from trioagent.cli.terminal import Lines, explain, remark
from trioagent.cli.toolbox import OwnTools

FAREWELLS = ("/exit", "exit", "quit", "bye")


async def chat_loop(setup: Setup) -> int:
    async with setup.open() as run:
        chat = Chat(run, setup.own_tools)
        if sys.stdin.isatty():
            remark(
                f"trioagent, with {run.model.id}, session {run.session}."
                " Ctrl-C interrupts; Ctrl-D leaves."
            )
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(chat.cancel_on, signals)
                    await chat.converse()
                    nursery.cancel_scope.cancel()
            except* OSError as group:
                raise group.exceptions[0] from None
    return chat.exit_code


class Chat:
    def __init__(self, run: Run[Any, Any], own_tools: OwnTools) -> None:
        self._own_tools = own_tools
        self._run = run
        self._lines = Lines()
        self._step = trio.CancelScope()
        self._printer = Printer()
        self._over = False
        self.exit_code = 0

    async def cancel_on(self, signals: AsyncIterator[int]) -> None:
        async for _ in signals:
            self._step.cancel()
            if not sys.stdin.isatty():  # Ctrl-C ends a script
                self._over, self.exit_code = True, 130

    async def converse(self) -> None:
        with self._step:
            if not await carry_on(self._run, self._lines, self._printer) and not sys.stdin.isatty():
                self.exit_code = 1
        while not self._over:
            with trio.CancelScope() as self._step:
                line = await self._lines.read("> ")
                if line is None or line.strip().lower() in FAREWELLS:
                    return
                command, _, argument = line.strip().partition(" ")
                if command == "/install":
                    await self._install(argument.strip().strip("'\""))
                elif command == "/reload":
                    remark("\n".join(self._own_tools.reload(self._run)) or "Reloaded.")
                elif command:
                    await self._take_turn(line)
            if self._step.cancelled_caught:
                self._printer = Printer()
                remark("\n[interrupted]")

    async def _install(self, path: str) -> None:
        if not path:
            remark("Usage: /install FILE.py")
        elif await agreed(f"{path} will run as code, now and at every later start.", self._lines):
            try:
                kept = self._own_tools.install(self._run, path)
                remark(f"Installed as {kept}. Delete that file to uninstall it.")
            except (ValueError, OSError) as error:
                remark(f"Error: {error}")
        else:
            remark("Not installed.")

    async def _take_turn(self, line: str) -> None:
        try:
            async with self._run.stream(line, answers=sys.stdin.isatty()) as events:
                async for event in events:
                    self._printer.show(event)
                    if isinstance(event, ConfirmRequest | AskRequest):
                        await answer(self._run, event, self._lines)
                    self._over |= isinstance(event, Fatal)
            if events.reply.outcome == "suspended":
                remark(QUEUED)
                self.exit_code = WAITING
        except (AgentError, ValueError) as error:
            if self._over or not sys.stdin.isatty():
                self.exit_code = 1
            remark(f"Error: {explain(error.failure) if isinstance(error, AgentError) else error}")
