"""`trioagent run`: one turn, with nothing but its result on stdout."""

import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from trioagent import AskRequest, ConfirmRequest, ToolDone
from trioagent.cli.asking import answer
from trioagent.cli.errors import BadSetup
from trioagent.cli.loading import open_workbench
from trioagent.cli.printing import Printer
from trioagent.cli.resuming import QUEUED, WAITING, carry_on
from trioagent.cli.terminal import Lines, cut_off, remark, say
from trioagent.documents import decode
from trioagent.failures import PermissionDenied

LIMIT_REACHED = 3
MAX_STDIN_BYTES = 1024 * 1024


def _with_piped_input(prompt: str | None) -> str:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise BadSetup("Standard input is over 1 MiB. Save it, and name the file in the prompt.")
    try:
        piped = decode(data).text.rstrip()
    except ValueError as error:
        raise BadSetup(f"Standard input cannot be read: {error}.") from None
    if parts := [each for each in (prompt, piped) if each and each.strip()]:
        return "\n\n".join(parts)
    raise BadSetup("The prompt is empty. Give it as an argument, or on standard input.")


async def run_prompt(flags: Mapping[str, Any], prompt: str | None, as_json: bool) -> int:
    prompt = _with_piped_input(prompt)  # it blocks, but nothing else has started
    lines = Lines()
    async with AsyncExitStack() as stack:
        bench = await stack.enter_async_context(open_workbench(flags))
        run = await stack.enter_async_context(bench.open_run(bench.session))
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
        text = msgspec.json.encode(reply.output, enc_hook=str).decode() if typed else reply.text
        say(f"{text}\n")
    if reply.outcome == "limit":
        remark("The turn stopped at a limit, so its work may be unfinished.")
        return LIMIT_REACHED
    if reply.outcome == "suspended":
        remark(QUEUED)
        return WAITING
    return 0
