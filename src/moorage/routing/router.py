"""`Router`: workers, their health and their loads. Choosing and counting are one step."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from itertools import count
from operator import attrgetter

from moorage.model import fields
from moorage.model.errors import InvalidInput, MoorageError, NotFound
from moorage.model.fields import field, quote
from moorage.routing import picker, prefixes, rendezvous
from moorage.routing.accounts import ModelSubsets, Subset, WorkerAccount
from moorage.routing.cache_index import Blocks
from moorage.routing.health import HealthTracker
from moorage.routing.load_index import LoadIndex
from moorage.routing.outliers import OutlierDetector
from moorage.routing.permit import Permit, SharedState
from moorage.routing.picker import Candidate, Picker, Sample
from moorage.routing.worker import Worker, WorkerState

POLICIES = (*picker.POLICIES, "prefix-aware")
MAX_KEYS = 100_000
MOST_SCANNED = 8  # workers, by least-loaded. Among more, an index of their loads is quicker

_OCCUPANCY = attrgetter("occupancy")


class Unroutable(MoorageError):
    """A request has no worker. `code` is `at_capacity`, `no_worker` or `unknown_model`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


class Router:
    """Gives each request a permit for one worker.

    No method blocks or awaits, and each is atomic, so it serves threads and asyncio alike.
    `sample` and `ratio` are as for a `Picker`.
    """

    def __init__(
        self,
        workers: Iterable[Worker] = (),
        *,
        policy: str = "least-loaded",
        clock: Callable[[], float] | None = None,
        sample: Sample | None = None,
        ratio: float = 8,
    ) -> None:
        self._policy = field("policy", fields.choice, policy, POLICIES, "policy")
        self._new_picker = partial(Picker, self._policy, sample=sample, ratio=ratio)
        # One for each declared model, or two models that alternate would each skip half their turns.
        self._pickers: dict[str | None, Picker] = (
            {} if self._policy == "prefix-aware" else {None: self._new_picker()}
        )
        # The draws from a `sample` that is given are promised, and those are a scan's.
        may_index = self._policy == "least-loaded" and sample is None
        self._most_scanned = MOST_SCANNED if may_index else math.inf
        self._health = HealthTracker(clock or time.monotonic)
        self._accounts: dict[str, WorkerAccount] = {}
        self._shared = SharedState(
            self._health, OutlierDetector(self._accounts.values(), self._health)
        )
        self._lock, self._budget = self._shared.lock, self._shared.budget
        self._subsets: ModelSubsets | None = None
        self._sticky: OrderedDict[Hashable, str] = OrderedDict()
        self._order = count()
        self._since_decay = 0
        self._rotation: int | None = None
        for index, worker in enumerate(fields.listed("workers", workers)):
            field(f"workers[{index}]", self.put_worker, worker)
            if len(self._accounts) <= index:
                raise InvalidInput(f"{worker.name!r} is given twice", ("workers", index, "name"))

    # Requests

    def acquire(
        self,
        *,
        model: str | None = None,
        prefix: Blocks = (),
        items: Collection[Hashable] = (),
        pin: str | None = None,
        key: Hashable | None = None,
        session: str | bytes | None = None,
        avoid: Collection[str] = (),
        retry_of: Permit | None = None,
    ) -> Permit:
        """Choose a worker and count the request there, or raise `Unroutable`.

        `prefix` is the prompt's chained block hashes, for `prefix-aware`. `items` are the keys of
        whole cached items, for `device-aware`. `pin` names the only worker that will do. A `key`
        sticks to the worker that this router first chose, while that is available. A `session` goes
        to the same worker from every router. A retry gives the permit that has just failed as
        `retry_of`, and the names of any other workers that it has tried as `avoid`.
        """
        if session is not None and not isinstance(session, (str, bytes)):
            raise InvalidInput(f"expected text or bytes, not {quote(session)}", ("session",))
        if retry_of is not None:
            if not isinstance(retry_of, Permit):
                raise InvalidInput(f"expected a Permit, not {quote(retry_of)}", ("retry_of",))
            avoid = [*fields.listed("avoid", avoid), retry_of.worker.name]
        try:
            with self._lock:
                candidates = self._candidates(model, pin, avoid)
                if retry_of is not None:
                    # Workers that fail fast look idle, so two of them would get each other's retries.
                    candidates = [
                        account for account in candidates if not account.failed_last
                    ] or candidates
                if session is not None:
                    hashed = rendezvous.stable_hash(session)
                    hashed_to = max(
                        candidates, key=lambda account: rendezvous.score(account.name_hash, hashed)
                    )
                    pin, candidates = hashed_to.worker.name, [hashed_to]
                if key is not None:
                    sticky = self._accounts.get(self._sticky.get((model, key), ""))
                    if sticky in candidates:
                        pin, candidates = sticky.worker.name, [sticky]
                if len(candidates) > self._most_scanned and (
                    by_load := self._by_load(model, candidates)
                ):
                    permit = self._permit(by_load.least_loaded(), True, 0, 0)
                elif pickers := self._pickers:
                    picker = pickers.get(model) or pickers[None]
                    permit = self._by_picker(picker, candidates, items, advance=pin is None)
                else:
                    permit = self._by_prefix(candidates, prefix)
                if key is not None:
                    self._remember_sticky((model, key), permit.worker.name)
                if retry_of is None:
                    self._budget.credit += 1
                else:
                    permit._failed_on, permit._ignores_failures = (
                        retry_of._failed_on,
                        retry_of._ignores_failures,
                    )
                return permit
        except TypeError as error:
            raise InvalidInput(
                f"expected keys that can be hashed, or lists of them: {error}"
            ) from error

    def available(self, *, model: str | None = None, avoid: Collection[str] = ()) -> bool:
        """Whether a worker for the model has room, and is neither inhibited nor overloaded."""
        avoid = fields.listed("avoid", avoid)
        with self._lock:
            return any(
                account.worker.name not in avoid for account in self._subset(model).available
            )

    def _subset(self, model: str | None) -> Subset:
        if self._health.expiring:
            self._health.expire()
        if self._subsets is None:
            self._subsets = ModelSubsets(list(self._accounts.values()))
            if old := self._pickers:
                self._pickers = {
                    m: old.get(m) or self._new_picker() for m in self._subsets.by_model
                }
        return self._subsets.by_model.get(model) or self._subsets.other

    def _candidates(
        self, model: str | None, pin: str | None, avoid: Collection[str]
    ) -> list[WorkerAccount]:
        subset = self._subset(model)
        if subset.available and pin is None and not avoid:
            return subset.available
        if (pinned := self._accounts.get(pin or "")) and not pinned.worker.models:
            subset = self._subset(None)  # what it lists does not bind a pin
        if self._accounts and not subset.members:
            raise Unroutable("unknown_model", f"no worker serves the model {quote(model)}")
        avoid = fields.listed("avoid", avoid)
        wanted = [
            account
            for account in subset.members
            if account.in_service
            and pin in (None, account.worker.name)
            and account.worker.name not in avoid
        ]
        if not wanted:
            which = "no worker is" if pin is None else f"the worker {quote(pin)} is not"
            raise Unroutable("no_worker", f"{which} in service")
        # Where every worker is inhibited, try one anyway. The same goes for overloaded ones.
        healthy = [account for account in wanted if account.inhibited_until is None] or wanted
        not_overloaded = [
            account for account in healthy if account.overloaded_until is None
        ] or healthy
        below_cap = [account for account in not_overloaded if account.in_flight < account.cap]
        if not below_cap:
            raise Unroutable("at_capacity", "every worker that would do is at its cap")
        return below_cap

    def _by_load(
        self, model: str | None, candidates: list[WorkerAccount]
    ) -> LoadIndex[WorkerAccount] | None:
        """An index of the candidates, if they are all of the model's available workers."""
        subset = self._subset(model)
        return (subset.by_load or subset.index_loads()) if candidates is subset.available else None

    def _by_picker(
        self,
        picker: Picker,
        candidates: list[WorkerAccount],
        items: Collection[Hashable],
        *,
        advance: bool,
    ) -> Permit:
        """`advance` is False for a pinned or sticky request, which takes no round-robin turn."""
        pick = picker.select if advance else picker.peek
        if self._policy != "device-aware":
            decision = pick(candidates, _OCCUPANCY)
            assert decision is not None
            return self._permit(decision.worker, decision.occupies, 0, 0)
        keys = list(dict.fromkeys(items))
        described = [Candidate(s, s.worker.device, s.index.count(keys)) for s in candidates]
        decision = pick(described, _OCCUPANCY, len(keys))
        assert decision is not None
        hits = decision.worker.index.count(keys)
        decision.worker.index.add(keys)
        return self._permit(decision.worker, decision.occupies, hits, 0)

    def _by_prefix(self, candidates: list[WorkerAccount], prefix: Blocks) -> Permit:
        if not isinstance(prefix, (list, tuple)):
            prefix = fields.listed("prefix", prefix)
        if self._rotation is None:
            # Ties go to the first candidate, so rotate the list: otherwise routers that start
            # together all choose one worker. A tuple's hash is well mixed, and an integer's is not.
            self._rotation = hash(tuple(prefix)) if prefix else 0
        start = self._rotation % len(candidates)
        account, hits = prefixes.choose(candidates[start:] + candidates[:start], prefix)
        account.index.add(prefix, hits)
        uncached = max(len(prefix) - hits, 1)  # no request is free
        account.work += uncached
        account.requests += 1
        self._since_decay += 1
        if self._since_decay >= prefixes.HALF_LIFE * len(self._accounts):
            self._since_decay = 0
            prefixes.decay(self._accounts.values())
        permit = self._permit(account, True, hits, uncached)
        if hits:
            fork = permit._fork = prefix[hits - 1]
            account.open_forks[fork] = account.open_forks.get(fork, 0) + 1
        return permit

    def _permit(self, account: WorkerAccount, occupies: bool, hits: int, queued: int) -> Permit:
        account.in_flight += 1
        account.occupancy += occupies
        account.queued += queued
        if account.in_flight >= account.cap:
            account.update_availability()
        elif account.load_indexes:
            account.index_load()
        return Permit(self._shared, account, occupies, hits, queued)

    def _remember_sticky(self, key: Hashable, name: str) -> None:
        self._sticky[key] = name
        self._sticky.move_to_end(key)
        if len(self._sticky) > MAX_KEYS:
            self._sticky.popitem(last=False)

    # Workers

    def put_worker(self, worker: Worker) -> None:
        """Add a worker, or describe one anew. Its counts, health and place in the order stay."""
        if not isinstance(worker, Worker):
            raise InvalidInput(f"expected a Worker, not {quote(worker)}")
        with self._lock:
            if worker.name in self._accounts:
                self._accounts[worker.name].update(worker)
            else:
                self._accounts[worker.name] = WorkerAccount(worker, next(self._order))
            self._subsets = None

    def remove_worker(self, name: str) -> None:
        """Forget a worker. The permits that it has given out can still be released."""
        with self._lock:
            del self._accounts[self._account(name).worker.name]
            self._subsets = None

    def drain(self, name: str) -> None:
        """Send a worker nothing new. It is idle once its `in_flight` is 0."""
        self._set_draining(name, True)

    def undrain(self, name: str) -> None:
        self._set_draining(name, False)

    def _set_draining(self, name: str, draining: bool) -> None:
        with self._lock:
            account = self._account(name)
            account.draining = draining
            account.update_availability()

    def checked(self, name: str, *, passed: bool) -> None:
        """Give the result of a health check. One that fails inhibits, and clears the worker's index."""
        with self._lock:
            self._health.checked(self._account(name), passed)

    def pass_over(self, name: str) -> None:
        """Prefer other workers for a second, as when a request to this one is `overloaded`."""
        with self._lock:
            self._health.overloaded(self._account(name))

    def listed(self, name: str, models: Iterable[str]) -> None:
        """Say which models a worker has just now. It counts for one that declares none.

        A model that others have then goes only to those. One that nobody has still comes here too.
        """
        known = tuple(sorted(map(fields.text, fields.listed("models", models))))
        with self._lock:
            self._account(name).listed, self._subsets = known, None

    def restarted(self, name: str) -> None:
        """Say that a worker has lost its cache."""
        with self._lock:
            self._account(name).index.clear()

    def worker(self, name: str) -> WorkerState:
        with self._lock:
            self._health.expire()
            return self._account(name).state()

    def workers(self) -> list[WorkerState]:
        """Every worker, in the order of joining."""
        with self._lock:
            self._health.expire()
            return [account.state() for account in self._accounts.values()]

    def _account(self, name: str) -> WorkerAccount:
        account = self._accounts.get(name if type(name) is str else fields.text(name))
        if account is None:
            raise NotFound(f"there is no worker {quote(name)}")
        return account
