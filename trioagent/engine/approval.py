"""Decides whether a call may run, and with exactly which arguments."""

from typing import Any

from msgspec.structs import replace

from trioagent.engine.context import ToolContext
from trioagent.engine.core import Core
from trioagent.engine.errors import AgentError, describe
from trioagent.engine.hooks import Allow, Ask, Deny, Rewrite
from trioagent.engine.tool import Tool
from trioagent.schema.base import scrubbed, well_formed
from trioagent.schema.events import ConfirmRequest
from trioagent.schema.failures import Failure, HookFailed, PermissionDenied, ToolFailed
from trioagent.schema.messages import ToolCall

_KEY = "confirm"


class Refused(Exception):
    """The call will not run."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def bind(tool: Tool[Any], arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return tool._signature.bind(arguments)
    except Exception as error:  # a parameter's own type may raise anything while it is built
        problem = str(error) if isinstance(error, ValueError) else describe(error)
        message = f"The call was not run, as its arguments are invalid: {problem}"
        raise Refused(ToolFailed(message, tool.name)) from error


async def approve(
    core: Core, tool: Tool[Any], call: ToolCall, context: ToolContext[Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments to run, as `bind` gives them; or raise `Refused` or `Suspended`."""
    if asked := core.requests.find(call.id, _KEY):
        request = asked.opened.request  # the question was settled before a suspension or a crash
        assert isinstance(request, ConfirmRequest)
        arguments, keywords = bind(tool, request.arguments)
    else:
        arguments, keywords, reason = await _judge(core, tool, call, context)
        if reason is None:
            return arguments, keywords
        request = ConfirmRequest("", tool.name, arguments, reason)

    answer = await core.requests.resolve(request, call.id, _KEY, can_suspend=True)
    if not answer.ok:
        raise _denied(tool, answer.reason or "the user said no")
    return arguments, keywords


async def _judge(
    core: Core, tool: Tool[Any], call: ToolCall, context: ToolContext[Any]
) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    """The arguments after every rewrite, and the reason to ask about them, if there is one."""
    arguments, keywords = bind(tool, call.arguments)
    allowed, reason = False, None
    try:
        for method in core.hooks["before_tool"]:
            match await method(core.context, replace(call, arguments=scrubbed(arguments))):
                case None:
                    pass
                case Allow():
                    allowed = True
                case Ask(reason=why):
                    reason = well_formed(why) if reason is None else reason
                case Deny(reason=why):
                    raise _denied(tool, why)
                case Rewrite(arguments=changed):
                    arguments, keywords = bind(tool, changed)
                    allowed = False  # that was said of other arguments
                case other:
                    raise method.failed(f"{other!r} is not Allow, Deny, Ask, Rewrite or None")
        if reason is None and not allowed and tool.confirm:
            reason = await tool._reason_to_confirm(context, bind(tool, arguments)[1])
    except Refused:
        raise
    except AgentError as error:
        if isinstance(error.failure, HookFailed):
            raise _denied(tool, error.failure.message) from error
        raise Refused(error.failure) from error
    except Exception as error:
        raise _denied(tool, f"its confirm function failed: {describe(error)}") from error
    return arguments, keywords, reason


def _denied(tool: Tool[Any], reason: str) -> Refused:
    return Refused(PermissionDenied(f"The call was denied, and did not run: {reason}", tool.name))
