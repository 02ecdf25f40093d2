"""The replies that the gateway makes itself. Errors are JSON in OpenAI's shape."""

from http import HTTPStatus
from typing import NamedTuple

import msgspec

from moorage.routing import Unroutable


class Answer(NamedTuple):
    status: int
    body: bytes
    content_type: bytes = b"application/json"
    lines: bytes = b""

    def framed(self, ending: bytes, *, bodyless: bool) -> bytes:
        return b"HTTP/1.1 %d %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n%b%b\r\n%b" % (
            self.status,
            HTTPStatus(self.status).phrase.encode(),
            self.content_type,
            len(self.body),
            self.lines,
            ending,
            b"" if bodyless else self.body,
        )


_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LINES = {
    401: b"www-authenticate: Bearer\r\n",
    429: b"retry-after: 1\r\n",
    503: b"retry-after: 1\r\n",
}
_UNROUTABLE = {
    "at_capacity": (429, "at_capacity"),
    "no_worker": (503, "no_worker"),
    "unknown_model": (404, "model_not_found"),
}


def json(value: object, status: int = 200) -> Answer:
    return Answer(status, msgspec.json.encode(value))


def error(status: int, code: str, message: str, lines: bytes = b"") -> Answer:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return json(body, status)._replace(lines=_LINES.get(status, b"") + lines)


def unroutable(why: Unroutable) -> Answer:
    return error(*_UNROUTABLE[why.code], why.message)
