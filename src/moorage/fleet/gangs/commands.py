"""The commands that place, queue and release a gang."""

from collections.abc import Sequence
from typing import Literal

from msgspec import structs

from moorage.fleet.gangs import refusals
from moorage.fleet.gangs.search import GangSearch, Job
from moorage.fleet.state import FleetState, key_from
from moorage.fleet.transaction import Transaction
from moorage.fleet.workloads import lifecycle, placing
from moorage.model import fields
from moorage.model.errors import Conflict, InvalidInput, NotFound, Unplaceable
from moorage.model.fields import quote
from moorage.model.gangs import Gang, GangRecord, GangState, check_members
from moorage.model.records import Placement, Rank, spec_in
from moorage.model.workload import Key, Workload, assemble, key_of, spec_of
from moorage.placement.filters.nodes import visible_to


def place_all(state: FleetState, members: Sequence[Workload]) -> list[Placement]:
    """Workloads that are placed together, and have nothing to do with each other afterwards."""
    check_members(members)
    new = []
    for index, member in enumerate(members):
        if (first := placing.repeat_of(state, member)) is None:
            fields.field(index, placing.check_new, state, member)
            new.append(member)
        elif first.state == "queued":
            raise Conflict(f"{quote(member.name)} is queued by itself; release it first")
    placing.check_size(state, len(new))
    with Transaction(state) as transaction:
        search = GangSearch(state, transaction, Job(new))
        if new and not search.run():
            if why := refusals.refusal_in_turn(state, Job(new), gave_up=search.gave_up):
                raise Unplaceable(why)
            for member in new:  # they fit in turn, though their affinity put them in no one domain
                transaction.try_place(member)
        transaction.commit("placed")
    return [state.placements[key_of(member)] for member in members]


def place_gang(state: FleetState, gang: Gang, *, may_wait: bool = True) -> GangRecord:
    _check_type(gang)
    if (record := state.gangs.get((gang.tenant, gang.name))) is not None:
        return _repeat(record, gang)
    check_topology(state, Job.of(gang))
    placing.check_size(state, len(gang.members))
    for index, member in enumerate(gang.members):
        fields.field("members", fields.field, index, placing.check_new, state, member)
        if first := state.placements.get(key_of(member)):
            raise Conflict(f"{placing.name_in_use(first)}; release it, or use another name")
    record = GangRecord(gang=gang, state="queued", since=state.timing.clock())
    search = try_start(state, record)
    if search is None:
        return state.gangs[gang.tenant, gang.name]
    if not (gang.wait and may_wait):
        raise Unplaceable(
            refusals.gang_refusal(state, gang.name, Job.of(gang), gave_up=search.gave_up)
        )
    placing.check_queue_length(state, gang.tenant, len(gang.members))
    return enqueue(state, record, "queued")


def peek(state: FleetState, gang: Gang) -> list[Placement]:
    _check_type(gang)
    check_topology(state, job := Job.of(gang))
    with Transaction(state) as what_if:
        search = GangSearch(state, what_if, job)
        found = search.run()
    if found is None:
        raise Unplaceable(refusals.gang_refusal(state, gang.name, job, gave_up=search.gave_up))
    unbooked = {"id": 0, "booked_change": 0, "booked_at": None, "gang": gang.name}
    return [structs.replace(placement, **unbooked) for placement in found]


def _check_type(gang: object) -> None:
    if not isinstance(gang, Gang):
        raise InvalidInput(f"expected a Gang, not {quote(gang)}")


def _repeat(record: GangRecord, gang: Gang) -> GangRecord:
    def request(of: Gang) -> object:  # a member that was lost has come back under another name
        members = [member.named(placing.stem_of(member.name)) for member in of.members]
        return members, of.within, of.near, of.stop_together

    if request(record.gang) != request(gang):
        raise Conflict(
            f"the gang {quote(gang.name)} exists, with another request; release it, or use another name"
        )
    if record.state == "stopping" and not record.requeue:
        raise Conflict(f"the gang {quote(gang.name)} is still stopping; wait, or use another name")
    return record


def check_topology(state: FleetState, job: Job) -> None:
    engine = state.engine
    visible = engine.passing((visible_to(spec_of(job.members[0]).tenant),))
    for path, label in (("within", job.within), *(("near", label) for label in job.near)):
        if label is not None and not engine.columns.labels[label].codes[visible].any():
            raise InvalidInput(f"no node has the label {quote(label)}", (path,))


