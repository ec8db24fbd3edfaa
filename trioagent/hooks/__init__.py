"""Policies, as ordinary hooks."""

import os

from trioagent.hooks.budgets import LimitWarnings
from trioagent.hooks.compaction import Compaction, manage_context
from trioagent.hooks.context_builder import ContextBuilder
from trioagent.hooks.loop_health import LoopHealth
from trioagent.hooks.permissions import Permissions
from trioagent.hooks.reflection import Reflection

__all__ = [
    "Compaction",
    "ContextBuilder",
    "LimitWarnings",
    "LoopHealth",
    "Permissions",
    "Reflection",
    "manage_context",
    "standard_hooks",
]


def standard_hooks(workspace: str | os.PathLike[str] | None = None) -> list[object]:
    """What a turn needs to run for hours. With a `workspace`, its project files join the prompt."""
    return [ContextBuilder(workspace), Compaction(), LoopHealth(), LimitWarnings()]
