"""One try of a request at one worker.

    connecting -> sent -> relaying -> complete

An attempt owns a permit, a connection and their timeouts. It knows nothing of the client or of other
attempts: its `AttemptListener` says where the reply goes, and what follows a failure.
"""

import asyncio
import errno
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from msgspec import Struct

from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import Request
from moorage.gateway.settings import TICK, Settings
from moorage.gateway.upstream import retries
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.pool import UpstreamConnection
from moorage.gateway.upstream.retries import Failure
from moorage.routing import Permit
from moorage.routing.permit import RequestOutcome

COPIED_BODY = 16 * 2**10  # bytes. Less is quicker to copy than to write as a second buffer

_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_SILENT = "was silent for too long"


class Sink(Struct, gc=False):
    """Where a reply goes. `head` is written together with the first part of the body.

    `inspect` is shown each part of the body until it returns True. `relay` may change the parts.
    `may_pass` is shown each chunk that could go on as it is, and may leave it to `relay` instead.
    """

    write: Callable[[bytes], None]
    head: bytes
    is_chunked: bool
    inspect: Callable[[bytes], bool] | None = None
    relay: Callable[[ReplyReader], None] | None = None
    may_pass: Callable[[bytes], bool] | None = None


class AttemptListener(Protocol):
    """A listener that gives up on an attempt calls its `close`."""

    def on_head(self, attempt: "Attempt", reply: ReplyReader) -> Sink | None:
        """The status and headers have arrived. None if the listener has closed the attempt."""

    def on_complete(self, attempt: "Attempt", outcome: RequestOutcome) -> None:
        """The whole reply has been written, and the connection given back. The permit is still held."""

    def on_failure(self, attempt: "Attempt", failure: Failure) -> None:
        """The listener must close the attempt. The permit is still held, to claim a retry with."""

    def on_out_of_sockets(self, attempt: "Attempt") -> None:
        """The gateway itself cannot open a connection. The listener must close the attempt."""

    def on_dropped(self, attempt: "Attempt") -> bool:
        """A reused connection closed with no reply. Unless True, the request is sent on a new one."""

    def on_frozen(self, attempt: "Attempt") -> bool:
        """The worker answers neither requests nor checks. Unless True, the attempt waits on."""


