"""How many replicas the requests need: more at once, and fewer only after a quiet time."""

import math
from collections import deque
from collections.abc import Container

from moorage.fleet import gateway_reports
from moorage.fleet.state import FleetState
from moorage.model.deployments import Range
from moorage.model.workload import Key

MEAN_SECONDS = 30


class Scaler:
    """It follows the recent mean, since requests in flight vary by chance, by about their square root.

    A rise past twice that is no chance, and is followed at once. What it has seen is not stored, so after
    a restart the quiet time starts anew.
    """

    def __init__(self) -> None:
        self._since = self._last = -math.inf  # of the run of readings with no figure missing
        self._recent: deque[tuple[float, int]] = deque()  # times, and requests
        self._peaks: deque[tuple[float, int]] = deque()  # times, and needs that fall

    def wanted(
        self, now: float, bounds: Range, current: int, requests: int, all_reported: bool
    ) -> int:
        if not all_reported or now - self._last > gateway_reports.SILENT_SECONDS:
            self._since = now
        self._last = now if all_reported else -math.inf
        needed = self._needed(now, bounds, current * bounds.in_flight, requests)
        while self._peaks and self._peaks[-1][1] <= needed:
            self._peaks.pop()
        self._peaks.append((now, needed))
        while self._peaks[0][0] < now - bounds.quiet:
            self._peaks.popleft()
        is_quiet_known = now - self._since >= bounds.quiet
        return bounds.clamp(self._peaks[0][1] if is_quiet_known else max(needed, current))

    def _needed(self, now: float, bounds: Range, capacity: int, requests: int) -> int:
        self._recent.append((now, requests))
        while self._recent[0][0] < now - min(MEAN_SECONDS, bounds.quiet):
            self._recent.popleft()
        mean = sum(count for _, count in self._recent) / len(self._recent)
        is_burst = requests > capacity + 2 * math.sqrt(capacity)
        return math.ceil((max(requests, mean) if is_burst else mean) / bounds.in_flight)


def requests_for(
    state: FleetState, service: Key, workers: Container[str], models: tuple[str, ...]
) -> tuple[int, bool]:
    """Those in flight on these workers or queued for these models, and whether every gateway has said."""
    total, all_reported, was_used = 0, True, False
    for _, report in gateway_reports.of(state, service):
        if report is None or not gateway_reports.is_fresh(state, report):
            all_reported = False
            continue
        own = [sent for sent in report.traffic if sent.worker in workers]
        total += sum(sent.in_flight for sent in own)
        was_used |= any(sent.was_used for sent in own)  # a request can come and go between reports
        all_reported &= report.queued is not None
        queued = (report.queued or {}).items()
        total += sum(n for model, n in queued if not (model and models) or model in models)
    return max(total, was_used), all_reported
