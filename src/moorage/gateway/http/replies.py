"""Framing of a worker's replies: bytes in, and the same reply out, framed for the client. No I/O."""

from typing import Literal

import httptools

from moorage.gateway.http import headers

MAX_HEADER = 128 * 1_024

Framing = Literal["length", "chunks", "closing"]


_SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(1, 2_048)}


def is_one_chunk(data: bytes) -> bool:
    """Most reads of a stream are just that, and need not be parsed and framed again."""
    line = _SIZE_LINES.get(len(data))
    return line is not None and data.startswith(line) and data.endswith(b"\r\n")


class _Stop(Exception):
    pass


class ReplyReader(headers.HeaderParser):
    """Reads the replies on one connection, one for each `expect`.

    After a `feed`: `status` is 0 until the head is complete, `parts` has the body that has not been
    taken yet, `is_complete` says that it has ended, and `error` says what was wrong with it.
    """

    CONSUMED = headers.HOP_BY_HOP | {headers.WORKER}

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self._parser = httptools.HttpResponseParser(self)
        self.framing: Framing = "length"
        self._head = self._reason = b""
        self.expect(False)

    def expect(self, bodyless: bool, may_switch: bool = False) -> None:
        """`bodyless` is for the reply to a HEAD, which looks as if it had a body.

        `may_switch` allows a 101 to WebSocket. All that follows is then the body.
        """
        self.status = 0
        self.is_complete = self.is_reusable = self.has_started = self.is_between_chunks = False
        self.error: str | None = None
        self._bodyless, self._may_switch = bodyless, may_switch
        self._overhead = 0

    def feed(self, data: bytes) -> None:
        if self.status == 101:
            self.parts.append(data)
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.is_reusable, self.has_started = False, True
            if self.status == 101 and isinstance(error, httptools.HttpParserUpgrade):
                self.parts.append(data[error.args[0] :])
            elif not self.is_complete:
                self.error = self.error or f"sent a reply that is not valid HTTP: {error}"
        if self.is_between_chunks and (self.is_complete or not data.endswith(b"\r\n")):
            self.is_between_chunks = False  # part of the next size line has come
        if self.parts:
            self._overhead = 0
        else:
            self._overhead += len(data)
            if self._overhead > MAX_HEADER:
                self.error = f"sent over {MAX_HEADER:,} bytes of headers"

    def closed(self) -> None:
        """The worker has closed the connection in good order."""
        self.is_reusable = False
        self.is_complete |= bool(self.status) and self.framing == "closing"

    def head(self, lines: bytes, chunked: bool) -> bytes:
        """The status line and headers for the client, with `lines` added."""
        framing = b"transfer-encoding: chunked\r\n" if chunked else b""
        return b"HTTP/1.1 %d %b\r\n%b%b%b\r\n" % (
            self.status,
            self._reason,
            self._head,
            lines,
            framing,
        )

    def take(self, chunked: bool) -> bytes:
        """The body that has come since the last call, and its end if that has come too."""
        body = b"".join(self.parts)
        self.parts.clear()
        if not chunked:
            return body
        if body:
            body = b"%x\r\n%b\r\n" % (len(body), body)
        return b"%b0\r\n%b\r\n" % (body, self.take_lines()) if self.is_complete else body

    # What httptools calls

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise _Stop  # a second reply to one request must not reach any client
        self.has_started, self.lines, self.consumed, self._reason = True, [], {}, b""

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_headers_complete(self) -> None:
        status, consumed = self._parser.get_status_code(), self.consumed
        if 100 <= status < 200 and status != 101:
            return  # an interim reply, which the final one follows
        is_websocket = consumed.get(b"upgrade", b"").lower() == b"websocket"
        if status == 101 and self._may_switch and is_websocket and self._parser.should_upgrade():
            self.status, self._head, self.framing = status, self.take_lines(), "closing"
            return
        coding, length = consumed.get(b"transfer-encoding"), consumed.get(b"content-length")
        if status < 200 or (coding is not None and coding.lower() != b"chunked"):
            self.error = "switched to a protocol or a transfer coding that was not asked for"
            raise _Stop
        self.status, self._head = status, self.take_lines()
        if length is not None and status != 204:
            self._head += b"content-length: %b\r\n" % length
        if self._bodyless or status == 204 or status == 304:
            self.framing = "length"
            if self._bodyless or coding or length not in (None, b"0"):
                self.is_complete = True  # a body might still follow, so do not reuse the connection
                raise _Stop
        else:
            self.framing = "length" if length is not None else "chunks" if coding else "closing"

    def on_chunk_header(self) -> None:
        self.is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self.is_between_chunks = True

    def on_message_complete(self) -> None:
        if self.status > 101:
            self.is_complete, self.is_reusable = True, self._parser.should_keep_alive()
