"""Turns what a tool returned into what the model is told."""

from trioagent.engine.intake import checked_attachment
from trioagent.engine.shapes import to_text
from trioagent.schema.messages import Attachment

MAX_RESULT_BYTES = 50 * 1024


def split_result(value: object) -> tuple[str, list[Attachment]]:
    """The text and the attachments of a result. Raises `TypeError` if it has no JSON form."""
    parts = value if isinstance(value, list | tuple) else [value]
    attachments = [checked_attachment(part) for part in parts if isinstance(part, Attachment)]
    if not attachments:
        return to_text(value), []
    return "\n".join(to_text(p) for p in parts if not isinstance(p, Attachment)), attachments


def capped(text: str) -> str:
    """Keep the head and the tail of a long result, and say what was cut."""
    data = text.encode()
    if len(data) <= MAX_RESULT_BYTES:
        return text
    keep = MAX_RESULT_BYTES // 2 - 64  # leaves room for the note
    head, tail = (part.decode(errors="ignore") for part in (data[:keep], data[-keep:]))
    cut = len(data) - len(head.encode()) - len(tail.encode())
    return f"{head}\n[... {cut:,} of {len(data):,} bytes cut here ...]\n{tail}"
