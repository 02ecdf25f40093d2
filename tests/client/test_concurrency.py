"""Many calls, waits and streams at once on one client."""

import asyncio
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import psutil
import pytest
import trustme

from moorage import Node, Unavailable, Workload
from moorage.client import AsyncClient, Client, async_http, long_polls
from moorage.client.exchange import EventReader
from tests.services import ADMIN, eventually


@pytest.fixture
def few_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 256, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def queued(count):
    return [Workload(f"w{i}", cpu=1, wait=True) for i in range(count)]


async def first_change(client, after):
    async with aclosing(client.follow(after)) as changes:
        return await anext(changes)


@pytest.mark.parametrize("through", ["the leader", "a standby"])
def test_more_waits_and_streams_than_files_all_end(request, serve, few_files, through):
    if through == "a standby":
        server = serve(serve(request.getfixturevalue("postgres").new_database()).db)
    else:
        server = serve()

    async def use():
        async with asyncio.timeout(60), AsyncClient(server.url, ADMIN, retry_for=0) as client:
            await asyncio.gather(*map(client.place, queued(400)))
            last = await client.last_change()
            waits = asyncio.gather(*(client.wait(f"w{i}") for i in range(400)))
            streams = asyncio.gather(*(first_change(client, last) for _ in range(100)))
            await asyncio.sleep(0.2)
            late = await client.wait("w0", timeout=0.1)
            await client.put_node(Node("n", cpu=400, max_workloads=400, heartbeat=False))
            return late, await waits, await streams

    late, placed, changes = asyncio.run(use())
    assert late.state == "queued"
    assert {placement.node for placement in placed} == {"n"}
    assert {change.cause for change in changes} == {"joined"}


def test_more_waiting_threads_than_files_all_end(serve, few_files):
    client = serve().client(retry_for=0)

    def first(after):
        with closing(client.follow(after)) as changes:
            return next(changes)

    with ThreadPoolExecutor(320) as threads:
        list(threads.map(client.place, queued(300)))
        last = client.last_change()
        waits = [threads.submit(client.wait, f"w{i}", timeout=60) for i in range(300)]
        streams = [threads.submit(first, last) for _ in range(20)]
        eventually(lambda: all(call.running() for call in waits + streams))
        client.put_node(Node("n", cpu=300, max_workloads=300, heartbeat=False))
    assert {wait.result().node for wait in waits} == {"n"}
    assert {stream.result().cause for stream in streams} == {"joined"}


def test_the_time_until_a_calls_turn_is_no_part_of_its_timeout(serve):
    async def use(url):
        async with AsyncClient(url, ADMIN, timeout=1, retry_for=0) as client:
            turns = (await client._http.connections()).slots
            for _ in range(async_http.MOST_CALLS):
                await turns.acquire()
            asyncio.get_running_loop().call_later(2.1, turns.release)
            return await client.whoami()

    assert asyncio.run(use(serve().url)).role == "admin"


def test_queued_calls_do_not_each_wait_out_a_server_that_hangs(serve, monkeypatch):
    monkeypatch.setattr(async_http, "MOST_CALLS", 1)

    async def use(*others, timeout):
        tried = []
        mute = await asyncio.start_server(lambda _, writer: tried.append(writer), "127.0.0.1")
        urls = [f"http://127.0.0.1:{mute.sockets[0].getsockname()[1]}", *others]
        async with mute, AsyncClient(urls, ADMIN, timeout=timeout, retry_for=0) as client:
            calls = (client.whoami() for _ in range(50))
            results = await asyncio.gather(*calls, return_exceptions=True)
            for writer in tried:
                writer.close()
        return sum(isinstance(result, Unavailable) for result in results), len(tried)

    assert asyncio.run(use(serve().url, timeout=1)) == (0, 1)
    failed, tries = asyncio.run(use(timeout=0.1))
    assert (failed, tries <= 2) == (50, True)


def test_cancelled_calls_give_back_their_turns_and_connections(serve):
    async def use(url):
        async with asyncio.timeout(30), AsyncClient(url, ADMIN) as client:
            await client.place(queued(1)[0])
            calls = [client.whoami() for _ in range(300)] + [client.wait("w0") for _ in range(50)]
            tasks = [asyncio.create_task(call) for call in [*calls, first_change(client, None)]]
            await tasks[0]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert tasks[-1].cancelled()
            assert long_polls._calls == before
            return await client.whoami()

    before = dict(long_polls._calls)
    assert asyncio.run(use(serve().url)).role == "admin"


def test_one_async_client_serves_one_loop_after_another_and_several_at_once(serve):
    server, roles = serve(), []
    client = AsyncClient(server.url, ADMIN, retry_for=0)

    def use():
        roles.append(asyncio.run(client.whoami()).role)

    def connections():
        return sum(c.raddr[1:] == (server.port,) for c in psutil.Process().net_connections())

    before = connections()
    use()
    threads = [threading.Thread(target=use) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (roles, connections()) == (["admin"] * 4, before)
    asyncio.run(client.close())
    with pytest.raises(RuntimeError, match="closed"):
        use()


def whoami(kind, *arguments, **options):
    if kind is AsyncClient:
        return asyncio.run(AsyncClient(*arguments, **options).whoami())
    with Client(*arguments, **options) as client:
        return client.whoami()


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_the_ca_is_trusted_and_proxy_variables_are_ignored(kind, serve, tmp_path, monkeypatch):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    url = serve(ca=ca, tls_cert=pem, tls_key=pem).url
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{mute.getsockname()[1]}")
        assert whoami(kind, url, ADMIN, ca=ca, retry_for=0).role == "admin"
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            whoami(kind, url, ADMIN, retry_for=3_600)


def test_a_stream_may_be_cut_into_chunks_anywhere(serve):
    server = serve()
    server.admin.place(Workload("w", cpu=1, wait=True, metadata={"city": "Zürich"}))
    stream = server.http.get("/v1/events", params={"after": 0, "follow": False}).content
    reader = EventReader(0, None, follow=True)
    (change,) = (event.change() for byte in stream for event in reader.events(bytes([byte])))
    assert change.value.request.metadata == {"city": "Zürich"}
