"""LLM agents on Trio: stop them at any instant, and never lose or repeat work."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trioagent._api import *  # noqa: F403
else:
    # Loaded on first use, so that `trioagent --help` waits for neither Trio nor httpx.

    def __getattr__(name):
        from importlib import import_module, util

        if name.isidentifier() and (name == "__all__" or not name.startswith("_")):
            if util.find_spec(f"{__name__}.{name}"):  # the API's own modules ask for these
                return import_module(f"{__name__}.{name}")
            api = import_module(f"{__name__}._api")
            if name == "__all__" or name in api.__all__:
                globals()[name] = getattr(api, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")} - {"TYPE_CHECKING"})
