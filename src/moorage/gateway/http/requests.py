"""Framing of a client's requests: bytes in, whole requests out. No I/O.

A request is read whole before it is routed, since the body names the model, and may be needed again
for a retry. It is framed anew for the worker, so the two can never disagree on where it ends.
"""

import re
from collections import deque
from collections.abc import Callable

import httptools
from msgspec import Struct

from moorage.gateway.http import headers, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.named_key import NamedKey

SESSION = b"x-moorage-session"
_CREDENTIALS = (b"authorization", b"x-api-key")
_ABSOLUTE = re.compile(rb"(?i:https?)://[^/?#]*/?")


class Request(Struct, gc=False):
    """`lines` go to the worker as they are. `consumed` are the headers that the gateway reads."""

    method: bytes
    target: bytes
    lines: bytes
    consumed: dict[bytes, bytes]
    keep_alive: bool
    is_http10: bool  # HTTP/1.0, which has no chunks
    body: bytes = b""
    is_anonymous: bool = False  # admitted with no key, so the worker's key is not added to it
    key: NamedKey | None = None
    is_websocket: bool = False

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0]

    def is_preflight(self) -> bool:
        """Whether it is a browser's CORS preflight, which has no body."""
        lines = b"\n" + self.lines.lower()
        return (
            self.method == b"OPTIONS"
            and b"\norigin:" in lines
            and b"\naccess-control-request-method:" in lines
            and b"transfer-encoding" not in self.consumed
            and self.consumed.get(b"content-length", b"0") == b"0"
        )

    def credentials(self) -> bytes:
        lines = b""
        for name in _CREDENTIALS:
            if name in self.consumed:
                lines += b"%b: %b\r\n" % (name, self.consumed[name])
        return lines

    def head(self, host: bytes, forwarded_for: bytes, credentials: bytes | None) -> bytes:
        """For a worker. With no `credentials` given, the client's are passed on."""
        consumed = self.consumed
        if self.is_anonymous:
            credentials = b""
        has_body = b"content-length" in consumed or b"transfer-encoding" in consumed
        return b"%b %b HTTP/1.1\r\nhost: %b\r\n%b%bx-forwarded-for: %b\r\n%b\r\n" % (
            self.method,
            self.target,
            host,
            self.lines,
            self.credentials() if credentials is None else credentials,
            forwarded_for,
            b"content-length: %d\r\n" % len(self.body) if has_body else b"",
        )


class _Rejected(Exception):
    def __init__(self, reply: LocalReply) -> None:
        self.reply = reply


def _reject(status: int, code: str, message: str) -> _Rejected:
    return _Rejected(local_replies.error(status, code, message))


