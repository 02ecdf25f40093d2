"""Takes other tenants' workloads out of what a tenant is sent: its victims, and who preempted it."""

from typing import Any, TypeVar

import msgspec
from msgspec import structs

from moorage.formats import wire
from moorage.formats.bodies import HIDDEN, Items, Page, Result
from moorage.model.deployments import DeploymentState, Replica
from moorage.model.gangs import GangState
from moorage.model.records import Assignments, Placement
from moorage.model.sharing import Waiting
from moorage.model.usage import HistoryEntry
from moorage.model.workload import Workload

P = TypeVar("P", Placement, HistoryEntry)

PREEMPTED = '"preempted_by":"'  # JSON without this names no preemptor, and need not be decoded


def as_seen_by(tenant: str, value: Any) -> Any:
    """Every answer to a token that has a tenant passes through here."""
    match value:
        case Placement():
            return _placement(tenant, value)
        case HistoryEntry():
            return _placement(tenant, value)
        case Waiting():
            names = (key if key[0] == tenant else (None, HIDDEN) for key in value.waits_for)
            return structs.replace(value, waits_for=tuple(dict.fromkeys(names)))
        case DeploymentState():
            replicas = tuple(as_seen_by(tenant, replica) for replica in value.replicas)
            return structs.replace(value, replicas=replicas)
        case GangState() | Assignments() | Replica():
            placements = tuple(_placement(tenant, placement) for placement in value.placements)
            return structs.replace(value, placements=placements)
        case Result(placement=Placement() as placement):
            return Result(_placement(tenant, placement))
        case Items() | Page():
            return structs.replace(value, items=[as_seen_by(tenant, item) for item in value.items])
    return value


def victim_as_seen_by(tenant: str | None, victim: Placement) -> Placement:
    """Of another tenant's, only the room is shown."""
    if tenant in (None, victim.tenant):
        return victim
    room = victim.node, victim.gpus, victim.gpu_share
    return Placement(0, HIDDEN, None, Workload(HIDDEN), *room, victim.state)


def _placement(tenant: str, placement: P) -> P:
    if placement.preempted_by is None or placement.preempted_by.rpartition("/")[0] == tenant:
        return placement
    return structs.replace(placement, preempted_by=HIDDEN)


def event_as_seen_by(tenant: str, body: str) -> str:
    """Of one of the tenant's own events, as JSON."""
    if PREEMPTED not in body or (event := wire.decode(body, wire.Event)).kind != "workload":
        return body
    event.value = msgspec.Raw(wire.encode(_placement(tenant, wire.decode(event.value, Placement))))
    return wire.encode(event).decode()
