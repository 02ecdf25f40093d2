"""The order of the queue. Each key decides among the entries that are equal in those before it.

both       an entry that room is promised to; then one that stays within a guarantee
arrival    priority, up to its tenant's cap; arrival
fair       the tenant that is furthest below its share, level by level down the tree; priority;
           those that have waited for `queue_aging`, oldest first; the highest
           (wait + time limit) / time limit, or for backfill the shortest; arrival
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.fleet.queue.recent_use import RecentUses
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.tree import Name
from moorage.fleet.wait_list import Entry, WaitList
from moorage.placement.arrays import Floats, Ints, Mask

DAY = 86_400  # the time limit that one with none is taken to have

# Given entries' slots, and when each waiter arrived.
SortKey = Callable[[Ints, Floats], NDArray[Any]]
# What is kept of each tenant. `share` is its use now, and `recent` the average up to the time `at`.
_TENANT = ("share", "recent", "at", "guaranteed", "weight")


class Order:
    def __init__(self, waiting: WaitList, recent_uses: RecentUses) -> None:
        self._waiting, self._recent_uses = waiting, recent_uses
        self.stale: set[Name] = set()  # tenants whose use has changed
        self.reset()

    def reset(self) -> None:
        """Forget the table of tenants, which has a row for each that waits and for their parents."""
        self._rows: dict[Name, int] = {}
        # From the top of the tree down to each tenant.
        self._paths: Ints = np.zeros((0, 1), np.int64)
        self._table: dict[str, Floats] = {}  # `_TENANT`, and what is unused of each guarantee
        self._version = -1
        self.stale.clear()

    def added(self, state: FleetState, entry: Entry) -> None:
        if self._version >= 0:
            self._waiting.columns["tenant_row"][entry.slot] = self._row(state, entry.spec.tenant)

    def first(self, state: FleetState, among: Mask, *, backfill: bool = False) -> Entry | None:
        slots = among.nonzero()[0]
        if len(slots) > 1:
            since = self._waiting.columns["since"][slots]
            for key in self._keys(state, backfill):
                values = key(slots, since)
                is_best = values == values.min()
                slots, since = slots[is_best], since[is_best]
                if len(slots) == 1:
                    break
            else:
                slots = slots[[self._waiting.columns["id"][slots].argmin()]]
        return self._waiting.at(int(slots[0])) if len(slots) else None

    def sort(self, state: FleetState, slots: Ints, since: Floats, ids: Ints) -> Ints:
        """The order of waiters, as it is now."""
        keys = [key(slots, since) for key in self._keys(state, backfill=False)]
        order: Ints = np.lexsort([ids, *reversed(keys)])
        return order

    def claims(self, state: FleetState, slots: Ints) -> Mask:
        """Which entries stay within the guarantee of their tenant, or of one of its parents."""
        self._refresh(state)
        claims = np.zeros(len(slots), np.bool_)
        unused = [self._table[f"unused {resource}"] for resource in state.guarantees.resources]
        has_unused = np.logical_or.reduce([(own > 0) & (own < math.inf) for own in unused])
        could_claim = has_unused[self._paths[: len(self._rows)]].any(axis=1)
        if could_claim.any():  # on a full cluster, few tenants have any of their guarantee left
            some = could_claim[self._waiting.columns["tenant_row"][slots]]
            claims[some] = self._are_claims(state, slots[some])
        return claims

    def _are_claims(self, state: FleetState, slots: Ints) -> Mask:
        paths = self._paths[self._waiting.columns["tenant_row"][slots]]
        is_within, is_guaranteed = np.ones(paths.shape, np.bool_), np.zeros(paths.shape, np.bool_)
        for resource in state.guarantees.resources:
            unused, total = self._table[f"unused {resource}"][paths], self._waiting.total(resource)
            is_within &= total[slots, None] <= unused
            is_guaranteed |= (total[slots, None] > 0) & (unused < math.inf)
        return np.asarray((is_within & is_guaranteed).any(axis=1))

    def _keys(self, state: FleetState, backfill: bool) -> list[SortKey]:
        columns, keys = self._waiting.columns, list[SortKey]()
        if any(reservation.victims for reservation in state.engine.reservations):
            keys.append(lambda slots, _: ~columns["is_promised"][slots])
        if state.guarantees.is_counting and state.guarantees.resources:
            keys.append(lambda slots, _: ~self.claims(state, slots))
        if state.sharing.queue_order == "arrival":
            return [*keys, lambda slots, _: -columns["priority"][slots], lambda _, since: since]

        self._refresh(state)
        now = state.timing.clock()

        def level(depth: int) -> SortKey:
            return lambda slots, _: self._levels(state)[self._paths[:, depth]][
                columns["tenant_row"][slots]
            ]

        def oldest_of_tenant(slots: Ints, since: Floats) -> Floats:
            rows, oldest = columns["tenant_row"][slots], np.full(len(self._paths), np.inf)
            np.minimum.at(oldest, rows, since)
            return np.asarray(oldest[rows])

        def urgency(slots: Ints, since: Floats) -> Floats:
            limit = np.where(columns["duration"][slots] < math.inf, columns["duration"][slots], DAY)
            return limit if backfill else (since - now) / limit

        if len(self._rows) > 1:
            keys += map(level, range(self._paths.shape[1]))
            keys += oldest_of_tenant, lambda slots, _: columns["tenant_row"][slots]
        return [
            *keys,
            lambda slots, _: -columns["priority"][slots],
            lambda _, since: np.minimum(since, now - state.sharing.queue_aging),
            urgency,
            lambda _, since: since,
        ]

    def _levels(self, state: FleetState) -> Floats:
        """How far above its guarantee each tenant is, now and lately, for each unit of its weight."""
        share, recent, at, guaranteed, weight = (self._table[name] for name in _TENANT)
        kept = np.exp2(np.minimum(at - state.timing.clock(), 0) / state.sharing.usage_half_life)
        levels: Floats = (share + (recent - share) * kept / 2 - guaranteed) / weight
        return levels

    def _refresh(self, state: FleetState) -> None:
        guarantees = state.guarantees
        guarantees.capacity()
        if self._version != guarantees.version:
            self.reset()
            self._version = guarantees.version
            names = (*_TENANT, *(f"unused {resource}" for resource in guarantees.resources))
            self._table = {name: np.zeros(0) for name in names}
            for entry in self._waiting.entries.values():
                self.added(state, entry)
        while self.stale:
            for name in state.tree.chain(self.stale.pop()):
                if name in self._rows:
                    self._write(state, name)

    def _row(self, state: FleetState, name: Name) -> int:
        if name not in self._rows:
            above = [self._row(state, parent) for parent in reversed(state.tree.chain(name)[1:])]
            row = self._rows[name] = len(self._rows)
            if row == len(self._paths):
                more = max(row, 8)
                self._paths = np.pad(self._paths, ((0, more), (0, 0)))
                self._table = {
                    k: np.pad(v, (0, more), constant_values=1) for k, v in self._table.items()
                }
            deeper = max(len(above) + 1 - self._paths.shape[1], 0)
            if deeper:
                self._paths = np.pad(self._paths, ((0, 0), (0, deeper)), "edge")
            self._paths[row] = above + [row] * (self._paths.shape[1] - len(above))
            self.stale.add(name)
        return self._rows[name]

    def _write(self, state: FleetState, name: Name) -> None:
        guarantees, row, tenant = (
            state.guarantees,
            self._rows[name],
            state.tree.tenants.get(name or ""),
        )
        guarantee, use = guarantees.of(name), guarantees.use[name]
        bounds = guarantees.bounds(name)
        for resource in guarantees.resources:
            unused = bounds.get(resource, math.inf) - use.get(resource, 0)
            self._table[f"unused {resource}"][row] = unused
        if state.sharing.queue_order == "fair":
            recent, _ = self._recent_uses.of(state, name)
            share, guaranteed = map(guarantees.dominant_share, (use, guarantee))
            values = share, recent.share, recent.at, guaranteed, tenant.weight if tenant else 1
            for column, value in zip(_TENANT, values, strict=True):
                self._table[column][row] = value
