"""Finds room for all members of a gang, in a transaction.

1. Count how many members each node has room for, and keep the domains with enough, tightest first.
2. In each, place the members in turn: on the nearest nodes, in their own order, then largest first.
3. If that fails everywhere and the members differ or have rules, backtrack until the budget is spent.

For members of one shape with no rules among them, steps 1 and 2 never miss room that is there.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.fleet import admission
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import total_usage
from moorage.fleet.transaction import Transaction
from moorage.model.gangs import Gang
from moorage.model.quantities import DEVICE
from moorage.model.records import Placement
from moorage.model.workload import Workload, WorkloadSpec, spec_of
from moorage.placement import counting, topology
from moorage.placement.arrays import Ints, Mask
from moorage.placement.columns import Columns
from moorage.placement.engine import Engine

BUDGET = 1_500  # placements that are tried, beyond two for each member
MOST_COUNTED = 16  # shapes, the largest first
MOST_BACKTRACKED = 256  # members
MOST_NEAR = 3  # domains at each level of `near` in which mixed shapes are tried whole
ROUNDING = 1e-9  # sums over a domain are floats, since integers could overflow


class Job(NamedTuple):
    """What is placed as one: a gang's members, or a single workload."""

    members: Sequence[Workload]
    within: str | None = None
    near: Sequence[str] = ()

    @classmethod
    def of(cls, gang: Gang) -> "Job":
        return cls(gang.members, gang.within, gang.near)

    def domains(self, columns: Columns) -> Ints:
        """Each row's domain of `within`, or 0 for none. With no `within`, all nodes are in one."""
        return topology.domains_of(columns, [] if self.within is None else [self.within])


def size(spec: WorkloadSpec) -> list[int]:
    return [spec.needs.get(resource, 0) for resource in ("gpu", "gpu_memory", "memory", "cpu")]


def shapes_of(engine: Engine, members: Sequence[Workload]) -> list[tuple[WorkloadSpec, int]]:
    """A spec for each set of members that have the same filters, with their number. Largest first."""
    shapes: dict[object, tuple[WorkloadSpec, int]] = {}
    for spec, count in Counter(map(spec_of, members)).items():
        filters = engine.filters(spec)
        claims = tuple(filter.shape for filter in filters.claims)
        key = filters.node, filters.affinity, filters.room, claims, spec.life.duration
        first, earlier = shapes.get(key, (spec, 0))
        shapes[key] = first, earlier + count
    return sorted(shapes.values(), key=lambda shape: size(shape[0]), reverse=True)


