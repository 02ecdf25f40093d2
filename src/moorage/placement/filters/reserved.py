"""The filters on what is planned for a node: room reserved for what waits, and maintenance.

A workload may use such a node now if it ends in time. That is backfill.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from moorage.model.rules import AffinityTerm
from moorage.model.workload import WorkloadSpec
from moorage.placement.affinity.labels import picks
from moorage.placement.arrays import Ints, Mask
from moorage.placement.columns import Columns
from moorage.placement.filters.base import Filter, Stage, View, first_node
from moorage.placement.node_account import NodeAccount
from moorage.placement.timeline import MOST_COPIES, FutureRoom, expected_end, footprint


@dataclass(frozen=True)
class Reservation:
    """Room for `specs` on their nodes, from the time `start`. With no time, it is kept from now on.

    A workload with a priority above `priority` may take the room. `victims` are the ids of placements
    that were preempted for it.
    """

    specs: Mapping[NodeAccount, Sequence[WorkloadSpec]]
    total: Mapping[str, int]  # what it will count for in its tenant's quota
    priority: float = math.inf
    start: float | None = None
    victims: frozenset[int] = frozenset()
    # What `spare_copies` has found on each node, after the facts that it went by.
    spare: dict[NodeAccount, tuple[object, dict[object, int]]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @cached_property
    def has_rules(self) -> bool:
        return any(spec.anti_affinity or spec.spread for spec in self.distinct_specs)

    @cached_property
    def distinct_specs(self) -> list[WorkloadSpec]:
        return list(dict.fromkeys(spec for specs in self.specs.values() for spec in specs))

    def outlasts_a_drain(self, columns: Columns, now: float) -> bool:
        """Whether, started now, it would still run when a drain that is planned on its nodes begins."""
        return any(
            now + spec.life.duration > columns.drain_begins.item(account.row)
            for account, specs in self.specs.items()
            for spec in specs
        )

    def conflicting_terms(self, other: WorkloadSpec) -> list[AffinityTerm]:
        """The rules by which `other` could keep it out of a whole domain."""
        if not (self.has_rules or other.anti_affinity):
            return []
        return [
            term
            for spec in self.distinct_specs
            for owner, terms, picked in (
                (spec, spec.anti_affinity + spec.spread, other),
                (other, other.anti_affinity, spec),
            )
            for term in terms
            if picks(owner.tenant, term.selector, picked)
        ]

    def could_lose_items_to(self, other: WorkloadSpec) -> bool:
        """Whether `other` could take the very volume, device or port that a victim was preempted for."""
        wanted = _claimed(other) if self.victims else set()
        return bool(wanted) and any(wanted & _claimed(spec) for spec in self.distinct_specs)


def _claimed(spec: WorkloadSpec) -> set[str | int | None]:
    kinds = {
        *(claim.kind for claim in spec.claims),
        *(volume.driver for volume in spec.attachments),
    }
    return {*kinds, spec.life.port} - {None}


class TimedFilter(Filter, frozen=True):
    ends_at: float  # of the workload, if it started now, with its grace

    def latest_end(self, columns: Columns, account: NodeAccount) -> float:
        """On a node that passes, the time by which it must be gone."""
        raise NotImplementedError

    def limit_copies(self, columns: Columns, copies: Ints) -> None:
        """Lower each row's count of copies to what this filter would let in, one after another."""


class Maintenance(TimedFilter, frozen=True):
    reason = "maintenance"
    code = "no_nodes"

    def mask(self, view: View) -> Mask:
        return view.columns.drain_begins >= self.ends_at

    def latest_end(self, columns: Columns, account: NodeAccount) -> float:
        return float(columns.drain_begins[account.row])

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        example = first_node(view, stage.entering).name
        limit = "has no time_limit" if self.ends_at == math.inf else "would not end in time"
        return f"{limit}, and every node with room, such as {example}, has a drain planned"


