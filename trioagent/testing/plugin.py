"""The pytest plugin: a `transcript` fixture, and the options that record it."""

import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from trioagent.engine.services import Services
from trioagent.testing.fakes import fake_services
from trioagent.testing.scripted import ScriptedProvider
from trioagent.transcripts.format import Transcript, sibling, siblings
from trioagent.transcripts.player import Player, Tools
from trioagent.transcripts.recording import recorded

SCRIPTED = "The model's part is scripted: no model said this."


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("trioagent")
    for flag, which, help in (
        ("--record-transcripts", "missing", "record the transcripts that are missing"),
        ("--rerecord-transcripts", "all", "record the selected tests' transcripts again"),
    ):
        group.addoption(
            flag, dest="record_transcripts", action="store_const", const=which, help=help
        )


class TranscriptFixture:
    """One test's transcript. `recording` is whether it is being made, not played."""

    def __init__(self, path: Path, recording: bool) -> None:
        self.path = path
        self.recording = recording
        self._opened = False

    @asynccontextmanager
    async def open_services(
        self, *, tools: Tools = "recorded", **overrides: Any
    ) -> AsyncIterator[Services]:
        """Services that play the transcript, and raise `TranscriptMismatch` on a difference.

        When recording, models and tools are live, and the file is saved if the block succeeds.
        """
        if self._opened:
            pytest.fail("A test has one transcript: open all its runs on the same services.")
        self._opened = True
        if self.recording:
            note = SCRIPTED if isinstance(overrides.get("provider"), ScriptedProvider) else ""
            with TemporaryDirectory() as folder:
                draft = Path(folder, self.path.name)
                async with (
                    fake_services(**{"provider": None} | overrides) as live,
                    recorded(live, draft, note) as services,
                ):
                    yield services
                self._keep(draft)
        else:
            player = Player(self._read(), tools)
            async with fake_services(**overrides) as fake, player.playing(fake) as services:
                yield services

    def _read(self) -> list[Transcript]:
        if not self.path.exists():
            message = f"{self.path} is missing. Record it with: pytest --record-transcripts"
            pytest.fail(message, pytrace=False)
        return [Transcript.read(each) for each in [self.path, *siblings(self.path)]]

    def _keep(self, draft: Path) -> None:
        if not draft.exists():
            pytest.fail("There is nothing to record: no message was sent.", pytrace=False)
        for stale in siblings(self.path):
            stale.unlink()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for number, each in enumerate([draft, *siblings(draft)], 1):
            sibling(self.path, number).write_bytes(each.read_bytes())


@pytest.fixture
def transcript(request: pytest.FixtureRequest) -> TranscriptFixture:
    """This test's transcript: transcripts/MODULE/TEST.jsonl, beside the test's file."""
    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:100]
    if safe != name:  # two names must not become one file
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    path = request.path.parent / "transcripts" / request.path.stem / f"{safe}.jsonl"
    which = request.config.getoption("record_transcripts")
    return TranscriptFixture(path, which == "all" or (which == "missing" and not path.exists()))
