"""Finds the worker that has a response of OpenAI's Responses API. Engines do not share them.

A gateway remembers the ids in the replies that it relays. For any other id, such as one that came
through another gateway or before a restart, it asks the workers. So gateways share nothing, and no
id is rewritten. A named key's responses have its name in their `metadata`, which any gateway can read.
"""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from moorage.gateway.body import prompts
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.backend_set import BackendSet
from moorage.routing import Router

PATH = b"/v1/responses"
KEY_NAME_FIELD = "moorage_key"
MAX_CACHED_IDS = 100_000
MAX_SCANNED = 16 * 2**10  # bytes at the start of a reply, in which its id is looked for
PROBE_BATCH = 64

_BY_ID = re.compile(rb"/v1/responses/([^/]{1,256})(/.*)?")
_FIRST_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,256})"')


class _FollowUp(Struct):
    previous_response_id: str | None = None


class _Stored(Struct):
    metadata: dict[str, object] | None = None


class _Owner(NamedTuple):
    worker: str
    key: str | None  # the name of the one that made it, if that is known


_decode_follow_up = msgspec.json.Decoder(_FollowUp).decode
_decode_stored = msgspec.json.Decoder(_Stored).decode


def needed_id(request: Request) -> str | None:
    """The response that a request under `PATH` reads, deletes, cancels or continues."""
    if request.method == b"OPTIONS":  # a preflight has no key to probe the workers with
        return None
    by_id = _BY_ID.fullmatch(request.path)
    if by_id and (by_id[2] or request.method != b"POST"):  # a POST to /compact names no id
        return unquote(by_id[1])
    with suppress(*prompts.UNREADABLE):
        previous = prompts.read_json(_decode_follow_up, request.body).previous_response_id
        return previous if previous and len(previous) <= 256 else None
    return None


class StoredResponses:
    def __init__(self, backends: BackendSet, router: Router) -> None:
        self._backends, self._router = backends, router
        self._owners: OrderedDict[str, _Owner] = OrderedDict()

    def id_scanner(self, worker: str, request: Request) -> Callable[[bytes], bool]:
        """A function to call with each part of a reply's body, until it returns True."""
        start, is_made = b"", request.method == b"POST" and request.path == PATH
        owner = _Owner(worker, request.key.name if request.key and is_made else None)

        def scan(part: bytes) -> bool:
            nonlocal start
            start += part
            if found := _FIRST_ID.search(start, 0, MAX_SCANNED):
                response_id = found[1].decode(errors="replace")
                if is_made or response_id not in self._owners:
                    self._remember(response_id, owner)
            return found is not None or len(start) >= MAX_SCANNED

        return scan

    async def owner(self, response_id: str, request: Request) -> Backend | None:
        """The worker that has the response, if there is one that `request` may use."""
        by_name, key = self._backends.by_name, request.key and request.key.name
        known = self._owners.get(response_id)
        if known and known.worker in by_name and (known.key or not key):
            return by_name[known.worker] if key in (None, known.key) else None
        path = b"%b/%b" % (PATH, quote(response_id, safe="").encode())
        states = sorted(self._router.workers(), key=lambda state: state.inhibited)
        workers = [by_name[state.worker.name] for state in states if state.ready]
        for start in range(0, len(workers), PROBE_BATCH):
            if found := await _first_with(path, workers[start : start + PROBE_BATCH], request):
                self._remember(response_id, found)
                return by_name.get(found.worker) if key in (None, found.key) else None
        return None

    def _remember(self, response_id: str, owner: _Owner) -> None:
        self._owners[response_id] = owner
        if len(self._owners) > MAX_CACHED_IDS:
            self._owners.popitem(last=False)


async def _first_with(path: bytes, workers: list[Backend], request: Request) -> _Owner | None:
    """The first worker to answer 200. The others are not waited for, since one may be frozen."""

    async def ask(backend: Backend) -> _Owner | None:
        with suppress(OSError):
            status, body = await backend.get(path, request)
            return _Owner(backend.name, _key_name(body)) if status == 200 else None
        return None

    tasks = [asyncio.create_task(ask(backend)) for backend in workers]
    try:
        for answer in asyncio.as_completed(tasks):
            if found := await answer:
                return found
        return None
    finally:
        for task in tasks:
            task.cancel()


def _key_name(body: bytes) -> str | None:
    with suppress(*prompts.UNREADABLE):
        name = (_decode_stored(body).metadata or {}).get(KEY_NAME_FIELD)
        return name if isinstance(name, str) else None
    return None
