"""What all of a gateway's connections share."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Protocol

import structlog

from moorage import listening
from moorage.gateway.body_memory import BodyMemory
from moorage.gateway.engines import loads
from moorage.gateway.engines.caches import Caches
from moorage.gateway.http import headers, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.named_key import NamedKey
from moorage.gateway.http.requests import Request
from moorage.gateway.keys.key_file import ApiKeys
from moorage.gateway.queue import RequestQueue
from moorage.gateway.settings import TICK, Settings
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.backend_set import BackendSet
from moorage.gateway.upstream.retries import Failure
from moorage.gateway.upstream.stored_responses import StoredResponses
from moorage.gateway.usage.limits import RateLimiter
from moorage.gateway.usage.records import UsageLog
from moorage.routing import Router

PUBLIC_PATHS = (b"/-/healthz", b"/-/readyz")  # these need no key

log = structlog.get_logger()


class OpenConnection(Protocol):
    """What the proxy needs of a client's connection."""

    def backends_in_use(self) -> Iterator[Backend]: ...
    def tick(self) -> None: ...
    def close_if_idle(self) -> None: ...
    def abort(self) -> None: ...


class Proxy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.router = Router(policy=settings.policy, ratio=settings.ratio)
        self.queue = RequestQueue()
        self.bodies = BodyMemory(settings.max_buffered)
        trust = listening.trusting(settings.worker_ca)
        self.backends = BackendSet(settings, self.router, trust, self.queue.dispatch)
        self.caches = Caches(self.router, self.backends.adapters) if settings.cache_events else None
        self._follow_engines()
        self.stored_responses = StoredResponses(self.backends, self.router)
        self.keys: ApiKeys | None = None
        self.limiters: dict[str, RateLimiter] = defaultdict(RateLimiter)  # by a key's name
        self.usage_log = UsageLog(settings.usage_log) if settings.usage_log else None
        self.connections: set[OpenConnection] = set()
        self.local_errors: Counter[int] = Counter()
        self.retries = self.retries_denied = self.splits = self.splits_failed = 0
        self.following: set[str] = set()  # the services for which the server answers
        self.is_stopping = False
        self.on_held: list[Callable[[], None]] = []  # a request waits for a deployment's worker
        self._logged_this_tick: set[str] = set()  # workers' names

    def _follow_engines(self) -> None:
        settings, followers = self.settings, self.backends.followers
        reads_loads = settings.policy not in ("round-robin", "random")
        if reads_loads and settings.health_path and settings.metrics_path:
            path, interval = settings.metrics_path.encode(), settings.health_interval / 2
            workers = self.backends.by_name
            followers.append(
                lambda backend: loads.follow(backend, self.router, path, interval, workers)
            )
        if self.caches:
            followers.append(self.caches.follow)

    def admit(self, request: Request) -> LocalReply | None:
        if self.keys is None or request.path in PUBLIC_PATHS:
            return None
        if self.keys.admit(request):
            return _forbidden(request, request.key) if request.key else None
        if request.is_preflight():  # a browser sends no key with it, and the worker answers it
            request.is_anonymous = True
            return None
        return local_replies.error(
            401, "invalid_api_key", "give a valid key, as 'Authorization: Bearer KEY'"
        )

    def in_flight(self) -> Iterator[Backend]:
        """The worker of each open attempt, even if removed. No counter is kept that could drift."""
        for connection in self.connections:
            yield from connection.backends_in_use()

    def note_held(self) -> None:
        for callback in self.on_held:
            callback()

    async def run_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self._logged_this_tick.clear()
            for connection in list(self.connections):
                connection.tick()
            self.backends.tick(self.in_flight())
            self.queue.dispatch()  # an inhibition may have run out
            if self.usage_log:
                self.usage_log.flush()

    # Metrics and logs

    def record_failure(self, backend: Backend, failure: Failure) -> None:
        """Call it after the permit is released. Logs at most one failure a tick for each worker."""
        backend.stats.errors[failure.kind] += 1
        if backend.name not in self._logged_this_tick:
            self._logged_this_tick.add(backend.name)
            log.warning("request failed", worker=backend.name, cause=f"the worker {failure.cause}")
        if not backend.is_removed:
            state = self.router.worker(backend.name)
            if state.ejections > backend.stats.ejections:
                backend.stats.ejections = state.ejections
                log.warning("worker ejected", worker=backend.name, errors=state.recent_errors)

    def record_local_reply(self, reply: LocalReply) -> None:
        if reply.status >= 400:
            self.local_errors[reply.status] += 1

    def record_rejection(self, peer: bytes, reply: LocalReply) -> None:
        """For a client that is turned away before it has sent a whole request."""
        self.record_local_reply(reply)
        if self.settings.access_log:
            log.info("request", client=peer.decode(), status=reply.status, end="refused")

    def log_access(
        self,
        peer: bytes,
        request: Request,
        status: int,
        backend: Backend | None,
        end: str,
        arrived: float,
    ) -> None:
        """Without the query, which may hold a key."""
        log.info(
            "request",
            client=peer.decode(),
            method=request.method.decode(),
            path=request.path[:1_024].decode(errors="replace"),
            status=status or None,
            worker=backend and backend.name,
            end=end,
            seconds=round(monotonic() - arrived, 6),
        )


def _forbidden(request: Request, key: NamedKey) -> LocalReply | None:
    if not key.may_reach(request.method, request.path):
        return local_replies.error(403, "forbidden", "this key is only for inference")
    if headers.WORKER in request.consumed and not key.pin:
        return local_replies.error(403, "forbidden", "this key may not choose a worker")
    return None