class Attempt:
    # Defaults on the class cost nothing for each request.
    status = 0  # of the reply, once it has a sink
    sends = 0  # copies of the request that the worker may have read
    _connection: UpstreamConnection | None = None
    _connecting: asyncio.Task[None] | None = None
    _sink: Sink | None = None
    has_body = _is_paused = False
    _idle_for = _sent_at = 0.0

    def __init__(
        self,
        listener: AttemptListener,
        backend: Backend,
        permit: Permit,
        request: Request,
        forwarded_for: bytes,
    ) -> None:
        self.backend, self.permit, self.request = backend, permit, request
        self._listener, self._forwarded_for = listener, forwarded_for

    # Sending

    def start(self, may_reuse: bool) -> None:
        """`may_reuse` allows an idle connection from the pool, which may turn out to be closed."""
        pool = self.backend.pool
        if pool.closes_early and not retries.is_retry_safe(self.request):
            may_reuse = False
        if may_reuse and (connection := pool.take()):
            self._send(connection)
        else:
            self._connect()

    def _connect(self) -> None:
        self._idle_for = 0
        self._connecting = asyncio.create_task(self._connect_and_send())

    async def _connect_and_send(self) -> None:
        try:
            connection = await self.backend.pool.open()
        except OSError as error:
            self._connecting = None
            if error.errno in _OUT_OF_SOCKETS:
                self._listener.on_out_of_sockets(self)
            else:
                cause = f"cannot be reached: {error.strerror or error}"
                self._fail("unreachable", "unreachable", 502, cause)
        else:
            self._connecting = None
            self._send(connection)

    def _send(self, connection: UpstreamConnection) -> None:
        request, backend = self.request, self.backend
        self._connection, connection.handler = connection, self
        self._idle_for, self._sent_at = 0, monotonic()
        self.sends += 1
        connection.reply.expect(request.method == b"HEAD", request.is_websocket)
        head = request.head(backend.host, self._forwarded_for, backend.credentials)
        if len(request.body) < COPIED_BODY:
            connection.transport.write(head + request.body)
        else:
            connection.transport.writelines((head, request.body))

    def pass_on(self, data: bytes) -> None:
        """What the client sends on a WebSocket."""
        if self._connection is not None:
            self._connection.transport.write(data)

    def unsent(self) -> int:
        return self._connection.transport.get_write_buffer_size() if self._connection else 0

    # Receiving

    def on_chunk(self, chunk: bytes) -> bool:
        sink = self._sink
        if not (self.has_body and sink and sink.is_chunked and sink.inspect is None):
            return False
        if sink.may_pass is not None and not sink.may_pass(chunk):
            return False
        self._idle_for = 0
        sink.write(chunk)
        return True

    def on_data(self, reply: ReplyReader) -> None:
        sink, head = self._sink, b""
        if sink is None:
            self.backend.silent_for = 0
            if reply.error:
                return self._fail("failed", "broken", 502, reply.error)
            if not reply.status or (sink := self._listener.on_head(self, reply)) is None:
                return None
            self._sink, self.status, head = sink, reply.status, sink.head
        self._idle_for = 0
        # Time the body's first byte: a streaming server sends its head before it reads the prompt.
        if not self.has_body and (reply.parts or reply.is_complete):
            self.has_body = True
            self.permit.responding()
            self.backend.stats.first_byte(monotonic() - self._sent_at)
        if sink.inspect is not None and sink.inspect(b"".join(reply.parts)):
            sink.inspect = None
        if sink.relay is not None:
            sink.relay(reply)
        sink.write(head + reply.take(sink.is_chunked))
        if reply.is_complete:
            self._complete()
        elif reply.error:
            self._fail("failed", "broken", 502, reply.error)
        return None

    def _complete(self) -> None:
        connection, backend = self._connection, self.backend
        assert connection is not None
        if self._is_paused:
            self.resume()
        self._connection, backend.silent_for = None, 0
        backend.pool.release(connection)
        self._listener.on_complete(self, retries.OUTCOMES.get(self.status, "served"))

    def pause(self) -> None:
        """Stop reading the reply, since its sink is full."""
        if self._connection is not None:
            self._is_paused = True
            self._connection.tcp.pause_reading()

    def resume(self) -> None:
        self._is_paused = False
        if self._connection is not None:
            self._connection.tcp.resume_reading()

    # Failures and timeouts

    def on_close(self, *, unread: bool) -> None:
        connection = self._connection
        assert connection is not None
        if self.status == 101:  # servers end idle WebSockets like this too
            return self._fail("cancelled", "broken", 502, "hung up")
        is_late = monotonic() - self._sent_at >= retries.JUST_CLOSED_SECONDS
        if connection.reply.has_started or not connection.is_reused or is_late:
            return self._fail("failed", "broken", 502, "hung up")
        # Either the worker closed a connection that it took for idle, or this request crashed it.
        if unread:
            self.sends -= 1
        elif not retries.is_retry_safe(self.request):
            cause = "hung up, and may have acted on the request"
            return self._fail("cancelled", "broken", 502, cause)
        elif self._listener.on_dropped(self):
            return None
        connection.abort()
        self._connection = None
        return self._connect()

    def tick(self, settings: Settings, *, is_sink_full: bool) -> None:
        backend = self.backend
        idle_for = self._idle_for  # without this tick, since the first may come at once
        self._idle_for += TICK
        if self._connection is None:
            if idle_for >= settings.connect_timeout:
                self._fail("unreachable", "unreachable", 504, "took no connection in time")
        elif is_sink_full:
            self._idle_for = 0  # the gateway is not reading, so the worker is not at fault
        elif self.has_body and not idle_for:
            backend.silent_for = 0  # a chunk has come; cheaper to note here than for every chunk
        elif self.status == 101 and not backend.is_frozen:
            pass  # a WebSocket may rightly be silent
        elif self.has_body or (self.status and backend.is_frozen):
            if idle_for >= settings.stream_timeout:
                self._fail("failed", "timeout", 504, _SILENT)
        elif backend.is_frozen and self._listener.on_frozen(self):
            pass
        elif idle_for >= settings.first_byte_timeout:
            self._first_byte_timed_out()

    def _first_byte_timed_out(self) -> None:
        backend = self.backend
        is_serving_others = backend.silent_for < self._idle_for - 2 * TICK
        is_alive = is_serving_others or (backend.is_checked and not backend.is_frozen)
        if is_alive and not self.status and retries.is_non_streaming(self.request):
            # A long generation would take as long on any other worker.
            outcome: RequestOutcome = "cancelled" if is_serving_others else "error"
            cause = "did not finish its answer in time"
            self._listener.on_failure(self, Failure(outcome, "timeout", 504, cause, is_final=True))
        else:
            self._fail("error" if is_serving_others else "failed", "timeout", 504, _SILENT)

    def _fail(self, outcome: RequestOutcome, kind: str, status: int, cause: str) -> None:
        self._listener.on_failure(self, Failure(outcome, kind, status, cause))

    def close(self, outcome: RequestOutcome) -> None:
        """Abandon the attempt: drop its connection, and release its permit with `outcome`."""
        if self._connecting is not None:
            self._connecting.cancel()
        if self._connection is not None:
            self._connection.abort()
        self._connecting = self._connection = None
        self.permit.release(outcome)
