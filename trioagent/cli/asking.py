"""Puts a run's requests to the person at the terminal."""

import json
import sys

from trioagent import AskRequest, ConfirmRequest, Run
from trioagent.cli.terminal import Lines, remark


async def answer(run: Run, request: ConfirmRequest | AskRequest, lines: Lines) -> None:
    if not sys.stdin.isatty() or all(each.id != request.id for each in run.requests):
        return  # nobody is there, or it closed while an earlier one was on the screen
    lines.discard()
    if isinstance(request, AskRequest):
        remark(request.question)
        line = await lines.read("? ")
        run.respond_to_ask(request.id, "(no answer)" if line is None else line)
        return
    remark(f"{request.tool} {json.dumps(request.arguments, ensure_ascii=False)}")
    remark(request.reason)
    line = await lines.read("Allow? [y/N] ") or ""
    run.respond_to_confirm(request.id, ok=line.strip().lower() in ("y", "yes"))