class GangSearch:
    """After `run` has failed, `gave_up` says whether there may be room all the same."""

    def __init__(self, state: FleetState, transaction: Transaction, job: Job) -> None:
        self._state, self._engine = state, state.engine
        self._transaction, self._job = transaction, job
        self._budget = BUDGET + 2 * len(job.members)
        self._specs = list(dict.fromkeys(map(spec_of, job.members)))
        self._has_rules = any(spec.terms or spec.takes_items for spec in self._specs)
        self.gave_up = False

    @cached_property
    def shapes(self) -> list[tuple[WorkloadSpec, int]]:
        return shapes_of(self._engine, self._job.members)

    @cached_property
    def copies(self) -> list[Ints]:
        """For each shape and row. Rules among the members are left out, so this is an upper bound."""
        return [
            counting.copies_by_row(self._engine, spec) for spec, _ in self.shapes[:MOST_COUNTED]
        ]

    def run(self) -> list[Placement] | None:
        """The members' placements in their order, booked in the transaction. Or none is booked."""
        job = self._job
        if len(job.members) == 1 and job.within is None:
            return self._in_turn(job.members, None)
        is_one_tenants = len({(spec.tenant, spec.life.preemptible) for spec in self._specs}) == 1
        total = total_usage(job.members)
        if is_one_tenants and admission.limit_reached(self._state, self._specs[0], total):
            return None
        required: list[str | None] = [] if job.within is None else [job.within]
        is_simple = len(self.shapes) == 1 and not self._has_rules
        together = self._affinity_topologies()
        attempts = [[*required, *together]] if together else []
        if not together or len(self.shapes) > 1:  # then the rules may hold across domains too
            attempts.append(required)
        if len(self.shapes) > 1 and (found := self._in_one_near_domain(attempts[0])):
            return found
        for keys in attempts:
            for domain in self._domains(keys):
                if found := self._greedily(domain):
                    return found
        for domain in () if is_simple else self._domains(attempts[-1]):
            if found := self._exhaustively(domain):
                return found
        return None

    def _in_one_near_domain(self, keys: Sequence[str | None]) -> list[Placement] | None:
        """`_nearest` counts only the largest shape, which may fill a domain that leaves the others out."""
        near = self._job.near
        for depth in range(len(near), 0, -1):
            for domain in islice(self._domains([*keys, *near[:depth]]), MOST_NEAR):
                budget, found = self._budget, self._greedily(domain)
                self._budget = budget  # a preference must not make the search give up
                if found:
                    return found
        return None

    def _affinity_topologies(self) -> list[str | None]:
        """Of the affinities that only members can meet."""
        terms = {term: spec.tenant for spec in self._specs for term in spec.affinity}
        return [
            term.topology
            for term, tenant in terms.items()
            if any(term.selector.matches(spec.labels) for spec in self._specs)
            and not self._engine.affinity.group(tenant, term.selector).members.rows
        ]

    def _domains(self, keys: Sequence[str | None]) -> Iterator[Mask]:
        """Those with room for each shape, the one that is left with the least room first."""
        columns = self._engine.columns
        domains = topology.domains_of(columns, keys)
        rooms = [topology.sum_by_domain(domains, copies) for copies in self.copies]
        fits = np.arange(len(rooms[0])) > 0
        for room, (_, count) in zip(rooms, self.shapes, strict=False):
            fits &= room >= count
        for resource, amount in total_usage(self._job.members).items() if len(rooms) > 1 else ():
            if resource in columns.free and columns.is_hard(resource):
                free = np.maximum(columns.free[resource], 0).astype(np.float64)
                fits &= np.bincount(domains, free, len(fits)) >= amount * (1 - ROUNDING)
        fitting = np.flatnonzero(fits)
        ordered = fitting[np.argsort(rooms[0][fitting], kind="stable")].tolist()
        if self._job.near and len(ordered) > 1:
            best = ordered[: topology.MOST_COMPARED]
            ordered[: len(best)] = sorted(best, key=lambda d: self._nearest(domains == d)[0])
        for domain in ordered:
            if self._is_spent():
                return
            yield domains == domain

    def _nearest(self, domain: Mask) -> tuple[list[int], Ints]:
        """The fewest domains at each level of `near` that hold the largest shape, and their rows."""
        (spec, count), copies = self.shapes[0], self.copies[0] * domain
        for term in spec.anti_affinity:
            if term.topology is not None and term.selector.matches(spec.labels):
                apart = self._engine.columns.labels[term.topology].codes
                fewer = topology.one_in_each(copies, apart, self._levels[-1])
                copies = fewer if fewer.sum() >= count else copies
        return topology.nearest(copies, np.flatnonzero(copies), count, self._levels)

    @cached_property
    def _levels(self) -> list[Ints]:
        return topology.levels_of(self._engine.columns, self._job.near)

    def _greedily(self, domain: Mask) -> list[Placement] | None:
        members, largest_first = list(self._job.members), self._largest_first()
        if self._job.near:
            rows = self._nearest(domain)[1]
            # The nearest nodes, then the whole of their domains at each level, the narrowest first.
            widening = [domain & np.isin(level, level[rows]) for level in reversed(self._levels)]
            if found := self._in_turn(largest_first, *widening, domain):
                return found
        found = self._in_turn(members, domain)
        # Small members that go first can take the only room that a large one has.
        return found or (self._in_turn(largest_first, domain) if largest_first != members else None)

    def _largest_first(self) -> list[Workload]:
        """But one that needs to be beside other members goes after those."""

        def order(member: Workload) -> tuple[bool, list[int]]:
            spec = spec_of(member)
            return all(term.selector.matches(spec.labels) for term in spec.affinity), size(spec)

        return sorted(self._job.members, key=order, reverse=True)

    def _in_turn(self, members: Sequence[Workload], *within: Mask | None) -> list[Placement] | None:
        """Each member goes to the first of the masks that has room for it."""
        savepoint, placed = self._transaction.savepoint(), {}
        for member in members:
            self._budget -= 1
            tries = (self._transaction.try_place(member, mask) for mask in within)
            if (placement := next(filter(None, tries), None)) is None:
                self._transaction.rollback(savepoint)
                return None
            placed[member] = placement
        return [placed[member] for member in self._job.members]

    def _exhaustively(self, domain: Mask) -> list[Placement] | None:
        members, placed = self._largest_first(), dict[Workload, Placement]()
        if len(members) <= MOST_BACKTRACKED and self._backtrack(members, domain, placed, 0):
            return [placed[member] for member in self._job.members]
        # It tries every node, but not every device for a share, nor every order under a spread.
        has_shares = any(
            spec.gpu_memory or spec.request.get("gpu", 0) % DEVICE for spec in self._specs
        )
        has_order = any(spec.spread or spec.affinity for spec in self._specs)
        is_partial = len(self.shapes) > 1 and (has_shares or has_order)
        self.gave_up |= len(members) > MOST_BACKTRACKED or is_partial
        return None

    def _backtrack(
        self,
        left: Sequence[Workload],
        domain: Mask,
        placed: dict[Workload, Placement],
        first_row: int,
    ) -> bool:
        if not left:
            return True
        spec, transaction = spec_of(left[0]), self._transaction
        # Equal members are tried in one order of the nodes, unless a spread makes the order matter.
        is_repeated = len(left) > 1 and spec_of(left[1]) == spec and not spec.spread
        self._budget -= 2
        for row in np.flatnonzero(self._engine.trace(spec).passing & domain).tolist():
            if row < first_row:
                continue
            if self._is_spent():
                return False
            self._budget -= 1
            only, savepoint = np.zeros_like(domain), transaction.savepoint()
            only[row] = True
            if placement := transaction.try_place(left[0], only):
                placed[left[0]] = placement
                if self._backtrack(left[1:], domain, placed, row if is_repeated else 0):
                    return True
                transaction.rollback(savepoint)
        return False

    def _is_spent(self) -> bool:
        self.gave_up |= self._budget <= 0
        return self._budget <= 0
