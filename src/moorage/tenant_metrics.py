"""Each tenant's use, guarantee, queue and waits, in a bounded number of series.

The first tenants to be seen keep series of their own for as long as this server leads, so that no
counter moves from one series to another. The rest are summed under `OTHERS`.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from moorage.fleet.changes import Change
from moorage.fleet.fleet import Fleet, state_of
from moorage.model.quantities import STANDARD
from moorage.model.records import Placement

OTHERS = " others"  # no tenant's name starts with a space
WAIT_BUCKETS = (10, 60, 600, 3_600, 6 * 3_600, 86_400, 7 * 86_400)

_AMOUNTS = {
    "used": "What a tenant holds, in cores, bytes and devices.",
    "guaranteed": "What a tenant can always have.",
    "borrowed": "What a tenant holds above its guarantee.",
}


def in_units(resource: str, amount: int) -> float:
    """Cores, bytes and devices."""
    return amount / (1_000 if resource in ("cpu", "gpu") else 1)


class TenantMetrics:
    def __init__(self, fleet: Fleet, most: int) -> None:
        self.fleet = fleet
        self._state, self._most = state_of(fleet), most
        self._named: set[str] = set()
        self._queued = {p.id: p for p in self._state.placements.values() if p.state == "queued"}
        self._waits: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by label and bucket
        self._seconds_waited: defaultdict[str, float] = defaultdict(float)
        for tenant in sorted(fleet.tenants(), key=lambda tenant: not tenant.guarantee):
            self._label(tenant.name)

    def _label(self, tenant: str | None) -> str:
        if tenant is None:
            return ""
        if len(self._named) < self._most:
            self._named.add(tenant)
        return tenant if tenant in self._named else OTHERS

    def add(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if not isinstance(placement := change.value, Placement):
                continue
            if placement.state == "queued":
                self._queued[placement.id] = placement
                continue
            self._queued.pop(placement.id, None)
            if change.cause == "placed":
                label, asked = self._label(placement.tenant), placement.queued_at
                wait = 0 if asked is None else max((placement.booked_at or asked) - asked, 0)
                self._waits[label][bisect_left(WAIT_BUCKETS, wait)] += 1
                self._seconds_waited[label] += wait

    def collect(self) -> Iterator[Metric]:
        amounts: dict[str, Counter[tuple[str, str]]] = {name: Counter() for name in _AMOUNTS}
        queued = Counter[str]()
        for share in self.fleet.shares():
            label = self._label(share.name)
            if label == OTHERS and self._has_parent_among_others(share.name):
                continue  # that parent's figures include its own
            queued[label] += share.queued
            for name, sums in amounts.items():
                held = getattr(share, name)
                sums.update({(label, r): held[r] for r in STANDARD if r in held})
        for name, sums in amounts.items():
            family = _gauge(name, _AMOUNTS[name], "resource")
            for (label, resource), amount in sums.items():
                family.add_metric([label, resource], in_units(resource, amount))
            yield family
        yield from self._queue(queued)
        yield self._wait_histogram()

    def _has_parent_among_others(self, tenant: str | None) -> bool:
        _, *parents = self._state.tree.chain(tenant)
        return any(self._label(parent) == OTHERS for parent in parents)

    def _queue(self, queued: Counter[str]) -> Iterator[Metric]:
        now = self._state.timing.clock()
        first_arrival: dict[str | None, float] = {}
        for placement in self._queued.values():
            if (since := placement.since or now) < first_arrival.get(placement.tenant, now):
                first_arrival[placement.tenant] = since
        longest: dict[str, float] = dict.fromkeys(queued, 0)
        for tenant, since in first_arrival.items():
            for label in map(self._label, self._state.tree.chain(tenant)):
                longest[label] = max(longest.get(label, 0), now - since)
        for name, help, values in (
            ("queued", "A tenant's queued workloads.", queued),
            ("longest_wait_seconds", "How long its oldest queued workload has waited.", longest),
        ):
            family = _gauge(name, help)
            for label, value in values.items():
                family.add_metric([label], value)
            yield family

    def _wait_histogram(self) -> Metric:
        family = HistogramMetricFamily(
            "moorage_tenant_wait_seconds", "From asking to being placed.", labels=["tenant"]
        )
        bounds = [*(f"{bound:.1f}" for bound in WAIT_BUCKETS), "+Inf"]
        for label, counts in self._waits.items():
            totals = accumulate(counts[index] for index in range(len(bounds)))
            family.add_metric(
                [label], list(zip(bounds, totals, strict=True)), self._seconds_waited[label]
            )
        return family


def _gauge(name: str, help: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"moorage_tenant_{name}", help, labels=["tenant", *labels])
