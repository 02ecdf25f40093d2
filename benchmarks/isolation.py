"""What one tenant's flood costs a quiet one, and what idle event readers cost a write.

python benchmarks/isolation.py

The fleet has 5,000 nodes with 20,000 workloads. Fifty more nodes send a heartbeat each second, and would
be unresponsive after three. The flood is 64 connections that never pause, and ignore `Retry-After`.
"""

import asyncio
import json
import multiprocessing
import resource
import tempfile
import time
from contextlib import ExitStack
from itertools import count, cycle
from statistics import median

import uvloop
from harness import Connection, cpu_seconds, database, drive, fetch, server

SECONDS, BEATING = 12, 50
SMALL = {"cpu": "10m"}
MANY = {"workloads": [SMALL | {"name": f"f{i}"} for i in range(1_000)]}
FLOODS = {
    "explain": [("POST", "/v1/explain", SMALL | {"name": "w"})],
    "rank": [("POST", "/v1/rank", SMALL | {"name": "w"})],
    "a gang of 1,000": [("POST", "/v1/peek-gang", {"name": "g", "members": MANY["workloads"]})],
    "1,000 placed and released": [
        ("POST", "/v1/bulk/place", MANY),
        ("POST", "/v1/bulk/release", {"workloads": [{"name": f"f{i}"} for i in range(1_000)]}),
    ],
    "a listing": [("GET", "/v1/workloads?state=queued", None)],
    "usage": [("GET", "/v1/usage", None)],
}


async def connected(port, token):
    connection = await Connection.open(port)
    connection.token = token or connection.token
    return connection


async def prepare(port):
    node = {"cpu": 64, "heartbeat": False}
    await drive(port, ((201, "PUT", f"/v1/nodes/n{i}", node) for i in range(5_000)))
    batches = ([{"name": f"w{n}-{i}", "cpu": 1} for i in range(1_000)] for n in range(20))
    await drive(port, ((200, "POST", "/v1/bulk/place", {"workloads": own}) for own in batches), 1)
    with await Connection.open(port) as admin:
        answers = [
            await admin.call("POST", "/v1/tokens", {"role": "tenant", "tenant": tenant})
            for tenant in ("quiet", "flood")
        ]
    return [json.loads(body)["secret"] for _, body in answers]


async def timed(connection, *call):
    began = time.perf_counter()
    status, body = await connection.call(*call)
    assert status < 300, body
    return 1e3 * (time.perf_counter() - began)


async def beat(port):
    await drive(port, ((201, "PUT", f"/v1/nodes/b{i}", {}) for i in range(BEATING)))
    while True:
        await drive(
            port, ((200, "POST", f"/v1/nodes/b{i}/heartbeat", {}) for i in range(BEATING)), 5
        )
        await asyncio.sleep(1)


def flood(port, token, calls):
    async def one():
        with await connected(port, token) as connection:
            for method, path, text in cycle([(m, p, b and json.dumps(b)) for m, p, b in calls]):
                await connection.call(method, path, text)

    async def run():
        await asyncio.gather(*(one() for _ in range(64)))

    uvloop.run(run())


async def quiet_p99(port, token, names):
    with await connected(port, token) as connection:
        end, times = time.monotonic() + SECONDS, []
        while time.monotonic() < end:
            times.append(await timed(connection, "PUT", f"/v1/workloads/q{next(names)}", SMALL))
            await asyncio.sleep(0.02)
    return sorted(times)[int(0.99 * len(times))]


async def floods(port, quiet, flooding):
    names, beating = count(), asyncio.create_task(beat(port))
    idle = await quiet_p99(port, quiet, names)
    print(f"idle p99: {idle:.1f} ms\n| flood | longest call alone, ms | quiet p99 | allowed |")
    for name, calls in FLOODS.items():
        with await connected(port, flooding) as connection:
            longest = max([await timed(connection, *call) for call in 5 * calls])
        process = multiprocessing.get_context("spawn").Process(
            target=flood, args=(port, flooding, calls)
        )
        process.start()
        await asyncio.sleep(1)
        p99 = await quiet_p99(port, quiet, names)
        process.kill()
        print(f"| {name} | {longest:.0f} | {p99:.0f} | {5 * idle + longest:.0f} |", flush=True)
        while b"moorage_open_calls 0.0" not in await fetch(port, "/metrics"):
            await asyncio.sleep(0.2)
    beating.cancel()


async def missed_beats(port, after):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with await Connection.open(port) as admin:
        writer.write(stream_request(admin.token, f"after={after}&follow=false"))
    events = await reader.read()
    writer.close()
    assert b'"kind":"node"' in events
    return events.count(b'"status":"unresponsive"')


def stream_request(token, query=""):
    head = f"GET /v1/events?{query} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\n"
    return f"{head}connection: close\r\n\r\n".encode()


async def readers(port, process, writing, reading):
    async def cost(name):
        with await connected(port, writing) as connection:
            before = cpu_seconds(process)
            times = [
                await timed(connection, "PUT", f"/v1/workloads/{name}-{i}", SMALL)
                for i in range(3_000)
            ]
            return median(times), 1e3 * (cpu_seconds(process) - before) / len(times)

    alone = await cost("alone")
    with ExitStack() as stack:
        for _ in range(1_000):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            writer.write(stream_request(reading))
            assert b" 200 " in await reader.readline()
        beside = await cost("beside")
    for what, a, b in zip(("takes", "costs the server"), alone, beside, strict=True):
        print(f"a write {what} {a:.2f} ms, and beside 1,000 readers {b:.2f} ms: {b / a:.2f}")


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4_096, 4_096))
    with database("postgres") as db, tempfile.NamedTemporaryFile("w", suffix=".yaml") as settings:
        print("{heartbeat_interval: 1s, events_kept: 2000000}", file=settings, flush=True)
        with server(db, "--settings", settings.name) as (port, process, _):
            quiet, flooding = uvloop.run(prepare(port))
            uvloop.run(readers(port, process, quiet, flooding))
            uvloop.run(floods(port, quiet, flooding))
            print(f"nodes taken for silent: {uvloop.run(missed_beats(port, 0))}")


if __name__ == "__main__":
    main()
