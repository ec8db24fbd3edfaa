"""The agent that the tests' worker processes run. Its effects go to the file named by EFFECTS."""

import os

import trio

from trioagent import Agent, tool


def effect(line):
    with open(os.environ["EFFECTS"], "a") as file:
        file.write(f"{line} {os.getpid()}\n")


@tool(confirm=lambda key: "Sure?" if key == "prod" else None)
async def charge(key: str, seconds: float = 0) -> str:
    """Must never be repeated."""
    effect(f"began {key}")
    try:
        await trio.sleep(seconds)
    finally:
        effect(f"ended {key}")
    return "charged"


bot = Agent("openai-chat:test", tools=[charge])
