"""Where sessions and memories are kept."""

from trioagent.stores.in_memory import InMemoryMemory, InMemoryStore

__all__ = ["InMemoryMemory", "InMemoryStore"]
