"""A copy of a fleet, on which moves are tried and taken back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec import structs

from moorage.fleet.fleet import Fleet, state_of
from moorage.fleet.gangs.search import GangSearch, Job
from moorage.fleet.transaction import Transaction, placement_on
from moorage.fleet.workloads import moving
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload
from moorage.placement.arrays import Floats, Mask
from moorage.placement.node_account import NodeAccount
from moorage.planning.plans import Step

IsLate = Callable[[], bool]

STRATEGIES = ("tight", "binpack")  # each packs some fleets better than the other
MOST_TRIES = 8  # nodes, for one whose rules hold only while its original is there


class Mark(NamedTuple):
    moves: int
    savepoint: int


class Draft:
    def __init__(self, fleet: Fleet, is_late: IsLate) -> None:
        """`fleet` is a copy, which is changed."""
        self.state, self.is_late = state_of(fleet), is_late
        self.engine, self.columns = self.state.engine, self.state.engine.columns
        self.moves: list[tuple[Placement, Placement]] = []
        self._transaction = Transaction(self.state)  # never committed
        self._savepoints: list[int] = []  # before each move
        self._first_node: dict[int, str | None] = {}  # by id, of those that have ever moved
        self._first_new_id = self.state.next_change()
        # A unit of each resource is worth its share of the fleet, times how scarce it is there.
        self._worth = {}
        for resource, allocatable in self.columns.allocatable.items():
            if total := np.maximum(allocatable, 0).sum(dtype=np.float64):
                charged = (allocatable - self.columns.free[resource]).sum(dtype=np.float64)
                self._worth[resource] = max(charged / total, 0.01) ** 2 / total

    def size(self, workload: Workload) -> float:
        return float(sum(self._worth.get(r, 0) * n for r, n in workload.resources.items()))

    def node_sizes(self) -> Floats:
        sizes = (worth * self.columns.allocatable[r] for r, worth in self._worth.items())
        return sum(sizes, np.zeros(self.columns.width))

    def movable(self, account: NodeAccount) -> list[Placement]:
        """Largest first."""
        there = (
            placement
            for placement in account.placements.values()
            if placement.id < self._first_new_id
        )
        found = (placement for placement in there if moving.obstacle(placement) is None)
        return sorted(found, key=lambda placement: -self.size(placement.request))

    def target(self, placement: Placement, allowed: Mask) -> NodeAccount | None:
        """A resource that admits without end is kept within what is free, or all would end on one node."""
        for resource, amount in placement.request.resources.items():
            if not self.columns.is_hard(resource):
                allowed = allowed & (self.columns.free[resource] >= amount)
        allowed = allowed.copy()
        allowed[self.engine.account_of(placement).row] = False
        for _ in range(MOST_TRIES):
            account = self.engine.choose(placement.request, allowed)
            if account is None or not spec_in(placement).terms:
                return account
            if moving.failed_filter(self.state, placement, account) is None:
                return account
            allowed[account.row] = False
        return None

    def can_move(self, placement: Placement, account: NodeAccount) -> bool:
        is_within = all(n <= account.free.get(r, 0) for r, n in placement.request.resources.items())
        return is_within and moving.failed_filter(self.state, placement, account) is None

    def move(self, old: Placement, account: NodeAccount) -> None:
        self._first_node.setdefault(old.id, old.node)
        gpus, share = self.engine.choose_devices(account, spec_in(old))
        new = structs.replace(old, node=account.name, gpus=gpus, gpu_share=share)
        self._savepoints.append(self._transaction.savepoint())
        self._transaction.remove(old)
        self.moves.append((old, self._transaction.add(new)))

    def undo(self, kept: int) -> None:
        """All but the first so many moves."""
        if kept < len(self.moves):
            self.back_to(Mark(kept, self._savepoints[kept]))

    def mark(self) -> Mark:
        return Mark(len(self.moves), self._transaction.savepoint())

    def back_to(self, mark: Mark) -> None:
        """Undo all since then: moves, and what was added or removed."""
        self._transaction.rollback(mark.savepoint)
        del self.moves[mark.moves :], self._savepoints[mark.moves :]

    @contextmanager
    def without_time_limit(self) -> Iterator[None]:
        """To do again what has been found in time."""
        is_late, self.is_late = self.is_late, lambda: False
        yield
        self.is_late = is_late

    def first_node(self, placement: Placement) -> str | None:
        return self._first_node.get(placement.id, placement.node)

    def moved(self) -> int:
        """How many workloads are not where they were at first."""
        latest = {new.id: new for _, new in self.moves}
        return sum(self.first_node(own) != own.node for own in latest.values())

    def remove(self, placement: Placement) -> None:
        self._transaction.remove(placement)

    def take_moves(self) -> list[tuple[Placement, Placement]]:
        """The moves so far, which can then no longer be undone."""
        moves, self.moves, self._savepoints = self.moves, [], []
        return moves

    def add(self, workload: Workload, account: NodeAccount) -> Placement:
        """Book a new workload. It stays where it is put."""
        new = placement_on(self.state, account, workload)
        return self._transaction.add(structs.replace(new, state="running"))

    def add_gang(self, job: Job) -> list[Placement] | None:
        """Book it as the fleet would, if it fits with no moves."""
        return GangSearch(self.state, self._transaction, job).run()


def untracked_note(accounts: Iterable[NodeAccount]) -> str:
    count = sum(bool(account.untracked) for account in accounts)
    return f"load that nobody booked, on {count:,} of those nodes, is not counted" if count else ""


def steps(moves: Iterable[tuple[Placement, Placement]]) -> tuple[Step, ...]:
    return tuple(
        Step(
            workload=old.workload,
            tenant=old.tenant,
            id=old.id,
            source=old.node or "",
            to=new.node or "",
            gpus=new.gpus,
        )
        for old, new in moves
    )
