"""Which items each node reaches.

Items with one `reach` are a pool. Nodes that reach the same pools are a site, and whether a claim can be
met is worked out once for each site: once for a zone's volumes, and once for each node's own GPUs.
"""

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from moorage.model.claims import Item
from moorage.model.selectors import Selector
from moorage.placement.arrays import Ints
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount

MOST_SELECTED = 64  # new pools. With more, it is quicker to look at every node again.


@dataclass(eq=False, slots=True)
class Pool:
    reach: Selector
    items: dict[Hashable, Item] = field(default_factory=dict)
    sites: list[int] = field(default_factory=list)


class Sites:
    """`stocked_at` has the `version` at which each site's items last changed, and `used_at` their use."""

    def __init__(self) -> None:
        self.version = 0
        self.stocked_at, self.used_at = array("q"), array("q")
        self._pools: dict[Selector, Pool] = {}
        self._new_pools: list[Pool] = []
        # By a label that its nodes must have, or else under ("", "").
        self._by_label: dict[str, dict[str, list[Pool]]] = {"": {"": []}}
        self._numbers: dict[frozenset[Pool], int] = {}
        self._pools_of: list[list[Pool]] = []  # by site
        self._sorted: dict[int, list[Item]] = {}
        self._columns: Columns | None = None
        self._of_rows: Ints = np.zeros(0, np.int64)
        self._descriptions_seen = 0

    def add(self, item: Item) -> None:
        pool = self._pools.get(item.reach) or self._add_pool(item.reach)
        pool.items[item.id] = item
        self._note_stock(pool)

    def remove(self, item: Item) -> None:
        del self._pools[item.reach].items[item.id]
        self._note_stock(self._pools[item.reach])

    def note_use(self, item: Item) -> None:
        self.version += 1
        for site in self._pools[item.reach].sites:
            self.used_at[site] = self.version

    def _note_stock(self, pool: Pool) -> None:
        self.version += 1
        for site in pool.sites:
            self.stocked_at[site] = self.used_at[site] = self.version
            self._sorted.pop(site, None)

    def _add_pool(self, reach: Selector) -> Pool:
        pool = self._pools[reach] = Pool(reach)
        self._new_pools.append(pool)
        required = ((r.key, r.values) for r in reach.requirements if r.operator == "in")
        key, values = next(required, ("", ("",)))
        for value in values:
            self._by_label.setdefault(key, {}).setdefault(value, []).append(pool)
        return pool

    def items(self, site: int) -> list[Item]:
        """By rank."""
        if site not in self._sorted:
            items = (item for pool in self._pools_of[site] for item in pool.items.values())
            self._sorted[site] = sorted(items, key=attrgetter("rank"))
        return self._sorted[site]

    def of_rows(self, columns: Columns) -> Ints:
        """The site of each row."""
        if columns is not self._columns:
            self._start_again(columns)
        elif len(self._new_pools) > MOST_SELECTED:
            self._locate(columns.accounts)
        elif self._new_pools or self._descriptions_seen != columns.descriptions.version:
            rows = set(columns.descriptions.each_since(self._descriptions_seen).tolist())
            for pool in self._new_pools:
                reached = columns.labels.select(pool.reach) & columns.present
                rows.update(np.flatnonzero(reached).tolist())
            self._locate(columns.accounts[row] for row in sorted(rows))
        self._new_pools.clear()
        self._descriptions_seen = columns.descriptions.version
        return self._of_rows

    def _start_again(self, columns: Columns) -> None:
        """The nodes have new rows. This is when the pools and sites of those that have left are dropped."""
        items = [item for pool in self._pools.values() for item in pool.items.values()]
        self._pools, self._by_label = {}, {"": {"": []}}
        self._numbers, self._pools_of, self._sorted = {}, [], {}
        self.stocked_at, self.used_at = array("q"), array("q")
        self._columns, self._of_rows = columns, np.zeros(columns.width, np.int64)
        for item in items:
            self.add(item)
        self._site([])  # that of a blank row
        self._locate(columns.accounts)

    def _locate(self, accounts: Iterable[NodeAccount]) -> None:
        for account in accounts:
            labels = account.machine.labels
            listed = (
                by_value.get(labels.get(key, ""), ()) for key, by_value in self._by_label.items()
            )
            pools = [pool for some in listed for pool in some if pool.reach.matches(labels)]
            self._of_rows[account.row] = self._site(pools)

    def _site(self, pools: list[Pool]) -> int:
        number = self._numbers.setdefault(frozenset(pools), len(self._pools_of))
        if number == len(self._pools_of):
            self.version += 1
            self._pools_of.append(pools)
            self.stocked_at.append(self.version)
            self.used_at.append(self.version)
            for pool in pools:
                pool.sites.append(number)
        return number
