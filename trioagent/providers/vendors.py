"""The built-in prefixes: each one's dialect, address and key."""

import os
from dataclasses import dataclass

from trioagent.engine.model import Model
from trioagent.providers.chat import Chat
from trioagent.providers.codec import Dialect


@dataclass(frozen=True)
class Vendor:
    dialect: Dialect
    base_url: str
    url_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    reports_cost: bool = False

    def address(self, model: Model) -> str:
        return model.base_url or _from_environment(self.url_variables) or self.base_url

    def key(self, model: Model) -> str | None:
        if model.api_key is not None:
            return model.api_key.strip() or None
        return _from_environment(self.key_variables)


def _from_environment(names: tuple[str, ...]) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


VENDORS = {
    "openrouter": Vendor(
        Chat(),
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_BASE_URL",),
        ("OPENROUTER_API_KEY",),
        reports_cost=True,
    ),
    "openai-chat": Vendor(
        Chat(), "https://api.openai.com/v1", ("OPENAI_BASE_URL",), ("OPENAI_API_KEY",)
    ),
}
