"""Reads a service's refusal: what it said, what kind it is, and how long it asked us to wait."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from trioagent.engine.errors import AgentError
from trioagent.schema.failures import ProviderFailed, ProviderFailureKind

MAX_MESSAGE = 2000

# Services agree on neither codes nor statuses, so some kinds can only be told by their wording.
_OVERFLOW = re.compile(
    r"context[ _-]?(length|window|size|limit)|(prompt|input) (is )?too long|request_too_large"
    r"|maximum (prompt length|number of tokens)|too many (input )?tokens|input token count"
    r"|reduce the length"
)
_QUOTA = re.compile(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance|billing_(error|hard_limit)"
    r"|(spend(ing)?|usage) limit|out of credits|perday"
)
_AUTH = re.compile(
    r"(invalid|incorrect|missing|no)[ _](x-)?api[ _-]?key|api[ _]key[ _](is )?(not valid|invalid)"
    r"|api key expired|authentication_error|permission_error|unauthenticated"
)
_RATE_LIMIT = re.compile(r"rate[ _-]?limit|resource_exhausted|too_many_requests")
_BAD_REQUEST = re.compile(r"invalid_(request|argument|prompt)|not_found")
_RETRY_DELAY = re.compile(r'"retrydelay": "(\d+(?:\.\d+)?)s"')


def wire_error(message: str, kind: ProviderFailureKind = "protocol") -> AgentError:
    return AgentError(ProviderFailed(message, kind=kind))


def cut_short() -> AgentError:
    return wire_error("The response ended before it was complete.", "unavailable")


def refusal(body: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> AgentError:
    """The failure in an error response, or in an error event of a stream whose status is 200."""
    text = body.decode(errors="replace")
    try:
        parsed = json.loads(text)
        message, words = _message(parsed), json.dumps(parsed).lower()
    except (ValueError, RecursionError):
        parsed, message, words = None, "", text.lower()
    message = message or " ".join(text.split()) or f"HTTP status {status}"
    kind = _kind(_inner_status(parsed) if status == 200 else status, words)
    wait = _retry_after(headers or {}, words)
    return AgentError(ProviderFailed(message, status=status, kind=kind, retry_after=wait))


def _message(error: Any) -> str:
    match error:
        case str():
            return error
        case list():
            return "; ".join(filter(None, map(_message, error)))
        case {"message": str(message), "metadata": {"raw": str(upstream)}}:
            return f"{message}: {upstream}"
        case dict():
            found = (_message(error.get(key)) for key in ("error", "message", "detail", "msg"))
            return next(filter(None, found), "")
    return ""


def _inner_status(event: Any) -> int | None:
    error = event.get("error", event) if isinstance(event, dict) else None
    if not isinstance(error, dict):
        return None
    codes = (error.get(key) for key in ("status_code", "code", "status"))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _kind(status: int | None, words: str) -> ProviderFailureKind:
    if status == 402 or _QUOTA.search(words):
        return "quota"
    if status in (401, 403) or _AUTH.search(words):
        return "auth"
    if status == 429 or (status is None and _RATE_LIMIT.search(words)):
        return "rate_limit"
    if status == 413 or _OVERFLOW.search(words):
        return "overflow"
    if status is None:
        return "bad_request" if _BAD_REQUEST.search(words) else "unavailable"
    if status >= 500 or status in (408, 409, 425):
        return "unavailable"
    return "bad_request" if status >= 400 else "protocol"


def _retry_after(headers: Mapping[str, str], words: str) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d{1,15}(\.\d+)?", value := headers.get(name, "").strip(), re.ASCII):
            return float(value) * scale
    with suppress(ValueError, TypeError, OverflowError):
        moment = parsedate_to_datetime(headers.get("retry-after", ""))
        return max((moment - datetime.now(UTC)).total_seconds(), 0.0)
    return float(found[1]) if (found := _RETRY_DELAY.search(words)) else None
