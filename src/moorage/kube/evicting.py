"""A drain in Kubernetes: a cordon, and evictions that disruption budgets can refuse."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

from msgspec import Struct, field

from moorage.formats import kube_objects as kube
from moorage.kube.api import AGENT, Api, Refused
from moorage.kube.slurm_pods import BUSY
from moorage.model.drains import Blocker
from moorage.model.errors import Unavailable
from moorage.slurm.status import PREFIX

T = TypeVar("T")

SOURCE = "kubernetes"
MARK = "moorage/cordoned-by"  # a label, so that one listing finds our cordons
NODES_AT_ONCE = 16


class _Writer(Struct):
    manager: str = ""
    fields: dict[str, Any] = field(default_factory=dict, name="fieldsV1")


class _Writers(Struct):
    writers: list[_Writer] = field(default_factory=list, name="managedFields")


class _Record(Struct):
    metadata: _Writers


async def uncordon(api: Api, owner: str, names: Collection[str]) -> dict[str, str]:
    """Returns why any was refused. A mark that has outlived our cordon is only taken off."""
    marked, _ = await api.list("/api/v1/nodes", kube.Node, labelSelector=f"{MARK}={owner}")
    refused = {}
    for node in marked:
        name, is_cordoned = node.metadata.name, node.spec.unschedulable
        try:
            if name in names or not is_cordoned:
                await _mark(api, node, None, cordon=is_cordoned and await _is_anothers(api, name))
        except Refused as error:
            refused[name] = str(error)
    return refused


async def _is_anothers(api: Api, name: str) -> bool:
    """The API server records who last changed each field."""
    writers = (await api.get(_path(name), _Record)).metadata.writers
    return any(
        w.manager != AGENT and "f:unschedulable" in w.fields.get("f:spec", ()) for w in writers
    )


async def hold(api: Api, owner: str, names: Iterable[str]) -> dict[str, list[Blocker]]:
    async def one(name: str) -> list[Blocker]:
        try:
            return await _hold(api, owner, name)
        except Refused as error:
            return [Blocker(source=SOURCE, name=name, reason=f"has not confirmed: {error}")]

    return await _for_each(names, one)


async def in_service(api: Api, names: Iterable[str]) -> dict[str, bool]:
    """Ready, and not cordoned. A node that Kubernetes will not show is left out."""

    async def one(name: str) -> bool | None:
        try:
            node = await api.get(_path(name), kube.Node)
        except Refused:
            return None
        return node.readiness == "True" and not node.spec.unschedulable

    found = await _for_each(names, one)
    return {name: serves for name, serves in found.items() if serves is not None}


async def _for_each(names: Iterable[str], ask: Callable[[str], Awaitable[T]]) -> dict[str, T]:
    turns = asyncio.Semaphore(NODES_AT_ONCE)

    async def in_turn(name: str) -> tuple[str, T]:
        async with turns:
            return name, await ask(name)

    return dict(await asyncio.gather(*map(in_turn, names)))


def _path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


async def _hold(api: Api, owner: str, name: str) -> list[Blocker]:
    node = await api.get(_path(name), kube.Node)
    if is_new := not node.spec.unschedulable:
        await _mark(api, node, owner, cordon=True)
    pods, _ = await api.list("/api/v1/pods", kube.Pod, fieldSelector=f"spec.nodeName={name}")
    blockers = [await _evict(api, pod) for pod in pods if _must_go(pod)]
    if is_new and not blockers:  # a scheduler that has yet to see the cordon may be binding a pod
        return [Blocker(source=SOURCE, name=name, reason="has yet to confirm its cordon")]
    return blockers


async def _mark(api: Api, node: kube.Node, owner: str | None, *, cordon: bool) -> None:
    """Only on the version that was read, so that another's cordon is never taken for ours."""
    metadata = {"resourceVersion": node.metadata.resource_version, "labels": {MARK: owner}}
    body = {"metadata": metadata, "spec": {"unschedulable": cordon}}
    await api.call("PATCH", _path(node.metadata.name), body)


def _must_go(pod: kube.Pod) -> bool:
    is_daemon = any(o.controller and o.kind == "DaemonSet" for o in pod.metadata.owner_references)
    is_mirror = "kubernetes.io/config.mirror" in pod.metadata.annotations
    return not (pod.has_ended or is_daemon or is_mirror)


def _is_a_slurm_node_at_work(pod: kube.Pod) -> bool:
    """A budget cannot protect a job that has only just started, so wait for Slurm's own word.

    A suspended job leaves its node idle, and shows only in the label.
    """
    if BUSY in pod.metadata.labels:
        return True
    conditions = (each.type for each in pod.status.conditions if each.status == "True")
    states = {each.removeprefix(PREFIX) for each in conditions if each.startswith(PREFIX)}
    is_closed = not states.isdisjoint({"Drain", "Down", "Fail"})
    return bool(states) and not (
        is_closed and states.isdisjoint({"Allocated", "Mixed", "Completing"})
    )


async def _evict(api: Api, pod: kube.Pod) -> Blocker:
    """Asked is not gone: it blocks until a listing lacks it."""
    own, reason, deadline = pod.metadata, "is being evicted", None
    if own.deletion_timestamp:
        with suppress(ValueError):
            deadline = datetime.fromisoformat(own.deletion_timestamp).timestamp()
        return Blocker(source=SOURCE, name=str(pod), reason="is stopping", deadline=deadline)
    if _is_a_slurm_node_at_work(pod):
        return Blocker(
            source=SOURCE, name=str(pod), reason="is a Slurm node, and is not drained yet"
        )
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": own.name, "namespace": own.namespace},
        "deleteOptions": {"preconditions": {"uid": own.uid}},
    }
    try:
        await api.call("POST", f"{pod.path}/eviction", eviction)
    except (Refused, Unavailable) as error:
        reason = f"cannot be evicted yet: {error}"
    return Blocker(source=SOURCE, name=str(pod), reason=reason)
