"""A server that stands by passes each call to the leader, so that any of them can be asked."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import closing, suppress
from typing import TypeVar

from aiohttp import ClientResponse

from moorage import listening
from moorage.client.async_http import AsyncHttp, Connections
from moorage.client.exchange import Message
from moorage.model.errors import Unavailable
from moorage.server.http.asgi import HttpResponse, Stream
from moorage.server.http.dispatch import Headers

T = TypeVar("T")

FORWARDED = b"x-moorage-forwarded"
CONNECT_SECONDS = 2
READ_SECONDS = 90  # longer than the longest wait
_SENT = (b"authorization", b"content-type", b"idempotency-key", b"if-match", b"last-event-id")
_RETURNED = ("etag", "retry-after", "www-authenticate", "cache-control")


class Forwarder:
    def __init__(self, ca: str | None) -> None:
        self._http = AsyncHttp(verify=listening.trusting(ca))

    async def forward(
        self,
        leader_url: str,
        gone: asyncio.Event,
        method: str,
        target: bytes,
        headers: Headers,
        body: bytes,
    ) -> HttpResponse:
        """`gone` is set when the leader changes, which ends the wait for one that is frozen."""
        if FORWARDED in headers:
            raise Unavailable("the servers do not agree yet on which of them leads")
        sent = {name: headers[name] for name in _SENT if name in headers} | {FORWARDED: b"1"}
        message = Message(
            method,
            leader_url,
            _text(target),
            {_text(name): _text(value) for name, value in sent.items()},
            body or None,
            CONNECT_SECONDS,
            READ_SECONDS,
        )
        http = await self._http.connections()
        response = await _unless_leader_gone(gone, http.open(message))
        kept = {name: response.headers[name] for name in _RETURNED if name in response.headers}
        kind = response.headers.get("content-type", "application/json").partition(";")[0]
        if kind == "text/event-stream":
            return HttpResponse(200, Stream(_relay(http, response, gone)), kind, kept)
        with closing(response):
            return HttpResponse(
                response.status, await _unless_leader_gone(gone, http.read(response)), kind, kept
            )

    async def close(self) -> None:
        await self._http.close()


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


async def _relay(
    http: Connections, response: ClientResponse, gone: asyncio.Event
) -> AsyncIterator[bytes]:
    with closing(response), suppress(Unavailable):  # the reader resumes from its last number
        while chunk := await _unless_leader_gone(gone, http.chunk(response)):
            yield chunk


async def _unless_leader_gone(gone: asyncio.Event, work: Awaitable[T]) -> T:
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(gone.wait())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if task.done() and task.exception() is None:
            return task.result()
        raise Unavailable(
            "the leader did not answer; the outcome is unknown, and it is safe to repeat"
        )
    finally:
        task.cancel()
        watch.cancel()
