"""Bounds the connections that have no call under way: their number, and how long a head may take.

At the limit, a new connection takes the place of one that is silent, idle or not reading. `limits.py`
keeps a part of the connections free of calls, so there always is one.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_SECONDS = 10
IDLE_SECONDS = 75  # longer than the time between an agent's heartbeats
MAX_HEAD = 256 * 2**10  # bytes

ARRIVED = "moorage.arrived"  # in the scope of a request whose body needs no timeout

_REFUSAL = b"HTTP/1.1 %b\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Connections:
    """Each table has its connections with the times at which they are closed, the earliest first."""

    def __init__(self, most: int) -> None:
        self.most, self.count = most, 0
        self.awaited: dict[Connection, float] = {}  # new, or in the middle of a head
        self.idle: dict[Connection, float] = {}
        self.stalled: dict[Connection, float] = {}  # the client does not read what it is sent

    def protocol(self) -> type["Connection"]:
        return type("Connection", (Connection,), {"_all": self})

    def make_room(self) -> None:
        """One that has just connected has had no time to speak, so an idle one goes before it."""
        oldest = next(iter(self.awaited))
        is_silent = self.awaited[oldest] < monotonic() + HEAD_SECONDS - 1
        victim = oldest if is_silent else next(iter(self.idle or self.stalled), oldest)
        victim.end(b"503 Service Unavailable")

    async def close_overdue(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for table in (self.awaited, self.idle, self.stalled):
                for connection in [each for each, due in table.items() if due < now]:
                    connection.end(b"408 Request Timeout")


class Connection(HttpToolsProtocol):
    _all: Connections
    _head_bytes = 0
    _is_counted = _has_begun = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._is_counted = True
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._all.count += 1
        self._all.awaited[self] = monotonic() + HEAD_SECONDS
        if self._all.count > self._all.most:
            self._all.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._uncount()
        for cycle in self._unanswered:  # uvicorn tells only the last of those that were pipelined
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def _uncount(self) -> None:
        self._all.count -= self._is_counted
        self._is_counted = False
        self._all.awaited.pop(self, None)
        self._all.idle.pop(self, None)
        self._all.stalled.pop(self, None)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._is_counted:
            self._all.stalled[self] = monotonic() + IDLE_SECONDS

    def resume_writing(self) -> None:
        super().resume_writing()
        self._all.stalled.pop(self, None)

    def end(self, status: bytes) -> None:
        """Only one that has begun a request is answered. Any other would take it for its next's answer."""
        if self._has_begun and not (self.transport.is_closing() or self in self._all.stalled):
            self.transport.write(_REFUSAL % status)
            self.loop.call_later(1, self.transport.abort)
            self.transport.close()
        else:
            self.transport.abort()
        self._uncount()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_begun:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD:
                self.end(b"431 Request Header Fields Too Large")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._has_begun, self._head_bytes = True, 0
        if self._all.idle.pop(self, None):
            self._all.awaited[self] = monotonic() + HEAD_SECONDS

    def on_headers_complete(self) -> None:
        self._has_begun = False
        self._all.awaited.pop(self, None)
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_message_complete(self) -> None:
        self.scope[ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if self._is_counted and self.cycle.response_complete:
            self._all.idle[self] = monotonic() + IDLE_SECONDS
