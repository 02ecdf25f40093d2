"""Reads a request's body and query, within limits, into what its route declares."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from moorage.formats import wire
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.node import Node
from moorage.model.workload import Workload
from moorage.server.http.asgi import Receive, Scope
from moorage.server.http.calls import Route
from moorage.server.http.connections import ARRIVED
from moorage.server.http.problems import TooLarge

MAX_BODY = 2**20
BODY_SECONDS = 20

_QUERY: dict[type, Any] = {
    str: lambda value: fields.name(value, 8_192),
    bool: fields.flag,
    int: lambda value: fields.whole(value, 0, 2**53),
}


async def raw_body(scope: Scope, receive: Receive, headers: Mapping[bytes, bytes]) -> bytes:
    too_large = int(headers.get(b"content-length", 0)) > MAX_BODY
    body, more = b"", b"content-length" in headers or b"transfer-encoding" in headers
    try:
        async with nullcontext() if ARRIVED in scope else asyncio.timeout(BODY_SECONDS):
            while more and not too_large:
                message = await receive()
                if message["type"] != "http.request":
                    raise InvalidInput("the body was cut off")
                body, more = body + message["body"], message.get("more_body", False)
                too_large = len(body) > MAX_BODY
    except TimeoutError:
        raise InvalidInput(f"the body did not arrive within {BODY_SECONDS} s") from None
    if too_large:
        raise TooLarge(f"the body is over the limit of {MAX_BODY:,} bytes")
    return body


def body(route: Route, raw: bytes) -> Any:
    """A lone workload or node stays plain data, since its route supplies the name."""
    data = wire.parse_body(raw) if raw.strip() not in (b"", b"null") else {}
    if route.body in (Workload, Node):
        return fields.record(data, wire.FIELDS[route.body])
    if route.body is None:
        if data != {}:
            raise InvalidInput("this call takes no body; its options go in the query")
        return None
    try:
        return msgspec.convert(data, route.body, dec_hook=wire.from_plain)
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)[:1_000]) from None


def query(route: Route, raw: bytes) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in parse_qsl(raw.decode("latin-1"), keep_blank_values=True) if raw else ():
        if key not in route.query:
            raise InvalidInput(fields.unknown("parameter", key, list(route.query) or ["none"]))
        if key in values:
            raise InvalidInput("is given twice; keep one", (key,))
        values[key] = fields.field(key, _QUERY[route.query[key]], value)
    return values
