"""A router's account of one worker: its load, its cache and its health."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from operator import attrgetter

from moorage.routing.cache_index import CacheIndex, ReportedCache
from moorage.routing.holders import Holder
from moorage.routing.load_index import LoadIndex
from moorage.routing.rendezvous import stable_hash
from moorage.routing.worker import Worker, WorkerState

ORDER = attrgetter("order")
LOAD = attrgetter("load")


class WorkerAccount:
    """A worker's load and health. If it is removed and added again, old permits miss the new account."""

    __slots__ = (
        "available_lists",
        "backoff_level",
        "cap",
        "draining",
        "ejections",
        "errors",
        "estimate",
        "failed_last",
        "failures",
        "holder",
        "in_flight",
        "index",
        "inhibited_until",
        "is_available",
        "listed",
        "load",
        "load_indexes",
        "name_hash",
        "occupancy",
        "open_forks",
        "order",
        "others",
        "others_waiting",
        "overloaded_until",
        "queued",
        "ready",
        "requests",
        "slowness",
        "unanswered",
        "unreachable",
        "wait_weight",
        "work",
        "worker",
    )

    def __init__(self, worker: Worker, order: int) -> None:
        self.order = order
        self.name_hash = stable_hash(worker.name)
        self.estimate = CacheIndex(worker.cache_blocks)
        self.index: CacheIndex | ReportedCache = self.estimate  # until the worker reports its cache
        self.holder: Holder[WorkerAccount] | None = None  # among many workers
        self.listed: tuple[str, ...] = ()  # the models that it says it has
        # It keeps itself in these while it is available: see `subsets.py`.
        self.available_lists: list[list[WorkerAccount]] = []
        self.load_indexes: list[LoadIndex[WorkerAccount]] = []
        self.is_available = False

        self.in_flight = self.occupancy = 0
        self.others = self.others_waiting = 0  # requests that came by other routers
        self.unanswered = self.wait_weight = 0  # see `load_reports.py`
        self.slowness: float = 1
        self.load: float = 0
        self.queued = 0  # uncached blocks that await their first byte
        self.open_forks: dict[Hashable, int] = {}  # open requests, by the last block that they hit
        self.work = 0.0  # uncached blocks that it was sent, with decay
        self.requests = 0.0  # with the same decay

        self.ready = self.draining = False
        self.inhibited_until: float | None = None
        self.overloaded_until: float | None = None
        self.unreachable = False  # so a check that passes proves that it is back
        self.backoff_level = 0  # inhibitions since it last served a request
        self.failures = 0  # inhibitions ever; a success that began before the last proves nothing
        self.errors = 0  # a bit for each recent request: see `outliers.py`
        self.ejections = 0
        self.failed_last = False  # its latest request failed, whatever the cause
        self.update(worker)

    def update(self, worker: Worker) -> None:
        self.worker, self.cap = worker, worker.cap or math.inf
        self.ready |= worker.ready
        self.estimate.size = worker.cache_blocks
        self.estimate.trim()
        self.update_availability()

    @property
    def in_service(self) -> bool:
        return self.ready and not self.draining

    @property
    def models(self) -> Sequence[str]:
        return self.worker.models or self.listed

    @property
    def first_model(self) -> str | None:
        return self.models[0] if self.models else None

    @property
    def is_ejected(self) -> bool:
        return self.inhibited_until is not None and not self.unreachable

    def update_availability(self) -> None:
        """Call this after any change that may bear on whether it takes a request."""
        is_available = (
            self.in_flight < self.cap
            and self.inhibited_until is None
            and self.overloaded_until is None
            and self.in_service
        )
        if is_available != self.is_available:
            self.is_available = is_available
            for available in self.available_lists:
                at = bisect_left(available, self.order, key=ORDER)
                if is_available:
                    available.insert(at, self)
                else:
                    del available[at]
            self.update_load()

    def update_load(self) -> None:
        """The load is the occupancy, until the worker reports. One more request counts as slow too."""
        waiting = self.wait_weight * (self.unanswered + self.others_waiting)
        self.load = (self.occupancy + self.others + waiting + 1) * self.slowness - 1
        for index in self.load_indexes:
            index.put(self, self.load if self.is_available else None)

    def cache(self, estimated: bool) -> CacheIndex | ReportedCache:
        return self.estimate if estimated else self.index

    def reported(self) -> ReportedCache:
        if not isinstance(self.index, ReportedCache):
            self.index = ReportedCache()
            self.index.set_listener(self.holder)
        return self.index

    def forget_cache(self) -> None:
        self.estimate.clear()
        if self.index is not self.estimate:
            self.index.set_listener(None)
            self.index = self.estimate

    def set_holder(self, holder: "Holder[WorkerAccount]") -> None:
        self.holder = holder
        for cache in {self.estimate, self.index}:
            cache.set_listener(holder)

    def state(self) -> WorkerState:
        return WorkerState(
            worker=self.worker,
            in_flight=self.in_flight,
            occupancy=self.occupancy,
            queued_blocks=self.queued,
            indexed_blocks=len(self.index),
            ready=self.ready,
            draining=self.draining,
            inhibited=self.inhibited_until is not None,
            overloaded=self.overloaded_until is not None,
            ejected=self.is_ejected,
            ejections=self.ejections,
            recent_errors=self.errors.bit_count(),
            others=self.others,
            slowness=self.slowness,
        )
