"""From a stored session to a transcript."""

from pathlib import Path

import trio

from trioagent.stores.base import SessionStore
from trioagent.transcripts.format import StrPath, Transcript, sibling, siblings
from trioagent.transcripts.recording import usable


async def export(store: SessionStore, session: str, path: StrPath) -> None:
    """Write a session's transcript, with those of its child runs beside it.

    A store keeps no chunks, so each response plays as one.
    """
    logs = {each: await store.records(each) for each in await store.family(session)}
    if not logs[session]:
        raise LookupError(f"There is no session {session!r}.")

    def write() -> None:
        first = usable(Path(path))
        for stale in siblings(first):
            stale.unlink()
        for number, (id, log) in enumerate(logs.items(), 1):
            Transcript(sibling(first, number), id, list(log))._write()

    await trio.to_thread.run_sync(write)
