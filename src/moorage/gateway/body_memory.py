"""Bounds the bytes that large requests hold together, by no longer reading from their clients."""

from typing import Protocol

SMALL = 16 * 2**10  # bytes of a request that is not counted


class Sender(Protocol):
    def read_on(self) -> None: ...


class BodyMemory:
    """It counts what has arrived and not what is announced, so a slow sender holds up nobody.

    If bodies that are not yet whole have filled it, the oldest is read on: none could be freed otherwise.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self.total = limit, 0
        self.held: dict[Sender, int] = {}
        self.paused: set[Sender] = set()
        self._partial: dict[Sender, None] = {}  # oldest first

    def take(self, sender: Sender, size: int, *, is_whole: bool) -> bool:
        """False if the sender must stop reading, until its `read_on`."""
        self.held[sender] = self.held.get(sender, 0) + size
        self.total += size
        if is_whole:
            self._partial.pop(sender, None)
            return True
        self._partial[sender] = None
        if self.total <= self._limit or sender is self._exempt():
            return True
        self.paused.add(sender)
        return False

    def free(self, sender: Sender) -> None:
        self.total -= self.held.pop(sender, 0)
        self._partial.pop(sender, None)
        self.paused.discard(sender)
        resumed = self.paused if self.total <= self._limit else {self._exempt()}
        for other in self.paused.intersection(resumed):
            self.paused.remove(other)
            other.read_on()

    def _exempt(self) -> Sender | None:
        return next(iter(self._partial), None) if len(self._partial) == len(self.held) else None
