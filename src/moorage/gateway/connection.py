"""One client's connection: its requests are answered one at a time, in order."""

import asyncio
from collections.abc import Iterator
from typing import cast

from moorage.gateway import body_memory, local_routes
from moorage.gateway.exchange import Exchange
from moorage.gateway.http import local_replies, sockets
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.requests import Request, RequestReader
from moorage.gateway.proxy import Proxy
from moorage.gateway.settings import TICK
from moorage.gateway.upstream.attempt import Attempt
from moorage.gateway.upstream.backend import Backend

KEEP_ALIVE_SECONDS = 75
LINGER_SECONDS = 2
MIN_SEND_RATE = 4_096  # bytes a second, once --client-timeout is used up
MAX_PIPELINED = 64 * 2**10  # bytes of later requests that are read while one is being answered
MAX_UNSENT = 2**20  # bytes of a WebSocket that wait for its worker to read them

_CLOSE = b"connection: close\r\n"


class ClientConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, proxy: Proxy) -> None:
        self.exchange: Exchange | None = None
        self.is_write_paused = False  # the client reads more slowly than the gateway writes
        self._proxy = proxy
        self._reader = RequestReader(
            proxy.settings.max_header, proxy.settings.max_body, proxy.admit
        )
        self._local_task: asyncio.Task[None] | None = None
        self._is_busy = self._is_processing = self._is_closing = self._has_served = False
        self._pipelined = self._unsent = 0
        self._received = 0  # bytes since its last body was freed
        self._idle_for = self._paused_for = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.write = self._transport.write
        self.peer: bytes = (transport.get_extra_info("peername") or ["unknown"])[0].encode()
        self._proxy.connections.add(self)
        if len(self._proxy.connections) > self._proxy.settings.max_connections:
            self._reject(
                local_replies.error(503, "overloaded", "the gateway has too many connections")
            )

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if self._is_closing or reader.has_rejected:
            return
        if self._is_busy and (attempt := self._websocket()):
            attempt.pass_on(data)
            if attempt.unsent() > MAX_UNSENT:
                self._transport.pause_reading()
            return
        was_partial = reader.is_partial
        reader.feed(data)
        if self._is_busy or self.is_write_paused:
            self._pipelined += len(data)
            if self._pipelined > MAX_PIPELINED:
                self._transport.pause_reading()
            return
        self._received += len(data)
        is_large = self._received > body_memory.SMALL
        if is_large and not self._proxy.bodies.take(
            self, len(data), is_whole=not reader.is_partial
        ):
            self._transport.pause_reading()
        if reader.is_partial:
            self._idle_for = (
                max(self._idle_for - len(data) / MIN_SEND_RATE, 0) if was_partial else 0
            )
        self._process_requests()

    def free_body(self) -> None:
        received, self._received = self._received, 0
        if received > body_memory.SMALL:
            if self in self._proxy.bodies.paused:  # for the start of a pipelined request
                self.resume_reading()
            self._proxy.bodies.free(self)

    def resume_reading(self) -> None:
        self._paused_for = 0
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _websocket(self) -> Attempt | None:
        attempt = self.exchange.attempt if self.exchange else None
        return attempt if attempt and attempt.status == 101 else None

    def _process_requests(self) -> None:
        """A loop and not a recursion, since one read can hold thousands of small requests."""
        if self._is_processing:
            return
        reader, self._is_processing = self._reader, True
        while not (self._is_busy or self.is_write_paused or self._is_closing):
            if not reader.ready:
                if self._pipelined:
                    self._pipelined = 0
                    self._transport.resume_reading()
                if reader.expects_continue:
                    reader.expects_continue = False
                    self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                break
            request = reader.ready.popleft()
            if isinstance(request, Request):
                self._begin(request)
            else:
                self._reject(request)
        self._is_processing = False

    def _begin(self, request: Request) -> None:
        self._is_busy = True
        if request.target.startswith(local_routes.PREFIXES) and local_routes.is_local(request):
            self._local_task = asyncio.create_task(self._serve_locally(request))
        else:
            self.exchange = Exchange(self._proxy, self, request)
            self.exchange.start()

    async def _serve_locally(self, request: Request) -> None:
        self.send_local_reply(request, await local_routes.serve(self._proxy, request))

    def backends_in_use(self) -> Iterator[Backend]:
        if self.exchange is not None:
            yield from self.exchange.backends_in_use()

    # Replying

    def connection_header(self, request: Request) -> bytes:
        """The reply's `Connection` header line, if it needs one."""
        if self._proxy.is_stopping or not request.keep_alive:
            request.keep_alive = False
            return _CLOSE
        return b"connection: keep-alive\r\n" if request.is_http10 else b""

    def send_local_reply(self, request: Request, reply: LocalReply) -> None:
        self._proxy.record_local_reply(reply)
        header = self.connection_header(request)
        self.write(reply.encode(request.target, header, bodyless=request.method == b"HEAD"))
        self.finish_reply(request)

    def finish_reply(self, request: Request) -> None:
        self.exchange = self._local_task = None
        if self._received:
            self.free_body()
        self._is_busy, self._has_served, self._idle_for = False, True, 0
        if not request.keep_alive or self._proxy.is_stopping:
            self._close()
        elif self._pipelined or self._reader.is_partial or self._reader.ready:
            self._process_requests()

    def abort_reply(self, request: Request) -> None:
        """End a reply midway. The client can tell, since the length or the last chunk is missing.

        An HTTP/1.0 reply may have neither, and a close would look like its end. So it gets a reset.
        """
        self.exchange, self._is_busy = None, False
        if request.is_http10:
            self._reset()
        else:
            self._close()

    # Closing

    def _reject(self, reply: LocalReply) -> None:
        self._proxy.record_rejection(self.peer, reply)
        self._reader.drop_body()
        self.free_body()
        self.write(reply.encode(self._reader.target, _CLOSE, bodyless=False))
        self._close(still_sending=True)

    def _close(self, *, still_sending: bool = False) -> None:
        """A lingering close: closing with bytes unread sends a reset, which can discard the reply."""
        reader, transport = self._reader, self._transport
        self._is_closing, self._idle_for = True, 0
        if not (still_sending or self._pipelined or reader.is_partial):
            transport.close()
        elif not transport.is_closing():
            transport.resume_reading()
            if transport.can_write_eof():
                transport.write_eof()

    def _reset(self) -> None:
        self._is_closing = True
        sockets.reset(self._transport)

    def close_if_idle(self) -> None:
        """A connection that has just been opened gets a second to send its request."""
        is_unused = self._has_served or self._idle_for >= 1
        if is_unused and not (self._is_busy or self._is_closing or self._reader.is_partial):
            self._close()

    def abort(self) -> None:
        self._disconnect()
        self._reset()

    def eof_received(self) -> None:
        """A half-close looks the same as a disconnect, so it cancels the request too."""
        self._disconnect()

    def connection_lost(self, error: Exception | None) -> None:
        self._disconnect()
        self._proxy.connections.discard(self)

    def _disconnect(self) -> None:
        self._is_closing, self._is_busy = True, False
        exchange, self.exchange = self.exchange, None
        if exchange is not None:
            exchange.cancel()
        if self._local_task is not None:
            self._local_task.cancel()
        self._reader.ready.clear()
        self._reader.drop_body()
        self.free_body()

    # Backpressure and timeouts

    def pause_writing(self) -> None:
        self.is_write_paused, self._idle_for = True, 0
        if self.exchange is not None and self.exchange.attempt is not None:
            self.exchange.attempt.pause()

    def resume_writing(self) -> None:
        self.is_write_paused, self._idle_for = False, 0
        if self.exchange is not None and self.exchange.attempt is not None:
            self.exchange.attempt.resume()
        self._process_requests()

    def tick(self) -> None:
        if self.exchange is not None:
            self.exchange.tick()
            if (attempt := self._websocket()) and attempt.unsent() <= MAX_UNSENT:
                self._transport.resume_reading()
        if self._is_busy and not self.is_write_paused:
            return
        settings, idle_for = self._proxy.settings, self._idle_for
        self._idle_for += TICK
        unsent = (
            sockets.unacked_bytes(self._transport)
            if self.is_write_paused or self._is_closing
            else 0
        )
        if unsent != self._unsent:  # the client is still reading
            self._unsent, self._idle_for = unsent, 0
        elif self.is_write_paused or (
            self._is_closing and (unsent or self._transport.get_write_buffer_size())
        ):
            if idle_for >= settings.stream_timeout:
                self.abort()
        elif self._is_closing:
            if idle_for >= LINGER_SECONDS:
                self._transport.abort()
        elif self in self._proxy.bodies.paused:
            self._idle_for, self._paused_for = 0, self._paused_for + TICK
            if self._paused_for > settings.queue_timeout:
                self._reject(local_replies.error(503, "overloaded", "the gateway's memory is full"))
        elif self._reader.is_partial or not self._has_served:
            if idle_for >= settings.client_timeout:
                self._reject(
                    local_replies.error(408, "request_timeout", "the request came too slowly")
                )
        elif idle_for >= KEEP_ALIVE_SECONDS:
            self._close()
