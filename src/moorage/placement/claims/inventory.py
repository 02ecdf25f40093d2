"""The items of one kind, and which claims have them.

A placement's claims are charged and refunded with it, so a transaction can try them and take them back.
A shared claim has its items until its last user is gone.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from moorage.model.claims import Allocation, Claim, Item
from moorage.model.errors import InvalidInput
from moorage.model.selectors import EVERYTHING
from moorage.placement.arrays import Mask
from moorage.placement.cache import Cache
from moorage.placement.claims.allocator import Allocator, Use
from moorage.placement.claims.sites import Sites
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount

CACHE_BYTES = 8 * 2**20


@dataclass(slots=True)
class _Verdicts:
    by_site: Mask
    version: int = 0


class Inventory:
    def __init__(self) -> None:
        self.items: dict[Hashable, Item] = {}
        self._sources: dict[Hashable, Sequence[Item]] = {}
        self._sites, self._use = Sites(), Use()
        self._users: dict[str, Counter[Allocation]] = {}  # by the name of a shared claim
        self._held: dict[str, Allocation] = {}
        self._verdicts: Cache[_Verdicts] = Cache(CACHE_BYTES)

    # What there is

    def stock(self, source: Hashable, items: Sequence[Item]) -> None:
        """Replace the items that came from `source`. Those that are taken stay so."""
        for item in self._sources.pop(source, ()):
            self._sites.remove(self.items.pop(item.id))
        if unique := list({item.id: item for item in items}.values()):
            self._sources[source] = unique
        for item in unique:
            self.items[item.id] = item
            self._sites.add(item)

    def items_on(self, columns: Columns, account: NodeAccount) -> list[Item]:
        return self._sites.items(self._sites.of_rows(columns).item(account.row))

    # What is taken

    def hold(self, name: str, allocation: Allocation | None) -> bool:
        """Keep a shared claim's items, whatever becomes of its placements. True if a hold has ended."""
        if (old := self._held.pop(name, None)) is not None:
            self._count_shared(name, old, -1)
        if allocation is not None:
            self._held[name] = allocation
            self._count_shared(name, allocation, 1)
        return old not in (None, allocation)

    def count(self, claim: Claim, sign: int) -> None:
        if claim.allocation is not None and claim.is_shared:
            self._count_shared(claim.name, claim.allocation, sign)
        elif claim.allocation is not None:
            self._count(claim.allocation, sign)

    def _count_shared(self, name: str, allocation: Allocation, sign: int) -> None:
        """One claim has two allocations only while another scheduler's has yet to replace ours."""
        users = self._users.setdefault(name, Counter())
        users[allocation] += sign
        if users[allocation] == (sign > 0):  # the first has come, or the last has gone
            self._count(allocation, sign)
        if not users[allocation]:
            del users[allocation]
        if not users:
            del self._users[name]

    def _count(self, allocation: Allocation, sign: int) -> None:
        for take in allocation.takes:
            self._use.count(take, sign)
            if take.amounts != {} and (item := self.items.get(take.item)):
                self._sites.note_use(item)

    def allocation_of(self, claim: Claim) -> Allocation | None:
        users = self._users.get(claim.name, ()) if claim.is_shared else ()
        return claim.allocation or next(iter(users), None)

    # What can be had

    def allocate(
        self, columns: Columns, account: NodeAccount, claims: Sequence[Claim]
    ) -> list[Allocation] | None:
        """One for each claim. Nothing is taken. Raises `InvalidInput` if a request cannot be judged."""
        chosen = Allocator(claims, self.items_on(columns, account), self._use).run()
        if chosen is None:
            return None
        return [
            Allocation(
                tuple(take for _, take in own),
                reduce(and_, {item.reach: None for item, _ in own}, EVERYTHING),
                account.name if any(item.pins for item, _ in own) else None,
            )
            for own in chosen
        ]

    def mask(self, columns: Columns, claims: Sequence[Claim], *, when_empty: bool = False) -> Mask:
        """The nodes on which all of `claims` can be allocated."""
        sites, of_rows = self._sites, self._sites.of_rows(columns)
        key = when_empty, *((claim.requests, claim.constraints) for claim in claims)
        known = self._verdicts.get(key) or self._verdicts.put(
            key, _Verdicts(np.zeros(0, np.bool_)), columns.width
        )
        if known.version != sites.version:
            changed_at = np.array(sites.stocked_at if when_empty else sites.used_at)
            if len(known.by_site) != len(changed_at):
                known.by_site = np.resize(known.by_site, len(changed_at))
            use = Use() if when_empty else self._use
            for site in np.flatnonzero(changed_at > known.version).tolist():
                known.by_site[site] = False
                with suppress(InvalidInput):
                    known.by_site[site] = bool(Allocator(claims, sites.items(site), use).run())
            known.version = sites.version
        return known.by_site.take(of_rows)
