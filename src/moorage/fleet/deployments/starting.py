"""Makes one copy of a replica, and places or queues it. Or stops one."""

from msgspec import structs

from moorage.fleet.deployments.replicas import Copy
from moorage.fleet.gangs import commands as gangs
from moorage.fleet.state import FleetState
from moorage.fleet.transaction import best_placement, book
from moorage.fleet.workloads import lifecycle, placing
from moorage.model import limits
from moorage.model.deployments import (
    DEPLOYMENT,
    REPLICA,
    REVISION,
    ReplicaFailure,
    Revision,
    declared,
)
from moorage.model.frozen import FrozenMap, shared
from moorage.model.gangs import Gang, GangRecord
from moorage.model.life import Ready
from moorage.model.rules import SoftSpread
from moorage.model.selectors import Requirement, Selector
from moorage.model.workload import Workload, assemble, key_of, spec_of


def members_of(revision: Revision, slot: str) -> list[Workload]:
    """Under their steady names. A gang's member `worker` is `llama-0-worker`."""
    own = declared(revision.deployment)
    template, labels = own.template, {DEPLOYMENT: own.name, REPLICA: slot}
    # Of its own revision, since the others are on their way out.
    number = str(revision.number)
    peers = [Requirement(DEPLOYMENT, "in", (own.name,)), Requirement(REVISION, "in", (number,))]
    peers += [Requirement(REPLICA, "notin", (slot,))] if template.is_gang else []
    apart = (SoftSpread(shared(Selector.of(peers)), None, 1),)
    members = []
    for member in template.members:
        spec = spec_of(member)
        ready = own.ready if spec.life.has_port else Ready(None, own.ready.within)
        spec = structs.replace(
            spec,
            labels=FrozenMap(spec.labels | labels | {REVISION: number}),
            soft_spread=spec.soft_spread or apart,
            life=shared(structs.replace(spec.life, movable=True, ready=ready)),
        )
        members.append(assemble(f"{slot}-{member.name}" if template.is_gang else slot, spec))
    return members


def start(state: FleetState, revision: Revision, slot: str, failure: ReplicaFailure | None) -> None:
    template, now = declared(revision.deployment).template, state.timing.clock()
    if len(state.placements) + len(template.members) > limits.WORKLOADS:
        return
    members = [
        placing.renamed(state, member) if key_of(member) in state.placements else member
        for member in members_of(revision, slot)
    ]
    if template.is_gang:
        is_taken = (revision.deployment.tenant, slot) in state.gangs
        name = f"{slot}~{state.next_change()}" if is_taken else slot
        gang = Gang(name, members, template.within, template.near)
        record = GangRecord(gang=gang, state="queued", since=now)
        if gangs.try_start(state, record):
            gangs.enqueue(state, record, "queued")
        return
    failed_on = failure and failure.count > 1 and state.engine.accounts.get(failure.node or "")
    if failed_on:  # the fault may be the node's
        elsewhere = state.engine.columns.all_but([failed_on])
        if placement := best_placement(state, members[0], elsewhere):
            book(state, placement, "placed")
            return
    placing.place_or_enqueue(state, members[0], now)


def stop(state: FleetState, copy: Copy, cause: str) -> None:
    for key in (key_of(member.request) for member in copy.members):
        if (member := state.placements.get(key)) is None:
            continue
        if member.state == "queued":
            lifecycle.end(state, member, "released")
        else:
            lifecycle.ask_to_stop(state, member, cause)
