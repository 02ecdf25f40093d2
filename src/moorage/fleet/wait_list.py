"""Workloads that wait for room, held as columns so that a long list costs little to search.

Waiters that ask for the same fit or fail together, so they share one entry. Each column has one slot for
each entry, and a mask selects entries.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.model.records import Placement
from moorage.model.workload import WorkloadSpec
from moorage.placement.arrays import Floats, Ints, Mask
from moorage.placement.filters.pipeline import Pipeline

_COLUMNS = {
    "since": np.float64,  # of the entry's first waiter, as `id` is
    "id": np.int64,
    "priority": np.int64,  # up to its tenant's cap
    "is_capped": np.bool_,  # its tenant has one
    "duration": np.float64,
    "is_gang": np.bool_,
    "has_claims": np.bool_,  # or attachments, or a port
    # Hashes, so that one failure can rule out all entries that are alike.
    "tenant": np.int64,
    "node_filters": np.int64,
    "rules": np.int64,  # all filters but those on room, and the topology
    # `retry.py` describes these three.
    "woken": np.int8,
    "waits_for": np.int8,
    "affinity": np.int8,
    "infeasible": np.bool_,  # it could not get what it lacks, even on empty nodes
    # Only the queue uses these.
    "tenant_row": np.int64,
    "may_preempt": np.bool_,
    "never_preempts": np.bool_,
    "is_promised": np.bool_,
}


class Waiter(NamedTuple):
    """A gang waits as its first member."""

    since: float
    id: int
    placement: Placement


@dataclass(eq=False, slots=True)
class Entry:
    """`specs` has how many of each a waiter needs. `group_key` tells equal specs apart."""

    specs: tuple[tuple[WorkloadSpec, int], ...]
    group_key: Hashable
    total: Mapping[str, int]  # as it counts in a quota
    needs: Mapping[str, int] = field(init=False)  # of a node, for it to hold any member
    slot: int = 0
    waiters: list[Waiter] = field(default_factory=list)  # in order
    filters: Pipeline = field(default_factory=Pipeline)  # when it was last tried

    def __post_init__(self) -> None:
        self.needs = self.spec.needs
        for spec, _ in self.specs[1:]:
            self.needs = {
                r: min(n, spec.needs[r]) for r, n in self.needs.items() if r in spec.needs
            }

    @property
    def spec(self) -> WorkloadSpec:
        return self.specs[0][0]

    @property
    def first(self) -> Placement:
        return self.waiters[0].placement


class WaitList:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        # By the id of a waiter, with its `since`.
        self.entry_of: dict[int, tuple[Entry, float]] = {}
        self._asked_for: Counter[str] = Counter()  # entries, by resource
        self._needs: dict[str, Ints] = {}  # these two are made when first read
        self._totals: dict[str, Ints] = {}
        self._clear()

    def _clear(self) -> None:
        self.columns: dict[str, NDArray[Any]] = {n: np.zeros(0, t) for n, t in _COLUMNS.items()}
        self._by_slot: list[Entry | None] = []
        self._free_slots: list[int] = []

    def __iter__(self) -> Iterator[Placement]:
        return (waiter.placement for entry in self.entries.values() for waiter in entry.waiters)

    def add(self, waiter: Waiter, like: Entry) -> Entry:
        entry = self.entries.get((like.specs, like.group_key)) or self._insert(like)
        self.entry_of[waiter.id] = entry, waiter.since
        entry.waiters.insert(bisect_left(entry.waiters, waiter[:2]), waiter)
        self.columns["since"][entry.slot], self.columns["id"][entry.slot], _ = entry.waiters[0]
        return entry

    def remove(self, id: int) -> None:
        entry, since = self.entry_of.pop(id)
        del entry.waiters[bisect_left(entry.waiters, (since, id))]
        if entry.waiters:
            self.columns["since"][entry.slot], self.columns["id"][entry.slot], _ = entry.waiters[0]
            return
        del self.entries[entry.specs, entry.group_key]
        self._by_slot[entry.slot] = None
        self._free_slots.append(entry.slot)
        for columns in (self.columns, self._needs, self._totals):
            for column in columns.values():
                column[entry.slot] = 0
        for resource in {*entry.needs, *entry.total}:
            self._asked_for[resource] -= 1
            if not self._asked_for[resource]:
                del self._asked_for[resource]
                self._needs.pop(resource, None), self._totals.pop(resource, None)
        if not self.entries and len(self._by_slot) > 256:
            self._needs, self._totals = {}, {}
            self._clear()

    def _insert(self, entry: Entry) -> Entry:
        if not self._free_slots:
            size, more = len(self._by_slot), max(len(self._by_slot) // 2, 16)
            self._free_slots = list(reversed(range(size, size + more)))
            self._by_slot += [None] * more
            for columns in (self.columns, self._needs, self._totals):
                columns.update({name: np.pad(old, (0, more)) for name, old in columns.items()})
        slot = entry.slot = self._free_slots.pop()
        self.entries[entry.specs, entry.group_key] = self._by_slot[slot] = entry
        self.columns["tenant"][slot] = hash((entry.spec.tenant,))
        self.columns["duration"][slot] = entry.spec.life.duration
        self.columns["is_gang"][slot] = len(entry.specs) > 1 or entry.specs[0][1] > 1
        self.columns["has_claims"][slot] = any(spec.takes_items for spec, _ in entry.specs)
        self.columns["never_preempts"][slot] = not entry.spec.may_preempt
        self._asked_for.update({*entry.needs, *entry.total})
        for columns, amounts in ((self._needs, entry.needs), (self._totals, entry.total)):
            for resource in columns.keys() & amounts.keys():
                columns[resource][slot] = min(amounts[resource], 2**62)
        return entry

    # Selecting

    def at(self, slot: int) -> Entry | None:
        return self._by_slot[slot]

    def find(self, id: int) -> tuple[Entry, Waiter]:
        entry, since = self.entry_of[id]
        return entry, entry.waiters[bisect_left(entry.waiters, (since, id))]

    def waiters_of(self, slots: Ints, most_each: int | None = None) -> tuple[Ints, Floats, Ints]:
        """The slot, the `since` and the id of each waiter of those entries, in no order."""
        entries = filter(None, map(self._by_slot.__getitem__, slots.tolist()))
        shared = [entry for entry in entries if len(entry.waiters) > 1]
        later = [waiter for entry in shared for waiter in entry.waiters[1:most_each]]
        their_slots = [entry.slot for entry in shared for _ in entry.waiters[1:most_each]]
        return (
            np.append(slots, np.array(their_slots, np.int64)),
            np.append(self.columns["since"][slots], [waiter.since for waiter in later]),
            np.append(self.columns["id"][slots], np.array([w.id for w in later], np.int64)),
        )

    def selected(self, among: Mask) -> list[Entry]:
        return [entry for slot in np.flatnonzero(among).tolist() if (entry := self._by_slot[slot])]

    def alike(self, entry: Entry, column: str) -> Mask:
        mask: Mask = self.columns[column] == self.columns[column][entry.slot]
        return mask

    def of_tenants(self, tenants: list[str | None]) -> Mask:
        hashes, column = [hash((tenant,)) for tenant in tenants], self.columns["tenant"]
        mask: Mask = column == hashes[0] if len(hashes) == 1 else np.isin(column, hashes)
        return mask

    def asked_for(self, known: Mapping[str, object]) -> set[str]:
        """Those of the `known` resources that any entry needs."""
        return self._asked_for.keys() & known.keys()

    def at_most(self, amounts: Mapping[str, int], *, in_total: bool = False) -> Mask:
        """The entries that need no more than `amounts`, of the resources that it names."""
        mask, column = np.ones(len(self._by_slot), np.bool_), self.total if in_total else self._need
        for resource in self.asked_for(amounts):
            mask &= column(resource) <= max(amounts[resource], 0)
        return mask

    def at_least(self, entry: Entry) -> Mask:
        """The entries with its rules that need as much or more, for as long, at no higher priority."""
        mask, columns = self.alike(entry, "rules"), self.columns
        for resource, amount in entry.needs.items():
            mask &= self._need(resource) >= amount
        mask &= columns["duration"] >= columns["duration"][entry.slot]
        mask &= columns["priority"] <= columns["priority"][entry.slot]
        return mask

    def total(self, resource: str) -> Ints:
        if resource not in self._totals:
            amounts = [min(e.total.get(resource, 0), 2**62) if e else 0 for e in self._by_slot]
            self._totals[resource] = np.array(amounts, np.int64)
        return self._totals[resource]

    def _need(self, resource: str) -> Ints:
        if resource not in self._needs:
            amounts = [entry.needs.get(resource, 0) if entry else 0 for entry in self._by_slot]
            self._needs[resource] = np.array(amounts, np.int64)
        return self._needs[resource]
