"""Ejects a worker whose requests fail far more often than its peers' do.

The ideas are those of Envoy's outlier detection: compare a worker with its peers, eject it for longer
each time, and cap how many are ejected. Here a failure also stops counting once another worker has
failed the same request, since that shows the request to be at fault.

`WorkerAccount.errors` has a bit for each of the last 32 requests, set if it failed. The lowest bit is
the latest request.
"""

from collections.abc import Collection
from statistics import median_low

from moorage.routing.accounts import WorkerAccount
from moorage.routing.health import HealthTracker

WINDOW = 32  # requests
# An outlier has PEER_FACTOR times the errors of its median peer, and a margin that chance rarely gives.
MARGIN = 8
CONSECUTIVE = 5  # the margin, if that many of its latest requests have all failed
PEER_FACTOR = 3
MAX_EJECTED = 0.5  # the share of a worker and its peers; one may always be ejected

_IN_WINDOW = 2**WINDOW - 1
_LATEST = 2**CONSECUTIVE - 1


class OutlierDetector:
    """`accounts` is a live view of the router's workers."""

    def __init__(self, accounts: Collection[WorkerAccount], health: HealthTracker) -> None:
        self._accounts, self._health = accounts, health

    def served(self, account: WorkerAccount) -> None:
        account.errors = account.errors << 1 & _IN_WINDOW

    def record_failure(self, account: WorkerAccount, *, is_broken: bool) -> None:
        """Count a failure. One that shows the worker to be broken is enough to eject it."""
        account.errors = (account.errors << 1 | 1) & _IN_WINDOW
        errors = account.errors.bit_count()
        margin = CONSECUTIVE if account.errors & _LATEST == _LATEST else MARGIN
        if account.inhibited_until is not None or not (is_broken or errors >= margin):
            return
        peers = self._peers(account)
        active = [peer.errors.bit_count() for peer in peers if peer.inhibited_until is None]
        if len(peers) - len(active) >= max(1, int(MAX_EJECTED * (len(peers) + 1))):
            return
        if is_broken or (active and errors >= margin + PEER_FACTOR * median_low(active)):
            account.ejections += 1
            self._health.failed(account)

    def revert_failure(self, account: WorkerAccount) -> None:
        """Uncount one failure. If no other follows the worker's last success, end its ejection too."""
        errors = account.errors
        account.errors = errors >> 1 if errors & 1 else errors & (errors - 1)
        if account.is_ejected and not account.errors & 1:
            self._health.served(account)

    def _peers(self, account: WorkerAccount) -> list[WorkerAccount]:
        """The workers that could take some of its requests, if none were ejected."""
        models = set(account.worker.models)
        return [
            peer
            for peer in self._accounts
            if peer is not account and peer.in_service and not peer.unreachable
            if (peer.worker.role == "prefill") == (account.worker.role == "prefill")
            if not (models and peer.worker.models and models.isdisjoint(peer.worker.models))
        ]
