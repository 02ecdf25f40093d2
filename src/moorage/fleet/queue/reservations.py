"""Reserves room for the head of the queue, so that small workloads cannot starve a large one.

Where only work with time limits is in its way, the first entry that lacks room gets nodes and a start
time at once. Otherwise no time can be promised, and room is set aside once it has waited for
`queue_patience`. Any node may hold a workload that never ends, so such a reservation takes more nodes
each time its wait doubles, and moves along once it has half of those that would do.

A head has all that it needs or nothing, so two gangs never hold a part of each other's room.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from moorage.fleet.gangs.search import Job, shapes_of
from moorage.fleet.queue.forecast import Forecast, in_the_way, usable_when_emptied
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import total_usage
from moorage.model.records import Placement
from moorage.model.workload import WorkloadSpec, spec_of
from moorage.placement import counting, topology
from moorage.placement.arrays import Floats, Ints, Mask
from moorage.placement.filters.reserved import Reservation
from moorage.placement.filters.trace import could_pass_if_emptied
from moorage.placement.node_account import NodeAccount
from moorage.placement.timeline import expected_end

Specs = dict[NodeAccount, list[WorkloadSpec]]


@dataclass
class Head:
    since: float
    job: Job
    reservation: Reservation | None = None
    is_overdue: bool = False  # it has waited for `queue_patience`, or is a claim
    nodes_seen: object = None  # `Engine.nodes_version` when it was last found to be feasible
    is_stale: bool = True  # its reservation must be worked out again
    freed_early: set[int] = field(default_factory=set)  # other rows, where work has ended early
    # Preemptors that are promised room on its nodes, and leave it its own. Meanwhile it stays there.
    preemptors_behind: set[int] = field(default_factory=set)
    # With no start time: the sets of nodes, each of which would do, and the nodes that were tried.
    sets: list[Specs] = field(default_factory=list)
    rounds: int = 0
    tried: set[str] = field(default_factory=set)

    def is_round_due(self, state: FleetState) -> bool:
        waited = state.timing.clock() - self.since
        return not self.sets or bool(waited >= state.timing.queue_patience * (2**self.rounds - 1))


class Reservations:
    """By the id of a waiter. `Engine.reservations` has the promises, and then the heads in order."""

    def __init__(self) -> None:
        self.forecast = Forecast()
        self.promises: dict[int, Reservation] = {}
        self.heads: dict[int, Head] = {}
        self.first: tuple[int, Head] | None = None  # in line, whether or not it has a reservation
        self.lifted: list[Reservation] = []  # since the queue last looked
        self._all: list[Reservation] = []

    def all_heads(self) -> list[Head]:
        first = [self.first[1]] if self.first and self.first[0] not in self.heads else []
        return [*first, *self.heads.values()]

    def set_stale(self) -> None:
        for head in self.all_heads():
            head.is_stale = True

    def note(self, state: FleetState, old: Placement | None, new: Placement) -> bool:
        """True if a placement's change could move a reservation. Backfill and a confirm on time cannot."""
        account, has_news = state.engine.account_of(new), False
        overdue_before = state.timing.overdue_before()
        before = expected_end(old, overdue_before) if old and old.node else -math.inf
        after = -math.inf if new.state == "ended" else expected_end(new, -math.inf)
        is_limited = state.guarantees.is_counting or state.quotas.left(new.tenant)
        for head in self.all_heads():
            reservation, spec = head.reservation, spec_of(head.job.members[0])
            start = (
                math.inf if reservation is None or reservation.start is None else reservation.start
            )
            if reservation and after <= start < before and account in reservation.specs:
                state.room_freed(account, None)  # more will be free at the start, to backfill
            if spec.terms or state.engine.affinity.required_rules:
                head.is_stale = True
            elif is_limited and new.tenant == spec.tenant and -math.inf in (before, after):
                head.is_stale = True  # it may be over its quota now, or be a claim
            elif reservation is not None and start < math.inf and account in reservation.specs:
                head.is_stale |= after < before or (after > before and after > start)
            elif after < before and state.time_limited:
                head.freed_early.add(account.row)
            has_news |= head.is_stale or bool(head.freed_early)
        return has_news

    def note_preemptor(
        self, id: int, nodes: Collection[str | None], binding: Collection[Reservation]
    ) -> None:
        """`binding` are the reservations that its search had to respect."""
        for head in self.heads_on(nodes):
            if head.reservation in binding:
                head.preemptors_behind.add(id)
            else:
                head.preemptors_behind.clear()

    def heads_on(self, nodes: Collection[str | None]) -> list[Head]:
        return [
            head
            for head in self.heads.values()
            if head.reservation and any(account.name in nodes for account in head.reservation.specs)
        ]

    def is_current(self, state: FleetState, head: Head) -> bool:
        if head.freed_early and not head.is_stale:
            start = head.reservation.start if head.reservation else None
            soonest = self.forecast.first_fit_on(state, head.job, list(head.freed_early))
            head.is_stale = soonest < (math.inf if start is None else start)
        head.freed_early.clear()
        return not head.is_stale

    def publish(self, state: FleetState) -> None:
        """Room that is no longer reserved as it was may suit others."""
        heads = (head.reservation for head in self.heads.values())
        before, after = self._all, [*self.promises.values(), *filter(None, heads)]
        state.engine.reservations = self._all = after
        kept = set(map(id, after))
        for reservation in before:
            if id(reservation) not in kept and reservation not in after:
                self.lifted.append(reservation)
                for account in reservation.specs:
                    state.room_freed(account, None)

    @contextmanager
    def as_seen_by(self, state: FleetState, id: int | None, *, is_first: bool) -> Iterator[None]:
        """While a waiter is tried: a head is bound only by those before it, and none by its own."""
        binding = [promise for owner, promise in self.promises.items() if owner != id]
        for owner, head in () if is_first else self.heads.items():
            if owner == id:
                break
            binding += [head.reservation] if head.reservation else []
        state.engine.reservations = binding
        state.tried_id = math.inf if id is None else -math.inf if id in self.promises else id
        try:
            yield
        finally:
            state.engine.reservations, state.tried_id = self._all, math.inf

    def reserve(self, state: FleetState, head: Head, priority: float, among: Mask) -> None:
        """Set `head.reservation`, on the nodes `among`."""
        head.preemptors_behind &= self.promises.keys()
        if head.preemptors_behind:
            return
        job, head.is_stale = head.job, False
        start = self.forecast.start(state, job, among) if state.time_limited else None
        if start is not None and in_the_way(start):
            specs, at = start.specs, start.at
            if (
                head.reservation
                and head.reservation.start is not None
                and at <= state.timing.clock()
            ):
                at = min(at, head.reservation.start)  # it is due, and stays the same from now on
        else:
            specs, at = _set_aside(state, head, job, among) if head.is_overdue else {}, None
        head.reservation = (
            Reservation(specs, total_usage(job.members), priority, at) if specs else None
        )

    def note_overdue(self, state: FleetState) -> None:
        """Have the timeline give up on each workload that a head waits for, and is long past its time."""
        overdue_before = state.timing.overdue_before()
        for head in self.heads.values():
            reservation = head.reservation
            for account in (
                reservation.specs if reservation and reservation.start is not None else ()
            ):
                ends = (expected_end(p, -math.inf) for p in account.placements.values())
                if min(ends, default=math.inf) < overdue_before:
                    state.engine.columns.changes.add(account.row)
                    head.is_stale = True

    def note_planned_drains(self, state: FleetState) -> None:
        """A head that starts late may no longer end before a drain that is planned on its nodes."""
        now, columns = state.timing.clock(), state.engine.columns
        for head in self.heads.values() if columns.drain_planned else ():
            if head.reservation and head.reservation.outlasts_a_drain(columns, now):
                head.is_stale = True


