"""Model services: one sans-IO codec for each wire dialect, and one transport for them all."""

import sys

# httpx loads its own command line if it finds rich and click, as it does beside ours. That would
# add a quarter to every program's start-up, and 5 MB. It takes None here for a failed import.
if "httpx" not in sys.modules:
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        import httpx  # noqa: F401
    finally:
        del sys.modules["httpx._main"]
