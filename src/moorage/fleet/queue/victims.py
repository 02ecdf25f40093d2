"""Chooses whom to preempt for a queued job. This changes nothing.

The candidates are walked from the one that loses least, until some nodes would have room without those
seen. The whole job must then pass every filter there, and each victim that is not needed is spared.
`victim_rules.py` says who may be taken.

The victims that are preferred may together take too much of a tenant that borrows little, or of a
disruption budget. Then the walk is repeated, and passes over what cannot be lost: first on each node,
then in all. Last, the other sets of the candidates are tried, until the budget is spent.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from moorage.fleet.gangs.search import GangSearch, Job, shapes_of
from moorage.fleet.queue.freed_room import FreedRoom
from moorage.fleet.queue.victim_rules import Losses, Unit, VictimRules
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import total_usage
from moorage.fleet.tenants.tree import Name
from moorage.fleet.transaction import Transaction
from moorage.model.records import Placement, spec_in
from moorage.model.tenant import priority_of
from moorage.placement.filters.nodes import NodeQuota

BUDGET = 12_000  # candidates that are looked at. A search for the job's room counts as 40.
SEARCH_COST = 40
MOST_COMPARED = 256  # candidates, by their size

Candidate = tuple[int, float, int, Placement]  # after the keys that order it
Needed = tuple[list[Unit], list[Placement]]  # victims, and the job's placements without them


class Preemption(NamedTuple):
    """`victims` includes those that are stopping already."""

    victims: list[Placement]
    placements: list[Placement]


class PreemptibleIndex:
    """An index of the preemptible workloads that are on nodes."""

    def __init__(self) -> None:
        # By tenant, priority and id, oldest first.
        self.running: dict[Name, dict[int, dict[int, Placement]]] = {}
        self.stopping: dict[int, Placement] = {}  # with a time by which they should be gone
        self._priorities: Counter[int] = Counter()  # how many tenants have each
        self._preempted: Counter[int] = Counter()  # how many that are stopping as victims have each
        self._is_sorted, self._newest = True, -math.inf

    def __bool__(self) -> bool:
        return bool(self.running or self.stopping)

    def lowest_priority(self) -> float:
        """A victim that is stopping had one below that of its preemptor, which may not know it yet."""
        return min((*self._priorities, *self._preempted), default=float("inf"))

    def sort(self) -> None:
        """They come oldest first, except in a restart, which loads them by id."""
        if self._is_sorted:
            return
        self._is_sorted = True
        for by_priority in self.running.values():
            for priority, own in by_priority.items():
                oldest_first = sorted(own.values(), key=lambda p: (p.booked_at or 0, p.id))
                by_priority[priority] = {placement.id: placement for placement in oldest_first}

    def update(self, placement: Placement) -> None:
        tenant, priority = placement.tenant, spec_in(placement).life.priority
        if (old := self.stopping.pop(placement.id, None)) and old.preempted_by:
            self._preempted -= Counter([priority])
        if placement.state == "stopping" and placement.stop_by is not None:
            self.stopping[placement.id] = placement
            self._preempted.update([priority] if placement.preempted_by else [])
        own = self.running.setdefault(tenant, {})
        self._priorities[priority] += priority not in own
        if placement.id not in own.setdefault(priority, {}) and placement.state != "ended":
            self._is_sorted &= (placement.booked_at or 0) >= self._newest
            self._newest = max(self._newest, placement.booked_at or 0)
        own[priority][placement.id] = placement
        if placement.state in ("stopping", "lost", "ended"):
            del own[priority][placement.id]
        if not own[priority]:
            del own[priority]
            self._priorities -= Counter([priority])
        if not own:
            del self.running[tenant]


class VictimSearch:
    """`work` counts what `run` has spent of the `BUDGET`."""

    def __init__(self, state: FleetState, candidates: PreemptibleIndex, job: Job) -> None:
        self._state, self._candidates, self._job = state, candidates, job
        self._rules = VictimRules(state, job.members)
        candidates.sort()
        self.work = 0

    def run(self) -> Preemption | None:
        running, stopping = self._candidates.running, self._candidates.stopping
        below = self._rules.priorities_below(running)
        has_any = any(priority < below[name] for name in below for priority in running[name])
        if not has_any and not any(map(self._rules.could_be_its_victim, stopping.values())):
            return None
        for limited_by in (None, "node", "fleet"):
            found = self._first_enough(self._walk(below, limited_by))
            if found is None and limited_by is None:
                return None
            if found is not None and not self._rules.too_many(found[0]):
                return _preemption(*found)
        return self._try_other_sets(list(self._walk(below, None)))

    def has_enough_in_total(self) -> bool:
        """Whether the free room and what it may take would be enough, if they were all in one place."""
        state, columns = self._state, self._state.engine.columns
        lacking = total_usage(self._job.members)
        available = columns.available()
        for resource in list(lacking):
            free = (
                columns.free[resource][available] if resource in columns.free else lacking[resource]
            )
            lacking[resource] -= int(np.maximum(free, 0).sum(dtype=np.float64))
        for unit in self._walk(self._rules.priorities_below(self._candidates.running), "fleet"):
            if not +lacking:
                break
            running = (victim for victim in unit if victim.state != "stopping")
            useful = (victim for victim in running if state.engine.account_of(victim).is_available)
            lacking -= total_usage(victim.request for victim in useful)
        return not +lacking

    def _walk(
        self, below: Mapping[Name, float], limited_by: Literal["node", "fleet"] | None
    ) -> Iterator[Unit]:
        """Those that are about to stop anyway, then the lowest priority, then the newest or oldest."""
        state, below = self._state, dict(below)
        earliest = state.timing.overdue_before()
        latest = state.timing.clock() + state.sharing.max_grace
        for placement in self._candidates.stopping.values():
            if earliest <= (placement.stop_by or 0) <= latest:
                yield (placement,)
        gangs_seen, losses = set(), dict[str | None, Losses]()
        spent = defaultdict[str | None, Counter[str]](Counter)
        of_tenants = [self._of_tenant(name, below) for name in below]
        candidates: Iterator[Candidate] = heapq.merge(*of_tenants, key=lambda item: item[:3])
        if state.sharing.victim_order == "fewest":
            candidates = self._large_gangs_later(candidates)
        for *_, placement in candidates:
            self.work += 1
            if self.work > BUDGET:
                return
            if self._rules.is_its_own_replica(placement):
                continue
            unit: Unit = (placement,)
            if placement.gang is not None:
                if (key := (placement.tenant, placement.gang)) in gangs_seen:
                    continue
                gangs_seen.add(key)
                members = state.members_of(state.gangs[key])
                unit = [member for member in members if member.state != "stopping"]
            scope = placement.node if limited_by == "node" else None
            # The first walk asks only whether a budget could lose this one unit.
            if not self._rules.spend(unit, spent[scope] if limited_by else Counter()):
                continue
            if limited_by is None or self._rules.take(unit, losses.setdefault(scope, {})):
                yield unit
            elif limited_by == "fleet":
                below[placement.tenant] = -math.inf

    def _large_gangs_later(self, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
        """Within one priority. A gang goes whole, so a smaller job takes more of it than it needs."""

        def is_large(candidate: Candidate) -> bool:
            record = self._state.gangs.get((candidate[3].tenant, candidate[3].gang or ""))
            return record is not None and len(record.gang.members) > len(self._job.members)

        for _, of_one_priority in groupby(candidates, itemgetter(0)):
            while batch := list(islice(of_one_priority, MOST_COMPARED)):
                yield from sorted(batch, key=is_large)

    def _of_tenant(self, name: Name, below: Mapping[Name, float]) -> Iterator[Candidate]:
        """Its candidates. The walk may lower `below` meanwhile."""
        state, now = self._state, self._state.timing.clock()
        tenant, by_priority = state.tree.tenants.get(name or ""), self._candidates.running[name]
        min_run_time = tenant and tenant.min_run_time
        sign = 1 if state.sharing.victim_order == "longest" else -1
        for rank, priority in enumerate(sorted(by_priority)):
            placements = by_priority[priority].values()
            if state.sharing.queue_order == "arrival":  # under "fair", tenants' priorities differ
                rank = priority_of(name, priority, state.tree.tenants)
            for placement in reversed(placements) if sign < 0 else placements:
                if priority >= below[name]:
                    return
                started = placement.booked_at or 0
                if not min_run_time or started <= now - min_run_time:
                    yield rank, sign * started, sign * placement.booked_change, placement

    def _first_enough(self, units: Iterator[Unit]) -> Needed | None:
        """Those that are needed, of the fewest first `units` without which the job fits."""
        engine, shapes = self._state.engine, shapes_of(self._state.engine, self._job.members)
        spec, count = shapes[0]
        filters = engine.filters(spec)
        # With other shapes, rules or a quota, a victim can help from a node where this shape does not go.
        any_node_may_help = bool(
            len(shapes) > 1
            or filters.affinity
            or filters.claims
            or self._state.quotas.left(spec.tenant)
            or any(isinstance(filter, NodeQuota) for filter in filters.node)
        )
        room = FreedRoom(engine, self._job, spec, count)
        seen, known = room.units, room.is_needed
        tried = 0  # all of `seen` are tried each time that they have doubled
        for unit in units:
            gained = room.remove(unit)
            if (
                gained
                and self.work <= BUDGET
                and (found := self._needed(room.useful(gained), known))
            ):
                return found
            if any_node_may_help and len(seen) > 2 * tried and room.enough:
                tried = len(seen)
                if found := self._needed(seen, known):
                    return found
        return self._needed(seen) if any_node_may_help and len(seen) > tried else None

    def _try_other_sets(self, units: list[Unit]) -> Preemption | None:
        """Any set that may be taken lacks one of a set that may not, so try without each in turn."""
        pending, tried = [frozenset[int]()], set()  # the ids that are left out
        while pending and self.work <= BUDGET:
            if (left_out := pending.pop()) in tried:
                continue
            tried.add(left_out)
            self.work += len(units)
            if found := self._needed([unit for unit in units if unit[0].id not in left_out]):
                if not (too_many := self._rules.too_many(found[0])):
                    return _preemption(*found)
                pending += (left_out | {unit[0].id} for unit in reversed(too_many))
        return None

    def _needed(
        self, units: Sequence[Unit], is_known_needed: Callable[[Unit], bool] = lambda _: False
    ) -> Needed | None:
        """None if all of them are not enough. The last are spared first, in halves to save searches."""
        with Transaction(self._state) as what_if:
            for victim in chain.from_iterable(units):
                what_if.remove(victim)
            if (placements := self._fit(what_if)) is None:
                return None
            doubtful = [unit for unit in units if not is_known_needed(unit)]
            spared, pending = set[int](), [doubtful] if doubtful else []
            while pending:
                group, savepoint = pending.pop(), what_if.savepoint()
                for victim in chain.from_iterable(group):
                    what_if.add(victim)
                if len(group) < len(units) and (with_them := self._fit(what_if)):
                    placements = with_them
                    spared.update(unit[0].id for unit in group)
                    continue
                what_if.rollback(savepoint)
                if half := len(group) // 2:
                    pending += group[:half], group[half:]
            needed = [unit for unit in units if unit[0].id not in spared]
            return (needed, placements) if needed else None

    def _fit(self, what_if: Transaction) -> list[Placement] | None:
        self.work += SEARCH_COST
        savepoint = what_if.savepoint()
        found = GangSearch(self._state, what_if, self._job).run()
        what_if.rollback(savepoint)
        return found


def _preemption(units: list[Unit], placements: list[Placement]) -> Preemption:
    return Preemption(list(chain.from_iterable(units)), placements)
