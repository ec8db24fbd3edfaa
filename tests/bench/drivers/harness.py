"""The workloads, tools and timing that every driver shares. Standard library only.

Import this before any framework: it switches telemetry off through the environment.
"""

import gc
import json
import os
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, Protocol

os.environ.update(
    AGNO_TELEMETRY="false",
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    NO_PROXY="127.0.0.1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

SYSTEM = "You are a helpful assistant. Use the tools when they help."
PROMPT = "Look the items up and tell me about them."
RESULT = "0123456789abcde " * 63 + "0123456789abcdef"
MAX_REQUESTS = 1000
CLIENT_OPTIONS: dict[str, Any] = {"api_key": "unused", "max_retries": 0, "timeout": 600.0}

OnDelta = Callable[[str], None]
Backend = Literal["asyncio", "trio"]


class Workload(NamedTuple):
    """`turns` fresh one-turn conversations with `model`, or `agents` unused agents."""

    model: str
    turns: int = 0
    concurrent: bool = False
    agents: int = 0
    warm_up: bool = True


WARM_UP_MODEL = "rounds-2+text-20"
WORKLOADS = {
    "startup": Workload("text-1", turns=1, warm_up=False),
    "stream": Workload("text-2000", turns=5),
    "rounds": Workload("rounds-20", turns=5),
    "long": Workload("rounds-200", turns=1),
    "fleet": Workload("rounds-1+paced-50x20", turns=500, concurrent=True),
    "fleet-5000": Workload("rounds-1+paced-50x20", turns=5000, concurrent=True),
    "idle": Workload("text-1", agents=2000),
}


class Driver(Protocol):
    """A framework's adapter. It is built from the base URL and owns the one shared client."""

    agent_per_conversation: bool
    """True if an agent holds its history, so each conversation must build (and pay for) one."""

    def model(self, name: str) -> Any:
        """Return the framework's model object, on the shared client."""

    def agent(self, model: Any) -> Any:
        """Return a new agent with `SYSTEM` and the three `TOOLS`."""

    async def converse(self, agent: Any, on_delta: OnDelta) -> None:
        """Send `PROMPT` in a fresh conversation and pass every text delta to `on_delta`."""


class Tally:
    """What the consumer and the tool have seen."""

    def __init__(self) -> None:
        self.deltas = self.chars = self.tool_calls = 0

    def on_delta(self, text: str) -> None:
        if text:
            self.deltas += 1
            self.chars += len(text)


tally = Tally()


async def lookup(key: str, limit: int) -> str:
    """Fetch the record stored under a key."""
    if type(key) is not str or type(limit) is not int:
        raise TypeError("arguments were not decoded")
    tally.tool_calls += 1
    return RESULT


async def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


async def search(query: str, tags: list[str], exact: bool = False) -> str:
    """Search the records."""
    return RESULT


TOOLS: tuple[Callable[..., Awaitable[Any]], ...] = (lookup, add, search)


def peak_rss_kb() -> int:
    """This process's peak resident set."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak // 1024 if sys.platform == "darwin" else peak


async def _together(job: Callable[[], Awaitable[None]], copies: int, backend: Backend) -> None:
    if backend == "trio":
        import trio

        async with trio.open_nursery() as nursery:
            for _ in range(copies):
                nursery.start_soon(job)
    else:
        import asyncio

        await asyncio.gather(*(job() for _ in range(copies)))


async def measure(driver: Driver, workload: Workload, backend: Backend) -> dict[str, float]:
    """Run one workload and return the driver's report."""
    if workload.warm_up:
        await driver.converse(driver.agent(driver.model(WARM_UP_MODEL)), tally.on_delta)
    model = driver.model(workload.model)
    shared = None if driver.agent_per_conversation else driver.agent(model)

    async def conversation() -> None:
        await driver.converse(driver.agent(model) if shared is None else shared, tally.on_delta)

    # A first batch of agents fills memory that is resident but free, so the rest show in the peak.
    agents = [driver.agent(model) for _ in range(workload.agents // 4)]
    if workload.warm_up:
        gc.collect()

    rss, wall, cpu = peak_rss_kb(), time.perf_counter(), time.process_time()
    agents += [driver.agent(model) for _ in range(workload.agents)]
    if workload.concurrent:
        await _together(conversation, workload.turns, backend)
    else:
        for _ in range(workload.turns):
            await conversation()
    return {
        "cpu_s": time.process_time() - cpu,
        "wall_s": time.perf_counter() - wall,
        "process_cpu_s": time.process_time(),
        "finished_at": time.time(),
        "peak_rss_kb": peak_rss_kb(),
        "rss_growth_kb": peak_rss_kb() - rss,
        **vars(tally),
    }


def main(make_driver: Callable[[str], Driver], backend: Backend = "asyncio") -> None:
    """The command line of a driver: WORKLOAD BASE_URL in, one JSON line out."""
    if len(sys.argv) != 3 or sys.argv[1] not in WORKLOADS:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(WORKLOADS)} BASE_URL")

    async def report() -> None:
        driver = make_driver(sys.argv[2])
        print(json.dumps(await measure(driver, WORKLOADS[sys.argv[1]], backend)), flush=True)
        if hasattr(driver, "aclose"):
            await driver.aclose()

    if backend == "trio":
        import trio

        trio.run(report)
    else:
        import asyncio

        asyncio.run(report())
