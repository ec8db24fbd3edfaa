"""Finishes what a crash or a suspension left in a session, before anything new is said."""

import sys
from typing import Any

import trio

from trioagent import AgentError, AskRequest, ConfirmRequest, Idle, Run, TurnStart
from trioagent.cli.asking import answer
from trioagent.cli.printing import Printer
from trioagent.cli.terminal import Lines, explain, remark


async def carry_on(run: Run[Any, Any], lines: Lines, printer: Printer) -> None:
    async def resume(scope: trio.CancelScope) -> None:
        try:
            if await run.resume() is None:
                scope.cancel()
        except AgentError as error:
            remark(f"Error: {explain(error.failure)}")

    async with run.events(answers=sys.stdin.isatty()) as events, trio.open_nursery() as nursery:
        nursery.start_soon(resume, nursery.cancel_scope)
        async for event in events:
            printer.show(event)
            match event:
                case TurnStart(message=message):
                    remark(f"[carrying on: {message.text[:200]}]")
                case ConfirmRequest() | AskRequest():
                    await answer(run, event, lines)
                case Idle():
                    break
