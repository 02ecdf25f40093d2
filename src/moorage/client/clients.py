"""The two clients. They differ only in how they wait; `verbs` and `exchange` have all the rest."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Self

from urllib3 import BaseHTTPResponse

from moorage.client import long_polls
from moorage.client.blocking_http import BlockingHttp
from moorage.client.bulk_verbs import BulkVerbs
from moorage.client.exchange import (
    MOST_CALLS,
    Attempts,
    EventReader,
    NoAnswer,
    Request,
    Servers,
)
from moorage.client.methods import Awaiting, Blocking, awaitable, blocking, with_verbs
from moorage.client.service_verbs import ServiceVerbs
from moorage.client.usage_verbs import UsageVerbs
from moorage.client.verbs import Verbs
from moorage.fleet.changes import Change
from moorage.formats import wire
from moorage.model.errors import Unavailable

if TYPE_CHECKING:
    from aiohttp import ClientResponse


_RETRIED = (NoAnswer, Unavailable)
_REOPEN_SECONDS = 0.1


@with_verbs(blocking)
class Client(Verbs, BulkVerbs, ServiceVerbs, UsageVerbs, Blocking):
    """A server's fleet. It is safe to share between threads.

    `url` is one server or several, by default `MOORAGE_URL`, and `token` is by default
    `MOORAGE_TOKEN`. Each try may take `timeout` seconds. A call that fails is tried again on each
    server in turn, for `retry_for` seconds, and takes effect at most once. Then it raises
    `Unavailable`. `ca` is a PEM file to trust, by default `MOORAGE_CA`.

    Any number of calls may be made at once. They take turns at 100 connections, and the time until
    its turn is no part of a try. Waits and event streams have connections of their own.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        timeout: float = 5,
        retry_for: float = 15,
        ca: str | None = None,
    ) -> None:
        self._servers = Servers(url, token, timeout, retry_for, ca)
        origins = (address.origin for address in self._servers.addresses)
        self._http = BlockingHttp(
            origins, MOST_CALLS + long_polls.limit(), verify=self._servers.tls
        )
        self._slots, self._queue_lock = threading.Semaphore(MOST_CALLS), threading.Lock()

    def follow(self, after: int | None = None, *, tenant: str | None = None) -> Iterator[Change]:
        """Each change after `after`, or from now, without end. It resumes by itself on any server."""
        for event in self._follow(EventReader(after, tenant, follow=True)):
            yield event.change()

    def _follow(self, reader: EventReader) -> Iterator[wire.Event]:
        while True:
            with long_polls.admit(reader.request()) as (request, pause):
                response, body = self._send(request, stream=request.is_long_poll)
                with closing(response):
                    for chunk in self._http.chunks(response) if request.is_long_poll else [body]:
                        yield from reader.events(chunk)
                time.sleep(pause or _REOPEN_SECONDS)

    def _ask(self, request: Request) -> bytes:
        if not request.is_long_poll:
            return self._send(request)[1]
        with long_polls.admit(request) as (request, pause):
            time.sleep(pause)
            return self._send(request)[1]

    def _send(self, request: Request, *, stream: bool = False) -> tuple[BaseHTTPResponse, bytes]:
        """A success and its body, which for a stream is left to be read."""
        attempts = Attempts(self._servers, request)
        while True:
            with nullcontext() if request.is_long_poll else self._slot():
                message = attempts.next()
                try:
                    response = self._http.open(message)
                    body = b"" if stream and response.status == 200 else self._http.read(response)
                    attempts.check(response.status, body, response.headers.get("retry-after"))
                    return response, body
                except _RETRIED as error:
                    pause = attempts.pause_after(error)
            time.sleep(pause)

    @contextmanager
    def _slot(self) -> Iterator[None]:
        with self._queue_lock:  # first come, first served: a semaphore alone lets one thread hog it
            self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stored_events(
    client: Client, after: int | None, tenant: str | None, *, follow: bool
) -> Iterator[wire.Event]:
    """What `follow` or `changes` would give, with their times. For the command line alone."""
    reader = EventReader(after if follow else after or 0, tenant, follow=follow)
    return client._follow(reader) if follow else reader.events(client._ask(reader.request()))


@with_verbs(awaitable)
class AsyncClient(Verbs, BulkVerbs, ServiceVerbs, UsageVerbs, Awaiting):
    """`Client`, for asyncio. It may be built outside an event loop, and used in several."""

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        timeout: float = 5,
        retry_for: float = 15,
        ca: str | None = None,
    ) -> None:
        from moorage.client.async_http import AsyncHttp  # aiohttp is slow to import

        self._servers = Servers(url, token, timeout, retry_for, ca)
        self._http = AsyncHttp(verify=self._servers.tls)

    async def follow(
        self, after: int | None = None, *, tenant: str | None = None
    ) -> AsyncIterator[Change]:
        """Each change after `after`, or from now, without end. It resumes by itself on any server."""
        reader = EventReader(after, tenant, follow=True)
        http = await self._http.connections()
        while True:
            with long_polls.admit(reader.request()) as (request, pause):
                response, body = await self._send(request, stream=request.is_long_poll)
                with closing(response):
                    while chunk := body or await http.chunk(response):
                        body = b""
                        for event in reader.events(chunk):
                            yield event.change()
                await asyncio.sleep(pause or _REOPEN_SECONDS)

    async def _ask(self, request: Request) -> bytes:
        if not request.is_long_poll:
            return (await self._send(request))[1]
        with long_polls.admit(request) as (request, pause):
            await asyncio.sleep(pause)
            return (await self._send(request))[1]

    async def _send(
        self, request: Request, *, stream: bool = False
    ) -> tuple["ClientResponse", bytes]:
        """A success and its body, which for a stream is left to be read."""
        attempts, http = Attempts(self._servers, request), await self._http.connections()
        while True:
            async with nullcontext() if request.is_long_poll else http.slots:
                message = attempts.next()
                try:
                    response = await http.open(message)
                    body = b"" if stream and response.status == 200 else await http.read(response)
                    attempts.check(response.status, body, response.headers.get("retry-after"))
                    return response, body
                except _RETRIED as error:
                    pause = attempts.pause_after(error)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        await self._http.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
