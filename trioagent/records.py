"""What `store.records()` and `store.open_requests()` return."""

from trioagent.schema.records import *  # noqa: F403
from trioagent.schema.records import __all__ as __all__
