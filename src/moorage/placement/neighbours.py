"""Affinity, anti-affinity and topology spread: the rules that depend on other workloads.

Each selector that a placed workload's rules use has a `Group`, which counts the workloads that it
picks on each node and is kept up to date as they come and go. So judging a request never walks
the workloads, and a fleet that uses no such rule pays nothing. Groups never span tenants.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from moorage.model.records import Placement
from moorage.model.rules import Spread, Term
from moorage.model.selectors import Selector
from moorage.model.workload import Shape, shape_of
from moorage.placement.arrays import Ints, Mask
from moorage.placement.book import Book
from moorage.placement.columns import Columns
from moorage.placement.roster import Anchor, Roster, anchors_of_selector, anchors_of_workload


class Tally:
    """A count for each node that has one, packed so that NumPy can read them all at once."""

    __slots__ = ("_books", "_slots", "counts", "rows")

    def __init__(self) -> None:
        self._slots: dict[Book, int] = {}
        self._books: list[Book] = []
        self.rows = array("q")
        self.counts = array("q")

    def change(self, book: Book, by: int) -> None:
        slot = self._slots.setdefault(book, len(self._books))
        if slot == len(self._books):
            self._books.append(book)
            self.rows.append(book.row)
            self.counts.append(0)
        self.counts[slot] += by
        if not self.counts[slot]:  # the last entry fills the gap
            self._slots[self._books[-1]] = slot
            del self._slots[book]
            self._books[slot], self.rows[slot] = self._books[-1], self.rows[-1]
            self.counts[slot] = self.counts[-1]
            del self._books[-1], self.rows[-1], self.counts[-1]

    def renumber(self) -> None:
        self.rows = array("q", [book.row for book in self._books])


class Group:
    __slots__ = ("members", "repelled", "selector", "users")

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.members = Tally()  # the workloads that the selector picks
        self.repelled: dict[str | None, Tally] = {}  # by topology, those that forbid the members
        self.users = 0  # rules of placed workloads that have this selector


class Neighbours:
    def __init__(self, books: Mapping[str, Book]) -> None:
        self._books = books
        self._roster = Roster(books)
        self.groups: dict[tuple[str | None, Selector], Group] = {}
        self._anchored: dict[Anchor, set[Group]] = {}

    def add(self, placement: Placement) -> None:
        """Count a workload in. Call this before its book has it."""
        shape, book = shape_of(placement.request), self._books[placement.node]
        for term in shape.terms:
            self._use(shape.tenant, term.selector)
        self._roster.add(placement)
        self._count(shape, book, 1)

    def remove(self, placement: Placement) -> None:
        shape = shape_of(placement.request)
        self._count(shape, self._books[placement.node], -1)
        self._roster.remove(placement)
        for term in shape.terms:
            self._drop(shape.tenant, term.selector)

    def renumber(self) -> None:
        """Follow the nodes to their new rows."""
        for group in self.groups.values():
            for tally in (group.members, *group.repelled.values()):
                tally.renumber()

    def _count(self, shape: Shape, book: Book, by: int) -> None:
        for group in self._groups_of(shape):
            group.members.change(book, by)
        for term in shape.anti_affinity:
            repelled = self.groups[shape.tenant, term.selector].repelled
            repelled.setdefault(term.topology, Tally()).change(book, by)
            if not repelled[term.topology].rows:
                del repelled[term.topology]

    def _use(self, tenant: str | None, selector: Selector) -> None:
        group = self.groups[tenant, selector] = self._group(tenant, selector)
        if not group.users:
            for anchor in anchors_of_selector(tenant, selector):
                self._anchored.setdefault(anchor, set()).add(group)
        group.users += 1

    def _drop(self, tenant: str | None, selector: Selector) -> None:
        group = self.groups[tenant, selector]
        group.users -= 1
        if not group.users:
            del self.groups[tenant, selector]
            for anchor in anchors_of_selector(tenant, selector):
                self._anchored[anchor].remove(group)
                if not self._anchored[anchor]:
                    del self._anchored[anchor]

    def _group(self, tenant: str | None, selector: Selector) -> Group:
        """The selector's live group, or else one counted afresh."""
        group = self.groups.get((tenant, selector))
        if group is None:
            group = Group(selector)
            for placement in self._roster.picked(tenant, selector):
                group.members.change(self._books[placement.node], 1)
        return group

    def _groups_of(self, shape: Shape) -> list[Group]:
        """The live groups that a workload of this shape is a member of."""
        if not self.groups:
            return []
        return [
            group
            for anchor in anchors_of_workload(shape)
            for group in self._anchored.get(anchor, ())
            if group.selector.matches(shape.labels)
        ]

    def concern(self, shape: Shape) -> bool:
        """Whether any rule, its own or a neighbour's, restricts a workload of this shape."""
        return bool(shape.terms) or any(group.repelled for group in self._groups_of(shape))

    def filters(
        self, columns: Columns, shape: Shape, located: Mask, visible: Mask
    ) -> Iterator[tuple[str, Term | None, Mask]]:
        """Each rule's name, its term, and the nodes that pass it. A neighbour's rule has no term.

        A spread takes its lowest domain among the `located` nodes, or if strict the `visible` ones.
        """
        for term in shape.affinity:
            domains, counts = self._census(columns, shape, term)
            founder = not counts.any() and term.selector.matches(shape.labels)
            yield "affinity", term, domains > 0 if founder else (counts > 0)[domains]
        for term in shape.anti_affinity:
            domains, counts = self._census(columns, shape, term)
            yield "anti_affinity", term, (counts == 0)[domains]
        for topology, tallies in self._repellers(shape).items():
            domains, counts = _census(columns, topology, tallies)
            yield "anti_affinity", None, (counts == 0)[domains]
        for rule in shape.spread:
            yield (
                "spread",
                rule,
                self._spread(columns, shape, rule, visible if rule.strict else located),
            )

    def _repellers(self, shape: Shape) -> dict[str | None, list[Tally]]:
        found: dict[str | None, list[Tally]] = {}
        for group in self._groups_of(shape):
            for topology, tally in group.repelled.items():
                found.setdefault(topology, []).append(tally)
        return found

    def _spread(self, columns: Columns, shape: Shape, rule: Spread, counted: Mask) -> Mask:
        domains, counts = self._census(columns, shape, rule)
        candidates = counts[domains[counted & (domains > 0)]]
        lowest = candidates.min() if len(candidates) else 0
        newcomer = rule.selector.matches(shape.labels)
        passing: Mask = counts + newcomer <= lowest + rule.max_skew
        passing[0] = False
        return passing[domains]

    def _census(self, columns: Columns, shape: Shape, term: Term) -> tuple[Ints, Ints]:
        return _census(columns, term.topology, [self._group(shape.tenant, term.selector).members])


def _census(columns: Columns, topology: str | None, tallies: Iterable[Tally]) -> tuple[Ints, Ints]:
    """Each row's domain, and each domain's count. Domain 0, for nodes in none, always counts 0."""
    if topology is None:
        domains, size = np.arange(1, columns.width + 1), columns.width + 1
    else:
        category = columns.labels[topology]
        domains, size = category.codes, len(category.values)
    counts = np.zeros(size, np.int64)
    for tally in tallies:
        np.add.at(counts, domains[np.array(tally.rows)], np.array(tally.counts))
    counts[0] = 0
    return domains, counts