class Reserved(TimedFilter, frozen=True):
    reason = "set_aside"
    code = "insufficient_resources"
    is_curable = True

    spec: WorkloadSpec
    reservations: Sequence[Reservation]

    def outlasted(self) -> list[Reservation]:
        """Those that it would not end before."""
        return [r for r in self.reservations if r.start is None or self.ends_at > r.start]

    def by_node(self) -> dict[NodeAccount, list[Reservation]]:
        """Of those that it outlasts."""
        found: dict[NodeAccount, list[Reservation]] = {}
        for reservation in self.outlasted():
            for account in reservation.specs:
                found.setdefault(account, []).append(reservation)
        return found

    def mask(self, view: View) -> Mask:
        columns, spec, outlasted = view.columns, self.spec, self.outlasted()
        mask, has_room = columns.present.copy(), columns.present.copy()
        # The room filters drop a node that is full, so spare the work for it.
        for resource, amount in spec.needs.items():
            has_room &= columns.room.get(resource, columns.zeros) >= amount
        for account, own in self.by_node().items() if has_room.any() else ():
            if has_room[account.row] and not spare_copies(columns, account, spec, own):
                mask[account.row] = False
        has_rules = spec.anti_affinity or spec.takes_items
        for reservation in outlasted if has_rules else (r for r in outlasted if r.has_rules):
            if reservation.could_lose_items_to(spec):
                mask[[account.row for account in reservation.specs]] = False
            for term in reservation.conflicting_terms(spec):
                rows = [account.row for account in reservation.specs]
                mask[rows] = False
                if term.topology is not None:
                    domains = columns.labels[term.topology].codes
                    mask &= ~np.isin(domains, domains[rows]) | (domains == 0)
        return mask

    def limit_copies(self, columns: Columns, copies: Ints) -> None:
        for account, own in self.by_node().items():
            if now := copies.item(account.row):
                copies[account.row] = min(now, spare_copies(columns, account, self.spec, own))

    def latest_end(self, columns: Columns, account: NodeAccount) -> float:
        """Even if it fits beside the reservation, since later workloads count on its end."""
        return min(
            (
                reservation.start
                for reservation in self.reservations
                if reservation.start is not None
                and self.ends_at <= reservation.start
                and (account in reservation.specs or reservation.conflicting_terms(self.spec))
            ),
            default=math.inf,
        )

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        account = first_node(view, stage.entering)
        holder = next((r for r in self.reservations if account in r.specs), self.reservations[0])
        if holder.victims:
            return "the room that it fits is promised to a workload that has preempted others"
        too_long = "" if holder.start is None else ", and it would not end before that starts"
        return f"the room that it fits is set aside for the head of the queue{too_long}"


def spare_copies(
    columns: Columns,
    account: NodeAccount,
    spec: WorkloadSpec,
    reservations: Sequence[Reservation],
    without: Set[int] = frozenset(),
) -> int:
    """How many fit beside each of a node's `reservations`, and beside those that come before it.

    `without` has the ids of placements that are taken to be gone. A burst of preemptors asks the same
    of each node that is promised, so the answers are kept until the node changes.
    """
    first, needs = reservations[0], footprint(spec)
    facts = columns, columns.changes.version_of(account.row), reservations[1:]
    if (known := first.spare.get(account)) is None or known[0] != facts:
        known = first.spare[account] = facts, {}
    if (key := (*needs.items(), *without)) in known[1]:
        return known[1][key]
    most, reserved, victims = MOST_COPIES, Counter[str](), set(without)
    for reservation in reservations:
        for own in reservation.specs[account]:
            reserved.update(footprint(own))
        victims |= reservation.victims
        start = -math.inf if reservation.start is None else reservation.start
        gone = (
            placement
            for id, placement in account.placements.items()
            if id in victims or expected_end(placement, -math.inf) <= start
        )
        room = FutureRoom(columns, account, gone)
        for resource in needs.keys() & reserved.keys():
            most = min(most, (room[resource] - reserved[resource]) // needs[resource])
    known[1][key] = max(most, 0)
    return known[1][key]
