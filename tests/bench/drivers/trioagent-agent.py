"""trioagent, through `run.stream`: the public API with default settings, or with one add-on."""

import os
import sys
from contextlib import AsyncExitStack

import harness

from trioagent import Agent, Limits, Model, StreamChunk, open_run, open_services, tool

ADD_ON = sys.argv.pop(1) if len(sys.argv) == 4 else None
TOOLS = [tool(function) for function in harness.TOOLS]
LIMITS = Limits(rounds=harness.MAX_REQUESTS)


class Trioagent:
    agent_per_conversation = False

    def __init__(self, base_url):
        self.base_url = base_url
        self.stack = AsyncExitStack()
        self.services = None
        self.options = {}
        self.hooks = []
        if ADD_ON:
            getattr(self, f"add_{ADD_ON}")()

    def model(self, name):
        return Model(f"openai-chat:{name}", base_url=self.base_url, api_key="unused")

    def agent(self, model):
        return Agent(model, system=harness.SYSTEM, tools=TOOLS, limits=LIMITS, hooks=self.hooks)

    async def converse(self, agent, on_delta):
        if self.services is None:
            self.services = await self.stack.enter_async_context(open_services(**self.options))
        async with open_run(agent, self.services) as run, run.stream(harness.PROMPT) as events:
            async for event in events:
                if isinstance(event, StreamChunk):
                    on_delta(event.text)

    async def aclose(self):
        await self.stack.aclose()

    def add_hooks(self):
        from trioagent.hooks import standard_hooks

        self.hooks = standard_hooks()

    def add_sqlite(self):
        from tempfile import TemporaryDirectory

        from trioagent.stores import SQLiteStore

        self.options["store"] = SQLiteStore(f"{self.stack.enter_context(TemporaryDirectory())}/db")

    def add_tracing(self):
        """The SDK, batching every span for an exporter that drops it."""
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

        del os.environ["OTEL_SDK_DISABLED"]
        self.options["tracer_provider"] = provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(SpanExporter(), max_queue_size=100_000))


if __name__ == "__main__":
    harness.main(Trioagent, "trio")
