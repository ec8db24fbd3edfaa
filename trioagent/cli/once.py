"""`trioagent run`: one turn, with nothing but its result on stdout."""

import sys
from contextlib import AsyncExitStack

import msgspec

from trioagent import AskRequest, ConfirmRequest, ToolDone
from trioagent.cli.asking import answer
from trioagent.cli.loading import BadSetup, Setup
from trioagent.cli.printing import Printer
from trioagent.cli.resuming import QUEUED, WAITING, carry_on
from trioagent.cli.terminal import Lines, cut_off, remark, say
from trioagent.failures import PermissionDenied

LIMIT_REACHED = 3


async def run_prompt(setup: Setup, prompt: str, as_json: bool) -> int:
    lines = Lines()
    async with setup.open() as run, AsyncExitStack() as stack:
        await carry_on(run, lines, Printer(aside=True))
        try:
            events = await stack.enter_async_context(run.stream(prompt, answers=sys.stdin.isatty()))
        except ValueError as error:
            raise BadSetup(error) from None
        async for event in events:
            if as_json:
                sys.stdout.buffer.write(msgspec.json.encode(event) + b"\n")
                sys.stdout.buffer.flush()
            if warning := cut_off(event):
                remark(warning)
            match event:
                case ConfirmRequest() | AskRequest():
                    await answer(run, event, lines)
                case ToolDone(failure=PermissionDenied(message=message)) if not as_json:
                    remark(f"{event.name}: {message}")
    reply = events.reply
    if not as_json:
        typed = reply.output is not None and not isinstance(reply.output, str)
        say(
            (msgspec.json.encode(reply.output, enc_hook=str).decode() if typed else reply.text)
            + "\n"
        )
    if reply.outcome == "limit":
        remark("The turn stopped at a limit, so its work may be unfinished.")
        return LIMIT_REACHED
    if reply.outcome == "suspended":
        remark(QUEUED)
        return WAITING
    return 0
