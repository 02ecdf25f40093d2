"""WebSockets through a real gateway, between a real client and a real server."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.gateway.rig import read_until, reply, request

UPGRADE = "connection: Upgrade\r\nupgrade: websocket\r\n"
SWITCHED = f"HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n".encode()


async def echo(asked):
    socket = web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(asked)
    await socket.send_str("hello")
    await asyncio.sleep(0.5)  # so that the gateway has to stop reading from its client
    async for message in socket:
        await socket.send_bytes(message.data)
    return socket


def test_it_is_routed_by_its_model_and_is_in_flight_until_it_closes(workers, gateway, file):
    async def talk():
        (app := web.Application()).router.add_get("/v1/realtime", echo)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        listed = [
            {"url": workers(1)[0].url, "models": "other"},
            {"url": f"http://127.0.0.1:{runner.addresses[0][1]}", "models": "m"},
        ]
        flags = "--workers-file", file("w.json", json.dumps(listed)), "--stream-timeout", "0.25s"
        started, large = await asyncio.to_thread(gateway, [], *flags), bytes(range(256)) * 2**16
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(f"{started.url}/v1/realtime?model=m", max_msg_size=0) as socket,
        ):
            assert await socket.receive_str() == "hello"
            await socket.send_bytes(large)
            assert await socket.receive_bytes() == large
            await asyncio.sleep(1)
            assert sum(started.metric("in_flight")) == 1
            await socket.send_bytes(b"still here")
            assert await socket.receive_bytes() == b"still here"
        assert socket.close_code == 1000
        await runner.cleanup()

    asyncio.run(talk())


def test_a_worker_that_declines_leaves_the_connection_as_it_was(workers, gateway):
    (worker,) = workers(1)
    worker.says(reply(b"no", 404))
    client = gateway([worker]).send(request(lines=UPGRADE))
    assert read_until(client, b"no").startswith(b"HTTP/1.1 404")
    client.sendall(request(target="/next"))
    read_until(client, b"no")
    assert [seen.headers.get("upgrade") for seen in worker.seen] == ["websocket", None]


@pytest.mark.parametrize(("lines", "status"), [("", b"502"), (UPGRADE, b"101")])
def test_a_worker_may_switch_only_if_it_is_asked_to(workers, gateway, lines, status):
    (worker,) = workers(1)
    worker.says(SWITCHED + b"frame", close=True)
    client = gateway([worker]).send(request(lines=lines))
    assert read_until(client, b"frame" if lines else b"\r\n")[9:12] == status
