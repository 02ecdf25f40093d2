"""Workers by their load, so that the least loaded is found without reading them all."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from moorage.routing.picker import default_sample

W = TypeVar("W", bound=Hashable)


class LoadIndex(Generic[W]):
    """`count` and `total` are of its workers and their loads."""

    __slots__ = ("_by_load", "_place", "total")

    def __init__(self) -> None:
        self._by_load: dict[float, list[W]] = {}
        self._place: dict[W, tuple[float, int]] = {}  # its load, and its position in that list
        self.total: float = 0

    @property
    def count(self) -> int:
        return len(self._place)

    @property
    def best(self) -> W:
        """Each of several equals is as likely as the others. There are few distinct loads."""
        equals = self._by_load[min(self._by_load)]
        return equals[default_sample(len(equals))]

    def put(self, worker: W, load: float | None) -> None:
        """None takes it out."""
        if place := self._place.pop(worker, None):
            equals = self._by_load[place[0]]
            self.total -= place[0]
            if (last := equals.pop()) is not worker:
                equals[place[1]], self._place[last] = last, place
            elif not equals:
                del self._by_load[place[0]]
        if load is not None:
            equals = self._by_load.setdefault(load, [])
            self._place[worker] = load, len(equals)
            self.total += load
            equals.append(worker)
