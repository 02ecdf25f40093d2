"""A server with 10,000 beating nodes, 100,000 workloads and 10,000 queued, beside a tenth of that.

    python benchmarks/scale.py [--store postgres]

Every node beats each 6 to 9 seconds from when it is added, as agents do. Each waiter has its own
shape. Half are too big for the room that is left, and half wait for a small pool that is full.
"""

import argparse
import asyncio
import heapq
import json
import random
import re
import time
from pathlib import Path

import uvloop
from harness import TOKEN, Connection, cpu_seconds, database, drive, fetch, server

GI = 2**30
BEATERS = 16
FLAGS = "--strategy", "least-loaded"


def node(i):
    labels = {"host": f"n{i}", "zone": f"z{i % 3}"} | ({"pool": "rare"} if i < 10 else {})
    return (
        201,
        "PUT",
        f"/v1/nodes/n{i}",
        {"cpu": 32, "memory": "128Gi", "labels": labels, "max_workloads": 5 if i < 10 else None},
    )


def request(i):
    return {
        "cpu": f"{500 + i % 50 * 20}m",
        "memory": "2Gi",
        "labels": {"app": f"a{i % 40}"},
        "ttl": "1d",
    }


def waiter(i):
    wants = {"cpu": f"{30_000 + i % 1000}m"} if i % 2 else {"cpu": "100m", "selector": "pool=rare"}
    return 202, "PUT", f"/v1/workloads/q{i}", wants | {"memory": f"{1024 + i}Mi", "wait": True}


async def beat(port, due):
    rng = random.Random()
    with await Connection.open(port) as connection:
        while True:
            if not due or due[0][0] > time.monotonic():
                await asyncio.sleep(0.01)
                continue
            _, i = heapq.heappop(due)
            used = {"cpu": f"{rng.randrange(900, 1100)}m", "memory": 4 * GI + rng.randrange(GI)}
            status, body = await connection.call(
                "POST", f"/v1/nodes/n{i}/heartbeat", {"used": used}
            )
            assert status == 200, body
            heapq.heappush(due, (time.monotonic() + rng.uniform(6, 9), i))


async def churn(port, prefix, count):
    for start in range(0, count, 1_000):
        batch = range(start, start + 1_000)
        await drive(port, ((201, "PUT", f"/v1/workloads/{prefix}{i}", request(i)) for i in batch))
        await drive(port, ((200, "DELETE", f"/v1/workloads/{prefix}{i}") for i in batch))


async def watch_for_deaths(port, deaths):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"GET /v1/events HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n\r\n".encode()
    )
    tail = b""
    while chunk := await reader.read(2**20):
        deaths += re.findall(rb'"cause":"(?:unresponsive|down)"', tail + chunk)
        tail = chunk[-13:]
    raise ConnectionError("the events ended")


async def measure(port, process, nodes):
    due, deaths = [], []
    background = [asyncio.create_task(beat(port, due)) for _ in range(BEATERS)]
    background.append(asyncio.create_task(watch_for_deaths(port, deaths)))
    await drive(port, map(node, range(nodes)))
    due += sorted((time.monotonic() + random.uniform(0, 9), i) for i in range(nodes))
    await drive(port, ((201, "PUT", f"/v1/workloads/w{i}", request(i)) for i in range(10 * nodes)))
    await drive(port, map(waiter, range(nodes)))
    await asyncio.sleep(62)  # past the queue's patience, so that room is set aside too

    started, cpu = time.monotonic(), cpu_seconds(process)
    await asyncio.sleep(5)
    idle = (cpu_seconds(process) - cpu) / (time.monotonic() - started)
    started, cpu = time.monotonic(), cpu_seconds(process)
    await churn(port, "timed", 10_000)
    seconds, spent = time.monotonic() - started, cpu_seconds(process) - cpu

    summary = json.loads(await fetch(port, "/v1/summary"))
    assert (summary["workloads"]["queued"], summary["workloads"]["reserved"]) == (nodes, 10 * nodes)
    assert not any(task.done() for task in background)
    peak = (
        int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )
    for task in background:
        task.cancel()
    return {
        "nodes ever taken for silent": len(deaths),
        "peak memory, MiB": round(peak),
        "cores for heartbeats alone": round(idle, 2),
        "server CPU to place and release, us": round(1e2 * spent),
        "the same less heartbeats, us": round(1e2 * (spent - idle * seconds)),
        "wall time to place and release, us": round(1e2 * seconds),
    }


def restart(db):
    with server(db, *FLAGS) as (port, process, seconds):
        changes = json.loads(asyncio.run(fetch(port, "/v1/tenants")))["last_change"]
        return f"{seconds:.1f} s, {process.memory_info().rss / 2**20:.0f} MiB, after {changes:,} changes"


async def more_history(port, nodes, count):
    await drive(
        port, ((200, "POST", f"/v1/workloads/w{i % (10 * nodes)}/renew") for i in range(count))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000, 10_000])
    arguments = parser.parse_args()
    for nodes in arguments.nodes:
        with database(arguments.store) as db:
            with server(db, *FLAGS) as (port, process, _):
                figures = uvloop.run(measure(port, process, nodes))
            figures["restart"] = restart(db)
            if nodes == min(arguments.nodes):
                with server(db, *FLAGS) as (port, _, _):
                    uvloop.run(more_history(port, nodes, 250_000))
                figures["restart, with more history"] = restart(db)
        print(f"{nodes:,} nodes:", json.dumps(figures, indent=2), flush=True)


if __name__ == "__main__":
    main()
