"""Prometheus metrics. A request only adds to plain integers, which are gathered when asked for."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from moorage.gateway.proxy import Proxy
from moorage.gateway.upstream.backend import FIRST_BYTE_BUCKETS

CONTENT_TYPE = b"text/plain; version=0.0.4"
ERRORS = ("unreachable", "timeout", "broken", "overloaded", "status_5xx")
_NAME = "moorage_gateway_"


class _GatewayCollector(Collector):
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy

    def collect(self) -> Iterator[Metric]:
        proxy = self._proxy
        yield GaugeMetricFamily(f"{_NAME}connections", "Of clients.", len(proxy.connections))
        yield GaugeMetricFamily(f"{_NAME}queued", "Requests that wait.", len(proxy.queue.lane_of))
        yield GaugeMetricFamily(f"{_NAME}buffered_bytes", "Of large requests.", proxy.bodies.total)
        local_errors = CounterMetricFamily(
            f"{_NAME}own_errors", "Our own errors.", labels=["status"]
        )
        for status, count in sorted(proxy.local_errors.items()):
            local_errors.add_metric([str(status)], count)
        yield local_errors
        yield CounterMetricFamily(f"{_NAME}retries", "Attempts after the first.", proxy.retries)
        yield CounterMetricFamily(f"{_NAME}retries_denied", "By the budget.", proxy.retries_denied)
        yield CounterMetricFamily(f"{_NAME}splits", "Requests sent to a prefiller.", proxy.splits)
        yield CounterMetricFamily(f"{_NAME}splits_failed", "With no handoff.", proxy.splits_failed)
        if proxy.caches:
            failures = proxy.caches.tokenizer.failures
            yield CounterMetricFamily(f"{_NAME}tokenize_failures", "Routed by text.", failures)
        if proxy.usage_log:
            dropped = proxy.usage_log.dropped
            yield CounterMetricFamily(f"{_NAME}usage_dropped", "Records never written.", dropped)
        if proxy.settings.service:
            yield GaugeMetricFamily(
                f"{_NAME}following",
                "1 if the server answers.",
                len(proxy.following) == len(proxy.settings.service),
            )
        yield from self._gauges()
        yield from self._counters()

    def _gauges(self) -> Iterator[Metric]:
        states = {worker.worker.name: worker for worker in self._proxy.router.workers()}
        draining = Counter(
            backend.name for backend in self._proxy.in_flight() if backend.is_removed
        )
        in_flight = {name: item.in_flight + draining[name] for name, item in states.items()}
        for name, help, values in (
            ("in_flight", "Open requests.", {**draining, **in_flight}),
            (
                "occupancy",
                "The load that policies read.",
                {n: s.occupancy for n, s in states.items()},
            ),
            (
                "queued_blocks",
                "Awaiting a first byte.",
                {n: s.queued_blocks for n, s in states.items()},
            ),
            ("indexed_blocks", "Thought cached.", {n: s.indexed_blocks for n, s in states.items()}),
            ("up", "1 if in service.", {n: s.ready and not s.inhibited for n, s in states.items()}),
            ("ejected", "1 if out for its failures.", {n: s.ejected for n, s in states.items()}),
            ("others", "Requests from elsewhere.", {n: s.others for n, s in states.items()}),
            ("slowness", "Times its peers'.", {n: s.slowness for n, s in states.items()}),
        ):
            family = GaugeMetricFamily(_NAME + name, help, labels=["worker"])
            for worker, value in values.items():
                family.add_metric([worker], value)
            yield family
        by = ["worker", "subject"]
        reported = GaugeMetricFamily(f"{_NAME}reported", "0 if it is estimated.", labels=by)
        for worker, backend in self._proxy.backends.by_name.items():
            for subject in backend.sources.shown:
                reported.add_metric([worker, subject], subject in backend.sources.known)
        yield reported

    def _counters(self) -> Iterator[Metric]:
        by = ["worker"]
        requests = CounterMetricFamily(f"{_NAME}requests", "Attempts.", labels=by)
        blocks = CounterMetricFamily(f"{_NAME}prefix_blocks", "Blocks or images sent.", labels=by)
        hits = CounterMetricFamily(f"{_NAME}prefix_hits", "Those thought cached.", labels=by)
        errors = CounterMetricFamily(f"{_NAME}errors", "Failed attempts.", labels=[*by, "kind"])
        ejections = CounterMetricFamily(f"{_NAME}ejections", "For failed requests.", labels=by)
        losses = CounterMetricFamily(f"{_NAME}event_losses", "Its cache was forgotten.", labels=by)
        waits = HistogramMetricFamily(f"{_NAME}first_byte_seconds", "To the body.", labels=by)
        for name, backend in self._proxy.backends.by_name.items():
            stats = backend.stats
            requests.add_metric([name], stats.requests)
            blocks.add_metric([name], stats.blocks)
            hits.add_metric([name], stats.hits)
            ejections.add_metric([name], stats.ejections)
            if self._proxy.caches:
                losses.add_metric([name], stats.event_losses)
            for kind in ERRORS:
                errors.add_metric([name, kind], stats.errors[kind])
            bounds = [*(str(float(bound)) for bound in FIRST_BYTE_BUCKETS), "+Inf"]
            waits.add_metric(
                [name], [*zip(bounds, accumulate(stats.buckets), strict=True)], stats.seconds
            )
        yield from (requests, blocks, hits, errors, ejections, losses, waits)


def text(proxy: Proxy) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_GatewayCollector(proxy))
    return generate_latest(registry)
