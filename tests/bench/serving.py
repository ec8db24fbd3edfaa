"""The benchmark's model server, and an agent that it accepts."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trio

from trioagent import Agent, Model, tool


@contextmanager
def running_server():
    """Gives its base URL."""
    command = [sys.executable, str(Path(__file__).with_name("server.py"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def bench_agent(url, script, tool_seconds=0, **options):
    async def lookup(key: str, limit: int) -> str:
        await trio.sleep(tool_seconds)
        return "x" * 1024

    tools = [tool(lookup, name) for name in ("lookup", "second", "third")]
    return Agent(Model(f"openai-chat:{script}", base_url=url, api_key=""), tools=tools, **options)
