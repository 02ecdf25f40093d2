"""Seconds from the loss of a leader until a standby acknowledges a placement.

python benchmarks/failover.py [--workloads 100000]
"""

import argparse
import asyncio
import signal
import time

import uvloop
from harness import Connection, database, drive, server


async def fill(port, workloads):
    node = {"cpu": 64, "heartbeat": False}
    await drive(port, ((201, "PUT", f"/v1/nodes/n{i}", node) for i in range(workloads // 10 + 1)))
    await drive(port, ((201, "PUT", f"/v1/workloads/w{i}", {"cpu": 1}) for i in range(workloads)))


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
    parser.add_argument("--workloads", type=int, default=100_000)
    workloads = parser.parse_args().workloads
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        with (
            database("postgres") as db,
            server(db) as (first, leader, _),
            server(db) as (second, *_),
        ):
            uvloop.run(fill(first, workloads))
            leader.send_signal(fault)
            try:
                print(
                    f"{fault.name}, {workloads:,} workloads: {uvloop.run(until_placed(second)):.1f} s"
                )
            finally:
                leader.kill()


if __name__ == "__main__":
    main()
