"""The workers that hold each block, so that a prompt's are found without reading them all."""

from collections.abc import Hashable, Iterable
from typing import Generic, Protocol, TypeVar

W = TypeVar("W")

Holders = dict[Hashable, tuple[W, ...]]


class CacheListener(Protocol):
    def on_stored(self, blocks: Iterable[Hashable]) -> None: ...
    def on_removed(self, blocks: Iterable[Hashable]) -> None: ...


class Holder(Generic[W]):
    """Listens to one worker's cache, and updates `holders`. Its unshared blocks have one tuple."""

    __slots__ = ("_alone", "_holders")

    def __init__(self, holders: Holders[W], worker: W) -> None:
        self._holders, self._alone = holders, (worker,)

    def on_stored(self, blocks: Iterable[Hashable]) -> None:
        holders, alone = self._holders, self._alone
        for block in blocks:
            if block in holders:
                holders[block] += alone
            else:
                holders[block] = alone

    def on_removed(self, blocks: Iterable[Hashable]) -> None:
        holders, (worker,) = self._holders, self._alone
        for block in blocks:
            if len(workers := holders.pop(block)) > 1:
                at = workers.index(worker)
                holders[block] = workers[:at] + workers[at + 1 :]
