"""The scheduler's `/healthz`, `/readyz` and `/metrics`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage import listening

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5)


class Metrics(Collector):
    """`of_leader` gives the gauges of a leader, and is None while this one stands by."""

    def __init__(self) -> None:
        self.of_leader: Callable[[], Iterator[Metric]] | None = None
        self.registry = registry = CollectorRegistry()

        def counter(name: str, help: str) -> Counter:
            return Counter(f"moorage_kube_{name}", help, registry=registry)

        self.binds = counter("binds", "Pods bound.")
        self.failed_binds = counter("failed_binds", "Binds that were refused, or got no answer.")
        self.given_up = counter("given_up", "Pods whose room was freed before they were bound.")
        self.evictions = counter("evictions", "Pods evicted by preemption.")
        self.bad_settings = counter("bad_settings", "Edits of the settings file that were refused.")
        self.cycles = Histogram(
            "moorage_kube_cycle_seconds", "Time to decide.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        leads = self.of_leader is not None
        yield GaugeMetricFamily("moorage_kube_leader", "1 if this one leads.", value=leads)
        if self.of_leader is not None:
            yield from self.of_leader()


@asynccontextmanager
async def serving(
    address: tuple[str, int],
    metrics: Metrics,
    why_unready: Callable[[], str | None],
    pages: list[web.RouteDef],
) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        cause = why_unready()
        return web.Response(text=f"{cause or 'ok'}\n", status=503 if cause else 200)

    async def figures(_: web.Request) -> web.Response:
        headers = {"content-type": "text/plain; version=0.0.4"}
        return web.Response(body=generate_latest(metrics.registry), headers=headers)

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", health), web.get("/readyz", readiness), web.get("/metrics", figures)]
    )
    app.add_routes(pages)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listening.listen(*address)).start()
        yield
    finally:
        await runner.cleanup()
