"""What passes through, and what a client's or a worker's odd HTTP gets."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway import rig
from tests.gateway.rig import CHAT, END, STREAM, chunk, read_all, read_until, reply, request
from tests.services import eventually

CLOSE = "connection: close\r\n"


@pytest.fixture
def one(workers, gateway):
    (worker,) = workers(1)
    limits = "--max-body", "1Mi", "--max-header", "4Ki", "--client-timeout", "0.5s"
    return worker, gateway([worker], "--policy", "prefix-aware", *limits)


def test_bodies_statuses_and_end_to_end_headers_pass_unchanged(one):
    worker, gateway = one
    lines = b"set-cookie: a\r\nset-cookie: b\r\nconnection: x-hop\r\nx-hop: 1\r\nkeep-alive: timeout=5\r\n"
    worker.says(reply(b"\xff\x00tea", 418, lines))
    headers = {"x-new": "1", "authorization": "Bearer k", "connection": "x-mine", "x-mine": "1"}
    odd = (
        b'{"model":7,"messages":{"a":1}}',
        b'{"prompt":"\\ud800"}',
        b"[" * 99_999,
        b"\xff not JSON",
        b"",
    )
    for body in (b'{ "unheard_of" :1.10, "messages":[{"content":"\\u00e9"}] }', *odd):
        answer = gateway.http.post(f"{CHAT}?a=%2F", content=body, headers=headers)
        assert (answer.status_code, answer.content) == (418, b"\xff\x00tea")
        assert (worker.seen[-1].target, worker.seen[-1].body) == (f"{CHAT}?a=%2F", body)
    assert answer.headers.multi_items() == [
        ("set-cookie", "a"),
        ("set-cookie", "b"),
        ("content-length", "5"),
        ("x-moorage-worker", worker.url),
    ]
    got = worker.seen[-1].headers
    assert (got["x-new"], got["authorization"], got["x-forwarded-for"]) == (
        "1",
        "Bearer k",
        "127.0.0.1",
    )
    assert not {"x-mine", "connection"} & got.keys()
    assert len({each.port for each in worker.seen}) == 1


def test_each_chunk_goes_out_as_it_arrives(one):
    worker, gateway = one
    worker.holds(STREAM + chunk(b"first"), chunk(b"last") + b"0\r\nx-sum: 9\r\n\r\n")
    client = gateway.send(request())
    read_until(client, b"first")
    worker.go_on.set()
    assert read_until(client, b"\r\n\r\n") == chunk(b"last") + b"0\r\nx-sum: 9\r\n\r\n"


def test_replies_without_a_body_or_a_length(one):
    worker, gateway = one
    for method, sent, close, status, body in (
        ("HEAD", reply(b"12345")[:-5], False, 200, b""),
        ("HEAD", reply(b"wrong"), False, 200, b""),
        ("HEAD", STREAM, False, 200, b""),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n", False, 204, b""),
        ("GET", b"HTTP/1.1 304 Same\r\ncontent-length: 9\r\n\r\n", False, 304, b""),
        ("GET", b"HTTP/1.1 100 Continue\r\n\r\n" + reply(), False, 200, b"ok"),
        ("GET", b"HTTP/1.0 200 OK\r\n\r\nuntil closed", True, 200, b"until closed"),
        ("GET", reply() + reply(b"surplus"), False, 200, b"ok"),
        ("GET", reply(b"next"), False, 200, b"next"),
    ):
        worker.says(sent, close)
        answer = gateway.http.request(method, "/")
        assert (answer.status_code, answer.content) == (status, body), sent
    assert gateway.metric("connections") == [1]
    assert not any(gateway.metric("errors_total"))


def test_an_old_client_gets_no_chunks_and_can_tell_a_break(one):
    worker, gateway = one
    worker.says(STREAM + chunk(b"ab") + END)
    assert read_all(gateway.send(b"GET / HTTP/1.0\r\n\r\n")).endswith(b"close\r\n\r\nab")
    worker.says(STREAM + chunk(b"ab"), close=True)
    with pytest.raises(ConnectionResetError):
        read_all(gateway.send(b"GET / HTTP/1.0\r\n\r\n"))


def test_pipelined_requests_are_answered_in_order_up_to_a_bad_one(one):
    worker, gateway = one
    worker.act = lambda sock, seen: sock.sendall(reply(b"<%b>" % seen.target.encode()))
    many = b"".join(request("POST", f"/{i}", body=b"x" * 999) for i in range(300))
    answers = read_all(gateway.send(many + request(target="/-/healthz") + b"nonsense\r\n\r\n"))
    *good, own, bad = answers.split(b"HTTP/1.1 ")[1:303]
    assert [each.rpartition(b"\n")[2] for each in good] == [b"</%d>" % i for i in range(300)]
    assert (own[:3], bad[:3]) == (b"200", b"400")


def test_expect_continue_is_answered_here_and_in_its_turn(one):
    worker, gateway = one
    worker.holds()
    head = request("POST", lines="expect: 100-continue\r\ncontent-length: 2\r\n")
    client = gateway.send(request() + head)
    assert not rig.has_data(client)
    worker.go_on.set()
    assert read_until(client, b"100 Continue\r\n\r\n").startswith(b"HTTP/1.1 200")
    client.sendall(b"hi")
    read_until(client, b"ok")
    assert (worker.seen[1].body, "expect" in worker.seen[1].headers) == (b"hi", False)
    assert read_all(gateway.send(head.replace(b": 2", b": 9999999"))).startswith(b"HTTP/1.1 413")


def test_limits_get_a_4xx_and_harm_no_other_request(one):
    worker, gateway = one
    worker.holds(STREAM, END)
    bystander = gateway.send(request(lines=CLOSE))
    for data, status in (
        (request("POST", body=b"x" * 2**23), 413),
        (request(lines=f"x: {'y' * 5_000}\r\n"), 431),
        (request("POST", lines="transfer-encoding: chunked\r\n", body=END), 400),
        (b"GET / HT", 408),
        (request("POST", body=b"abc")[:-1], 408),
        (b"", 408),
    ):
        head, _, body = read_all(gateway.send(data)).partition(b"\r\n\r\n")
        assert int(head[9:12]) == status
        assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
    dripping = gateway.send(b"GET /")
    while not rig.has_data(dripping):
        dripping.sendall(b"a")
    assert read_all(dripping).startswith(b"HTTP/1.1 408")
    worker.go_on.set()
    assert (read_all(bystander).endswith(END), len(worker.seen)) == (True, 1)


def test_no_client_chooses_the_upstream_address(workers, gateway):
    ours, other = workers(2)
    started = gateway([ours])
    read_until(started.send(request(target=f"{other.url}/x?y")), b"ok")
    assert started.http.get("/", headers={"host": other.url[7:]}).is_success
    assert started.http.get("/", headers={"x-moorage-worker": other.url}).status_code == 404
    assert ([each.target for each in ours.seen], other.seen) == (["/x?y", "/"], [])


def test_a_slow_client_slows_its_worker(one):
    worker, gateway = one
    sent, block = [], chunk(b"x" * 2**20)

    def flood(sock, _):
        sock.sendall(STREAM)
        sent.extend(sock.sendall(block) for _ in range(100))
        sock.sendall(END)

    worker.act = flood
    client = gateway.send(request(lines=CLOSE))
    time.sleep(0.7)
    assert len(sent) < 50
    data = read_all(client)
    assert (data.endswith(END), data.partition(b"\r\n\r\n")[2].count(b"x")) == (True, 100 * 2**20)
    worker.says(reply())
    assert gateway.http.get("/").text == "ok"


def test_a_client_that_never_reads_is_cut_off_and_the_worker_is_not_blamed(workers, gateway):
    (worker,) = workers(1)
    worker.says(STREAM + chunk(b"x" * 2**26))
    started = gateway([worker], "--stream-timeout", "0.5s")
    started.send(request())
    eventually(lambda: worker.seen and started.metric("in_flight") == [0])
    assert started.metric("up") == [1]


def test_connections_past_the_limit_get_503(workers, gateway):
    started = gateway(workers(1), "--max-connections", "2")
    first, second = (started.send(request()) for _ in "12")
    read_until(first, b"ok"), read_until(second, b"ok")
    with started.send(request()) as third:
        assert read_all(third).startswith(b"HTTP/1.1 503")
    first.shutdown(socket.SHUT_RDWR), second.shutdown(socket.SHUT_RDWR)
    eventually(lambda: started.http.get("/").is_success)


def test_large_bodies_wait_for_memory_and_small_ones_do_not(workers, gateway):
    (worker,), body = workers(1), b"x" * 3 * 2**20
    started = gateway([worker], "--max-buffered", "4Mi")
    worker.holds()
    with ThreadPoolExecutor(7) as threads:
        answers = [threads.submit(started.http.post, "/", content=body) for _ in range(6)]
        eventually(lambda: worker.seen and started.metric("buffered_bytes")[0] > 4 * 2**20)
        answers.append(threads.submit(started.http.post, "/small", content="x"))
        eventually(lambda: any(seen.target == "/small" for seen in worker.seen))
        assert started.metric("buffered_bytes")[0] < (4 + 3 + 6 / 4) * 2**20
        worker.go_on.set()
    assert [answer.result().status_code for answer in answers] == [200] * 7
    assert [seen.body for seen in worker.seen].count(body) == 6


def test_a_body_that_waits_too_long_for_memory_is_refused(workers, gateway):
    (worker,), sent = workers(1), request("POST", body=b"x" * 100_000)
    started = gateway([worker], "--max-buffered", "64Ki", "--queue-timeout", "0.5s")
    worker.holds()
    first = started.send(sent)
    eventually(lambda: worker.seen)
    assert read_all(started.send(sent[:-10])).startswith(b"HTTP/1.1 503")
    worker.go_on.set()
    read_until(first, b"ok")
