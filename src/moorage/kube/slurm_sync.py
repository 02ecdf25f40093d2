"""Keeps `slurmd` pods and Slurm in step. A pass that finds nothing changed writes nothing."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import structlog

from moorage.backoff import Backoff, LogOnce
from moorage.formats.kubernetes import objects as kube
from moorage.kube.api import Api, Refused
from moorage.kube.events import now
from moorage.model.errors import Conflict, MoorageError, NotFound
from moorage.slurm import Condition, Pod, SlurmControl, SlurmNode, Unsupported, rules, values
from moorage.slurm.status import PREFIX
from moorage.slurm.values import Deadline

TOPOLOGY = "topology.slinky.slurm.net/spec"  # of a node; the one that topology tools already write
COST = "controller.kubernetes.io/pod-deletion-cost"
DEADLINE = "moorage/slurm-deadline"
BUSY = "moorage/slurm-busy"

LONGEST_RETRY = 60

_EPOCH = 1_600_000_000  # a cost is a deadline in seconds since this, which fits 32 bits until 2088
_MOST_COST = 2**31 - 1

log = structlog.get_logger()


class Sync:
    def __init__(self, api: Api, slurm: SlurmControl, namespace: str, selector: str) -> None:
        self._api, self._slurm, self._selector = api, slurm, selector
        self._path = f"/api/v1/namespaces/{namespace}/pods"
        self._faults: LogOnce[tuple[str, str]] = LogOnce()
        self._has_topology = True

    async def run(self, interval: float) -> None:
        backoff = Backoff(2 * interval, max(LONGEST_RETRY, interval))
        while True:
            try:
                counts, pause = await self.once(), interval
                backoff.reset()
                if counts["slurm_writes"] or counts["pod_writes"]:
                    log.info("synced", **counts)
            except MoorageError as error:
                pause = backoff.next_delay()
                log.error("pass failed", cause=str(error), retry_in=pause)
            await asyncio.sleep(pause)

    async def once(self) -> Counter[str]:
        """Counts the pods, the writes, and the faults that concerned one pod only."""
        listed, _ = await self._api.list(self._path, kube.Pod, labelSelector=self._selector)
        nodes = {n.metadata.name: n for n in (await self._api.list("/api/v1/nodes", kube.Node))[0]}
        # Of two pods with one Slurm name, the one that stays is the node.
        listed.sort(
            key=lambda pod: (not pod.metadata.deletion_timestamp, pod.metadata.creation_timestamp)
        )
        pods = [pod for pod in listed if pod.spec.node_name and not pod.has_ended]
        by_name = {_slurm_pod(pod).slurm_name: pod for pod in pods}
        counts, faults = Counter(pods=len(pods), slurm_writes=0, pod_writes=0), set()

        status = await asyncio.to_thread(self._slurm.status, list(by_name))
        for name, node in status.nodes.items():
            pod = by_name[name]
            for write in self._to_slurm(node, _slurm_pod(pod), nodes.get(pod.spec.node_name)):
                try:
                    counts["slurm_writes"] += await asyncio.to_thread(write)
                except (NotFound, Conflict):
                    pass  # it has gone, or changed hands, since the listing
                except MoorageError as error:
                    faults.add((str(pod), str(error)))
        if counts["slurm_writes"]:
            status = await asyncio.to_thread(self._slurm.status, list(by_name))
        deadlines = await asyncio.to_thread(self._slurm.deadlines, list(by_name))

        for pod in pods:
            name = _slurm_pod(pod).slurm_name
            marks = _marks(pod, status.nodes.get(name), deadlines.get(name))
            conditions = _conditions(pod, status.conditions.get(name, ()))
            for where, patch in (("", marks), ("/status", conditions)):
                try:
                    counts["pod_writes"] += await self._patch(pod, where, patch)
                except MoorageError as error:
                    faults.add((str(pod), str(error)))
        for name, cause in self._faults.new_among(faults):
            log.warning("pod not in step", pod=name, cause=cause)
        counts["faults"] = len(faults)
        return counts

    def _to_slurm(
        self, node: SlurmNode, pod: Pod, host: kube.Node | None
    ) -> Iterator[Callable[[], bool]]:
        slurm = self._slurm
        if host is not None and not rules.is_down_unresponsive(node):
            is_ours = rules.is_reason_ours(node, slurm.owner)
            if host.spec.unschedulable and is_ours and not rules.is_draining(node):
                yield partial(slurm.drain, pod, reason=f"Kubernetes node {pod.node} is cordoned")
            if not host.spec.unschedulable and rules.is_our_drain(node, slurm.owner):
                yield partial(slurm.undrain, pod)
        if not values.names_pod(node.comment, pod):
            yield partial(slurm.set_pod_info, pod)
        spec = host.metadata.annotations.get(TOPOLOGY) if host else None
        if spec is not None and self._has_topology and not rules.has_topology(node, spec):
            yield partial(self._set_topology, pod, spec)

    def _set_topology(self, pod: Pod, spec: str) -> bool:
        try:
            return self._slurm.set_topology(pod, spec)
        except Unsupported as error:
            self._has_topology = False
            log.warning("topology is left out", cause=str(error))
            return False

    async def _patch(self, pod: kube.Pod, where: str, patch: dict[str, Any]) -> bool:
        """The uid keeps it off a new pod of the same name. That, or a pod that has gone, is harmless."""
        if not patch:
            return False
        patch.setdefault("metadata", {})["uid"] = pod.metadata.uid
        try:
            await self._api.call("PATCH", pod.path + where, patch)
        except Refused as error:
            if error.status in (404, 409) or (error.status == 422 and "uid" in str(error)):
                return False
            raise
        return True


def _slurm_pod(pod: kube.Pod) -> Pod:
    return Pod(
        pod.metadata.name,
        namespace=pod.metadata.namespace,
        node=pod.spec.node_name,
        hostname=pod.spec.hostname,
        host_network=pod.spec.host_network,
    )


def _marks(pod: kube.Pod, node: SlurmNode | None, deadline: Deadline | None) -> dict[str, Any]:
    """A pod that Slurm does not know may be busy under another name, so it keeps what it has."""
    if node is None:
        return {}
    cost, end = int(rules.is_busy(node)), None
    if isinstance(deadline, datetime):
        cost = min(max(int(deadline.timestamp()) - _EPOCH, 2), _MOST_COST - 1)
        end = deadline.strftime("%Y-%m-%dT%H:%M:%SZ")
    elif deadline is not None:
        cost, end = _MOST_COST, deadline
    changes = {
        "annotations": _differing(pod.metadata.annotations, {COST: str(cost), DEADLINE: end}),
        "labels": _differing(pod.metadata.labels, {BUSY: "true" if cost else None}),
    }
    return {"metadata": changes} if any(changes.values()) else {}


def _differing(has: Mapping[str, str], wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if has.get(key) != value}


def _conditions(pod: kube.Pod, wanted: Sequence[Condition]) -> dict[str, Any]:
    """Conditions merge by their type, so the kubelet's are untouched."""
    has = {c.type: c for c in pod.status.conditions if c.type.startswith(PREFIX)}
    changes = []
    for condition in wanted:
        old = has.pop(condition.type, None)
        if old is None or (old.status, old.message) != ("True", condition.message):
            since = {} if old and old.status == "True" else {"lastTransitionTime": now()}
            changes.append(
                {"type": condition.type, "status": "True", "message": condition.message} | since
            )
    changes += [{"type": stale, "$patch": "delete"} for stale in has]
    return {"status": {"conditions": changes}} if changes else {}