class RequestReader(headers.HeaderParser):
    """Fills `ready`, in order. A `LocalReply` there is a rejection, and nothing is read after it.

    `admit` may refuse a request by its head, before its body is taken.
    """

    CONSUMED = headers.HOP_BY_HOP | {
        b"host",
        b"expect",
        b"trailer",
        headers.WORKER,
        SESSION,
        *_CREDENTIALS,
    }

    def __init__(
        self, max_header: int, max_body: int, admit: Callable[[Request], LocalReply | None]
    ) -> None:
        super().__init__()
        self.ready: deque[Request | LocalReply] = deque()
        self.is_partial = False  # part of a request has arrived
        self.expects_continue = False
        self.has_rejected = False
        self._max_header, self._max_body, self._admit = max_header, max_body, admit
        self._parser = httptools.HttpRequestParser(self)
        self.target = b""  # of the latest request, as far as it has come
        self._request: Request | None = None
        self._body: bytes | bytearray = b""
        self._overhead = 0  # bytes since the last complete head or piece of body
        self._without_upgrade = b""

    def drop_body(self) -> None:
        self._body = b""

    def feed(self, data: bytes) -> None:
        self._overhead += len(data)
        try:
            while data:
                data = self._parse(data)
            if self._overhead > self._max_header:
                raise self._too_long()
        except _Rejected as rejected:
            self.ready.append(rejected.reply)
            self.has_rejected, self.is_partial, self.expects_continue = True, False, False
            self.drop_body()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # We switch only to WebSocket, but the parser has already skipped the body. Java's
            # client offers HTTP/2 like this on every POST.
            self._parser = httptools.HttpRequestParser(self)
            again, self._without_upgrade = self._without_upgrade, b""
            return again + data[upgrade.args[0] :]
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            raise _reject(
                400, "malformed_request", f"this is not valid HTTP/1.1: {error}"
            ) from None
        return b""

    def _too_long(self) -> _Rejected:
        limit = f"the limit of {self._max_header:,} bytes"
        return _reject(431, "headers_too_large", f"the headers are over {limit}")

    def _too_large(self) -> _Rejected:
        limit = f"the limit of {self._max_body:,} bytes"
        return _reject(413, "body_too_large", f"the body is over {limit}")

    # What httptools calls

    def on_message_begin(self) -> None:
        self.is_partial, self.lines, self.consumed, self.target = True, [], {}, b""

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_headers_complete(self) -> None:
        parser, consumed, target = self._parser, self.consumed, self.target
        method, version, lines = parser.get_method(), parser.get_http_version(), self.take_lines()
        self.consumed = {}  # for trailers, which are dropped
        if len(target) + len(lines) + sum(map(len, consumed.values())) > self._max_header:
            raise self._too_long()
        if version != "1.1" and version != "1.0":
            raise _reject(505, "malformed_request", "only HTTP/1.1 and 1.0 are spoken here")
        if not target.startswith(b"/"):
            target = _in_origin_form(method, target)
        is_websocket = parser.should_upgrade() and _opens_websocket(method, version, consumed)
        if parser.should_upgrade() and not is_websocket:
            consumed.pop(b"upgrade", None)
            kept = b"".join(b"%b: %b\r\n" % item for item in consumed.items())
            start = b"%b %b HTTP/%b\r\n" % (method, target, version.encode())
            self._without_upgrade = start + lines + kept + b"\r\n"
            return
        request = Request(
            method, target, lines, consumed, parser.should_keep_alive(), version == "1.0"
        )
        if is_websocket:
            request.is_websocket, request.lines = True, lines + headers.TO_WEBSOCKET
        self._check(request)
        self._request, self._overhead = request, 0

    def _check(self, request: Request) -> None:
        consumed = request.consumed
        if b"," in consumed.get(b"host", b"" if request.is_http10 else b","):
            raise _reject(400, "malformed_request", "a request has exactly one Host header")
        if b"transfer-encoding" in consumed and (
            request.is_http10 or consumed[b"transfer-encoding"].lower() != b"chunked"
        ):
            raise _reject(400, "malformed_request", "the only Transfer-Encoding is 1.1's chunked")
        if rejection := self._admit(request):
            raise _Rejected(rejection)
        if int(consumed.get(b"content-length", b"").lstrip(b"0") or 0) > self._max_body:
            raise self._too_large()
        if b"expect" in consumed and not request.is_http10:
            if consumed[b"expect"].lower() != b"100-continue":
                raise _reject(417, "malformed_request", "the only Expect is 100-continue")
            self.expects_continue = True

    def on_body(self, part: bytes) -> None:
        if self._body and isinstance(self._body, bytes):  # a body in one part is never copied
            self._body = bytearray(self._body)
        self._body += part
        self._overhead = 0
        if len(self._body) > self._max_body:
            raise self._too_large()

    def on_message_complete(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.body, self._body = bytes(self._body), b""
            self.ready.append(request)
            self.is_partial = self.expects_continue = False
            self._overhead = 0


def _opens_websocket(method: bytes, version: str, consumed: dict[bytes, bytes]) -> bool:
    has_body = consumed.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in consumed
    asked = method, version, consumed.get(b"upgrade", b"").lower()
    return asked == (b"GET", "1.1", b"websocket") and not has_body


def _in_origin_form(method: bytes, target: bytes) -> bytes:
    """A client may write a host into the target. It never decides where the request goes."""
    if absolute := _ABSOLUTE.match(target):
        return b"/" + target[absolute.end() :]
    if method == b"OPTIONS" and target == b"*":
        return target
    raise _reject(400, "malformed_request", "the target must be a path; this is no forward proxy")
