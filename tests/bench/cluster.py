"""What a cluster adds to a turn, and how long a takeover lasts: python -m tests.bench.cluster"""

import json
import tempfile
from pathlib import Path
from statistics import median, quantiles

import trio

from examples.local_cluster import postgres, temporal
from tests.cluster.processes import connected, open_processes
from tests.support.programs import model_flags


async def turn_times(gateway, session):
    times = []
    async with connected(gateway, session) as client:
        for _ in range(100):
            started = trio.current_time()
            await client.say("send", text="hi")
            await client.until("turn_end")
            times.append(trio.current_time() - started)
            await trio.sleep(0.2)
    return f"median {median(times) * 1e3:.0f} ms, p95 {quantiles(times, n=20)[-1] * 1e3:.0f} ms"


async def takeover(cluster, gateway, worker, session):
    async with connected(gateway, session) as client:
        await client.say("send", text=json.dumps({"key": session, "seconds": 600}))
        await client.until("tool_start")
        spare = await cluster.worker()
        worker.kill()
        started = trio.current_time()
        await client.until("snapshot")
        return spare, trio.current_time() - started


async def main(folder, url, address):
    async with open_processes(folder, url, address, "bench") as cluster:
        shared, cluster.flags = cluster.flags, ("--db", url, *model_flags(cluster.model))
        cluster.flags += ("--agent", "tests.cluster.agents:bot")
        print("One process:", await turn_times(await cluster.gateway(), "alone"))
        cluster.flags = shared
        worker = await cluster.worker()
        print("A cluster:", await turn_times(await cluster.gateway(), "clustered"))
        for timeout in (2, 10):
            gateway, times = await cluster.gateway(timeout), []
            for n in range(3):
                worker, seconds = await takeover(cluster, gateway, worker, f"s{timeout}-{n}")
                times.append(f"{seconds:.1f}")
            print(f"Takeover, with a heartbeat timeout of {timeout} s: {', '.join(times)} s")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        postgres() as (_, url),
        temporal() as (_, address),
    ):
        trio.run(main, Path(folder), url, address)
