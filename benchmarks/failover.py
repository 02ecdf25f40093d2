"""Seconds from the loss of a leader until a standby acknowledges a placement.

python benchmarks/failover.py [--workloads 1000000]
"""

import argparse
import asyncio
import json
import signal
import time
from itertools import count, takewhile

import uvloop
from harness import Connection, database, drive, fetch, server


def in_bulk(first):
    workloads = [{"name": f"w{i}", "cpu": 1} for i in range(first, first + 1_000)]
    return 200, "POST", "/v1/bulk/place", {"workloads": workloads}


async def fill(port, workloads):
    node = {"cpu": 128, "heartbeat": False}
    await drive(port, ((201, "PUT", f"/v1/nodes/n{i}", node) for i in range(workloads // 100 + 1)))
    await drive(port, map(in_bulk, range(0, workloads, 1_000)), clients=2)


async def acknowledged(port, seconds):
    """Single placements, up to the moment of the fault."""
    end = time.monotonic() + seconds
    names = takewhile(lambda _: time.monotonic() < end, count())
    return len(
        await drive(port, ((201, "PUT", f"/v1/workloads/x{i}", {}, f"k{i}") for i in names), 4)
    )


async def until_placed(port):
    started = time.monotonic()
    with await Connection.open(port) as connection:
        async with asyncio.timeout(60):
            while (await connection.call("PUT", "/v1/workloads/after", {"cpu": 1}))[0] == 503:
                await asyncio.sleep(0.05)
        assert (await connection.call("GET", "/v1/workloads/after"))[0] == 200
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", type=int, default=1_000_000)
    parser.add_argument("--signals", nargs="+", default=["SIGKILL", "SIGSTOP"])
    given = parser.parse_args()
    workloads = given.workloads
    for fault in (signal.Signals[name] for name in given.signals):
        with (
            database("postgres") as db,
            server(db, "--strategy", "least-loaded") as (first, leader, _),
            server(db, "--strategy", "least-loaded") as (second, *_),
        ):
            uvloop.run(fill(first, workloads))
            while b"moorage_standby 1.0" not in uvloop.run(fetch(second, "/metrics")):
                time.sleep(1)
            expected = workloads + uvloop.run(acknowledged(first, 10)) + 1
            leader.send_signal(fault)
            try:
                seconds = uvloop.run(until_placed(second))
                summary = json.loads(uvloop.run(fetch(second, "/v1/summary")))
                lost = expected - summary["workloads"]["reserved"]
                print(f"{fault.name}, {workloads:,} workloads: {seconds:.2f} s, and {lost} lost")
            finally:
                leader.kill()


if __name__ == "__main__":
    main()
