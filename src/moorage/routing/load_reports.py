"""What a router makes of the load that workers report: others' requests, and each one's speed.

A worker's `slowness` is its time for a token over the median of its peers' times. Its load is
multiplied by that, so a worker that is three times slower is given a third of the open requests.

An engine decodes many requests together, and computes prompts one after another. So on a worker that
reports, a request that still awaits its first byte counts for `WAIT_WEIGHT` more.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from statistics import median_low

from moorage.routing.accounts import WorkerAccount
from moorage.routing.worker import LoadReport

WAIT_WEIGHT = 4
MOST_STALE = 32  # requests from elsewhere that are still believed after a report of none
DECAY = 0.8  # multiplies the tokens and seconds so far, at each report that has new ones
FORGET_SECONDS = 120  # with no token, so that a worker that was slow once is tried again
TOLERANCE = 1.3  # times the median. Equal workers differ this much by the requests that they get
STEPS = 4  # in each doubling of a slowness, so that loads have few distinct values
MOST_SLOWNESS = 16
FULL_CACHE = 0.95  # in use. New requests then wait or preempt others
FULL_SLOWNESS = 2


class _Pace:
    """One worker's recent time for a token, from counters that start again when it restarts."""

    __slots__ = ("at", "last", "seconds", "slowness", "tokens")

    def __init__(self, first: LoadReport) -> None:
        self.last, self.at, self.slowness = first, -math.inf, 1.0
        self.tokens = self.seconds = 0.0

    def add(self, report: LoadReport, now: float) -> None:
        tokens, seconds = report.tokens - self.last.tokens, report.seconds - self.last.seconds
        self.last = report
        if tokens < 0 or now - self.at > FORGET_SECONDS:
            self.tokens = self.seconds = 0
        if tokens > 0 and seconds > 0:
            self.tokens, self.seconds = DECAY * self.tokens + tokens, DECAY * self.seconds + seconds
            self.at = now


class LoadReports:
    """`weighs_waiting` is False for a policy that has its own account of prompts that wait."""

    def __init__(self, *, weighs_waiting: bool) -> None:
        self._wait_weight = WAIT_WEIGHT if weighs_waiting else 0
        self._paces: dict[WorkerAccount, _Pace] = {}
        self._since_compared = 0

    def add(self, account: WorkerAccount, report: LoadReport, now: float) -> None:
        pace = self._paces.get(account) or self._paces.setdefault(account, _Pace(report))
        pace.add(report, now)
        # Half of the last figure is kept, since all routers see an idle worker at the same moment.
        others = max(int(report.running + report.waiting) - account.in_flight, 0)
        before = min(account.others, 2 * others + MOST_STALE)
        account.others = (before + others + (others > before)) // 2
        account.others_waiting = min(account.others, int(report.waiting))
        account.wait_weight = self._wait_weight
        self._set_slowness(account, pace)
        self._since_compared += 1
        if self._since_compared >= len(self._paces):
            self._since_compared = 0
            self._compare()

    def forget(self, account: WorkerAccount) -> None:
        self._paces.pop(account, None)
        account.others = account.others_waiting = account.wait_weight = 0
        account.slowness = 1
        account.update_load()

    def _compare(self) -> None:
        peers: dict[Hashable, list[_Pace]] = defaultdict(list)
        having = Counter(model for account in self._paces for model in account.models)
        for account, pace in self._paces.items():
            pace.slowness, worker = 1, account.worker
            if pace.tokens:
                base = max(account.models, key=having.__getitem__, default=None)  # not an adapter
                peers[base, worker.device == "cpu", worker.role].append(pace)
        for paces in peers.values():
            _compare(paces)
        for account, pace in self._paces.items():
            self._set_slowness(account, pace)

    def _set_slowness(self, account: WorkerAccount, pace: _Pace) -> None:
        is_full = pace.last.cache_used >= FULL_CACHE
        account.slowness = pace.slowness * (FULL_SLOWNESS if is_full else 1)
        account.update_load()


def _compare(peers: Collection[_Pace]) -> None:
    usual = median_low(pace.seconds / pace.tokens for pace in peers)
    for pace in peers:
        ratio = min(max(pace.seconds / pace.tokens / usual, 1 / MOST_SLOWNESS), MOST_SLOWNESS)
        if not 1 / TOLERANCE <= ratio <= TOLERANCE:
            stepped = 2 ** (round(STEPS * math.log2(ratio)) / STEPS)
            pace.slowness = round(64 * stepped) / 64  # so that sums of loads are exact
