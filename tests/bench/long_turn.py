"""Whether late rounds cost more than early ones: python -m tests.bench.long_turn"""

import time
from itertools import pairwise
from statistics import mean

import trio

from trioagent import Agent, Limits, Model, ModelResponse, Text, open_services, run_once, tool
from trioagent.hooks import standard_hooks
from trioagent.testing import call


@tool(read_only=True)
async def fetch(n: int) -> str:
    return f"{n} ".ljust(2000, "x")


class Worker:
    def __init__(self):
        self.times = []

    async def complete(self, request, on_delta=None):
        if not request.tools:
            return ModelResponse([Text("A summary.")])
        self.times.append(time.process_time())
        n = len(self.times)
        return ModelResponse([Text("y" * 300), *[call("fetch", n=n)] * (n <= 2000)])


async def main():
    model, worker = Model("m", context_window=16_000), Worker()
    agent = Agent(model, tools=[fetch], hooks=standard_hooks(), limits=Limits(rounds=None))
    async with open_services(provider=worker) as services:
        await run_once(agent, "go", services)
    costs = [b - a for a, b in pairwise(worker.times)]
    early, late = mean(costs[100:600]), mean(costs[-500:])
    print(f"CPU per round in rounds 100 to 600: {early * 1e3:.2f} ms")
    print(f"In the last 500: {late / early:.2f} times that")


if __name__ == "__main__":
    trio.run(main)
