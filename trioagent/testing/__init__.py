"""Test agents with no key and no network."""

from trioagent.testing.fakes import fake_services
from trioagent.testing.scripted import ScriptedProvider, call, history_problem

__all__ = ["ScriptedProvider", "call", "fake_services", "history_problem"]
