"""One caller must not take the server from the others."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from moorage import Node, Unavailable, Workload
from moorage.model.access import Token
from moorage.server.http import connections, limits
from moorage.server.http.limits import Limits, TooManyCalls
from moorage.server.leadership.feed import EventFeed, TenantKey
from moorage.store.base import StoredEvent
from tests.services import eventually


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def open(server, data=b""):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
            sock.sendall(data)
            return sock

        yield open


def stream_of(secret):
    return (
        b"GET /v1/events HTTP/1.1\r\nhost: x\r\nauthorization: Bearer %b\r\n\r\n" % secret.encode()
    )


def secret_of(server, tenant):
    return server.admin.create_token("tenant", tenant=tenant).secret


def status(sock):
    return int(sock.recv(12)[9:])


def test_a_tenant_past_its_streams_is_refused_and_can_still_release(serve, connect):
    server = serve(tenant_calls=3)
    server.admin.put_node(Node("n", cpu=4, heartbeat=False))
    secret = secret_of(server, "acme")
    acme = server.client(secret, retry_for=0)
    acme.place(Workload("w", cpu=1))
    streams = [connect(server, stream_of(secret)) for _ in range(3)]
    assert [status(each) for each in streams] == [200] * 3
    refusal = server.http.get("/v1/summary", headers={"authorization": f"Bearer {secret}"})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    with pytest.raises(Unavailable, match="3 calls and streams open; nothing was changed"):
        acme.summary()
    assert acme.release("w").state == "ended"
    assert server.client_of("tenant", tenant="other").place(Workload("w", cpu=1)).node == "n"

    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(server.client(secret).place, Workload("later", cpu=1))
        time.sleep(0.3)
        streams.pop().close()
        assert patient.result().node == "n"
    assert time.monotonic() - began >= 1, "a client waits for as long as it is told to"


def test_at_the_limit_of_connections_an_administrator_and_a_heartbeat_get_through(serve, connect):
    server = serve(max_connections=30)
    secret = secret_of(server, "acme")
    node = server.client(secret).put_node(Node("own", cpu=4))
    statuses = [status(connect(server, stream_of(secret))) for _ in range(35)]
    assert statuses == [200] * 27 + [503] * 8
    silent = [connect(server, b"GET / HT") for _ in range(100)]
    assert server.client(retry_for=0).summary().nodes["ready"] == 1
    assert server.client(secret, retry_for=0).heartbeat(node.name) is not None
    assert status(silent[0]) == 503
    assert "moorage_connections 30.0" in server.http.get("/metrics").text


def test_a_head_that_is_slow_or_endless_is_cut_off(serve, connect):
    server = serve()
    slow, silent = connect(server, b"GET /healthz HTTP/1.1\r\n"), connect(server)
    endless = connect(server, b"GET /healthz HTTP/1.1\r\nx: " + b"y" * connections.MAX_HEAD)
    assert status(endless) == 431
    for _ in range(connections.HEAD_SECONDS - 1):
        time.sleep(1)
        slow.sendall(b"x: y\r\n")
    assert status(slow) == 408
    assert silent.recv(1) == b""


def token(tenant):
    return Token(id=tenant, name=tenant, role="tenant", tenant=tenant)


async def call(limited, log, tenant, seconds, commit=0.0, is_essential=False):
    """It is charged `seconds`, and then waits for its commit."""
    await (ticket := limited.ticket(token(tenant), is_essential=is_essential)).check()
    with ticket:
        await ticket.begin()
        ticket.charge(seconds)
        log.append(tenant)
        await asyncio.sleep(commit)
        log.append(f"{tenant} done")


def test_a_busy_tenant_waits_while_a_quiet_ones_call_is_under_way():
    async def run():
        limited, log = Limits(1_000, 1_000, 0.001, lambda: False), []
        flood = [asyncio.create_task(call(limited, log, "busy", 0.05)) for _ in range(20)]
        while log.count("busy") < 5:
            await asyncio.sleep(0)
        await call(limited, log, "quiet", 0.001, commit=0.05)
        await asyncio.gather(*flood)
        assert (limited.total_open, limited.under_way, limited.open) == (0, 0, {})
        return log

    log = asyncio.run(run())
    assert log[log.index("quiet") : log.index("quiet done")].count("busy") <= 1
    assert log.count("busy") == 20, "alone, it has the whole server"


def test_busy_tenants_share_by_time_and_not_by_calls():
    async def run():
        limited, log = Limits(1_000, 1_000, 0.001, lambda: False), []
        costs = [("costly", 0.1)] * 20 + [("cheap", 0.025)] * 80
        await asyncio.gather(*(call(limited, log, *each) for each in costs))
        return [entry for entry in log if "done" not in entry]

    assert 9 <= asyncio.run(run())[:50].count("costly") <= 11


def test_a_busy_tenant_gets_its_share_however_many_others_call():
    async def run():
        limited, log = Limits(1_000, 1_000, 0.5, lambda: False), []
        other = asyncio.create_task(call(limited, log, "other", 0, commit=60))
        await asyncio.gather(*(call(limited, log, "busy", 0.03) for _ in range(5)))
        other.cancel()
        return log

    assert asyncio.run(asyncio.wait_for(run(), 20)).count("busy done") == 5


def test_a_line_that_is_too_long_is_refused_but_a_release_is_not(monkeypatch):
    monkeypatch.setattr(limits, "MOST_WAIT_SECONDS", 0.05)

    async def run():
        limited, log = Limits(1_000, 1_000, 0.001, lambda: False), []
        calls = [call(limited, log, "busy", 0.1, is_essential=n > 19) for n in range(30)]
        return await asyncio.gather(*calls, return_exceptions=True)

    refused = [isinstance(result, TooManyCalls) for result in asyncio.run(run())]
    assert refused == [False] * 6 + [True] * 14 + [False] * 10


@pytest.mark.parametrize("is_essential", [False, True])
def test_a_tenant_far_past_its_calls_is_still_served_and_so_are_others(is_essential):
    async def run():
        limited, log = Limits(40, 10, 0.25, lambda: False), []

        async def insist():
            while True:
                with suppress(TooManyCalls):
                    await call(limited, log, "many", 0, 0.005, is_essential)
                await asyncio.sleep(0)

        flood = [asyncio.create_task(insist()) for _ in range(38)]
        while log.count("many done") < 200:
            await call(limited, log, "other", 0, 0.005)
        for task in flood:
            assert task.cancel()

    asyncio.run(asyncio.wait_for(run(), 20))


def test_connections_that_never_read_make_way_for_a_new_one(serve, connect):
    server = serve(max_connections=10)
    for _ in range(10):
        connect(server, b"GET /openapi.json HTTP/1.1\r\nhost: x\r\n\r\n" * 500)
    time.sleep(1)
    assert server.client().summary() is not None


def test_a_commit_wakes_only_the_readers_that_it_concerns():
    async def run():
        feed = EventFeed([], 0, kept=2)
        reader = asyncio.create_task(feed.wait(TenantKey("idle"), 60))
        for number in range(1, 10):
            await asyncio.sleep(0)
            assert not reader.done()
            feed.publish([StoredEvent(number, "busy", "")], [TenantKey("busy")])
        feed.publish([own := StoredEvent(10, "idle", "")], [TenantKey("idle")])
        assert feed.after(await reader, 10) == [own]

    asyncio.run(run())


def test_an_idle_reader_outlasts_more_events_than_are_kept(serve):
    server = serve(events_kept=5)
    server.admin.put_node(Node("n", cpu=100, heartbeat=False))
    acme = server.client_of("tenant", tenant="acme")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(next, changes := acme.follow())
        eventually(lambda: "moorage_open_calls 1.0" in server.http.get("/metrics").text)
        for number in range(20):
            server.admin.place(Workload(f"w{number}", cpu=1))
        acme.place(Workload("own", cpu=1))
        assert first.result(10).value.workload == "own"
    changes.close()
