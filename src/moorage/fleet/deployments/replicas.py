"""A deployment's replicas as they are now, read from the placements that have its labels.

A replica's steady name, such as `llama-0`, is a slot. It has one copy, or two in a replacement.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from moorage.fleet import gateway_reports
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model.deployments import (
    MOST_FAILED_STARTS,
    REPLICA,
    REVISION,
    DeploymentRecord,
    workers_of,
)
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Key

UPDATED = "updated"  # the cause for which a copy stops in an update


class Copy(NamedTuple):
    """One workload, or the members of one gang."""

    members: list[Placement]
    is_serving: bool

    @property
    def revision(self) -> int:
        return revision_of(self.members[0])

    @property
    def is_running(self) -> bool:
        return all(member.state == "running" for member in self.members)

    @property
    def is_queued(self) -> bool:
        return self.members[0].state == "queued"


@dataclass
class Slot:
    """`current` and `old` each have the copy that is furthest along first."""

    name: str
    current: list[Copy] = field(default_factory=list)
    # Of another revision, or a gang that a drain holds.
    old: list[Copy] = field(default_factory=list)
    broken: list[Copy] = field(default_factory=list)  # a gang that has lost a member
    lost: list[Copy] = field(default_factory=list)
    stopping: list[Copy] = field(default_factory=list)
    # The other of a pair that a drain or plan has made.
    moving: list[Copy] = field(default_factory=list)

    @property
    def is_serving(self) -> bool:
        return any(copy.is_serving for copy in (*self.current, *self.old, *self.moving))

    @property
    def is_done(self) -> bool:
        return bool(self.current) and self.current[0].is_serving


def revision_of(placement: Placement) -> int:
    text = placement.request.labels.get(REVISION, "")
    return int(text) if text.isdecimal() else 0


def is_stalled(record: DeploymentRecord) -> bool:
    return record.fallback is not None and record.failed_starts >= MOST_FAILED_STARTS


def service_for(record: DeploymentRecord) -> Key | None:
    services = (spec.life.service or "" for spec in workers_of(record.deployment))
    return next(((record.deployment.tenant, service) for service in services), None)


def slots_of(
    state: FleetState, record: DeploymentRecord, placements: Iterable[Placement]
) -> tuple[list[Slot], list[Slot]]:
    """The slots that are wanted, and the others. Those that serve are kept before those that do not."""
    slots: dict[str, Slot] = {}
    for copy in sorted(_copies(state, placements), key=_progress):
        name = copy.members[0].request.labels[REPLICA]
        _list_for(state, record, slots.setdefault(name, Slot(name)), copy).append(copy)
    filled = [slot for slot in slots.values() if slot.current or slot.old or slot.lost]
    filled.sort(key=lambda slot: (_best_progress(slot), _number(slot)))
    wanted = {slot.name: slot for slot in filled[: record.wanted]}
    for name in (f"{record.deployment.name}-{index}" for index in count()):
        if len(wanted) == record.wanted:
            break
        wanted.setdefault(name, slots.get(name) or Slot(name))
    others = [slot for slot in slots.values() if slot.name not in wanted]
    return sorted(wanted.values(), key=_number), others


def _copies(state: FleetState, placements: Iterable[Placement]) -> Iterator[Copy]:
    groups: dict[tuple[str | None, int], list[Placement]] = {}
    for placement in placements:
        groups.setdefault((placement.gang, 0 if placement.gang else placement.id), []).append(
            placement
        )
    healthy: dict[str, Container[str] | None] = {}  # by service

    def serves(member: Placement) -> bool:
        if member.state != "running" or (service := spec_in(member).life.service) is None:
            return member.state == "running"
        if service not in healthy:
            healthy[service] = gateway_reports.found_healthy(state, (member.tenant, service))
        return (passing := healthy[service]) is None or member.workload in passing

    return (Copy(members, all(map(serves, members))) for members in groups.values())


def _list_for(state: FleetState, record: DeploymentRecord, slot: Slot, copy: Copy) -> list[Copy]:
    first, states = copy.members[0], {member.state for member in copy.members}
    if states == {"stopping"}:
        return slot.stopping
    gang = state.gangs.get((first.tenant, first.gang or ""))
    if gang and (states & {"stopping", "lost"} or len(copy.members) < len(gang.gang.members)):
        return slot.broken
    original = lifecycle.original_of(state, first)
    is_pending = (
        original and original.state != "lost" and lifecycle.pending_replacement(state, original)
    )
    if (is_pending and original and original.state != "stopping") or lifecycle.is_replaced(
        state, first
    ):
        return slot.moving
    if states == {"lost"}:
        return slot.lost
    is_held = gang and any(m.node and state.engine.account_of(m).is_held(m) for m in copy.members)
    is_current = copy.revision == record.revision or is_stalled(record)
    return slot.current if is_current and not is_held else slot.old


def _progress(copy: Copy) -> tuple[bool, bool, bool, int]:
    return not copy.is_serving, not copy.is_running, copy.is_queued, copy.members[0].id


def _best_progress(slot: Slot) -> tuple[bool, ...]:
    copies = *slot.current, *slot.old, *slot.moving
    return min((_progress(copy)[:3] for copy in copies), default=(True, True, True))


def _number(slot: Slot) -> tuple[int, str]:
    return len(slot.name), slot.name
