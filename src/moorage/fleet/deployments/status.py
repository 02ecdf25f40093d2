"""A deployment as users see it, with what it waits for. It is never stored, so it cannot go stale."""

from collections.abc import Iterator

from moorage.fleet.deployments import replicas
from moorage.fleet.deployments.replicas import Copy, Slot
from moorage.fleet.drain import replacements
from moorage.fleet.queue.controller import Queue
from moorage.fleet.queue.reasons import Reasons
from moorage.fleet.state import FleetState
from moorage.model.deployments import (
    DeploymentRecord,
    DeploymentState,
    Progress,
    Replica,
    ReplicaFailure,
    ReplicaState,
    declared,
)
from moorage.model.records import Placement


def shown(
    state: FleetState, queue: Queue, record: DeploymentRecord, placements: list[Placement]
) -> DeploymentState:
    slots, surplus = replicas.slots_of(state, record, placements)
    reasons, is_stalled = Reasons(state, queue), replicas.is_stalled(record)

    def why_queued(copy: Copy) -> str:
        return reasons.of(queue.waiting.find(copy.members[0].id)[0])[1]

    def described(slot: Slot) -> Iterator[Replica]:
        for copy in (
            *slot.stopping,
            *slot.broken,
            *slot.lost,
            *slot.old,
            *slot.moving,
            *slot.current,
        ):
            condition, cause = _condition(copy)
            cause = cause or _blocked_drain(state, copy.members[0])
            yield Replica(
                name=slot.name,
                revision=copy.revision,
                state=condition,
                cause=why_queued(copy) if copy.is_queued else cause,
                placements=tuple(copy.members),
            )
        if not (slot.current or slot.old) and slot.name in wanted:
            yield Replica(name=slot.name, revision=record.revision, state="missing")

    wanted = {slot.name: slot for slot in slots}
    failures = tuple(
        failure
        for failure in record.failures
        if is_stalled
        or (failure.replica in wanted and not _has_recovered(wanted[failure.replica], failure))
    )
    rows = tuple(row for slot in (*slots, *surplus) for row in described(slot))
    blocked = next((slot for slot in slots if slot.current and slot.current[0].is_queued), None)
    condition: Progress
    cause: str | None
    if latest := max(failures, key=lambda f: (f.revision == record.revision, f.at), default=None):
        condition, cause = "stalled" if is_stalled else "failing", _failure_text(record, latest)
    elif is_stalled:
        condition, cause = "stalled", "its new replicas did not start; roll back, or restart"
    elif blocked:
        condition, cause = "waiting", _queue_text(record, blocked, why_queued(blocked.current[0]))
    elif unready := next((row for row in rows if row.state == "unready"), None):
        condition, cause = "failing", f"{unready.name} {unready.cause}"
    elif all(slot.is_done for slot in slots):
        causes = (f"{row.name} {row.cause}" for row in rows if row.state == "ready" and row.cause)
        condition, cause = "ready", next(causes, None)
    else:
        condition = "updating" if record.fallback or any(slot.old for slot in slots) else "starting"
        causes = (
            f"{row.name}: {row.cause}" for row in rows if row.state == "starting" and row.cause
        )
        cause = next(causes, None)
    return DeploymentState(
        name=record.deployment.name,
        tenant=record.deployment.tenant,
        deployment=record.deployment,
        state=condition,
        cause=cause,
        revision=record.revision,
        wanted=record.wanted,
        ready=sum(slot.is_serving for slot in slots),
        updated=sum(slot.is_done and slot.current[0].revision == record.revision for slot in slots),
        replicas=rows,
        failures=failures,
    )


def _has_recovered(slot: Slot, failure: ReplicaFailure) -> bool:
    """Not while it is the replacement for a drain that fails, beside a copy that serves."""
    return slot.is_done and slot.current[0].members[0].id > failure.id


def _blocked_drain(state: FleetState, first: Placement) -> str | None:
    is_held = first.node is not None and state.engine.account_of(first).is_held(first)
    why = is_held and replacements.is_wanted(first) and replacements.why_none(state, first)
    return f"must leave {first.node}, and has nowhere to go: {why}" if why else None


def _condition(copy: Copy) -> tuple[ReplicaState, str | None]:
    if copy.is_queued:
        return "queued", None
    by_state = {member.state: member for member in copy.members}
    if stopping := by_state.get("stopping"):
        return "stopping", f"{stopping.cause}{'; its requests are finishing' * stopping.finishing}"
    if "lost" in by_state:
        return "lost", f"{by_state['lost'].node} is down"
    fault = next((member.fault for member in copy.members if member.fault), None)
    if copy.is_running and any(member.ready_by for member in copy.members):
        return "unready", fault
    if copy.is_serving:
        return "ready", fault
    if copy.is_running:
        return "starting", fault or "has yet to pass every gateway's health check"
    return "starting", "is paused" if "paused" in by_state else fault


def _failure_text(record: DeploymentRecord, failure: ReplicaFailure) -> str:
    text = f"{failure.replica} {failure.cause}"
    if record.fallback and replicas.is_stalled(record):
        return (
            f"{text}; revision {record.fallback.number} goes on. Apply a fix, roll back, or restart"
        )
    return text + (f", {failure.count} times in a row" if failure.count > 1 else "")


def _queue_text(record: DeploymentRecord, slot: Slot, why: str) -> str:
    if not slot.old or declared(record.deployment).update.unavailable:
        return f"{slot.name} is queued: {why}"
    remedy = "To stop the old one first, set update: {unavailable: 1}"
    return f"a second {slot.name} cannot start beside the old one: {why}. {remedy}"
