"""A server that stands by passes each call to the leader, so that any of them can be asked."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

import httpx

from moorage.model.errors import Unavailable
from moorage.server.answering import Answer, Headers
from moorage.server.calls import Stream

T = TypeVar("T")

FORWARDED = b"x-moorage-forwarded"
_SENT = (b"authorization", b"content-type", b"idempotency-key", b"if-match", b"last-event-id")
_RETURNED = ("etag", "retry-after", "www-authenticate", "cache-control")


class Forwarder:
    def __init__(self, ca: str | None) -> None:
        self._client = httpx.AsyncClient(
            verify=ssl.create_default_context(cafile=ca),
            timeout=httpx.Timeout(90, connect=2),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
            trust_env=False,
        )

    async def forward(
        self,
        leader: str,
        gone: asyncio.Event,
        method: str,
        target: bytes,
        headers: Headers,
        body: bytes,
    ) -> Answer:
        """`gone` is set when another leads. A frozen leader would keep the caller waiting."""
        if FORWARDED in headers:
            raise Unavailable("the servers do not agree yet on which of them leads")
        sent = {name: headers[name] for name in _SENT if name in headers} | {FORWARDED: b"1"}
        request = self._client.build_request(method, leader, headers=sent, content=body)
        request.extensions["target"] = target  # exactly as it came
        response = await _unless(gone, self._client.send(request, stream=True))
        kept = {name: response.headers[name] for name in _RETURNED if name in response.headers}
        kind = response.headers.get("content-type", "application/json").partition(";")[0]
        if kind == "text/event-stream":
            return Answer(200, Stream(_relay(response, gone)), kind, kept)
        try:
            return Answer(response.status_code, await _unless(gone, response.aread()), kind, kept)
        finally:
            await response.aclose()

    async def close(self) -> None:
        await self._client.aclose()


async def _relay(response: httpx.Response, gone: asyncio.Event) -> AsyncIterator[bytes]:
    chunks = response.aiter_raw()
    try:
        while chunk := await _unless(gone, anext(chunks, b"")):
            yield chunk
    except Unavailable:
        return  # the reader resumes from its last number
    finally:
        await asyncio.shield(response.aclose())


async def _unless(gone: asyncio.Event, work: Awaitable[T]) -> T:
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(gone.wait())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if task.done() and task.exception() is None:  # not all that httpx lets through is its own
            return task.result()
        raise Unavailable(
            "the leader did not answer; the outcome is unknown, and it is safe to repeat"
        )
    finally:
        task.cancel()
        watch.cancel()
