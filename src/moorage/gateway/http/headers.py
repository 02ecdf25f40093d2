"""What the heads of requests and of replies share. Lines are kept as bytes, each with its CRLF."""

import re

# These belong to one connection, so they are read here and never passed on.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)
WORKER = b"x-moorage-worker"
TO_WEBSOCKET = b"connection: upgrade\r\nupgrade: websocket\r\n"

_PLAIN_CONNECTION = (b"keep-alive", b"close")
_ACCEPT_ENCODING = re.compile(rb"(?im)^accept-encoding:.*\n")


def without_accept_encoding(lines: bytes) -> bytes:
    """For a request whose reply the gateway reads."""
    return _ACCEPT_ENCODING.sub(b"", lines)


class HeaderParser:
    """Sorts headers from httptools: `consumed` are read by the gateway, and `lines` are passed on."""

    CONSUMED: frozenset[bytes]

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.consumed: dict[bytes, bytes] = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        key = name.lower()
        if key not in self.CONSUMED:
            self.lines.append(b"%b: %b\r\n" % (name, value))
        elif key in self.consumed:
            self.consumed[key] += b"," + value
        else:
            self.consumed[key] = value.rstrip()

    def take_lines(self) -> bytes:
        """The end-to-end headers. `Connection` may name more that are for this hop only."""
        lines, self.lines = self.lines, []
        connection = self.consumed.get(b"connection")
        if connection is not None and connection not in _PLAIN_CONNECTION:
            named = {name.strip() for name in connection.lower().split(b",")}
            lines = [line for line in lines if line.partition(b":")[0].lower() not in named]
        return b"".join(lines)
