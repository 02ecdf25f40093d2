"""What a pod's owner is told: its PodScheduled condition, and events. Binds never wait for these."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from itertools import count
from typing import Any

import structlog

from moorage.formats.kubernetes.objects import Pod
from moorage.kube.api import Refused
from moorage.kube.cluster import Cluster
from moorage.kube.explaining import SEPARATOR, Why
from moorage.model.errors import MoorageError

MOST_QUEUED = 10_000  # events of binds and preemptions; past that they are dropped
REWORD_SECONDS = 10  # a refusal quotes what is free, and so can change all the time
REWORDED_A_SECOND = 1_000
RETRY_SECONDS = 2
WRITERS = 2  # of refusals, and as many of other events

log = structlog.get_logger()


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def mark_unscheduled(
    cluster: Cluster, pod: Pod, reason: str, message: str, **status: object
) -> None:
    """The write names the version that we saw, so it fails if the pod has been bound since."""
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    if _message(pod) is None:
        condition["lastTransitionTime"] = now()
    version = {"resourceVersion": pod.metadata.resource_version}
    body = {"metadata": version, "status": {"conditions": [condition], **status}}
    await cluster.write("PATCH", pod, body, "/status")


def _message(pod: Pod) -> str | None:
    scheduled = pod.condition("PodScheduled")
    return scheduled.message if scheduled else None


def _is_unschedulable(pod: Pod) -> bool:
    return any(condition.reason == "Unschedulable" for condition in pod.status.conditions)


class EventRecorder:
    """`why_pending` words a pod's refusal. It is asked only when the pod is about to be told."""

    def __init__(
        self, cluster: Cluster, why_pending: Callable[[str], Awaitable[Why | None]]
    ) -> None:
        self._cluster, self._scheduler = cluster, cluster.cache.translator.scheduler
        self._pending, self._why_pending = cluster.cache.pending, why_pending
        # A pod that has not been told anything goes before one whose message may be out of date.
        self._due: asyncio.PriorityQueue[tuple[bool, int, str]] = asyncio.PriorityQueue()
        self._due_uids: set[str] = set()
        self._order = count()
        self._events: asyncio.Queue[tuple[Pod, str, str, str]] = asyncio.Queue()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(WRITERS):
                group.create_task(self._report_refusals())
                group.create_task(self._report_events())
            while True:
                await asyncio.sleep(max(REWORD_SECONDS, len(self._pending) / REWORDED_A_SECOND))
                for uid in self._pending:
                    self.reword(uid)

    def refused(self, uid: str) -> None:
        """A pod that has been told why it waits is told again only every `REWORD_SECONDS`."""
        if (pod := self._pending.get(uid)) and not _is_unschedulable(pod):
            self.reword(uid)

    def record(self, pod: Pod, kind: str, reason: str, message: str) -> None:
        if self._events.qsize() < MOST_QUEUED:
            self._events.put_nowait((pod, kind, reason, message))

    def reword(self, uid: str) -> None:
        if uid not in self._due_uids:
            self._due_uids.add(uid)
            self._due.put_nowait((_is_unschedulable(self._pending[uid]), next(self._order), uid))

    async def _report_refusals(self) -> None:
        while True:
            *_, uid = await self._due.get()
            await asyncio.sleep(0)  # a long run of those that need no write must not delay binds
            self._due_uids.remove(uid)
            why, pod = await self._why_pending(uid), self._pending.get(uid)
            if pod is None or why is None:
                continue
            try:
                await self._report(pod, why)
            except MoorageError as error:
                if not (isinstance(error, Refused) and error.status in (404, 409)):
                    log.warning("cannot mark a pod", pod=str(pod), cause=str(error))
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self.refused, uid)

    async def _report(self, pod: Pod, why: Why) -> None:
        """A new place in line is worth no event. A pod that is promised no room has no nominated node."""
        before, cause = _message(pod) or "", why.message.partition(SEPARATOR)[0]
        is_stale = pod.status.nominated_node_name and not why.is_promised
        status = {"nominatedNodeName": None} if is_stale else {}
        if why.message != before or is_stale:
            await mark_unscheduled(self._cluster, pod, "Unschedulable", why.message, **status)
        if cause != before.partition(SEPARATOR)[0]:
            await self._event(pod, "Warning", "FailedScheduling", cause)

    async def _report_events(self) -> None:
        while True:
            pod, *event = await self._events.get()
            try:
                await self._event(pod, *event)
            except MoorageError as error:
                log.warning("cannot record an event", pod=str(pod), cause=str(error))

    async def _event(self, pod: Pod, kind: str, reason: str, message: str) -> None:
        own = {"namespace": pod.metadata.namespace, "name": pod.metadata.name}
        event: dict[str, Any] = {
            "metadata": {"generateName": f"{pod.metadata.name[:50].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "uid": pod.metadata.uid, **own},
            "type": kind,
            "reason": reason,
            "message": message[:1_024],
            "source": {"component": self._scheduler},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        await self._cluster.api.call("POST", f"/api/v1/namespaces/{own['namespace']}/events", event)
