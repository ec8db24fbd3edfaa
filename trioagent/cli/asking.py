"""Puts a run's requests to the person at the terminal."""

import json
import sys

from trioagent import AskRequest, ConfirmRequest, Run
from trioagent.cli.terminal import Lines, remark


async def answer(run: Run, request: ConfirmRequest | AskRequest, lines: Lines) -> None:
    if not sys.stdin.isatty() or all(each.id != request.id for each in run.requests):
        return  # nobody is there, or it closed while an earlier one was on the screen
    if isinstance(request, AskRequest):
        lines.discard()
        remark(request.question)
        line = await lines.read("? ")
        run.respond_to_ask(request.id, "(no answer)" if line is None else line)
        return
    details = (
        "" if "\n" in request.reason else f" {json.dumps(request.arguments, ensure_ascii=False)}"
    )
    ok = await agreed(f"{request.tool}{details}\n{request.reason}", lines)
    run.respond_to_confirm(request.id, ok=ok)


async def agreed(question: str, lines: Lines) -> bool:
    remark(question)
    if sys.stdin.isatty():
        lines.discard()
    return (await lines.read("Allow? [y/N] ") or "").strip().lower() in ("y", "yes")
