"""What `AgentError.failure` and `ToolDone.failure` can be."""

from trioagent.schema.failures import *  # noqa: F403
from trioagent.schema.failures import __all__ as __all__
