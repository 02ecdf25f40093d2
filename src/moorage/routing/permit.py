"""`Permit`: one request's place on a worker, and what its outcome says of that worker."""

from collections.abc import Hashable
from threading import Lock
from types import TracebackType
from typing import Literal, Self, get_args

from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.routing.accounts import WorkerAccount
from moorage.routing.cache_index import Blocks, ReportedCache
from moorage.routing.health import HealthTracker
from moorage.routing.outliers import OutlierDetector

RequestOutcome = Literal["served", "cancelled", "error", "failed", "unreachable", "overloaded"]

OUTCOMES = get_args(RequestOutcome)

REQUESTS_PER_RETRY = 5  # 20%, which is the default of Envoy's retry budget too
RETRY_BURST = 10  # retries; enough to find an outlier, whose requests are then retried for free

_MAX_CREDIT = RETRY_BURST * REQUESTS_PER_RETRY


class RetryBudget:
    """Limits retries to a share of the requests, so that failing workers get no double load.

    It is a token bucket: the router adds 1 to `credit` for each request that is not a retry.
    """

    def __init__(self) -> None:
        self.credit = _MAX_CREDIT

    def spend(self) -> bool:
        if self.credit < REQUESTS_PER_RETRY:
            return False
        self.credit = min(self.credit, _MAX_CREDIT) - REQUESTS_PER_RETRY
        return True


class SharedState:
    """The part of a router that its permits update too. `lock` guards it, and every account."""

    __slots__ = ("budget", "health", "lock", "outliers")

    def __init__(self, health: HealthTracker, outliers: OutlierDetector) -> None:
        self.lock, self.budget = Lock(), RetryBudget()
        self.health, self.outliers = health, outliers


class Permit:
    """One request's place on a `worker`, which is thought to hold `cache_hits` of its blocks.

    A split request has a second place, `prefill`. That one is given back when this one is
    `responding` or released, since until then the worker may need to fetch the prompt from there.
    """

    __slots__ = (
        "_account",
        "_failed_on",
        "_failures",
        "_fork",
        "_ignores_failures",
        "_is_unanswered",
        "_occupies",
        "_queued",
        "_shared",
        "_unreported",
        "cache_hits",
        "prefill",
        "worker",
    )

    def __init__(
        self, router: SharedState, slot: WorkerAccount, occupies: bool, hits: int, queued: int
    ) -> None:
        """The router makes it, with the lock held."""
        slot.in_flight += 1
        slot.occupancy += occupies
        slot.queued += queued
        self._is_unanswered = occupies and slot.wait_weight > 0
        slot.unanswered += self._is_unanswered
        slot.update_load()
        if slot.in_flight >= slot.cap:
            slot.update_availability()
        self.worker, self.cache_hits = slot.worker, hits
        self.prefill: Permit | None = None
        self._shared, self._occupies, self._queued = router, occupies, queued
        self._account: WorkerAccount | None = slot
        self._failures = slot.failures
        self._fork: Hashable = None  # its entry in `WorkerAccount.open_forks`
        self._unreported: tuple[ReportedCache, Blocks] | None = None  # counted until release
        # A retry inherits these two.
        self._failed_on: WorkerAccount | None = None  # the one worker that has failed this request
        self._ignores_failures = False

    def responding(self) -> None:
        """Say that the first byte has come, so the prompt no longer counts as queued."""
        if self.prefill is not None:
            self.prefill.release()
        if self._queued or self._is_unanswered:
            with self._shared.lock:
                if (account := self._account) is not None:
                    account.queued -= self._queued
                    if self._is_unanswered:
                        account.unanswered -= 1
                        account.update_load()
                self._queued, self._is_unanswered = 0, False

    def claim_retry(self) -> bool:
        """Whether the retry budget allows another try. Ask before releasing a request that failed.

        Leaving an inhibited worker is free. A refusal means that failures are widespread, so this one
        will not count against its worker.
        """
        with self._shared.lock:
            is_free = self._account is not None and self._account.inhibited_until is not None
            is_allowed = is_free or self._shared.budget.spend()
            self._ignores_failures |= not is_allowed
            return is_allowed

    def release(self, outcome: RequestOutcome = "served") -> None:
        """Give the place back. Only the first call counts.

        `failed` (a hang-up, a broken reply) and `unreachable` inhibit the worker. `error` (a 5xx) does
        so if it has far more of them than its peers. `overloaded` has it passed over briefly.
        `cancelled` says nothing of it.
        """
        if outcome not in OUTCOMES:
            raise InvalidInput(fields.unknown("outcome", outcome, OUTCOMES))
        if self.prefill is not None:
            self.prefill.release("cancelled")
        with self._shared.lock:
            account, self._account = self._account, None
            if account is None:
                return
            account.in_flight -= 1
            account.occupancy -= self._occupies
            account.queued -= self._queued
            account.unanswered -= self._is_unanswered
            if self._fork is not None and (others := account.open_forks.pop(self._fork) - 1):
                account.open_forks[self._fork] = others
            if self._unreported is not None:
                self._unreported[0].remove(self._unreported[1])
            account.update_load()
            if not account.is_available:
                account.update_availability()
            if outcome != "served" or account.failures or account.errors or account.failed_last:
                self._record_outcome(account, outcome)

    def _record_outcome(self, account: WorkerAccount, outcome: RequestOutcome) -> None:
        if outcome == "cancelled":
            return
        health, outliers = self._shared.health, self._shared.outliers
        health.expire()
        account.failed_last = outcome != "served"
        if outcome == "served":
            outliers.served(account)
            if self._failures == account.failures:
                health.served(account)
        elif outcome == "overloaded":
            health.overloaded(account)
        elif outcome == "unreachable":
            health.unreachable(account)
            health.failed(account)
        elif self._failed_on is not None:  # two workers have failed it, so the request is at fault
            outliers.revert_failure(self._failed_on)
            self._failed_on, self._ignores_failures = None, True
        elif not self._ignores_failures:
            outliers.record_failure(account, is_broken=outcome == "failed")
            self._failed_on = account

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        self.release("served" if kind is None else "cancelled")