def is_feasible(state: FleetState, job: Job) -> bool:
    """Whether the available nodes would hold it if they were emptied. Its rules are left out."""
    engine = state.engine
    domains = job.domains(engine.columns) if job.within else None
    for spec, count in shapes_of(engine, job.members):
        filters = engine.filters(spec)
        usable = could_pass_if_emptied(engine, filters.room + filters.claims)
        usable = usable & engine.passing(filters.node)
        copies = (
            counting.copies_when_empty(engine, spec, as_held=True) * usable
            if count > 1
            else usable.astype(np.int64)
        )
        room = [copies.sum()] if domains is None else topology.sum_by_domain(domains, copies)[1:]
        if max(room, default=0) < count:
            return False
    return True


def _set_aside(state: FleetState, head: Head, job: Job, among: Mask) -> Specs:
    usable = {}
    for spec, _ in shapes_of(state.engine, job.members):
        usable[spec] = among & usable_when_emptied(state, spec, rules_as_now=False)
    accounts = state.engine.accounts
    head.sets = [
        specs
        for specs in head.sets
        if all(
            accounts.get(a.name) is a and own[0] in usable and usable[own[0]][a.row]
            for a, own in specs.items()
        )
    ]
    if head.is_round_due(state):
        head.rounds += bool(head.sets) or not head.rounds
        others = among.copy()
        others[[account.row for specs in head.sets for account in specs]] = False
        untried = others.copy()
        untried[[accounts[name].row for name in head.tried if name in accounts]] = False
        if (found := _nearest_set(state, job, untried)) is None:
            head.tried.clear()
            found = _nearest_set(state, job, others)
        if found is not None:
            head.sets.append(found)
            head.tried.update(account.name for account in found)
            would_do = int(np.logical_or.reduce(list(usable.values())).sum()) // len(found)
            head.sets = head.sets[-max(would_do // 2, 1) :]
    return {account: own for specs in head.sets for account, own in specs.items()}


def _nearest_set(state: FleetState, job: Job, among: Mask) -> Specs | None:
    """The nodes, in one domain, that are nearest to having room for it."""
    engine, columns, found = state.engine, state.engine.columns, Specs()
    domains = job.domains(columns)
    for spec, count in shapes_of(engine, job.members):
        when_empty = usable_when_emptied(state, spec, rules_as_now=False).astype(np.int64)
        if count > 1:
            when_empty *= counting.copies_when_empty(engine, spec, as_held=True)
        copies = when_empty * (among & (domains > 0))
        if any(term.selector.matches(spec.labels) for term in spec.anti_affinity):
            copies = np.minimum(copies, 1)
        fitting = topology.sum_by_domain(domains, copies) >= count
        rows = np.flatnonzero((copies > 0) & fitting[domains])
        if not len(rows):
            if not found:
                return None
            # With too few nodes of its own, it gets those, and room beside the larger shapes.
            for row in (*np.flatnonzero(copies).tolist(), *(account.row for account in found)):
                own = found.setdefault(columns.accounts[row], [])
                own += [spec] * min(when_empty.item(row), count)
            continue
        rows = rows[np.lexsort(_distance(state, spec, rows))]
        room: dict[int, list[int]] = {}
        for row in rows.tolist():
            taken = room.setdefault(domain := int(domains[row]), [])
            taken += [row] * min(int(copies[row]), count - len(taken))
            if len(taken) == count:
                break
        among = among & (domains == domain)
        among[taken] = False
        for row in taken:
            found.setdefault(columns.accounts[row], []).append(spec)
    return found


def _distance(state: FleetState, spec: WorkloadSpec, rows: Ints) -> tuple[Floats, Ints]:
    """How far each node is from having room: what it lacks, and above that its workloads with no end."""
    columns = state.engine.columns
    endless = [
        sum(
            p.deadline is None and p.state != "stopping"
            for p in columns.accounts[row].placements.values()
        )
        for row in rows.tolist()
    ]
    lacking = [1 - columns.free[r][rows] / amount for r, amount in spec.request.items()]
    return np.max(lacking or [np.zeros(len(rows))], axis=0), np.array(endless)
