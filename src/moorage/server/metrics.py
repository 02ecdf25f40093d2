"""Prometheus metrics. Only those of tenants have a label that a caller chose, and those are bounded."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.model.quantities import STANDARD
from moorage.tenant_metrics import TenantMetrics, in_units

CONTENT_TYPE = "text/plain; version=0.0.4"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics(Collector):
    """`tenants` returns None while this server does not lead, and `behind` unless it is a warm standby."""

    def __init__(
        self, tenants: Callable[[], TenantMetrics | None], behind: Callable[[], int | None]
    ) -> None:
        self._tenants, self._behind = tenants, behind
        self._registry = registry = CollectorRegistry()
        self._requests = Histogram(
            "moorage_request_seconds",
            "Time to answer.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._commits = Histogram(
            "moorage_commit_seconds", "Time to commit.", buckets=_SECONDS, registry=registry
        )
        self._changes = Counter("moorage_changes", "Changes stored.", registry=registry)
        self.failed_commits = Counter(
            "moorage_failed_commits", "Commits that failed.", registry=registry
        )
        self.connections, self.open_calls = (
            Gauge(f"moorage_{name}", help, registry=registry)
            for name, help in (("connections", "Of clients."), ("open_calls", "And streams."))
        )
        self._series: dict[tuple[str, str, int], Any] = {}  # `labels` is slow for every request
        ProcessCollector(registry=registry)
        registry.register(self)

    def answered(self, method: str, path: str, status: int, seconds: float) -> None:
        key = method, path, status
        if key not in self._series:
            self._series[key] = self._requests.labels(f"{method} {path}", status)
        self._series[key].observe(seconds)

    def committed(self, changes: int, seconds: float) -> None:
        self._changes.inc(changes)
        self._commits.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        tenants = self._tenants()
        yield GaugeMetricFamily(
            "moorage_leader", "1 on the server that leads.", int(tenants is not None)
        )
        is_warm = self._behind() is not None
        yield GaugeMetricFamily("moorage_standby", "1 on one that could take over.", int(is_warm))
        if tenants is None:
            return
        yield from tenants.collect()
        summary = tenants.fleet.summary()
        yield _gauge("nodes", "Nodes.", "status", summary.nodes)
        yield _gauge("drains", "Nodes with a hold.", "state", summary.drains)
        yield _gauge("workloads", "Workloads.", "state", summary.workloads)
        for name, totals in (("allocatable", summary.allocatable), ("charged", summary.charged)):
            standard = {r: in_units(r, totals.get(r, 0)) for r in STANDARD}
            yield _gauge(name, "In cores, bytes and devices.", "resource", standard)
        yield GaugeMetricFamily(
            "moorage_braked_pools", "Pools in mass silence.", len(summary.braked)
        )


def _gauge(name: str, help: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"moorage_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
