"""Runs the product's programs as real processes."""

import sys
from pathlib import Path

import trio

ROOT = Path(__file__).parents[2]


async def python(*arguments, stdin="", **options):
    """Returns the exit code, stdout and stderr."""
    done = await trio.run_process(
        [sys.executable, "-W", "error", *map(str, arguments)],
        stdin=stdin.encode(),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        **options,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


async def trioagent(*arguments, **options):
    return await python("-m", "trioagent", *arguments, **options)


def model_flags(server):
    return "--model", "openai-chat:test", "--base-url", server.url
