import asyncio
import socket

import pytest
import uvloop

from moorage import Fleet, InvalidInput, Node, Unavailable, Unplaceable, Workload
from moorage.client import AsyncClient, Client, saved_tokens
from moorage.client.exchange import EventReader
from moorage.formats import wire
from moorage.server.routes import ROUTES
from tests.services import ADMIN, free_port


def verbs(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


def test_every_verb_of_the_library_has_a_route_and_is_on_both_clients():
    assert verbs(Client) == verbs(AsyncClient) >= verbs(Fleet) - {"tick", "forgive_silence"}
    routes = {route.function.__name__ for route in ROUTES}
    assert verbs(Client) - routes == {"wait", "follow", "last_change", "close"}


def test_the_async_client_places_follows_and_raises(serve):
    async def use(url):
        async with AsyncClient(url, ADMIN) as client:
            await client.put_node(Node("n", cpu=8, heartbeat=False))
            tries = (client.place(Workload(f"w{i}", cpu=1)) for i in range(10))
            results = await asyncio.gather(*tries, return_exceptions=True)
            events = client.follow(after=1)
            followed = [(await anext(events)).value for _ in range(8)]
            await events.aclose()
            return results, followed, await client.placements()

    results, followed, listed = asyncio.run(use(serve().url))
    assert sum(isinstance(each, Unplaceable) for each in results) == 2
    assert followed == listed


def test_a_list_longer_than_a_page_comes_whole(serve):
    admin = serve().admin
    admin.put_node(Node("n", heartbeat=False))
    assert admin.place_all(Workload(f"w{i}") for i in range(600)) == admin.placements()


def test_servers_that_are_gone_or_hang_are_passed_over(serve):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        bad = [f"http://127.0.0.1:{port}" for port in (free_port(), mute.getsockname()[1])]
        with Client([*bad, serve().url], ADMIN, timeout=1) as client:
            assert client.put_tenant("acme").name == "acme"
        with Client(bad, ADMIN, timeout=0.1, retry_for=0.3) as client, pytest.raises(Unavailable):
            client.whoami()


def test_a_connection_that_closes_as_it_opens_is_tried_again(serve):
    async def use(url):
        rude = await asyncio.start_server(lambda _, writer: writer.transport.abort(), "127.0.0.1")
        first = f"http://127.0.0.1:{rude.sockets[0].getsockname()[1]}"
        async with rude, AsyncClient([first, url], ADMIN) as client:
            return await client.whoami()

    assert uvloop.run(use(serve().url)).role == "admin"


@pytest.mark.parametrize("verb", ["placement", "release", "release_gang"])
def test_a_success_from_something_that_is_not_moorage_is_unavailable(verb):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\n<html>")
        writer.close()

    async def use():
        other = await asyncio.start_server(answer, "127.0.0.1")
        url = f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}"
        async with other, AsyncClient(url, ADMIN) as client:
            await getattr(client, verb)("w")

    with pytest.raises(Unavailable, match="not a Moorage server's"):
        asyncio.run(use())


def test_what_a_newer_server_adds_is_passed_over(serve):
    server = serve()
    node = server.admin.put_node(Node("n", cpu=1, heartbeat=False)).node
    text = server.http.get("/v1/events?after=0&follow=false").text

    def read(text):
        return [
            event.change() for event in EventReader(0, None, follow=False).events(text.encode())
        ]

    newer = text.replace('"node":{', '"rack":1,"node":{"numa":2,')
    assert (newer != text, read(newer)[0].value.node) == (True, node)
    assert read(text.replace('"kind":"node"', '"kind":"volume"')) == []


def test_soft_rules_outlive_a_restart_and_a_client_that_lacks_them_lists_the_rest(
    serve, db, monkeypatch
):
    server = serve(db)
    for name in "ab":
        server.admin.put_node(Node(name, heartbeat=False))
    rules = {"soft_affinity": "app=db", "soft_anti_affinity": {"weight": 9}, "soft_spread": {}}
    plain = Workload("web", labels={"app": "web"})
    soft = Workload(**plain.to_dict(), **rules)
    assert server.admin.place(soft).node == "a"
    server.kill()
    server.launch()
    assert [placement.request for placement in server.ready().admin.placements()] == [soft]
    assert server.admin.peek(plain.named("next")).node == "b"

    known_before = dict.fromkeys(wire.FIELDS[Workload].keys() - rules.keys())
    monkeypatch.setitem(wire.FIELDS, Workload, known_before)
    assert [placement.request for placement in server.admin.placements()] == [plain]


def test_awkward_names_stay_names(serve):
    admin = serve().admin
    admin.put_node(Node("n", heartbeat=False))
    for name in ("a b", "50%", "a?b=c#d", "é漢", "a%2Fb", "..."):
        assert admin.place(Workload(name, tenant="a&b")) == admin.placement(name, tenant="a&b")
    for name in ("..", "a/b"):
        with pytest.raises(InvalidInput):
            admin.undrain("n", owner=name)


def test_a_saved_token_is_never_offered_to_another_machine():
    saved_tokens.save("http://127.0.0.1:7447", "secret", store="db", required=True)
    assert [
        saved_tokens.find(f"http://{host}:7447") for host in ("localhost", "other.example")
    ] == ["secret", None]


def test_both_clients_change_single_fields_of_a_node(serve):
    server = serve()
    server.admin.put_node(Node("a", cpu=8, labels={"zone": "x", "old": "1"}, heartbeat=False))
    server.admin.update_node("a", gpu=7)
    after = asyncio.run(AsyncClient(server.url, ADMIN).update_node("a", labels={"old": None}))
    assert (after.node, after.heartbeat) == (Node("a", cpu=8, gpu=7, labels={"zone": "x"}), False)
