"""Whether anything grows with the turns served: python -m tests.bench.soak [TURNS]

Runs of five turns, 20 at a time, over HTTP, with the standard hooks and SQLite. In each run one
turn calls a tool, one is interrupted and one is cancelled. Exits with 1 unless all stays flat.
"""

import gc
import os
import sys
import tempfile
import threading
from pathlib import Path

import trio

from tests.bench.agent import bench_agent
from tests.bench.server import running_server
from trioagent import StreamChunk, open_run, open_services
from trioagent.hooks import standard_hooks
from trioagent.stores import SQLiteStore

STAGES, AT_ONCE, TURNS_A_RUN = 10, 20, 5
SLACK = {"RSS KB": 4096, "objects": 2000, "tasks": 0, "files": AT_ONCE, "threads": 2}


async def converse(agent, services):
    async with open_run(agent, services) as run:
        await run.turn("with a tool")
        async with run.stream("interrupted") as events:
            async for event in events:
                if isinstance(event, StreamChunk):
                    run.interrupt()
        with trio.CancelScope() as scope:
            async with run.stream("cancelled") as events:
                async for event in events:
                    if isinstance(event, StreamChunk):
                        scope.cancel()
        await run.send("sent")
        await run.turn("last")


def readings():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "RSS KB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        "objects": len(gc.get_objects()),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "files": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
    }


async def main(url, path, turns):
    async def work():
        for _ in range(turns // (STAGES * AT_ONCE * TURNS_A_RUN)):
            await converse(agent, services)

    agent, stages = bench_agent(url, "rounds-1+paced-3x1", hooks=standard_hooks()), []
    async with open_services(store=SQLiteStore(path)) as services:
        for stage in range(1, STAGES + 1):
            async with trio.open_nursery() as nursery:
                for _ in range(AT_ONCE):
                    nursery.start_soon(work)
            stages.append(readings())
            print(f"{turns * stage // STAGES:>7} turns: {stages[-1]}", flush=True)
    return [name for name, slack in SLACK.items() if stages[-1][name] - stages[0][name] > slack]


if __name__ == "__main__":
    with running_server() as url, tempfile.TemporaryDirectory() as folder:
        grown = trio.run(main, url, f"{folder}/db", int(sys.argv[1]) if sys.argv[1:] else 100_000)
    sys.exit(f"These grew: {', '.join(grown)}" if grown else 0)
