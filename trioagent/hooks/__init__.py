"""Policies, as ordinary hooks."""

from trioagent.hooks.permissions import Permissions

__all__ = ["Permissions"]
