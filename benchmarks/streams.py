"""The gateway's memory with many streams open, and a replacement of every worker under load.

python benchmarks/streams.py
"""

import asyncio
import os
import resource
import time
from contextlib import ExitStack

import harness
import proxying
import uvloop

from moorage import Node, Workload
from moorage.client import AsyncClient, Client

STREAMS = 2_000
WORKERS = 8


def open_streams():
    """Each stream lasts 10 s, so all are open at once."""
    port, *behind = proxying.free_ports(5)
    flags = [part for url in proxying.urls(behind) for part in ("--worker", url)]

    async def watch(gateway):
        load = asyncio.create_task(
            proxying.drive(port, proxying.chats(STREAMS, 2_000, stream=True), STREAMS)
        )
        memory = sockets = 0
        while not load.done():
            await asyncio.sleep(0.5)
            memory = max(memory, gateway.memory_info().rss)
            sockets = max(sockets, gateway.num_fds())
        await load
        assert sockets >= 2 * STREAMS
        print(f"{STREAMS:,} open streams: {memory / 2**20:.0f} MiB")

    with proxying.workers(behind, 0.1), proxying.moorage(port, "prefix-aware", *flags) as gateway:
        uvloop.run(watch(gateway))


def replacement():
    """A worker's process is killed as soon as nothing but its own booking blocks its drain."""
    with ExitStack() as stack:
        db = stack.enter_context(harness.database("sqlite"))
        url = proxying.urls([stack.enter_context(harness.server(db))[0]])[0]
        admin = stack.enter_context(Client(url, token=harness.TOKEN))
        ports = proxying.free_ports(2 * WORKERS)
        processes = [stack.enter_context(proxying.workers([port], 0.01)) for port in ports]
        workloads = [  # each on a node of its own name
            Workload(f"w{i}", cpu=1, service="chat", port=port, node=f"w{i}")
            for i, port in enumerate(ports)
        ]
        for each in workloads:
            admin.put_node(Node(each.name, cpu=1, address="127.0.0.1", heartbeat=False))
        for each in workloads[:WORKERS]:
            admin.confirm(admin.place(each).workload)
        env = os.environ | {"MOORAGE_URL": url, "MOORAGE_TOKEN": harness.TOKEN}
        gateways = proxying.free_ports(2)
        for port in gateways:
            stack.enter_context(
                proxying.moorage(port, "prefix-aware", "--service", "chat", env=env)
            )
        uvloop.run(_replace_under_load(url, gateways, workloads, processes))


async def _replace_under_load(url, gateways, workloads, processes):
    chats, sent, is_done = proxying.chats(500, 2_000, stream=True), 0, False

    def requests():
        nonlocal sent
        while not is_done:
            sent += 1
            yield chats[sent % len(chats)]

    load = asyncio.gather(*(proxying.drive(port, requests(), 50) for port in gateways))
    waits = []
    async with AsyncClient(url, token=harness.TOKEN) as admin:
        for old, new, process in zip(workloads, workloads[WORKERS:], processes, strict=False):
            await asyncio.sleep(1.5)
            await admin.confirm((await admin.place(new)).workload)
            started = time.monotonic()
            await admin.drain(old.name)
            while any(b.source != "books" for b in (await admin.drain_status(old.name)).blockers):
                await asyncio.sleep(0.02)
            process.kill()
            await admin.release(old.name)
            assert (await admin.drain_status(old.name)).state == "drained"
            waits.append(time.monotonic() - started)
    is_done = True
    await load  # which raises at any reply that is not a whole 200
    print(f"{WORKERS} workers replaced under {sent:,} streams of 1 s: none failed")
    print(f"the longest drain took {max(waits):.1f} s")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    open_streams()
    replacement()
