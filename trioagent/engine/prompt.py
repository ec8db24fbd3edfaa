"""The system prompt and incoming messages, as the hooks shape them."""

import msgspec

from trioagent.engine.core import Core
from trioagent.engine.forms import Emit
from trioagent.engine.hooks import Method
from trioagent.schema.base import scrubbed, well_formed
from trioagent.schema.messages import Content, Message


async def build_prompt(core: Core) -> str:
    system = core.system
    if isinstance(system, str):
        prompt = system
    else:
        prompt = await _text_from(Method("system", system), core.context)
    for method in core.hooks["build_prompt"]:
        prompt = await _text_from(method, core.context, prompt)
    if schema := core.agent._output.schema:
        prompt += (
            "\n\nGive your final answer as JSON alone, with no other text. "
            f"It must match this JSON Schema:\n{msgspec.json.encode(schema).decode()}"
        )
        prompt = prompt.lstrip("\n")
    return well_formed(prompt)


async def _text_from(method: Method, *arguments: object) -> str:
    text = await method(*arguments)
    if not isinstance(text, str):
        raise method.failed(f"it must return the prompt, not {type(text).__name__}")
    return text


async def screen(core: Core, message: Message) -> tuple[Content | None, str | None]:
    """Show a message to the hooks. Returns its new content and their own answer, if any."""
    content = None
    for method in core.hooks["on_message"]:
        match await method(core.context, message):
            case None:
                pass
            case Emit(text=text):
                return content, well_formed(text)
            case Message(content=str() | list() as changed) if changed:
                content = scrubbed(changed)
                message = Message(content, message.id, message.role)
            case other:
                raise method.failed(f"it must return a Message with content or Emit, not {other!r}")
    return content, None
