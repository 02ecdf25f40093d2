"""`Router`: workers, their health and their loads. Choosing and counting are one step."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import count

from moorage.model import fields
from moorage.model.errors import InvalidInput, NotFound
from moorage.model.fields import field, quote
from moorage.routing import candidates as candidate_rules
from moorage.routing import picker, splitting
from moorage.routing.accounts import WorkerAccount
from moorage.routing.cache_index import Blocks
from moorage.routing.candidates import Unroutable as Unroutable
from moorage.routing.health import HealthTracker
from moorage.routing.load_reports import LoadReports
from moorage.routing.outliers import OutlierDetector
from moorage.routing.permit import Permit, SharedState
from moorage.routing.picker import Sample
from moorage.routing.policies import ByLoad, ByPrefix
from moorage.routing.shortlists import Shortlists
from moorage.routing.subsets import ModelSubsets, Subset
from moorage.routing.worker import LoadReport, Worker, WorkerState

POLICIES = (*picker.POLICIES, "prefix-aware")
MAX_KEYS = 100_000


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
        policy = field("policy", fields.choice, policy, POLICIES, "policy")
        self._clock = clock or time.monotonic
        self._health = HealthTracker(self._clock)
        self._accounts: dict[str, WorkerAccount] = {}
        accounts = self._accounts.values()
        self._shared = SharedState(self._health, OutlierDetector(accounts, self._health))
        self._lock, self._budget = self._shared.lock, self._shared.budget
        self._shortlists = Shortlists(accounts)
        self._by_prefix = ByPrefix(accounts, self._shared, self._shortlists)
        self._by_load = (
            None if policy == "prefix-aware" else ByLoad(policy, sample, ratio, self._shortlists)
        )
        self._reports = LoadReports(weighs_waiting=self._by_load is not None)
        self._subsets: ModelSubsets | None = None  # of the workers that answer requests
        self._prefillers = ModelSubsets([])
        self._sticky: OrderedDict[Hashable, str] = OrderedDict()
        self._order = count()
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
        estimated: bool = False,
        split_over: int | None = None,
    ) -> Permit:
        """Choose a worker and count the request there, or raise `Unroutable`.

        `prefix` is the prompt's chained block hashes, for `prefix-aware`. `items` are the keys of
        whole cached items, for `device-aware`. `pin` names the only worker that will do. A `key`
        sticks to the worker that this router first chose, while that is available. A `session` goes
        to the same worker from every router. A retry gives the permit that has just failed as
        `retry_of`, and the names of any other workers that it has tried as `avoid`.

        `estimated` says that no worker will report these blocks. With `split_over`, a prompt that has
        more uncached blocks than that on a "decode" worker may get a `Permit.prefill` too.
        """
        if session is not None and not isinstance(session, (str, bytes)):
            raise InvalidInput(f"expected text or bytes, not {quote(session)}", ("session",))
        if retry_of is not None:
            if not isinstance(retry_of, Permit):
                raise InvalidInput(f"expected a Permit, not {quote(retry_of)}", ("retry_of",))
            avoid = [*fields.listed("avoid", avoid), retry_of.worker.name]
        if split_over is not None:
            field("split_over", fields.whole, split_over, 0, 10**9)
        reads_prefix = self._by_load is None or split_over is not None
        if reads_prefix and not isinstance(prefix, (list, tuple)):
            prefix = fields.listed("prefix", prefix)
        try:
            with self._lock:
                subset = self._subset(model)
                candidates = subset.available
                if pin is not None or avoid or not candidates:
                    candidates = self._candidates(subset, model, pin, avoid)
                if retry_of is not None:
                    candidates = candidate_rules.for_retry(candidates)
                if session is not None:
                    candidates = [candidate_rules.for_session(candidates, session)]
                    pin = candidates[0].worker.name
                if key is not None:
                    sticky = self._accounts.get(self._sticky.get((model, key), ""))
                    if sticky in candidates:
                        pin, candidates = sticky.worker.name, [sticky]

                if self._by_load is None:
                    account, hits = self._by_prefix.choose(subset, candidates, prefix, estimated)
                    occupies = True
                else:
                    account, occupies, hits = self._by_load.choose(
                        subset, candidates, model, items, pin is None
                    )
                if split_over is not None and account.worker.role == "decode":
                    permit = splitting.grant(
                        self._by_prefix,
                        splitting.Decoders(account, subset, candidates, self._by_load is None),
                        self._prefillers.strictly_of(model or account.first_model),
                        prefix,
                        estimated,
                        split_over,
                    )
                elif self._by_load is None:
                    permit = self._by_prefix.grant(account, prefix, hits, estimated)
                else:
                    permit = Permit(self._shared, account, occupies, hits, 0)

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
            accounts = self._accounts.values()
            self._subsets = ModelSubsets([a for a in accounts if a.worker.role != "prefill"])
            self._prefillers = ModelSubsets([a for a in accounts if a.worker.role == "prefill"])
            self._shortlists.workers_changed()
            if self._by_load is not None:
                self._by_load.set_models(self._subsets.by_model)
        return self._subsets.of(model)

    def _candidates(
        self, subset: Subset, model: str | None, pin: str | None, avoid: Collection[str]
    ) -> list[WorkerAccount]:
        members: Collection[WorkerAccount] = subset.members
        pinned, prefillers = self._accounts.get(pin or ""), self._prefillers.of(model).members
        if pinned and (not pinned.worker.models or pinned in members or pinned in prefillers):
            members = [pinned]  # what it lists does not bind a pin, and nor does its role
        if self._accounts and not (members or prefillers):
            raise Unroutable("unknown_model", f"no worker serves the model {quote(model)}")
        avoid = fields.listed("avoid", avoid)
        if pin is None and not (avoid or self._health.expiring):
            raise candidate_rules.none_available(members, has_prefillers=bool(prefillers))
        return candidate_rules.usable(members, pin, avoid)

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
            account = self._accounts.pop(self._account(name).worker.name)
            account.forget_cache()
            self._reports.forget(account)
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
        """Say that a worker has lost its cache. It is estimated again, until the next `report_cache`."""
        with self._lock:
            self._account(name).forget_cache()

    def report_cache(
        self, name: str, *, stored: Iterable[Hashable] = (), removed: Iterable[Hashable] = ()
    ) -> None:
        """Pass on what a worker says of its cache, which replaces the estimate. Copies are counted."""
        stored, removed = fields.listed("stored", stored), fields.listed("removed", removed)
        with self._lock:
            cache = self._account(name).reported()
            cache.add(stored)
            cache.remove(removed)

    def report_load(self, name: str, report: LoadReport | None) -> None:
        """Pass on what a worker says of its load. None goes back to this router's own counts."""
        if not isinstance(report, LoadReport | None):
            raise InvalidInput(f"expected a LoadReport, not {quote(report)}", ("report",))
        with self._lock:
            if report is None:
                self._reports.forget(self._account(name))
            else:
                self._reports.add(self._account(name), report, self._clock())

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
