"""Calls to the API server. Answers are decoded into the few fields that we read."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from msgspec import Raw, Struct

from moorage.formats.kubernetes import objects
from moorage.kube import transport
from moorage.kube.credentials import Credential, Credentials
from moorage.kube.kubeconfig import current_context, default_source
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable

T = TypeVar("T")
R = TypeVar("R", bound=objects.Resource)

CALL_SECONDS = 20
WATCH_SECONDS = 60  # the server then closes it, so a connection that has died is soon noticed
PAGE = 1_000
MOST_RETRIES = 10  # of a call that is answered with Retry-After, as in client-go
AGENT = "moorage"  # also the name under which the API server records our writes

# A merge patch replaces lists whole, and is the only kind that a custom resource takes.
_CONTENT_TYPES = {
    "PATCH": "application/strategic-merge-patch+json",
    "MERGE": "application/merge-patch+json",
}


class Refused(MoorageError):
    """The API server rejected the call, which had no effect."""

    code = "refused"

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Forbidden(Refused, Denied):
    code = Denied.code


class _Cursor(Struct, rename={"version": "resourceVersion", "more": "continue"}):
    version: str = ""
    more: str = ""


class _Listing(Struct):
    metadata: _Cursor
    items: list[Raw] = []


class _Event(Struct):
    type: str
    object: Raw


def decode(raw: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError:  # most likely a null
        return objects.convert(msgspec.json.decode(raw), kind, empty=(None,))


class Api:
    """By a kubeconfig, or "in-cluster". The default is KUBECONFIG, the pod's account, or ~/.kube/config.

    The cluster and the context are those of the start, whatever the files come to say. It can be
    entered many times, even at once, and keeps its credentials in between.
    """

    def __init__(self, kubeconfig: str | None = None) -> None:
        self.namespace = "default"
        self._source = kubeconfig or default_source()
        self._is_pinned, self._entries = False, 0
        with suppress(InvalidInput):  # `__aenter__` raises it again, so a server can still start
            self._pin()

    def _pin(self) -> None:
        context = current_context(self._source)
        self._proxy = transport.proxy_for(context.cluster.server, context.cluster.proxy_url)
        if (
            self._proxy
            and self._proxy.scheme in transport.SOCKS
            and context.cluster.tls_server_name
        ):
            raise InvalidInput("tls-server-name is not supported through a socks5 proxy")
        self._cluster, self.namespace = context.cluster, context.namespace
        self._credentials, self._is_pinned = Credentials(context), True

    async def __aenter__(self) -> Self:
        with self._signing_in(InvalidInput):
            if not self._is_pinned:
                self._pin()
            await self._credentials.get()
        if not self._entries:
            encoding = "identity" if self._cluster.disable_compression else "gzip"
            headers = {"user-agent": AGENT, "accept-encoding": encoding}
            self._session = transport.session(self._proxy, headers=headers)
        self._entries += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._entries -= 1
        if not self._entries:
            await self._session.close()

    async def call(self, method: str, path: str, body: object = None, **query: str) -> bytes:
        """`method` is one of HTTP's, or MERGE for a merge patch."""
        with self._failures():
            async with await self._send(method, path, body, query, CALL_SECONDS) as answer:
                return await answer.read()

    async def get(self, path: str, kind: type[T], **query: str) -> T:
        with self._failures():
            return decode(await self.call("GET", path, **query), kind)

    async def list(self, path: str, kind: type[T], **query: str) -> tuple[list[T], str]:
        """Every item, and the version to watch from."""
        items: list[T] = []
        while True:
            page = await self.get(path, _Listing, limit=str(PAGE), **query)
            with self._failures():
                items += (decode(item, kind) for item in page.items)
            if not page.metadata.more:
                return items, page.metadata.version
            query["continue"] = page.metadata.more

    async def watch(
        self, path: str, kind: type[R], version: str, **query: str
    ) -> AsyncIterator[tuple[R | None, bool, str]]:
        """Each item, whether it has gone, and its version. None when it opens, and for a bookmark."""
        query |= {"watch": "1", "allowWatchBookmarks": "1", "resourceVersion": version}
        query["timeoutSeconds"] = str(WATCH_SECONDS)
        with self._failures():
            seconds = WATCH_SECONDS + CALL_SECONDS
            async with await self._send("GET", path, None, query, seconds) as answer:
                yield None, False, version
                rest = b""
                async for chunk in answer.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for event in (decode(line, _Event) for line in lines):
                        if event.type == "ERROR":
                            raise _error(decode(event.object, dict).get("code", 500), event.object)
                        if event.type == "BOOKMARK":
                            yield None, False, decode(event.object, _Listing).metadata.version
                        else:
                            item = decode(event.object, kind)
                            yield item, event.type == "DELETED", item.metadata.resource_version

    async def _send(
        self, method: str, path: str, body: object, query: dict[str, str], seconds: float
    ) -> aiohttp.ClientResponse:
        """Tries again once after a 401, and after each Retry-After that ends within CALL_SECONDS."""
        deadline, retries, was_rejected = monotonic() + CALL_SECONDS, 0, False
        while True:
            with self._signing_in(Unavailable):
                credential = await self._credentials.get()
            answer = await self._request(credential, method, path, body, query, seconds)
            if answer.status < 300:
                return answer
            async with answer:
                content = await answer.read()
            if answer.status == 401 and not was_rejected:
                self._credentials.reject(credential)
                was_rejected = True
                continue
            pause = _retry_after(answer, content)
            if pause is None or monotonic() + pause > deadline or retries == MOST_RETRIES:
                raise _error(answer.status, content)
            retries += 1
            await asyncio.sleep(pause)

    async def _request(
        self,
        credential: Credential,
        method: str,
        path: str,
        body: object,
        query: dict[str, str],
        seconds: float,
    ) -> aiohttp.ClientResponse:
        content_type = _CONTENT_TYPES.get(method, "application/json")
        return await self._session.request(
            "PATCH" if method == "MERGE" else method,
            self._cluster.server.rstrip("/") + path,
            params=query,
            data=None if body is None else msgspec.json.encode(body),
            headers=[("content-type", content_type), *credential.headers],
            ssl=credential.tls,
            server_hostname=self._cluster.tls_server_name or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, connect=CALL_SECONDS),
        )

    @contextmanager
    def _signing_in(self, failure: type[MoorageError]) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            raise failure(f"cannot sign in to Kubernetes with {self._source}: {error}") from None

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """Replaces aiohttp's own errors, which carry the request's headers and so its token."""
        try:
            yield
        except (*transport.FAILURES, msgspec.DecodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            if isinstance(error, msgspec.DecodeError):
                cause = f"its answer cannot be read: {error}"
            elif isinstance(error, aiohttp.ClientHttpProxyError):
                cause = f"the proxy answered {error.status}"
            elif isinstance(error, aiohttp.ClientConnectorCertificateError):
                cause = str(error.certificate_error)
            route = f", through the proxy {self._proxy.host}," if self._proxy else ""
            server = self._cluster.server
            raise Unavailable(f"Kubernetes at {server}{route} failed: {cause}") from None


def _retry_after(answer: aiohttp.ClientResponse, content: bytes) -> int | None:
    """The seconds to wait before the same call is sent again, or None if it should not be.

    A write that failed with a 5xx may yet take effect, and its caller must know of that. An eviction
    that a disruption budget refuses is a 429 too, but that is an answer, and no sign of overload.
    """
    is_overload = answer.status == 429 and b'"DisruptionBudget"' not in content
    is_failed_read = answer.status >= 500 and answer.method == "GET"
    seconds = answer.headers.get("retry-after", "")
    return int(seconds) if (is_overload or is_failed_read) and seconds.isdecimal() else None


def _error(status: int, body: bytes | Raw) -> MoorageError:
    try:
        reply: dict[str, Any] = msgspec.json.decode(body, type=dict)
        causes = [cause["message"] for cause in (reply.get("details") or {}).get("causes", ())]
        message = " ".join([reply["message"], *(cause for cause in causes if status == 429)])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = "with no reason"
    message = f"Kubernetes answered {status}: {message[:500]}"
    if not 400 <= status < 500:
        return Unavailable(message)
    return (Forbidden if status in (401, 403) else Refused)(status, message)
