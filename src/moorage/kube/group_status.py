"""Writes each PodGroup's status. A status is written when we come to see it differently, and only then."""

import asyncio
from typing import Any

import structlog

from moorage.formats.kubernetes import groups
from moorage.kube import events
from moorage.kube.api import Refused
from moorage.kube.cluster import Cluster
from moorage.kube.pod_groups import Group
from moorage.model.errors import MoorageError

PAUSE_SECONDS = 1

log = structlog.get_logger()


async def keep_written(cluster: Cluster) -> None:
    cache, written = cluster.cache, dict[str, dict[str, Any]]()  # by the PodGroup's uid
    while True:
        await asyncio.sleep(PAUSE_SECONDS)
        await cluster.settle()
        before, written = written, {}
        for key, group in list(cache.groups.items()):
            kind = groups.OBJECTS.get(key.api)
            if kind and (own := cache.references.get(kind, key.name, key.namespace)):
                status = status_of(group, own)
                if before.get(own.metadata.uid) == status or await _write(cluster, own, status):
                    written[own.metadata.uid] = status


def status_of(group: Group, own: groups.PodGroup) -> dict[str, Any]:
    running, succeeded, failed = (
        len(group.in_phase(p)) for p in ("Running", "Succeeded", "Failed")
    )
    least, live = max(own.spec.min_member, 1), group.live()
    bound = sum(bool(pod.spec.node_name) for pod in live)
    status: dict[str, Any] = {"running": running, "succeeded": succeeded, "failed": failed}
    if isinstance(own, groups.VolcanoGroup):
        is_scheduled = bound + succeeded >= least
        condition = {
            "type": "Scheduled" if is_scheduled else "Unschedulable",
            "status": "True",
            "message": f"{bound + succeeded} pods have been bound, and it needs {least}",
        }
        phase = "Completed" if succeeded >= least and not live else "Running"
        return status | {"phase": phase if is_scheduled else "Inqueue", "conditions": [condition]}
    phases = {
        "Finished": succeeded >= least,
        "Running": running + succeeded >= least,
        "Failed": failed and not live,
        "Scheduling": len(live) + succeeded >= least,
    }
    return status | {"phase": next((phase for phase, holds in phases.items() if holds), "Pending")}


async def _write(cluster: Cluster, own: groups.PodGroup, status: dict[str, Any]) -> bool:
    """False if it is worth another try."""
    dated = [c | {"lastTransitionTime": events.now()} for c in status.get("conditions", ())]
    body = {"status": status | ({"conditions": dated} if dated else {})}
    try:
        await cluster.settle()
        try:
            await cluster.api.call("MERGE", f"{own.path}/status", body)
        except Refused as error:
            if error.status != 404 or not isinstance(own, groups.VolcanoGroup):
                raise
            await cluster.api.call("MERGE", own.path, body)  # its definition may have no such part
    except MoorageError as error:
        log.warning("cannot write a group's status", group=str(own), cause=str(error))
        return isinstance(error, Refused)
    return True
