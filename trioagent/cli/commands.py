"""The commands and their flags."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from trioagent.cli.chat import chat_loop
from trioagent.cli.loading import Setup
from trioagent.cli.once import run_prompt
from trioagent.cli.playing import play
from trioagent.cli.running import db_option, exit_with
from trioagent.cli.sessions import sessions

F = TypeVar("F", bound=Callable[..., Any])


def agent_options(command: F) -> F:
    options = [
        click.option(
            "--model",
            metavar="PREFIX:NAME",
            help="The model, such as openrouter:anthropic/claude-sonnet-4.5.",
        ),
        click.option("--base-url", metavar="URL", help="Where the model is served."),
        click.option(
            "--agent",
            metavar="MODULE:NAME",
            help="An Agent of your own, found from the current folder.",
        ),
        click.option("--record", metavar="FILE", help="Save a transcript, for `trioagent replay`."),
        click.option(
            "--workspace",
            metavar="DIR",
            default=".",
            help="The folder that file tools may touch, and where commands start.",
        ),
        click.option(
            "--allow",
            metavar="RULE",
            multiple=True,
            help="Never ask about these calls, such as 'bash(git *)'.",
        ),
        click.option("--deny", metavar="RULE", multiple=True, help="Never run these calls."),
        click.option("-y", "--yes", is_flag=True, help="Allow all that is not denied."),
        click.option("--sandbox", is_flag=True, help="Run commands under bubblewrap."),
        click.option(
            "--tools", metavar="FILE.py", multiple=True, help="Add the tools in this file."
        ),
        click.option(
            "--mcp",
            metavar="FILE",
            multiple=True,
            help="Add the tools of the MCP servers in this file.",
        ),
        click.option(
            "--memory", metavar="FILE", help="The memory file. By default, one in your data folder."
        ),
        click.option(
            "--reflect",
            metavar="N",
            type=click.IntRange(0),
            help="After every Nth turn, keep what is worth remembering.",
        ),
        db_option,
        click.option("--session", metavar="ID", help="Create this session, or carry it on."),
        click.option(
            "-c", "--continue", "latest", is_flag=True, help="Carry on the latest session."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trioagent")
def main() -> None:
    """Run LLM agents that you can stop at any instant."""


@main.command()
@click.argument("prompt")
@click.option("--json", "as_json", is_flag=True, help="Print every event, as JSON Lines.")
@agent_options
def run(prompt: str, as_json: bool, **flags: Any) -> None:
    """Run one turn, and print its reply."""
    exit_with(run_prompt, Setup(**flags), prompt, as_json)


@main.command()
@agent_options
def chat(**flags: Any) -> None:
    """Talk to an agent. Ctrl-C interrupts a turn; Ctrl-D leaves."""
    exit_with(chat_loop, Setup(**flags))


@main.command()
@click.argument("file")
@click.option("--agent", metavar="MODULE:NAME", help="Check this Agent against the transcript.")
@click.option("--live-tools", is_flag=True, help="Really run the agent's tools.")
def replay(file: str, agent: str | None, live_tools: bool) -> None:
    """Play a transcript through the engine. Exits with 1 if anything differs."""
    if live_tools and not agent:
        raise click.UsageError("--live-tools needs --agent, whose tools are to run.")
    exit_with(play, file, agent, live_tools)


main.add_command(sessions)
