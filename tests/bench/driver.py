"""trioagent's benchmark driver: the public API, with default settings."""

from contextlib import AsyncExitStack

import harness

from trioagent import Agent, Limits, Model, StreamChunk, open_run, open_services, tool

TOOLS = [tool(function) for function in harness.TOOLS]
LIMITS = Limits(rounds=harness.MAX_REQUESTS)


class Trioagent:
    agent_per_conversation = False

    def __init__(self, base_url):
        self.base_url = base_url
        self.stack = AsyncExitStack()  # the harness has no tear-down; the process just ends
        self.services = None

    def model(self, name):
        return Model(f"openai-chat:{name}", base_url=self.base_url, api_key="unused")

    def agent(self, model):
        return Agent(model, system=harness.SYSTEM, tools=TOOLS, limits=LIMITS)

    async def converse(self, agent, on_delta):
        self.services = self.services or await self.stack.enter_async_context(open_services())
        async with open_run(agent, self.services) as run, run.stream(harness.PROMPT) as events:
            async for event in events:
                if isinstance(event, StreamChunk):
                    on_delta(event.text)


if __name__ == "__main__":
    harness.main(Trioagent, "trio")
