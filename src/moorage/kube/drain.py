"""A drain in Kubernetes: a cordon, and evictions that disruption budgets can refuse."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from msgspec import Struct, field

from moorage.fleet.reports import ExternalNodeReport
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import resources
from moorage.kube.api import AGENT, Api, Refused
from moorage.kube.slurm_sync import BUSY
from moorage.model.drains import Blocker, Hold, eviction_time
from moorage.model.errors import InvalidInput, Unavailable
from moorage.slurm.status import PREFIX

SOURCE = "kubernetes"
MARK = "moorage/cordoned-by"  # a label, so that one listing finds our cordons
NODES_AT_ONCE = 16
# The annotations by which autoscalers are told to leave a pod alone, each with the value that allows it.
SAFE_TO_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "true",
    "karpenter.sh/do-not-disrupt": "false",
    "karpenter.sh/do-not-evict": "false",
}


class _Writer(Struct):
    manager: str = ""
    fields: dict[str, Any] = field(default_factory=dict, name="fieldsV1")


class _Writers(Struct):
    writers: list[_Writer] = field(default_factory=list, name="managedFields")


class _Record(Struct):
    metadata: _Writers


async def uncordon(api: Api, owner: str, names: Collection[str]) -> dict[str, str]:
    """Returns the cause for each node that was refused.

    If someone else has lifted or renewed our cordon, only our label is removed.
    """
    marked, _ = await api.list("/api/v1/nodes", kube.Node, labelSelector=f"{MARK}={owner}")
    refused = {}
    for node in marked:
        name, is_cordoned = node.metadata.name, node.spec.unschedulable
        try:
            if name in names or not is_cordoned:
                await _mark(
                    api, node, None, cordon=is_cordoned and await _is_cordoned_by_another(api, name)
                )
        except Refused as error:
            refused[name] = str(error)
    return refused


async def _is_cordoned_by_another(api: Api, name: str) -> bool:
    """The API server records who last changed each field."""
    writers = (await api.get(_path(name), _Record)).metadata.writers
    return any(
        w.manager != AGENT and "f:unschedulable" in w.fields.get("f:spec", ()) for w in writers
    )


async def hold(
    api: Api, owner: str, holds: Mapping[str, Sequence[Hold]]
) -> dict[str, list[Blocker]]:
    turns = asyncio.Semaphore(NODES_AT_ONCE)

    async def one(name: str) -> list[Blocker]:
        try:
            async with turns:
                return await _hold(api, owner, name, holds[name])
        except Refused as error:
            return [Blocker(source=SOURCE, name=name, reason=f"has not confirmed: {error}")]

    return dict(zip(holds, await asyncio.gather(*map(one, holds)), strict=True))


async def list_nodes(api: Api, names: Collection[str]) -> dict[str, ExternalNodeReport]:
    """`used` is of all a node's pods. Its `jobs` are those that a drain would wait for."""
    nodes, _ = await api.list("/api/v1/nodes", kube.Node)
    live = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    pods_on: dict[str, list[kube.Pod]] = {}
    for pod in (await api.list("/api/v1/pods", kube.Pod, fieldSelector=live))[0]:
        pods_on.setdefault(pod.spec.node_name, []).append(pod)
    found = {}
    for node in nodes:
        if (name := node.metadata.name) in names:
            pods = pods_on.get(name, [])
            found[name] = ExternalNodeReport(
                name,
                in_service=node.readiness == "True" and not node.spec.unschedulable,
                fault=None if node.readiness == "True" else "NotReady",
                used=sum(map(_request, pods), Counter()),
                jobs=tuple(_blocker(pod, "runs there") for pod in pods if _must_go(pod)),
            )
            await asyncio.sleep(0)  # a large cluster must not hold up the server's calls
    return found


def _request(pod: kube.Pod) -> Counter[str]:
    with suppress(InvalidInput):  # it is still counted as a pod
        return Counter(resources.without_vendors(resources.amounts(resources.pod_request(pod))))
    return Counter()


def _blocker(pod: kube.Pod, reason: str, deadline: float | None = None) -> Blocker:
    return Blocker(source=SOURCE, name=str(pod), reason=reason, deadline=deadline)


def _path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


async def _hold(api: Api, owner: str, name: str, holds: Sequence[Hold]) -> list[Blocker]:
    node = await api.get(_path(name), kube.Node)
    if is_new := not node.spec.unschedulable:
        await _mark(api, node, owner, cordon=True)
    pods, _ = await api.list("/api/v1/pods", kube.Pod, fieldSelector=f"spec.nodeName={name}")
    blockers = [await _evict(api, pod, holds) for pod in pods if _must_go(pod)]
    if is_new and not blockers:  # a scheduler that has yet to see the cordon may be binding a pod
        return [Blocker(source=SOURCE, name=name, reason="has yet to confirm its cordon")]
    return blockers


async def _mark(api: Api, node: kube.Node, owner: str | None, *, cordon: bool) -> None:
    """Only on the version that was read, so that another's cordon is never taken for ours."""
    metadata = {"resourceVersion": node.metadata.resource_version, "labels": {MARK: owner}}
    body = {"metadata": metadata, "spec": {"unschedulable": cordon}}
    await api.call("PATCH", _path(node.metadata.name), body)


def _must_go(pod: kube.Pod) -> bool:
    return not (pod.has_ended or pod.is_per_node)


def _is_a_slurm_node_at_work(pod: kube.Pod) -> bool:
    """A budget cannot protect a job that has only just started, so wait until Slurm reports it drained.

    A suspended job leaves its node idle, and shows only in the label.
    """
    if BUSY in pod.metadata.labels:
        return True
    conditions = (
        condition.type for condition in pod.status.conditions if condition.status == "True"
    )
    states = {
        condition.removeprefix(PREFIX) for condition in conditions if condition.startswith(PREFIX)
    }
    is_closed = not states.isdisjoint({"Drain", "Down", "Fail"})
    return bool(states) and not (
        is_closed and states.isdisjoint({"Allocated", "Mixed", "Completing"})
    )


def _why_irreplaceable(pod: kube.Pod) -> str | None:
    own = pod.metadata
    if any(own.annotations.get(key, safe).lower() != safe for key, safe in SAFE_TO_EVICT.items()):
        return "is annotated as not safe to evict"
    return None if any(o.controller for o in own.owner_references) else "has no controller"


def eviction_of(pod: kube.Pod) -> dict[str, Any]:
    return {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name, "namespace": pod.metadata.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
    }


async def _evict(api: Api, pod: kube.Pod, holds: Sequence[Hold]) -> Blocker:
    """A pod that was asked to go may still run, so it blocks until a listing lacks it."""
    own, reason = pod.metadata, "is being evicted"
    if own.deletion_timestamp:
        return _blocker(pod, "is stopping", kube.seconds(own.deletion_timestamp))
    if _is_a_slurm_node_at_work(pod):
        return _blocker(pod, "is a Slurm node, and is not drained yet")
    why = _why_irreplaceable(pod)
    due = eviction_time(holds, is_replaceable=why is None)
    if due is None:
        return _blocker(pod, "runs until it ends: this drain evicts nothing")
    if due > time.time():
        return _blocker(pod, f"{why or 'runs'}; is evicted at the deadline", due)
    try:
        await api.call("POST", f"{pod.path}/eviction", eviction_of(pod))
    except (Refused, Unavailable) as error:
        reason = f"cannot be evicted yet: {error}"
    return _blocker(pod, reason)
