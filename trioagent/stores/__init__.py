"""Where sessions and memories are kept."""

from trioagent.stores.base import SearchHit, SessionInfo, SessionStore
from trioagent.stores.file_memory import FileMemory
from trioagent.stores.in_memory import InMemoryMemory, InMemoryStore
from trioagent.stores.markdown import to_markdown
from trioagent.stores.postgres.store import PostgresStore
from trioagent.stores.sqlite.store import SQLiteStore

__all__ = [
    "FileMemory",
    "InMemoryMemory",
    "InMemoryStore",
    "PostgresStore",
    "SQLiteStore",
    "SearchHit",
    "SessionInfo",
    "SessionStore",
    "to_markdown",
]
