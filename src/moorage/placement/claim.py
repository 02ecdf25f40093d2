"""Room that is set aside on a few nodes, so that it builds up for the head of the queue."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.model.workload import Shape
from moorage.placement import filters
from moorage.placement.arrays import Ints
from moorage.placement.book import Book
from moorage.placement.columns import Columns


@dataclass
class Claim:
    """On `books`, others may take only what `shape` leaves. A higher priority may take anything."""

    shape: Shape
    books: list[Book] = field(default_factory=list)

    def barred_rows(self, columns: Columns, other: Shape) -> tuple[int, ...]:
        if self._yields_to(other):
            return ()
        return tuple(book.row for book in self.books if self._is_hindered(columns, book, other))

    def free_for(self, columns: Columns, other: Shape) -> Mapping[str, Ints]:
        """`columns.free`, less what is set aside from `other`."""
        free = dict(columns.free)
        if not self._yields_to(other):
            for resource in self.shape.request.keys() & free.keys():
                free[resource] = free[resource].copy()
                free[resource][[book.row for book in self.books]] -= self.shape.request[resource]
        return free

    def _yields_to(self, other: Shape) -> bool:
        return other.life.priority > self.shape.life.priority or other == self.shape

    def _is_hindered(self, columns: Columns, book: Book, other: Shape) -> bool:
        ours, theirs = filters.needs(self.shape), filters.needs(other)
        # Which devices will come free is not known, so none goes to another.
        if _wants_gpu(ours) and _wants_gpu(theirs):
            return True
        # Where a cap or a neighbour is what it waits on, any newcomer could prolong the wait.
        cap = book.machine.max_workloads
        if (cap is not None and len(book.placements) + 2 > cap) or self.shape.anti_affinity:
            return True
        return any(
            ours[resource] + theirs[resource] > book.free.get(resource, 0)
            for resource in ours.keys() & theirs.keys()
            if columns.room.get(resource) is columns.free.get(resource)
        )


def _wants_gpu(needs: Mapping[str, int]) -> bool:
    return "gpu" in needs or "gpu_memory" in needs
