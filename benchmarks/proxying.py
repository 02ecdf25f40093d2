"""What the gateway's benchmarks share: cheap workers, a cheap client, and the proxies to compare.

Run as a script, this file is the workers.
"""

import asyncio
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import uvloop

CHUNKS = 100
PACE = 0.002
PATH = "/v1/chat/completions"

_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_MESSAGE = {"role": "assistant", "content": "word " * 60}
_USAGE = {"prompt_tokens": 500, "completion_tokens": 60}
ANSWER = json.dumps({"choices": [{"message": _MESSAGE}], "usage": _USAGE})
_EVENT = b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": "word " * 20}}]}).encode()
_ABOUT = json.dumps({"model_path": "m", "served_model_name": "m", "data": [{"id": "m"}]})
_GAUGES = 'vllm:num_requests_running{engine="0"} 0.0\n' + 600 * (  # as long as vLLM's page
    'vllm:request_prompt_tokens_bucket{engine="0",le="1000.0",model_name="m"} 0.0\n'
)


def _whole(text):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(text) + text.encode()


class Worker(asyncio.Protocol):
    """Answers at once, or with `"stream": true` in 100 chunks. The pace is its first argument."""

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        end = self.buffer.find(b"\r\n\r\n") + 4
        length = _LENGTH.search(head := bytes(self.buffer[:end]))
        if end < 4 or len(self.buffer) - end < (int(length[1]) if length else 0):
            return
        body, self.buffer = self.buffer, bytearray()
        if len(body) < 2**16 and re.search(rb'"stream": ?true', body):
            self.transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
            )
            self.send(CHUNKS)
        elif head.startswith(b"GET /metrics"):
            self.transport.write(_whole(_GAUGES))
        else:
            self.transport.write(_whole(ANSWER if length else _ABOUT))

    def send(self, left):
        if self.transport.is_closing():
            return
        event = _EVENT if left else b"data: [DONE]\n\n"
        self.transport.write(b"%x\r\n%b\r\n%b" % (len(event), event, b"" if left else b"0\r\n\r\n"))
        if left:
            asyncio.get_running_loop().call_later(float(sys.argv[1]), self.send, left - 1)


class Caller(asyncio.Protocol):
    """One kept-alive connection. It checks that each reply is a whole 200."""

    def connection_made(self, transport):
        self.transport, self.answer = transport, None

    def call(self, request):
        self.buffer, self.answer = bytearray(), asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self.answer

    def data_received(self, data):
        self.buffer += data
        if not self.buffer.startswith(b"HTTP/1.1 200"):
            self.answer.set_exception(RuntimeError(bytes(self.buffer[:400])))
        elif self.buffer.endswith(b"\r\n0\r\n\r\n"):
            assert self.buffer.count(b"data: ") in (0, CHUNKS + 1)
            self.answer.set_result(None)
        elif self.buffer.endswith(ANSWER.encode()):
            self.answer.set_result(None)

    def connection_lost(self, error):
        if self.answer is not None and not self.answer.done():
            self.answer.set_exception(ConnectionError("closed"))


def chats(count, size, stream=False, seed=0):
    """Each is one of 16 system prompts, and then as much again that is its own."""
    draw = random.Random(seed)
    systems = [random.Random(i).randbytes(size // 4).hex() for i in range(16)]
    requests = []
    for _ in range(count):
        messages = [
            {"role": "system", "content": draw.choice(systems)},
            {"role": "user", "content": draw.randbytes(size // 4).hex()},
        ]
        body = json.dumps({"model": "m", "messages": messages, "stream": stream})
        requests.append(
            f"POST {PATH} HTTP/1.1\r\nhost: 127.0.0.1\r\nuser-agent: benchmark\r\naccept: */*\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
    return requests


async def drive(port, requests, clients):
    requests = iter(requests)

    async def client():
        transport, caller = await asyncio.get_running_loop().create_connection(
            Caller, "127.0.0.1", port
        )
        try:
            for request in requests:
                await caller.call(request)
        finally:
            transport.close()

    await asyncio.gather(*(client() for _ in range(clients)))


def cpu_seconds(process):
    """Of all its threads, from its POSIX clock, since `cpu_times` counts in hundredths."""
    return time.clock_gettime(~process.pid << 3 | 2)


def require_own_network():
    """For programs that bind every address."""
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] not in (
        [],
        ["lo"],
    ):
        sys.exit("run this under `unshare -n`, since its peers listen on every address")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def free_ports(count):
    spares = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in spares]
    for each in spares:
        each.close()
    return ports


@contextmanager
def running(command, port, **options):
    """Yields the process, once a request through it gets an answer."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([str(each) for each in command], **quiet, **options)
    try:
        for _ in range(600):
            try:
                uvloop.run(drive(port, chats(1, 100), 1))
                break
            except (OSError, RuntimeError):
                assert process.poll() is None, f"{command} has exited"
                time.sleep(0.1)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def workers(ports, pace=PACE):
    return running([sys.executable, __file__, pace, *ports], ports[-1])


def urls(ports):
    return [f"http://127.0.0.1:{port}" for port in ports]


def gateway_command(port, policy, *flags):
    where = ["--listen", f"127.0.0.1:{port}"]
    return [sys.executable, "-m", "moorage", "gateway", *where, "--policy", policy, *flags]


def moorage(port, policy, *flags, **options):
    return running(gateway_command(port, policy, *flags), port, **options)


def rust_router(python, package, port, policy, behind):
    command = [python, "-m", f"{package}.launch_router", "--policy", policy, "--log-level", "error"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *urls(behind)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", *free_ports(1)]
    return running(command, port)


@contextmanager
def haproxy(port, behind):
    lines = [
        "global",
        "maxconn 4096",
        "defaults",
        "mode http",
        "option http-no-delay",
        "http-reuse always",
        "retries 3",
    ]
    lines += [f"timeout {each} 60s" for each in ("connect", "client", "server")]
    lines += ["listen proxy", f"bind 127.0.0.1:{port}", "balance roundrobin"]
    lines += [f"server w{each} 127.0.0.1:{each}" for each in behind]
    with tempfile.TemporaryDirectory() as folder:
        (settings := Path(folder, "haproxy.cfg")).write_text("\n".join(lines) + "\n")
        with running(["haproxy", "-db", "-f", settings], port) as process:
            yield process


async def _serve(ports):
    for port in ports:
        await asyncio.get_running_loop().create_server(Worker, "127.0.0.1", port, backlog=4_096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(map(int, sys.argv[2:])))
