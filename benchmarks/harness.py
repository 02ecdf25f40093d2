"""What the server's benchmarks share: a real server, and a lean HTTP client to load it with."""

import asyncio
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

POSTGRES = Path(__file__).parents[1] / ".ci" / "postgres.sh"
TOKEN = secrets.token_hex(16)


@contextmanager
def database(kind):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "sqlite":
            yield f"{folder}/moorage.db"
            return
        try:
            yield subprocess.check_output([POSTGRES, "start", folder], text=True).strip()
        finally:
            subprocess.run([POSTGRES, "stop", folder], check=True)


@contextmanager
def server(db, *flags):
    """Yields its port, its process, and the seconds that it took to be ready."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        started = time.monotonic()
        process = psutil.Popen(
            [
                sys.executable,
                "-m",
                "moorage",
                "serve",
                "--db",
                db,
                "--listen",
                f"127.0.0.1:{port}",
                *flags,
            ],
            env=os.environ | {"MOORAGE_TOKEN": TOKEN, "XDG_CONFIG_HOME": home},
            stderr=subprocess.DEVNULL,
        )
        try:
            asyncio.run(_until_ready(port))
            yield port, process, time.monotonic() - started
        finally:
            process.terminate()
            process.wait()


async def _until_ready(port):
    async with asyncio.timeout(600):
        while True:
            try:
                with await Connection.open(port) as connection:
                    if (await connection.call("GET", "/v1/whoami"))[0] == 200:
                        return
            except OSError:
                pass
            await asyncio.sleep(0.02)


class Connection(asyncio.Protocol):
    """One kept-alive connection. A general client would take more CPU than the server does."""

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport, self.buffer, self.answer = transport, bytearray(), None
        self.token = TOKEN

    def connection_lost(self, error):
        if self.answer is not None and not self.answer.done():
            self.answer.set_exception(ConnectionError("closed"))

    def data_received(self, data):
        self.buffer += data
        end = self.buffer.find(b"\r\n\r\n") + 4
        length = re.search(rb"content-length: (\d+)", head := self.buffer[:end])
        if end >= 4 and len(self.buffer) - end >= (int(length[1]) if length else 0):
            body, self.buffer = bytes(self.buffer[end:]), bytearray()
            if not self.answer.done():
                self.answer.set_result((int(head[9:12]), body))

    def call(self, method, path, body=None, key=None):
        content = body if isinstance(body, str) else "" if body is None else json.dumps(body)
        keyed = f"idempotency-key: {key}\r\n" if key else ""
        self.answer = asyncio.get_running_loop().create_future()
        self.transport.write(
            f"{method} {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {self.token}\r\n{keyed}"
            f"content-length: {len(content)}\r\n\r\n{content}".encode()
        )
        return self.answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.transport.close()


async def drive(port, calls, clients=64):
    """Make each call, which is (expected status, method, path, ...). Returns their seconds."""
    calls, seconds = iter(calls), []

    async def client():
        with await Connection.open(port) as connection:
            for expected, *call in calls:
                started = time.perf_counter()
                status, body = await connection.call(*call)
                seconds.append(time.perf_counter() - started)
                assert status == expected, (call, status, body)

    await asyncio.gather(*(client() for _ in range(clients)))
    return sorted(seconds)


async def fetch(port, path):
    with await Connection.open(port) as connection:
        return (await connection.call("GET", path))[1]


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])
