"""An agent that the benchmark's model server accepts."""

import trio

from trioagent import Agent, Model, tool


def bench_agent(url, script, tool_seconds=0, **options):
    async def lookup(key: str, limit: int) -> str:
        await trio.sleep(tool_seconds)
        return "x" * 1024

    tools = [tool(lookup, name) for name in ("lookup", "second", "third")]
    return Agent(Model(f"openai-chat:{script}", base_url=url, api_key=""), tools=tools, **options)
