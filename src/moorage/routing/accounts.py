"""A router's accounts of its workers, and the lists of those that can take a request now.

The lists are updated as a worker fills or frees up, so a request need not filter the workers.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable
from functools import cache
from operator import attrgetter

from moorage.routing.cache_index import CacheIndex
from moorage.routing.load_index import LoadIndex
from moorage.routing.rendezvous import stable_hash
from moorage.routing.worker import Worker, WorkerState

_ORDER = attrgetter("order")


class WorkerAccount:
    """A worker's load and health. If it is removed and added again, old permits miss the new account."""

    __slots__ = (
        "backoff_level",
        "cap",
        "draining",
        "ejections",
        "errors",
        "failed_last",
        "failures",
        "in_flight",
        "index",
        "inhibited_until",
        "is_available",
        "listed",
        "load_indexes",
        "name_hash",
        "occupancy",
        "open_forks",
        "order",
        "overloaded_until",
        "queued",
        "ready",
        "requests",
        "subsets",
        "unreachable",
        "work",
        "worker",
    )

    def __init__(self, worker: Worker, order: int) -> None:
        self.order = order
        self.name_hash = stable_hash(worker.name)
        self.index = CacheIndex(worker.cache_blocks)
        self.listed: tuple[str, ...] = ()  # the models that it says it has
        self.subsets: list[Subset] = []
        self.load_indexes: list[LoadIndex[WorkerAccount]] = []  # of its subsets that have one
        self.is_available = False

        self.in_flight = self.occupancy = 0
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
        self.index.size = worker.cache_blocks
        self.index.trim()
        self.update_availability()

    @property
    def in_service(self) -> bool:
        return self.ready and not self.draining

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
            for subset in self.subsets:
                at = bisect_left(subset.available, self.order, key=_ORDER)
                if is_available:
                    subset.available.insert(at, self)
                else:
                    del subset.available[at]
            self.index_load()

    def index_load(self) -> None:
        """Call this after a change to `occupancy`."""
        for index in self.load_indexes:
            index.put(self, self.occupancy if self.is_available else None)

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
        )


class Subset:
    """The workers that serve one model, and the `available` ones among them, in the order of joining."""

    __slots__ = ("available", "by_load", "members")

    def __init__(self, members: Iterable[WorkerAccount]) -> None:
        self.members = list(members)
        self.available = [account for account in self.members if account.is_available]
        for account in self.members:
            account.subsets.append(self)
        self.by_load: LoadIndex[WorkerAccount] | None = None

    def index_loads(self) -> LoadIndex[WorkerAccount]:
        """From now on, `by_load` has the available ones."""
        self.by_load = LoadIndex()
        for account in self.members:
            account.load_indexes.append(self.by_load)
            account.index_load()
        return self.by_load


class ModelSubsets:
    """A subset for each model that is declared or listed. They are rebuilt when workers come or go.

    Any other model goes to `other`, the workers that declare none.
    """

    def __init__(self, accounts: list[WorkerAccount]) -> None:
        having: dict[str, list[WorkerAccount]] = {}
        for account in accounts:
            account.subsets, account.load_indexes = [], []
            for model in dict.fromkeys(account.worker.models or account.listed):
                having.setdefault(model, []).append(account)
        self.other = Subset(account for account in accounts if not account.worker.models)
        unknown = [account for account in self.other.members if not account.listed]
        subset_of = cache(Subset)  # a worker may list hundreds of adapters
        self.by_model: dict[str | None, Subset] = {None: subset_of(tuple(accounts))}
        for model, members in having.items():
            self.by_model[model] = subset_of(tuple(sorted(members + unknown, key=_ORDER)))
