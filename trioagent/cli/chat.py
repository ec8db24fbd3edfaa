"""`trioagent chat`: goes from session to session until it is told to leave."""

import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import trio

from trioagent import AgentError, Run
from trioagent.cli.command import Command
from trioagent.cli.conversation import Leave, problem
from trioagent.cli.loading import BadSetup, Workbench, open_workbench
from trioagent.cli.nursery import open_plain_nursery
from trioagent.cli.piped import Piped
from trioagent.cli.slash import COMMANDS
from trioagent.cli.terminal import remark
from trioagent.cli.toolbox import data_folder


async def chat_loop(flags: Mapping[str, Any], extra_commands: Iterable[Command]) -> int:
    commands = [*COMMANDS, *extra_commands]
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    code = 0

    async def end_on_signal(scope: trio.CancelScope) -> None:
        nonlocal code
        async for number in signals:
            code = 128 + number
            scope.cancel()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGHUP) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(end_on_signal, nursery.cancel_scope)
            async with open_workbench(flags) as bench:
                if at_terminal:
                    code = await _at_terminal(bench, commands)
                else:
                    piped = Piped(bench, commands)
                    code = await _go_round(bench, piped.hold) or piped.exit_code
            nursery.cancel_scope.cancel()
    return code


async def _at_terminal(bench: Workbench, commands: Sequence[Command]) -> int:
    # These take a while to import, and pipes need none of them.
    from trioagent.cli.interactive.completing import ChatCompleter
    from trioagent.cli.interactive.screen import open_screen
    from trioagent.cli.interactive.session import Session

    names = {each.name: each.description for each in bench.agent.skills}
    completer = ChatCompleter({c.name: c.help for c in commands} | names, bench.workspace)
    async with open_screen(data_folder() / "history", completer) as screen:
        return await _go_round(bench, lambda run: Session(screen, bench, run, commands).hold())


async def _go_round(bench: Workbench, hold: Callable[[Run[Any, Any]], Awaitable[None]]) -> int:
    session, previous, model = bench.session, None, None
    while True:
        try:
            async with bench.open_run(session) as run:
                run.set_model(model or run.model)
                try:
                    await hold(run)
                    return 1  # the run has failed for good
                except Leave as leave:
                    session, previous, model = leave.session, run.session, run.model
                    if run.interrupt():  # otherwise, leaving gives reflection time to finish
                        await run.stop()
            if session is None:
                return 0
        except (AgentError, BadSetup) as error:
            if previous is None:
                raise
            remark(problem(error))
            session, previous = previous, None
