"""The scheduler: it takes the lead, runs the fleet's cycle, and starts the writes for what that decides.

    cluster.py          watches the cluster, into `cluster_cache.py`, which keeps the fleet equal to it
    pending_pods.py     gives the fleet the pods that wait, and takes the room that it books
    binder.py           writes their volumes and claims, and binds them
    victims.py          takes the fleet's preemptions, and `preemptor.py` evicts

Nothing is chosen or written while a watch is down. A new leader rebuilds all state from the cluster.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

import structlog
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily, Metric

from moorage.fleet.changes import Change
from moorage.fleet.fleet import Fleet
from moorage.formats.kubernetes.live_translation import LiveTranslator
from moorage.kube import claim_writes, group_status
from moorage.kube.api import Api
from moorage.kube.binder import Binder
from moorage.kube.cluster import Cluster
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.events import EventRecorder
from moorage.kube.explaining import Explainer, Why
from moorage.kube.lease import Lease
from moorage.kube.metrics import Metrics, serving
from moorage.kube.pending_pods import PendingPods
from moorage.kube.preemptor import Preemptor
from moorage.kube.settings import SettingsFile
from moorage.kube.victims import Preemption, Victims
from moorage.model.errors import InvalidInput
from moorage.tenant_metrics import TenantMetrics

TICK_SECONDS = 1
TENANTS_IN_METRICS = 200

log = structlog.get_logger()


class Dashboard(Protocol):
    def routes(self) -> list[web.RouteDef]: ...

    def follow(self, scheduler: "Scheduler | None") -> None:
        """Called when the lead is taken, and with None when it is lost."""


@dataclass(frozen=True)
class Options:
    name: str
    new_fleet: Callable[[], Fleet]  # that keeps its change records
    settings: SettingsFile
    preempt: bool
    bind_timeout: float
    listen: tuple[str, int] | None
    dashboard: Dashboard | None = None


async def run(api: Api, options: Options) -> None:
    """Until it is cancelled."""
    lease, metrics = Lease(api, options.name), Metrics()
    leader: Scheduler | None = None

    def follow(scheduler: Scheduler | None) -> None:
        nonlocal leader
        leader, metrics.of_leader = scheduler, scheduler.gauges if scheduler else None
        if options.dashboard:
            options.dashboard.follow(scheduler)

    def why_unready() -> str | None:
        """A standby is ready too, or no new version could be rolled out."""
        if not lease.is_reachable:
            return "cannot read the lease"
        return "a watch is down" if leader and not leader.cluster.is_current else None

    async with AsyncExitStack() as stack:
        if options.listen:
            pages = options.dashboard.routes() if options.dashboard else []
            await stack.enter_async_context(serving(options.listen, metrics, why_unready, pages))
        stack.callback(follow, None)
        stack.push_async_callback(lease.release)
        while True:
            log.info("standing by", lease=f"{api.namespace}/{options.name}")
            await lease.acquire()
            log.info("leading")
            follow(scheduler := Scheduler(api, lease, options, metrics))
            async with asyncio.TaskGroup() as group:
                leading = group.create_task(scheduler.run())
                await lease.keep()
                leading.cancel()
            follow(None)


class Scheduler:
    def __init__(self, api: Api, lease: Lease, options: Options, metrics: Metrics) -> None:
        fleet, self._settings, self._metrics = options.new_fleet(), options.settings, metrics
        cache = self._cache = ClusterCache(
            fleet, LiveTranslator(options.name, preempt=options.preempt)
        )
        cache.placements.tenants.apply(options.settings.current)
        self._pending = PendingPods(cache, options.bind_timeout)
        self._victims = Victims(cache, self._pending)
        self._explainer = Explainer(cache.placements, self._pending)
        self._tenant_metrics = TenantMetrics(fleet, TENANTS_IN_METRICS)
        self.cluster = Cluster(api, lease, cache, self._pending)
        self._events = EventRecorder(self.cluster, self._why_pending)
        self._binder = Binder(self.cluster, self._events, metrics, options.bind_timeout)
        self._preemptor = Preemptor(self.cluster, self._victims, self._events, metrics)
        self._tasks = asyncio.TaskGroup()
        self.fleet = fleet
        self.on_changes: Callable[[list[Change]], None] = lambda _: None

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self.cluster.follow())
            self._reload_settings()
            await self.cluster.settle()
            log.info("scheduling", waiting=len(self._cache.pending))
            self._tasks.create_task(self._events.run())
            self._tasks.create_task(group_status.keep_written(self.cluster))
            self._tasks.create_task(self._keep_waking())
            await self._keep_scheduling()

    async def _keep_waking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.cluster.changed.set()

    async def _keep_scheduling(self) -> None:
        changed, ticked_at = self.cluster.changed, monotonic()
        while True:
            if is_tick_due := monotonic() - ticked_at >= TICK_SECONDS:
                ticked_at = monotonic()
                self._reload_settings()
                self._victims.tick()
            await self.cluster.settle()
            changed.clear()
            self._schedule(tick=is_tick_due)
            await (asyncio.sleep(0) if self._pending.has_pods_to_submit else changed.wait())

    def _schedule(self, *, tick: bool = False) -> None:
        started, start = monotonic(), self._tasks.create_task
        outcome = self._pending.schedule(tick=tick)
        for booking in outcome.bookings:
            start(self._binder.bind(booking))
        for preemption in self._victims.take(outcome.changes):
            start(self._preempt(preemption))
        if not self._pending.has_pods_to_submit:
            to_evict, put_back = self._victims.take_unneeded()
            if to_evict:
                start(self._preemptor.evict(to_evict, "preempted with the rest of its gang"))
            for pod in put_back:
                start(self._preemptor.unmark(pod))
            if put_back or self._cache.changed:
                self.cluster.changed.set()
        for uid in outcome.refused:
            self._events.refused(uid)
        self._undo_claims(list(self._cache.pending) if tick else outcome.refused)
        self._tenant_metrics.add(outcome.changes)
        self.on_changes(outcome.changes)
        self._metrics.cycles.observe(monotonic() - started)

    async def _preempt(self, preemption: Preemption) -> None:
        await self._preemptor.preempt(preemption)
        for uid in {
            pod.metadata.uid for pod, _ in preemption.nominated
        } & self._cache.pending.keys():
            self._events.reword(uid)

    def _undo_claims(self, uids: list[str]) -> None:
        """A pod that waits must hold no devices, and those that it has may be what keeps it waiting."""
        for uid in uids:
            pod = self._cache.pending.get(uid)
            if pod is None or not pod.spec.resource_claims or not self._pending.is_refused(uid):
                continue
            if uid not in self._binder.undoing and claim_writes.next_undoing(
                self._cache.translator, pod
            ):
                self._binder.undoing[uid] = asyncio.Event()
                self._tasks.create_task(self._binder.undo_claims(pod))

    def _reload_settings(self) -> None:
        try:
            if self._settings.reload():
                self._cache.placements.tenants.apply(self._settings.current)
                log.info("settings changed")
        except InvalidInput as error:
            log.error("settings not changed", cause=str(error))
            self._metrics.bad_settings.inc()

    async def _why_pending(self, uid: str) -> Why | None:
        await self.cluster.settle()
        if self.cluster.changed.is_set():  # the loop above is about to run, and the pod may fit now
            self._schedule()
            await self.cluster.settle()
        return self._explainer.why_pending(uid)

    def gauges(self) -> Iterator[Metric]:
        pods = GaugeMetricFamily("moorage_kube_pending_pods", "Pods that wait.", labels=["state"])
        binding, blocked = len(self._pending.bookings), len(self._pending.submitter.blocked)
        queued = max(len(self._cache.pending) - binding - blocked, 0)
        for state, count in (("queued", queued), ("blocked", blocked), ("binding", binding)):
            pods.add_metric([state], count)
        yield pods
        yield from self._tenant_metrics.collect()
