"""Test agents with no key and no network."""

from trioagent.testing.conformance import StoreConformance
from trioagent.testing.fakes import fake_services
from trioagent.testing.scripted import ScriptedProvider, call, history_problem
from trioagent.testing.sweeps.scenario import Scenario, Steer, Trial
from trioagent.testing.sweeps.sweeping import SweepFailure, sweep
from trioagent.transcripts import TranscriptMismatch, replay

__all__ = [
    "Scenario",
    "ScriptedProvider",
    "Steer",
    "StoreConformance",
    "SweepFailure",
    "TranscriptMismatch",
    "Trial",
    "call",
    "fake_services",
    "history_problem",
    "replay",
    "sweep",
]
