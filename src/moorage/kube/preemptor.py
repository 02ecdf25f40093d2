"""Nominates preemptors, and evicts their victims through the Eviction API.

Of several victims, each eviction is first tried as a dry run, and each victim is marked, before any is
evicted. So a refusal costs no pod, and a new leader can finish what this one began.
"""

import asyncio
from contextlib import suppress
from functools import partial

import structlog

from moorage.backoff import Backoff
from moorage.formats.kubernetes import objects as kube
from moorage.kube import events
from moorage.kube.api import Refused
from moorage.kube.bound_pods import DISRUPTED
from moorage.kube.cluster import Cluster
from moorage.kube.concurrency import for_each
from moorage.kube.drain import eviction_of
from moorage.kube.metrics import Metrics
from moorage.kube.victims import Preemption, Victims
from moorage.model.errors import MoorageError, Unavailable

AT_ONCE = 16  # preemptions
FIRST_RETRY, LONGEST_RETRY = 0.25, 5  # seconds
MOST_TRIES = 5  # of an eviction that gets no answer

log = structlog.get_logger()


class Preemptor:
    def __init__(
        self, cluster: Cluster, victims: Victims, recorder: events.EventRecorder, metrics: Metrics
    ) -> None:
        self._cluster, self._victims, self._events = cluster, victims, recorder
        self._metrics, self._cache = metrics, cluster.cache
        self._slots = asyncio.Semaphore(AT_ONCE)

    async def preempt(self, preemption: Preemption) -> None:
        nominated, victims, message = preemption
        async with self._slots:
            try:
                await self._cluster.settle()
                await for_each(nominated, self._nominate)
                if len(victims) > 1:
                    await for_each(victims, partial(self._evict, message=None))
                    await for_each(self._victims.marks(victims, message), self._mark)
                await self._cluster.settle()
                if self._victims.is_needed(victims):
                    await self.evict(victims, message)
                    return
            except MoorageError as error:
                log.warning("preemption given up", cause=str(error))
                await asyncio.sleep(LONGEST_RETRY / 5)
        self._victims.evicting -= {pod.metadata.uid for pod in victims}
        self._cluster.changed.set()

    async def evict(self, victims: list[kube.Pod], message: str) -> None:
        with suppress(MoorageError):  # each that was refused has been put back
            await for_each(victims, partial(self._evict, message=message))

    async def _nominate(self, nominee: tuple[kube.Pod, str]) -> None:
        own, node = nominee[0].metadata, nominee[1]
        pod = self._cache.pending.get(own.uid)
        if pod is not None and pod.status.nominated_node_name != node:
            body = {"metadata": {"uid": own.uid}, "status": {"nominatedNodeName": node}}
            await self._cluster.write("PATCH", pod, body, "/status")

    async def _mark(self, mark: tuple[kube.Pod, str]) -> None:
        (pod, message), scheduler = mark, self._cache.translator.scheduler
        await self._set_condition(pod, "True", "PreemptionByScheduler", f"{scheduler}: {message}")

    async def unmark(self, pod: kube.Pod) -> None:
        if self._cache.bound.is_marked(self._cache.pods.get(pod.metadata.uid, pod)):
            with suppress(MoorageError):  # the disruption controller does it too, after two minutes
                await self._set_condition(pod, "False", "PreemptionCancelled", "it is not needed")

    async def _set_condition(self, pod: kube.Pod, status: str, reason: str, message: str) -> None:
        condition = {"type": DISRUPTED, "status": status, "reason": reason, "message": message}
        conditions = [condition | {"lastTransitionTime": events.now()}]
        body = {"metadata": {"uid": pod.metadata.uid}, "status": {"conditions": conditions}}
        await self._cluster.write("PATCH", pod, body, "/status")

    async def _evict(self, pod: kube.Pod, message: str | None) -> None:
        """With no `message` it is a dry run."""
        eviction, backoff = eviction_of(pod), Backoff(FIRST_RETRY, LONGEST_RETRY)
        most = int(self._cache.placements.state.sharing.max_grace)
        if (pod.spec.termination_grace_period_seconds or 0) > most:
            eviction["deleteOptions"]["gracePeriodSeconds"] = most
        query = {} if message else {"dryRun": "All"}
        for tries_left in reversed(range(MOST_TRIES)):
            await self._cluster.settle()
            try:
                await self._cluster.api.call("POST", f"{pod.path}/eviction", eviction, **query)
                break
            except MoorageError as error:
                if isinstance(error, Refused) and error.status == 404:
                    return
                if isinstance(error, Unavailable) and tries_left:
                    await asyncio.sleep(backoff.next_delay())
                    continue
                log.warning("eviction refused", pod=str(pod), cause=str(error))
                self._victims.put_back(pod.metadata.uid, is_refused=True)
                self._cluster.changed.set()
                await self.unmark(pod)
                raise
        if message:
            log.info("preempted", pod=str(pod), cause=message)
            self._metrics.evictions.inc()
            self._events.record(pod, "Normal", "Preempted", f"{message}, on {pod.spec.node_name}")
