"""The `trioagent` command. It drives runs through the public API, as any other host would."""

from trioagent.cli.command import Command
from trioagent.cli.commands import main

__all__ = ["Command", "main"]
