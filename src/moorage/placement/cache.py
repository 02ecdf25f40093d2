"""A least-recently-used cache, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

# No entry counts for less than this part of the budget, which also bounds their number.
MOST_ENTRIES = 512


class Cache(Generic[V]):
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: V, size: int) -> V:
        self.discard(key)
        size = max(size, self.budget // MOST_ENTRIES)
        self._entries[key] = value, size
        self.size += size
        while self.size > self.budget:
            self.discard(next(iter(self._entries)))
        return value

    def discard(self, key: Hashable) -> None:
        if key in self._entries:
            self.size -= self._entries.pop(key)[1]

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0
