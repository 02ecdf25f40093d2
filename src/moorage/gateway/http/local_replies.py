"""The replies that the gateway makes itself. Errors are JSON in the shape of the caller's API."""

import re
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from moorage.routing import Unroutable

_ANTHROPIC_ROUTE = re.compile(rb"/v1/messages($|[/?])")


class LocalReply(NamedTuple):
    """An error's `body` is in OpenAI's shape."""

    status: int
    body: bytes
    content_type: bytes = b"application/json"
    lines: bytes = b""
    anthropic_body: bytes | None = None

    def encode(self, target: bytes, connection_header: bytes, *, bodyless: bool) -> bytes:
        """The bytes to send in reply to a request for `target`."""
        body = self.body
        if self.anthropic_body is not None and _ANTHROPIC_ROUTE.match(target):
            body = self.anthropic_body
        return (
            b"HTTP/1.1 %d %b\r\ndate: %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n%b%b\r\n%b"
            % (
                self.status,
                HTTPStatus(self.status).phrase.encode(),
                formatdate(usegmt=True).encode(),
                self.content_type,
                len(body),
                self.lines,
                connection_header,
                b"" if bodyless else body,
            )
        )


_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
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


def json(value: object, status: int = 200) -> LocalReply:
    return LocalReply(status, msgspec.json.encode(value))


def error(status: int, code: str, message: str, lines: bytes = b"") -> LocalReply:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    openai = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    anthropic = {"type": "error", "error": {"type": kind, "message": message}}
    return json(openai, status)._replace(
        lines=_LINES.get(status, b"") + lines, anthropic_body=msgspec.json.encode(anthropic)
    )


def not_json(cause: Exception) -> LocalReply:
    return error(400, "malformed_request", f"the body must be a JSON object: {cause}")


def rate_limited(message: str, seconds: int) -> LocalReply:
    return error(429, "rate_limit_exceeded", message)._replace(
        lines=b"retry-after: %d\r\n" % seconds
    )


def unroutable(why: Unroutable) -> LocalReply:
    return error(*_UNROUTABLE[why.code], why.message)
