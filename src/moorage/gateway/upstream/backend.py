"""The gateway's record of one worker: how to reach it, and what it has been sent."""

import asyncio
import math
import ssl
import string
from bisect import bisect_left
from collections import Counter
from urllib.parse import quote, urlsplit

from moorage.gateway.http import headers
from moorage.gateway.http.requests import Request
from moorage.gateway.settings import TICK
from moorage.gateway.upstream.pool import MAX_PROBE_BYTES, ConnectionPool, probe
from moorage.gateway.upstream.sources import Sources
from moorage.gateway.upstream.targets import Target

PROBE_SECONDS = 5
FIRST_BYTE_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)  # seconds

_SAFE_IN_HEADER = string.punctuation.replace("%", "")


class WorkerStats:
    """Plain numbers, which are cheap to add to. `metrics.py` reads them at each scrape."""

    def __init__(self) -> None:
        self.requests = self.blocks = self.hits = self.ejections = self.event_losses = 0
        self.errors: Counter[str] = Counter()
        self.buckets = [0] * (len(FIRST_BYTE_BUCKETS) + 1)
        self.seconds = 0.0

    def first_byte(self, seconds: float) -> None:
        self.buckets[bisect_left(FIRST_BYTE_BUCKETS, seconds)] += 1
        self.seconds += seconds


class Backend:
    def __init__(
        self, target: Target, tls: ssl.SSLContext, *, checks_keys: bool, is_checked: bool
    ) -> None:
        url = urlsplit(target.url)
        is_secure = url.scheme == "https"
        port = url.port or (443 if is_secure else 80)
        self.name = target.worker.name
        self.pool, self.own_pool = (  # for clients' requests, and for the gateway's own
            ConnectionPool(url.hostname or "", port, tls if is_secure else None) for _ in range(2)
        )
        self.host = url.netloc.encode()
        quoted_name = quote(self.name, _SAFE_IN_HEADER).encode()
        self.worker_header = b"%b: %b\r\n" % (headers.WORKER, quoted_name)
        self.stats, self.sources = WorkerStats(), Sources(self.name)
        self.listed = frozenset[str]()  # by its /v1/models; empty if that is not known
        self.adapters = frozenset[str]()  # among those
        self.failed_splits = 0  # in a row, as a prefiller
        self.is_checked = is_checked  # it has a `HealthChecker`
        self.is_removed = False  # it gets no new requests, and finishes those that it has
        self.is_frozen = False  # it answers neither requests nor checks
        self.silent_for = math.inf  # seconds since it sent a byte in reply to a client's request
        self._checks_keys = checks_keys
        self.update(target)

    def update(self, target: Target) -> None:
        """`credentials` is None to pass the client's key on, unless the gateway has checked it."""
        self.target = target
        self.credentials = b"" if self._checks_keys else None
        if target.key is not None:
            self.credentials = b"authorization: Bearer %b\r\n" % target.key.encode()

    async def get(self, path: bytes, request: Request) -> tuple[int, bytes]:
        """A GET on behalf of a client's `request`, with the key that it would be sent with."""
        lines = request.credentials() if self.credentials is None else self.credentials
        async with asyncio.timeout(PROBE_SECONDS):
            return await probe(await self.pool.open(), self.host, path, lines)

    async def ask(
        self,
        path: bytes,
        body: bytes | None = None,
        most: int = MAX_PROBE_BYTES,
        on_behalf_of: Request | None = None,
    ) -> tuple[int, bytes]:
        """The gateway's own GET, or POST of JSON. Returns the status and body, or raises `OSError`."""
        lines = self.credentials
        if lines is None:
            lines = on_behalf_of.credentials() if on_behalf_of else b""
        if body is not None:
            lines += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        head = b"%b %b HTTP/1.1\r\nhost: %b\r\nuser-agent: moorage\r\n%b\r\n"
        head %= b"GET" if body is None else b"POST", path, self.host, lines
        return await self.own_pool.call(head + (body or b""), most)

    def tick(self) -> None:
        self.silent_for += TICK
        for pool in (self.pool, self.own_pool):
            if pool.idle:
                pool.tick()
