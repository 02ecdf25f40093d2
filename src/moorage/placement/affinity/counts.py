"""Counts of workloads, by node and by the domains of a topology such as zones."""

from array import array
from collections.abc import Iterable

import numpy as np

from moorage.placement.arrays import Ints, Mask
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount


class CountByNode:
    """A count for each node that has one, packed so that NumPy can read them all at once."""

    __slots__ = ("_accounts", "_slots", "counts", "rows")

    def __init__(self) -> None:
        self._slots: dict[NodeAccount, int] = {}
        self._accounts: list[NodeAccount] = []
        self.rows = array("q")
        self.counts = array("q")

    def change(self, account: NodeAccount, by: int) -> None:
        slot = self._slots.setdefault(account, len(self._accounts))
        if slot == len(self._accounts):
            self._accounts.append(account)
            self.rows.append(account.row)
            self.counts.append(0)
        self.counts[slot] += by
        if not self.counts[slot]:  # the last entry fills the gap
            self._slots[self._accounts[-1]] = slot
            del self._slots[account]
            self._accounts[slot], self.rows[slot] = self._accounts[-1], self.rows[-1]
            self.counts[slot] = self.counts[-1]
            del self._accounts[-1], self.rows[-1], self.counts[-1]

    def renumber(self) -> None:
        self.rows = array("q", [account.row for account in self._accounts])


class CountByDomain:
    """Tallies summed for each value of the label `topology`, or with None for each node."""

    def __init__(
        self,
        columns: Columns,
        topology: str | None,
        by_nodes: Iterable[CountByNode],
        among: Mask | None = None,
    ) -> None:
        category = None if topology is None else columns.labels[topology]
        self._domains = None if category is None else category.codes  # 0 for a node in none
        size = columns.width if category is None else len(category.values)
        self.counts: Ints = np.zeros(size, np.int64)
        for by_node in by_nodes:
            rows = np.array(by_node.rows, np.int64)
            domains = rows if self._domains is None else self._domains[rows]
            # Left as `long long`, the type of an array("q"), it would make `add.at` far slower.
            counts = np.array(by_node.counts, np.int64)
            np.add.at(self.counts, domains, counts if among is None else counts * among[rows])
        self._outside = 0  # the sum on the nodes that are in no domain
        if self._domains is not None:
            self._outside, self.counts[0] = self.counts.item(0), 0

    def at(self, rows: Ints, *, count_outside: bool = False) -> Ints:
        """The count of each row's domain. Nodes in none have 0, or else are one more domain."""
        if self._domains is None:
            return self.counts.take(rows)
        domains = self._domains.take(rows)
        counts = self.counts.take(domains)
        if count_outside and self._outside:
            counts[domains == 0] = self._outside
        return counts

    def nodes_where(self, passing: Mask, *, outside: bool) -> Mask:
        """From a verdict on each domain to one on each node. `outside` is for nodes in none."""
        if self._domains is None:
            return passing
        passing[0] = outside
        return passing.take(self._domains)

    def vacant(self) -> Mask:
        return self.nodes_where(self.counts == 0, outside=True)

    def lowest(self, among: Mask, min_domains: int = 1) -> int:
        """The least count of a domain that has one of these nodes, or 0 if there are too few."""
        if self._domains is not None:
            domains, among = self._domains[among], np.zeros(len(self.counts), np.bool_)
            among[domains] = True
            among[0] = False
        return int(self.counts[among].min()) if among.sum() >= min_domains else 0
