"""Events as plain text: the model's words on stdout, and what happens around them on stderr."""

import json
from functools import partial

import trioagent
from trioagent.cli.terminal import cut_off, explain, remark, say


class Printer:
    def __init__(self, *, aside: bool = False) -> None:
        """With `aside`, the model's words go to stderr too."""
        self._say = partial(remark, end="") if aside else say
        self._mid_line = False

    def show(self, event: trioagent.Event) -> None:
        if isinstance(event, trioagent.StreamChunk):
            self._say(event.text)
            self._mid_line = not event.text.endswith("\n")
            return
        if self._mid_line and not isinstance(event, trioagent.ReasoningChunk):
            self._say("\n")
            self._mid_line = False
        if warning := cut_off(event):
            remark(warning)
        match event:
            case trioagent.ToolStart(name=name, arguments=arguments):
                remark(f"[{name} {json.dumps(arguments, ensure_ascii=False)[:200]}]")
            case trioagent.ToolDone(name=name, ok=False, output=output):
                remark(f"[{name}: {output[:200]}]")
            case trioagent.Retrying(failure=failure, delay=delay):
                remark(f"[trying again in {delay:.0f} s: {explain(failure)}]")
            case trioagent.Compacted(tokens_before=before, tokens_after=after):
                remark(f"[compacted from about {before:,} tokens to {after:,}]")
            case trioagent.LoopWarning(message=message):
                remark(f"[the model was warned: {message}]")
            case trioagent.TaskComplete(summary=summary):
                self._say(f"{summary}\n")
            case trioagent.TurnEnd(outcome="limit"):
                remark("[the turn stopped at a limit]")
