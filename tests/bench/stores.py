"""What the SQLite store costs: python -m tests.bench.stores"""

import tempfile
import time
from pathlib import Path
from statistics import median

import trio

from trioagent import Agent, Limits, ModelResponse, Text, open_run, open_services, run_once, tool
from trioagent.stores import InMemoryStore, SQLiteStore
from trioagent.testing import call


@tool
async def lookup(key: str) -> str:
    return "0123456789abcde " * 64


AGENT = Agent("m", tools=[lookup], limits=Limits(rounds=None))


class Model:
    """Each turn is 20 tool rounds and an answer."""

    async def complete(self, request, on_delta=None):
        await trio.lowlevel.checkpoint()
        return ModelResponse(
            [call("lookup", key="k") if len(request.history) % 42 < 41 else Text("ok")]
        )


async def cpu_per_round(store, sessions=1, turns=10):
    async def converse(services):
        for _ in range(turns):
            await run_once(AGENT, "go", services)

    async with open_services(store=store, provider=Model()) as services:
        started = time.process_time()
        async with trio.open_nursery() as nursery:
            for _ in range(sessions):
                nursery.start_soon(converse, services)
        return (time.process_time() - started) / (sessions * turns * 21)


async def time_to_open(path, size):
    async with open_services(provider=Model()) as services:
        async with open_run(AGENT, services, session="s") as run:
            for _ in range(size // 85 + 1):
                await run.turn("go")
        log = await services.store.records("s")
    async with SQLiteStore(path).claim("s") as append:
        await append(log[:size])
    del log, run, services
    times = []
    for _ in range(5):
        started = time.perf_counter()
        async with (
            open_services(store=SQLiteStore(path), provider=Model()) as services,
            open_run(AGENT, services, session="s"),
        ):
            times.append(time.perf_counter() - started)
    return median(times)


async def main(folder):
    pairs = [
        [await cpu_per_round(s) for s in (InMemoryStore(), SQLiteStore(folder / "a"))]
        for _ in range(5)
    ]
    memory, stored = map(median, zip(*pairs, strict=True))
    print(f"CPU per round: {memory * 1e3:.2f} ms in memory, {stored * 1e3:.2f} ms stored")
    fleet = await cpu_per_round(SQLiteStore(folder / "b"), sessions=500, turns=1)
    print(f"500 sessions at once, none refused: {fleet * 1e3:.2f} ms CPU per stored round")
    small, large = [await time_to_open(folder / str(n), n) for n in (10_000, 100_000)]
    print(f"Opening 10,000 records: {small * 1e3:.0f} ms; 100,000: {large / small:.1f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder))
