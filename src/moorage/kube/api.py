"""Calls to the API server.

kubernetes_asyncio reads the kubeconfig and gets the credentials. The calls go straight through its
HTTP library, and are decoded into the few fields that we read: its own models are far slower.
"""

import os
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from kubernetes_asyncio import config as kubeconfigs
from kubernetes_asyncio.client.configuration import Configuration
from msgspec import Raw, Struct

from moorage.formats import kube_objects
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable

T = TypeVar("T")

CALL_SECONDS = 20
WATCH_SECONDS = 60  # the server then closes it, so a connection that has died is soon noticed
PAGE = 1_000
AGENT = "moorage"  # also the name under which the API server records our writes

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PATCH = "application/strategic-merge-patch+json"


class Refused(MoorageError):
    """The API server's own answer of no. The call had no effect."""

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
        return kube_objects.convert(msgspec.json.decode(raw), kind)


class Api:
    """By a kubeconfig, or "in-cluster". The default is KUBECONFIG, the pod's account, or ~/.kube/config.

    It can be entered many times, and signs in once: that may run a cloud's slow program.
    """

    def __init__(self, kubeconfig: str | None = None) -> None:
        self.namespace = "default"
        self._source, self._is_signed_in = kubeconfig, False

    async def __aenter__(self) -> Self:
        if not self._is_signed_in:
            await self._sign_in()
        self._session = aiohttp.ClientSession(headers={"user-agent": AGENT})
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def _sign_in(self) -> None:
        """No error may quote the file, which holds secrets."""
        config, source = Configuration(), self._source or os.environ.get("KUBECONFIG")
        if not source:
            is_inside = "KUBERNETES_SERVICE_HOST" in os.environ
            source = "in-cluster" if is_inside else os.path.expanduser("~/.kube/config")
        try:
            if source == "in-cluster":
                kubeconfigs.load_incluster_config(config)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                loader = await kubeconfigs.load_kube_config(source, None, config, False)
                context = (loader.current_context or {}).get("context", {})
                self.namespace = context.get("namespace") or "default"
            trust = ssl.create_default_context(cafile=config.ssl_ca_cert)
            if config.cert_file:
                trust.load_cert_chain(config.cert_file, config.key_file)
        except Exception as error:
            is_safe = isinstance(error, (kubeconfigs.ConfigException, OSError))
            cause = str(error)[:200] if is_safe else "it is not a valid kubeconfig"
            raise InvalidInput(f"cannot sign in to Kubernetes with {source}: {cause}") from None
        if not config.verify_ssl:
            trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
        self._config, self._trust, self._is_signed_in = config, trust, True

    async def call(self, method: str, path: str, body: object = None, **query: str) -> bytes:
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
                items += (decode(each, kind) for each in page.items)
            if not page.metadata.more:
                return items, page.metadata.version
            query["continue"] = page.metadata.more

    async def watch(
        self, path: str, kind: type[T], version: str, **query: str
    ) -> AsyncIterator[tuple[T | None, bool, str]]:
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
                        version = decode(event.object, _Listing).metadata.version
                        item = None if event.type == "BOOKMARK" else decode(event.object, kind)
                        yield item, event.type == "DELETED", version

    async def _send(
        self, method: str, path: str, body: object, query: dict[str, str], seconds: float
    ) -> aiohttp.ClientResponse:
        headers = {"content-type": _PATCH if method == "PATCH" else "application/json"}
        if token := await self._config.get_api_key_with_prefix("BearerToken"):
            headers["authorization"] = token.strip()
        answer = await self._session.request(
            method,
            str(self._config.host).rstrip("/") + path,
            params=query,
            data=None if body is None else msgspec.json.encode(body),
            headers=headers,
            ssl=self._trust,
            server_hostname=self._config.tls_server_name,
            proxy=self._config.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, connect=CALL_SECONDS),
        )
        if answer.status < 300:
            return answer
        async with answer:
            error = _error(answer.status, await answer.read())
        if answer.status == 401:  # a token that has run out may have a successor
            await self._sign_in()
        raise error

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """aiohttp's own errors carry the request's headers."""
        try:
            yield
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            if isinstance(error, msgspec.DecodeError):
                cause = f"its answer cannot be read: {error}"
            raise Unavailable(f"Kubernetes at {self._config.host} failed: {cause}") from None


def _error(status: int, body: bytes | Raw) -> MoorageError:
    try:
        said: dict[str, Any] = msgspec.json.decode(body, type=dict)
        causes = [each["message"] for each in (said.get("details") or {}).get("causes", ())]
        message = " ".join([said["message"], *(each for each in causes if status == 429)])
    except (msgspec.DecodeError, KeyError, TypeError):
        message = "with no reason"
    message = f"Kubernetes answered {status}: {message[:500]}"
    if not 400 <= status < 500:
        return Unavailable(message)
    return (Forbidden if status in (401, 403) else Refused)(status, message)
