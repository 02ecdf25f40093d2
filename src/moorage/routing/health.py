"""What failures and health checks do to a worker. Every penalty expires by itself.

ejected, unreachable  inhibited for 5 s, and twice as long each time in a row, up to a minute
overloaded            passed over for 1 s
a failed check        unreachable, and inhibited for a minute: the next check may be slow to fail
a check that passes   ready; and no longer inhibited, if it was for being unreachable
"""

import math
from collections.abc import Callable

from moorage.routing.accounts import WorkerAccount

BASE_INHIBIT_SECONDS = 5
MAX_INHIBIT_SECONDS = 60
OVERLOAD_SECONDS = 1


class HealthTracker:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._next_expiry = math.inf
        self.expiring: dict[WorkerAccount, None] = {}

    def failed(self, account: WorkerAccount) -> None:
        if account.inhibited_until is None:  # many requests that fail together are one failure
            self._inhibit(
                account, min(BASE_INHIBIT_SECONDS * 2**account.backoff_level, MAX_INHIBIT_SECONDS)
            )
            account.backoff_level = min(account.backoff_level + 1, 8)

    def unreachable(self, account: WorkerAccount) -> None:
        """A worker that comes back has most likely restarted, so forget what it had cached."""
        account.unreachable = True
        account.estimate.clear()

    def overloaded(self, account: WorkerAccount) -> None:
        account.overloaded_until = self._expire_in(account, OVERLOAD_SECONDS)
        account.update_availability()

    def served(self, account: WorkerAccount) -> None:
        account.backoff_level, account.inhibited_until, account.unreachable = 0, None, False
        account.update_availability()

    def checked(self, account: WorkerAccount, passed: bool) -> None:
        if passed:
            account.ready = True
            if account.unreachable:
                self.served(account)
            account.update_availability()
        elif account.ready:
            self.unreachable(account)
            self._inhibit(account, MAX_INHIBIT_SECONDS)

    def expire(self) -> None:
        now = self._clock()
        if now < self._next_expiry:
            return
        self._next_expiry = math.inf
        for account in list(self.expiring):
            if account.inhibited_until is not None and account.inhibited_until <= now:
                account.inhibited_until = None
            if account.overloaded_until is not None and account.overloaded_until <= now:
                account.overloaded_until = None
            ends = [
                end
                for end in (account.inhibited_until, account.overloaded_until)
                if end is not None
            ]
            self._next_expiry = min([self._next_expiry, *ends])
            if not ends:
                del self.expiring[account]
            account.update_availability()

    def _inhibit(self, account: WorkerAccount, seconds: float) -> None:
        account.inhibited_until = max(
            self._expire_in(account, seconds), account.inhibited_until or -math.inf
        )
        account.failures += 1
        account.update_availability()

    def _expire_in(self, account: WorkerAccount, seconds: float) -> float:
        end = self._clock() + seconds
        self.expiring[account] = None
        self._next_expiry = min(self._next_expiry, end)
        return end
