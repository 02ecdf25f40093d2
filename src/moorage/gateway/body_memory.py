"""Bounds the memory and the time that large requests take, by pausing their clients."""

import asyncio
from collections import deque
from typing import Protocol

SMALL = 16 * 2**10  # bytes of a request that is not counted
LARGE = 256 * 2**10  # past this, a sender takes turns


class Sender(Protocol):
    def resume_reading(self) -> None: ...


class BodyMemory:
    """It counts what has arrived and not what is announced, so a slow sender holds up nobody.

    If partial bodies alone fill the limit, the oldest is still read, or none could ever be freed.

    A large sender is paused after each read, and one is resumed in each turn of the event loop. So many
    bodies are never read and routed in one turn, while every stream waits.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self.total = limit, 0
        self.held: dict[Sender, int] = {}
        self.paused: set[Sender] = set()
        self._partial: dict[Sender, None] = {}  # oldest first
        self._awaiting_turn: deque[Sender] = deque()

    def take(self, sender: Sender, size: int, *, is_whole: bool) -> bool:
        """False if the sender must stop reading, until its `resume_reading`."""
        self.held[sender] = self.held.get(sender, 0) + size
        self.total += size
        if is_whole:
            self._partial.pop(sender, None)
            return True
        self._partial[sender] = None
        if self.total > self._limit and sender is not self._exempt():
            self.paused.add(sender)
        elif self.held[sender] > LARGE:
            self._wait_for_turn(sender)
        else:
            return True
        return False

    def _wait_for_turn(self, sender: Sender) -> None:
        if not self._awaiting_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._awaiting_turn.append(sender)

    def _next_turn(self) -> None:
        self._awaiting_turn.popleft().resume_reading()
        if self._awaiting_turn:
            asyncio.get_running_loop().call_soon(self._next_turn)

    def free(self, sender: Sender) -> None:
        self.total -= self.held.pop(sender, 0)
        self._partial.pop(sender, None)
        self.paused.discard(sender)
        resumed = self.paused if self.total <= self._limit else {self._exempt()}
        for other in self.paused.intersection(resumed):
            self.paused.remove(other)
            self._wait_for_turn(other)

    def _exempt(self) -> Sender | None:
        return next(iter(self._partial), None) if len(self._partial) == len(self.held) else None
