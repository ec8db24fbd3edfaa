"""What every command shares: how errors become exit codes."""

import os
import sys
from collections.abc import Awaitable, Callable

import click
import trio

from trioagent import AgentError
from trioagent.cli.terminal import explain, plain
from trioagent.transcripts import TranscriptError, TranscriptMismatch


def exit_with(command: Callable[..., Awaitable[int]], *arguments: object) -> None:
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    try:
        code = trio.run(command, *arguments)
    except AgentError as error:
        raise click.ClickException(plain(explain(error.failure))) from None
    except (TranscriptError, TranscriptMismatch) as error:
        raise click.ClickException(plain(str(error))) from None
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would flush
        code = 141
    except OSError as error:
        raise click.ClickException(plain(str(error))) from None
    sys.exit(code)
