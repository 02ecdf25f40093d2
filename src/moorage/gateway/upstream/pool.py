"""The connections to one worker. An idle one is kept for a few seconds, to be reused."""

import asyncio
import ssl
from contextlib import suppress
from typing import Protocol, cast

from moorage.gateway.http import sockets
from moorage.gateway.http.replies import ReplyReader, is_one_chunk
from moorage.gateway.settings import TICK

IDLE_SECONDS = 4  # uvicorn, Node and llama.cpp close theirs after 5
MAX_PROBE_BYTES = 2**20


class ReplyHandler(Protocol):
    def on_data(self, reply: ReplyReader) -> None: ...

    def on_chunk(self, chunk: bytes) -> bool:
        """Offered one whole chunk, with its framing. Unless True, it is parsed for `on_data`."""

    def on_close(self, *, unread: bool) -> None:
        """The connection closed early. `unread` if the worker cannot have read the request."""


class UpstreamConnection(asyncio.Protocol):
    """One connection. It has a `handler` from a request's first byte to its reply's last."""

    transport: asyncio.Transport
    tcp: asyncio.Transport  # pause this one: a paused TLS layer loses data if the peer closes

    def __init__(self, pool: "ConnectionPool") -> None:
        self.reply = ReplyReader()
        self.handler: ReplyHandler | None = None
        self.is_reused = False
        self.idle = 0.0
        self._pool = pool

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self.tcp = cast(asyncio.Transport, transport)
        sockets.enable_keepalive(transport)

    def data_received(self, data: bytes) -> None:
        handler, reply = self.handler, self.reply
        if handler is None:
            self.abort()
        elif not (reply.is_between_chunks and is_one_chunk(data) and handler.on_chunk(data)):
            reply.feed(data)
            handler.on_data(reply)

    def eof_received(self) -> None:
        self.reply.closed()
        if self.handler is not None and self.reply.is_complete:
            self.handler.on_data(self.reply)
        else:
            self._lost(unread=sockets.unacked_bytes(self.tcp) > 0)

    def connection_lost(self, error: Exception | None) -> None:
        # A broken pipe means that it closed before the write. A reset may follow a request's effects.
        self._lost(unread=isinstance(error, BrokenPipeError))

    def _lost(self, *, unread: bool) -> None:
        if (
            self.is_reused
            and not self.idle
            and (self.handler is not None or self in self._pool.idle)
        ):
            self._pool.closes_early = True
        if self.handler is not None:
            self.handler.on_close(unread=unread)
        self._pool.idle.pop(self, None)

    def abort(self) -> None:
        """Closing is how HTTP/1.1 cancels a request."""
        self.handler = None
        self._pool.idle.pop(self, None)
        self.transport.abort()


class ConnectionPool:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self.idle: dict[UpstreamConnection, None] = {}
        self.closes_early = False  # it has closed a keep-alive connection right after a reply
        self.host, self._port, self._tls = host, port, tls
        self._is_closed = False

    def take(self) -> UpstreamConnection | None:
        """The most recently used idle connection, which is the least likely to have been closed."""
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.transport.is_closing():
                return connection
        return None

    async def open(self) -> UpstreamConnection:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(
            lambda: UpstreamConnection(self), self.host, self._port
        )
        if self._tls is not None:
            secured = await loop.start_tls(
                connection.tcp, connection, self._tls, server_hostname=self.host
            )
            connection.transport = secured or connection.tcp
        if connection.transport.is_closing():
            raise ConnectionResetError("it closed the connection at once")
        return connection

    def release(self, connection: UpstreamConnection) -> None:
        """A connection is not reused if the worker answered before it had the whole request."""
        if (
            self._is_closed
            or not connection.reply.is_reusable
            or connection.transport.get_write_buffer_size()
        ):
            connection.abort()
        else:
            connection.handler, connection.is_reused, connection.idle = None, True, 0
            self.idle[connection] = None

    async def call(self, request: bytes, most: int) -> tuple[int, bytes]:
        """Send a request that may be repeated, and keep the connection. Raises `OSError`."""
        if connection := self.take():
            with suppress(ConnectionError):  # the worker may just have closed it
                return await self._call(connection, request, most)
        return await self._call(await self.open(), request, most)

    async def _call(
        self, connection: UpstreamConnection, request: bytes, most: int
    ) -> tuple[int, bytes]:
        try:
            answer = await _exchange(connection, request, most)
            if not connection.reply.is_complete:
                raise OSError(f"its reply is cut short, or is over {most:,} bytes")
        except BaseException:
            connection.abort()
            raise
        self.release(connection)
        return answer

    def tick(self) -> None:
        for connection in list(self.idle):
            connection.idle += TICK
            if connection.idle >= IDLE_SECONDS:
                connection.abort()

    def close(self) -> None:
        self._is_closed = True
        for connection in list(self.idle):
            connection.abort()


class _Probe:
    def __init__(self, most: int) -> None:
        self._most, self.body = most, bytearray()
        self.done = asyncio.Event()

    def on_data(self, reply: ReplyReader) -> None:
        self.body += reply.take(chunked=False)
        if reply.is_complete or reply.error or len(self.body) > self._most:
            self.done.set()

    def on_chunk(self, chunk: bytes) -> bool:
        return False

    def on_close(self, *, unread: bool) -> None:
        self.done.set()


async def probe(
    connection: UpstreamConnection, host: bytes, path: bytes, lines: bytes | None
) -> tuple[int, bytes]:
    """GET `path`, then close the connection. Returns the status and body, or raises `OSError`."""
    start = b"GET %b HTTP/1.1\r\nhost: %b\r\nconnection: close\r\n" % (path, host)
    try:
        return await _exchange(connection, start + (lines or b"") + b"\r\n", MAX_PROBE_BYTES)
    finally:
        connection.abort()


async def _exchange(connection: UpstreamConnection, request: bytes, most: int) -> tuple[int, bytes]:
    connection.handler = handler = _Probe(most)
    connection.reply.expect(False)
    connection.transport.write(request)
    await handler.done.wait()
    if not connection.reply.status:
        raise ConnectionError(connection.reply.error or "it hung up")
    return connection.reply.status, bytes(handler.body)
