"""What a worker has cached: as the router estimates it, and as the worker reports it."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import filterfalse, repeat, takewhile
from operator import itemgetter
from typing import Any

from moorage.routing.holders import CacheListener

Blocks = Sequence[Hashable]

_consume = deque[Any](maxlen=0).extend  # an iterator, with no Python call for each item


class Cache:
    """A `listener`, if there is one, is told of each block that comes or goes."""

    __slots__ = ("_forks", "_listener")
    _forks: dict[Hashable, int]  # has every block

    def __init__(self) -> None:
        self._listener: CacheListener | None = None

    def __len__(self) -> int:
        return len(self._forks)

    def match(self, prompt: Blocks) -> int:
        """The length of the longest prefix that is here."""
        return len([*takewhile(self._forks.__contains__, prompt)])

    def count(self, items: Blocks) -> int:
        return sum(map(self._forks.__contains__, items))

    def forks(self, block: Hashable) -> int:
        """How many prompts have matched up to this block, and no further."""
        return self._forks.get(block, 0)

    def set_listener(self, listener: CacheListener | None) -> None:
        if self._listener:
            self._listener.on_removed(self._forks)
        self._listener = listener
        if listener:
            listener.on_stored(self._forks)


class CacheIndex(Cache):
    """The estimate: an LRU of the blocks that were sent to the worker."""

    __slots__ = ("size",)
    _forks: OrderedDict[Hashable, int]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self._forks = size, OrderedDict()

    def add(self, prompt: Blocks, matched: int = 0) -> None:
        """Tail first, so that a prompt's tail is evicted before its head, as the servers do it."""
        blocks, tail = self._forks, prompt[matched : self.size][::-1]
        if self._listener:
            self._listener.on_stored(set(filterfalse(blocks.__contains__, tail)))
        all_new = len(blocks) + len(tail)
        _consume(map(blocks.setdefault, tail, repeat(0)))
        if len(blocks) < all_new:
            _consume(map(blocks.move_to_end, tail))
        if matched:
            blocks[prompt[matched - 1]] += 1
            _consume(map(blocks.move_to_end, prompt[matched - 1 :: -1]))
        if len(blocks) > self.size:
            self.trim()

    def trim(self) -> None:
        evicted = map(self._forks.popitem, repeat(False, len(self._forks) - self.size))
        if self._listener:
            self._listener.on_removed(map(itemgetter(0), evicted))
        else:
            _consume(evicted)

    def clear(self) -> None:
        if self._listener:
            self._listener.on_removed(self._forks)
        self._forks.clear()


class ReportedCache(Cache):
    """The blocks that the worker has reported, and those of its open requests, which it soon will."""

    __slots__ = ("_more_copies",)

    def __init__(self) -> None:
        super().__init__()
        self._forks = {}
        self._more_copies: dict[Hashable, int] = {}  # beyond the first

    def add(self, prompt: Blocks, matched: int = 0) -> None:
        """Stores a copy of each block past `matched`."""
        forks, more, new = self._forks, self._more_copies, []
        if matched:
            forks[prompt[matched - 1]] += 1
        for block in prompt[matched:]:
            if block in forks:
                more[block] = more.get(block, 0) + 1
            else:
                forks[block] = 0
                new.append(block)
        if self._listener:
            self._listener.on_stored(new)

    def remove(self, blocks: Iterable[Hashable]) -> None:
        forks, more, gone = self._forks, self._more_copies, []
        for block in blocks:
            if block in more:
                if left := more.pop(block) - 1:
                    more[block] = left
            elif forks.pop(block, None) is not None:
                gone.append(block)
        if self._listener:
            self._listener.on_removed(gone)
