"""The requests that wait for a worker to have room, served in the order of their arrival."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol

Lane = tuple[str | None, *tuple[Hashable, ...]]  # the model first


class Waiter(Protocol):
    arrived: float

    def try_dispatch(self) -> bool:
        """True if the request has left the queue."""


class RequestQueue:
    """Requests that can use the same workers share a lane, so a full model blocks no other.

    `dispatch` runs as soon as a worker has room. So any room that a new request finds is of no use to
    the queued ones, and the new request need not look at the queue.
    """

    def __init__(self) -> None:
        self.lane_of: dict[Waiter, Lane] = {}
        self._lanes: dict[Lane, OrderedDict[Waiter, None]] = {}
        self._is_dispatching = False

    def add(self, waiter: Waiter, lane: Lane) -> None:
        self.lane_of[waiter] = lane
        self._lanes.setdefault(lane, OrderedDict())[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        if waiter in self.lane_of:
            lane = self.lane_of.pop(waiter)
            del self._lanes[lane][waiter]
            if not self._lanes[lane]:
                del self._lanes[lane]

    def lengths(self) -> dict[Lane, int]:
        return {lane: len(waiters) for lane, waiters in self._lanes.items()}

    def dispatch(self) -> None:
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            full: set[Lane] = set()
            while heads := [next(iter(w)) for lane, w in self._lanes.items() if lane not in full]:
                for head in sorted(heads, key=lambda head: head.arrived):
                    if head.try_dispatch():
                        break
                    full.add(self.lane_of[head])
        finally:
            self._is_dispatching = False
