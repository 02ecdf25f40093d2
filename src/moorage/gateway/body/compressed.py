"""Reads a body that its client has compressed."""

import re
import zlib
from contextlib import suppress

from moorage.gateway.http.requests import Request

_CONTENT_ENCODING = re.compile(rb"(?im)^content-encoding: *(?:gzip|deflate) *\r\n")


def readable_body(request: Request, most: int, *, is_rewritten: bool) -> bytes:
    """The body as it came, unless it is gzip or deflate that expands to at most `most` bytes.

    A request that `is_rewritten` is sent on expanded.
    """
    if _CONTENT_ENCODING.search(request.lines):
        with suppress(zlib.error):
            stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either kind of header
            body = stream.decompress(request.body, most + 1)
            if stream.eof and len(body) <= most:
                if is_rewritten:
                    request.body, request.lines = body, _CONTENT_ENCODING.sub(b"", request.lines)
                return body
    return request.body