def try_start(state: FleetState, record: GangRecord) -> GangSearch | None:
    """Book a gang that is new or queued. If it has no room, this returns the search that failed."""
    gang = record.gang
    with Transaction(state) as what_if:
        search = GangSearch(state, what_if, Job.of(gang))
        if (found := search.run()) is None:
            return search
        found = _ranked(state, found)
    deadline = min((p.deadline for p in found if p.deadline is not None), default=None)
    with Transaction(state) as transaction:
        for placement in found:
            queued = state.placements.get((placement.tenant, placement.workload))
            transaction.add(
                structs.replace(
                    placement,
                    id=queued.id if queued else 0,
                    booked_change=0,
                    gang=gang.name,
                    deadline=deadline,
                    queued_at=queued and queued.since,
                )
            )
        transaction.commit("placed")
    placed = structs.replace(record, state="placed", cause=None, latest_deadline=deadline)
    state.record(placed, "placed")
    return None


def _ranked(state: FleetState, members: list[Placement]) -> list[Placement]:
    """Where they are run for their owner, each is told how to find the first, which gets one more port."""
    first = state.engine.account_of(members[0])
    if first.agent != "runs" and first.machine.runner is None:
        return members
    meeting = first.machine.address or first.name, state.engine.ports.choose(first)
    return [
        structs.replace(member, rank=Rank(index, len(members), *meeting))
        for index, member in enumerate(members)
    ]


def enqueue(state: FleetState, record: GangRecord, cause: str) -> GangRecord:
    for member in record.gang.members:
        placing.enqueue(state, member, record.since, cause, gang=record.gang.name)
    return state.record(structs.replace(record, state="queued", requeue=False), cause)


def adopt(state: FleetState, name: str, members: Sequence[Placement]) -> None:
    """Make one gang of workloads that are on nodes already, so that they are preempted as one.

    It is never queued again, and no member is stopped because another has failed.
    """
    life = structs.replace(spec_in(members[0]).life, wait=False)
    requests = [assemble(p.workload, structs.replace(spec_in(p), life=life)) for p in members]
    gang = Gang(name, requests, stop_together=False)
    state.record(GangRecord(gang=gang, state="placed", since=state.timing.clock()), "adopted")
    for member in members:
        lifecycle.change(state, member, "adopted", gang=name)


def find(state: FleetState, key: Key) -> GangRecord:
    if key not in state.gangs:
        owner = "" if key[0] is None else f" of tenant {quote(key[0])}"
        raise NotFound(f"there is no gang {quote(key[1])}{owner}")
    return state.gangs[key]


def workload_or_first_member(
    state: FleetState, name: str, tenant: str | None, id: int | None
) -> Placement:
    """A workload of that name comes before a gang."""
    record = None if state.find(name, tenant, id) else state.gangs.get(key_from(name, tenant))
    members = state.members_of(record) if record else []
    return members[0] if members else state.placement(name, tenant, id)


def release(state: FleetState, record: GangRecord, cause: str) -> None:
    """With the cause `preempted`, a gang with `wait` goes back to the queue."""
    members = state.members_of(record)
    if cause == "preempted" and not any(member.cause == "preempted" for member in members):
        raise Conflict(f"the gang {quote(record.gang.name)} was not preempted")
    if cause != "preempted":
        state.record(
            structs.replace(record, state="stopping", cause=cause, requeue=False), "stopping"
        )
    for member in members:
        is_plain = cause == "preempted" and member.cause != cause
        lifecycle.release(state, member, "released" if is_plain else cause)


def shown(state: FleetState, record: GangRecord, expected_start: float | None = None) -> GangState:
    gang, members = record.gang, state.members_of(record)
    condition: Literal["queued", "reserved", "running", "stopping", "ended"]
    states = {member.state for member in members}
    if record.state != "placed":
        condition = record.state
    elif states == {"stopping"}:
        condition = "stopping"
    else:
        condition = "reserved" if "reserved" in states else "running"
    return GangState(
        name=gang.name,
        tenant=gang.tenant,
        state=condition,
        placements=tuple(members),
        within=gang.within,
        near=tuple(gang.near),
        cause=record.cause,
        expected_start=expected_start,
    )
