"""From `interrupt()` until a subscriber has `TurnEnd`: python -m tests.bench.interrupts"""

import random
import time
from statistics import median, quantiles

import trio

from tests.bench.agent import bench_agent
from tests.bench.server import running_server
from trioagent import StreamChunk, ToolStart, TurnEnd, open_run, open_services

TRIALS = 500
# The model's name is the server's script, and the event says when the turn has got there.
CASES = {
    "a slow stream": ("paced-1000x5", StreamChunk),
    "a running tool": ("rounds-1", ToolStart),
    "a flood of deltas": ("text-20000", StreamChunk),
}


async def trial(agent, services, sign, delay):
    async def interrupt():
        await trio.sleep(delay)
        started.append(time.perf_counter())
        run.interrupt()

    started = []
    async with (
        open_run(agent, services) as run,
        run.stream("go") as events,
        trio.open_nursery() as nursery,
    ):
        async for event in events:
            if isinstance(event, sign) and not (started or nursery.child_tasks):
                nursery.start_soon(interrupt)
            elif isinstance(event, TurnEnd):
                took = time.perf_counter() - started[0]
    assert events.reply.outcome == "interrupted"
    return took * 1e3


async def main(url):
    chance = random.Random(0)
    async with open_services() as services:
        for case, (script, sign) in CASES.items():
            agent = bench_agent(url, script, tool_seconds=60)
            times = [
                await trial(agent, services, sign, chance.random() / 50) for _ in range(TRIALS)
            ]
            p99 = quantiles(times, n=100)[-1]
            print(f"In {case}: median {median(times):.1f} ms, 99th percentile {p99:.1f} ms")


if __name__ == "__main__":
    with running_server() as url:
        trio.run(main, url)
