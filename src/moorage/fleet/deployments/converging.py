"""One step of a deployment towards what is declared. It reads only the record and the placements.

a slot has                         so
no copy                            one is started, after the wait for its last failure
an old copy and no current one     a current one is started beside it, within `surge`
a current copy that serves         the others are stopped
an old copy that serves            it is stopped early only within `unavailable`
"""

import math

from msgspec import structs

from moorage.fleet.deployments import replicas, starting
from moorage.fleet.deployments.replicas import UPDATED, Slot
from moorage.fleet.state import FleetState
from moorage.model.deployments import (
    DeploymentRecord,
    ReplicaFailure,
    Revision,
    declared,
    is_same_revision,
)
from moorage.model.records import Placement


def converge(state: FleetState, record: DeploymentRecord, placements: list[Placement]) -> float:
    """Returns when to look again, if nothing changes before."""
    slots, surplus = replicas.slots_of(state, record, placements)
    before = state.journal.last
    for slot in surplus:
        for copy in (*slot.current, *slot.old, *slot.lost, *slot.broken):
            starting.stop(state, copy, "scaled_down")
    for slot in slots:
        _stop_needless(state, slot)
    if state.journal.last != before:
        return math.inf  # those changes have woken it again, and it will count anew
    record, now = _note_progress(state, record, slots), state.timing.clock()
    failures = {
        own.replica: own for own in record.failures if own.revision == target(record).number
    }
    waiting = {name: own.retry_at for name, own in failures.items() if own.retry_at > now}
    due = [slot for slot in slots if slot.name not in waiting]
    if not _stop_early(state, record, slots, due):
        _start(state, record, slots, due, failures)
    # A gateway that falls silent is no longer waited for, and no change tells of that.
    awaits_gateways = any(s.current and s.current[0].is_running and not s.is_done for s in slots)
    return min([*waiting.values(), now + 1 if awaits_gateways else math.inf])


def target(record: DeploymentRecord) -> Revision:
    """What is started. Once an update has stalled, that is what worked before it."""
    if record.fallback and replicas.is_stalled(record):
        return record.fallback
    return Revision(record.revision, record.deployment)


def _stop_needless(state: FleetState, slot: Slot) -> None:
    for copy in slot.broken:
        starting.stop(state, copy, "gang")
    # One that is lost may yet come back, which is the quickest cure until another serves.
    for copy in slot.current[1:] + (slot.lost if slot.is_done else []):
        starting.stop(state, copy, "replaced")
    is_of_use = slot.old and slot.old[0].is_running and not slot.is_done
    for copy in slot.old[1:] if is_of_use else slot.old:
        starting.stop(state, copy, UPDATED)


def _stop_early(
    state: FleetState, record: DeploymentRecord, slots: list[Slot], due: list[Slot]
) -> bool:
    """True if it has stopped any. First those whose current copy may be waiting for their room."""
    allowed = declared(record.deployment).update.unavailable
    spare = allowed - sum(not slot.is_serving for slot in slots)
    outdated = sorted((slot for slot in due if slot.old), key=lambda slot: not slot.current)
    # One that no gateway can use is out of service already, and may pass its check again.
    under_way = sum(not (slot.is_serving or slot.old) for slot in slots)
    useless = [slot for slot in outdated if not slot.is_serving][: max(allowed - under_way, 0)]
    chosen = useless + [slot for slot in outdated if slot.is_serving][: max(spare, 0)]
    for slot in chosen:
        starting.stop(state, slot.old[0], UPDATED)
    return bool(chosen)


def _start(
    state: FleetState,
    record: DeploymentRecord,
    slots: list[Slot],
    due: list[Slot],
    failures: dict[str, ReplicaFailure],
) -> None:
    # A slot that waits to retry keeps its turn, or a bad revision would be tried in every slot.
    occupied = {slot.name for slot in slots} - {slot.name for slot in due if not slot.current}
    extra = sum(max(_outgoing(state, slot) + (slot.name in occupied) - 1, 0) for slot in slots)
    for slot in (slot for slot in slots if slot.name not in occupied):
        is_extra = _outgoing(state, slot) > 0
        if not is_extra or extra < declared(record.deployment).update.surge:
            extra += is_extra
            starting.start(state, target(record), slot.name, failures.get(slot.name))


def _outgoing(state: FleetState, slot: Slot) -> int:
    """Its copies that an update replaces, and that still hold their room."""
    stopping = (copy.members[0] for copy in slot.stopping)
    return len(slot.old) + sum(p.cause == UPDATED and p.node not in state.down for p in stopping)


def _note_progress(
    state: FleetState, record: DeploymentRecord, slots: list[Slot]
) -> DeploymentRecord:
    new = record
    if not replicas.is_stalled(record):
        done = {slot.name for slot in slots if slot.is_done}
        if done and not record.has_served:
            new = structs.replace(new, has_served=True, failed_starts=0)
        if new.has_served and (old := record.fallback) and not any(slot.old for slot in slots):
            was_restart = is_same_revision(old.deployment, record.deployment)
            previous = record.previous if was_restart else old
            new = structs.replace(new, fallback=None, previous=previous, failed_starts=0)
    if record.failures:
        names = {slot.name for slot in slots}
        new = structs.replace(new, failures=tuple(f for f in new.failures if f.replica in names))
    return record if new == record else state.record(new, "progressed")
