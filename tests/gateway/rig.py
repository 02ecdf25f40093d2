"""A real gateway process, and workers that can be told to misbehave. h11 is the second opinion."""

import json
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import h11
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.services import Process, eventually, free_port, running

CHAT = "/v1/chat/completions"
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(body=b"ok", status=200, lines=b""):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\n\r\n%b" % (status, lines, len(body), body)


def request(method="GET", target="/", lines="", body=b""):
    length = f"content-length: {len(body)}\r\n" if body else ""
    return f"{method} {target} HTTP/1.1\r\nhost: x\r\n{lines}{length}\r\n".encode() + body


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes
    port: int


class Worker:
    """`act(socket, request)` answers, and returns True to close the connection."""

    def __init__(self, tls=None, port=0):
        self.listener = socket.create_server(("127.0.0.1", port), backlog=512)
        self.port, self.tls = self.listener.getsockname()[1], tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.seen, self.sockets, self.cancelled, self.checks = [], set(), [], 0
        self.health, self.go_on, self.models = 200, threading.Event(), []
        self.answers_checks = threading.Event()
        self.answers_checks.set()
        self.says(reply())
        threading.Thread(target=self._accept, daemon=True).start()

    def says(self, data, close=False):
        self.act = lambda sock, _: sock.sendall(data) or close

    def holds(self, first=b"", rest=None):
        """Sends `first`, and waits for `go_on`, or for its request to be cancelled."""

        def act(sock, seen):
            sock.sendall(first)
            sock.settimeout(0.01)
            while not self.go_on.is_set():
                with suppress(TimeoutError):
                    with suppress(ConnectionError):
                        assert sock.recv(1) == b""
                    self.cancelled.append(seen)
                    return True
            sock.settimeout(None)
            return sock.sendall(reply() if rest is None else rest)

        self.act = act

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self.listener.accept(), daemon=True
                ).start()

    def _serve(self, sock, peer):
        with suppress(OSError, h11.ProtocolError), sock, ExitStack() as stack:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                sock = stack.enter_context(self.tls.wrap_socket(sock, server_side=True))
            self.sockets.add(sock)
            while seen := _read_request(sock, peer[1]):
                if seen.target == "/health":
                    self.checks += 1
                    self.answers_checks.wait(60)
                    sock.sendall(reply(status=self.health))
                    continue
                if seen.headers.get("user-agent") == "moorage":
                    sock.sendall(self.answer_gateway(seen))
                    continue
                self.seen.append(seen)
                if self.act(sock, seen):
                    return

    def answer_gateway(self, seen):
        """What the gateway asks for itself, and not for a client."""
        if seen.target != "/v1/models":
            return reply(status=404)
        return reply(json.dumps({"data": [{"id": own} for own in self.models]}).encode())

    def die(self):
        for each in (self.listener, *self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def _read_request(sock, port):
    parser, body = h11.Connection(h11.SERVER, 2**20), b""
    while True:
        match event := parser.next_event():
            case h11.Request():
                head = event
            case h11.Data():
                body += event.data
            case h11.EndOfMessage():
                headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
                return Seen(head.method.decode(), head.target.decode(), headers, body, port)
            case h11.ConnectionClosed():
                return None
            case _:
                parser.receive_data(sock.recv(2**16))


class Gateway(Process):
    def __init__(self, folder, flags, trust=None, port=None, **variables):
        self.port = port or free_port()
        self.url = f"{'https' if trust else 'http'}://127.0.0.1:{self.port}"
        self.open = ExitStack()
        client = httpx.Client(base_url=self.url, trust_env=False, timeout=20, verify=trust or False)
        self.http = self.open.enter_context(client)
        super().__init__(
            folder, ["gateway", "--listen", f"127.0.0.1:{self.port}", *flags], **variables
        )

    def ready(self):
        def is_listening():
            assert self.process.poll() is None, self.log.read_text()
            return self.logged("listening")

        eventually(is_listening)
        return self

    def logged(self, event):
        lines = self.log.read_text().split("\n")[:-1]
        return [each for each in map(json.loads, lines) if each["event"].startswith(event)]

    def send(self, data):
        sock = self.open.enter_context(socket.create_connection(("127.0.0.1", self.port), 20))
        sock.sendall(data)
        return sock

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/-/metrics").text)
        samples = [s for f in families for s in f.samples if s.name == f"moorage_gateway_{name}"]
        return [s.value for s in samples if labels.items() <= s.labels.items()]

    def finish(self):
        """Whatever a test did, every count must return to 0."""
        try:
            if self.process.poll() is None:
                gauges = "in_flight", "occupancy", "queued_blocks", "queued", "buffered_bytes"
                assert self.http.get("/-/metrics").is_success
                eventually(lambda: not any(sum(self.metric(each)) for each in gauges), 5)
        finally:
            self.open.close()
            super().finish()


def read_until(sock, end):
    data = b""
    while end not in data:
        part = sock.recv(2**16)
        assert part, data
        data += part
    return data


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(2**20), b""))


def has_data(sock, seconds=0.2):
    return bool(select.select([sock], [], [], seconds)[0])


def paced(parts, pause):
    def act(sock, _):
        sock.sendall(STREAM)
        for part in parts:
            time.sleep(pause)
            sock.sendall(chunk(part))
        sock.sendall(END)

    return act


@pytest.fixture
def workers():
    made = []

    def start(count, kind=Worker, **options):
        made.extend(kind(**options) for _ in range(count))
        return made[-count:]

    yield start
    for each in made:
        each.die()


@pytest.fixture
def gateway(tmp_path, workers):
    with ExitStack() as stack:

        def start(behind, *flags, **options):
            urls = [part for each in behind for part in ("--worker", each.url)]
            policy = () if "--policy" in flags else ("--policy", "round-robin")
            started = Gateway(tmp_path, [*urls, *policy, *flags], **options)
            return stack.enter_context(running(started)).ready()

        yield start
