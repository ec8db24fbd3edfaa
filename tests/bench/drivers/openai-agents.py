"""The OpenAI Agents SDK on its Chat Completions model, through `Runner.run_streamed`."""

import harness
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)
TOOLS = [function_tool(function) for function in harness.TOOLS]


class OpenAIAgents:
    agent_per_conversation = False

    def __init__(self, base_url: str) -> None:
        self.client = AsyncOpenAI(base_url=base_url, **harness.CLIENT_OPTIONS)

    def model(self, name: str) -> OpenAIChatCompletionsModel:
        return OpenAIChatCompletionsModel(name, self.client)

    def agent(self, model: OpenAIChatCompletionsModel) -> Agent:
        return Agent(name="bench", model=model, instructions=harness.SYSTEM, tools=[*TOOLS])

    async def converse(self, agent: Agent, on_delta: harness.OnDelta) -> None:
        run = Runner.run_streamed(agent, harness.PROMPT, max_turns=harness.MAX_REQUESTS)
        async for event in run.stream_events():
            is_raw = event.type == "raw_response_event"
            if is_raw and event.data.type == "response.output_text.delta":
                on_delta(event.data.delta)


if __name__ == "__main__":
    harness.main(OpenAIAgents)
