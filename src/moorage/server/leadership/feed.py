"""The events that are stored, for readers to follow and for long polls to wait on.

A reader keeps only the number of its last event. Nothing is queued for it, so a slow one costs nothing.
A long poll waits on a watch key: `ANY_CHANGE`, a `NodeKey`, or a workload's `(tenant, name)`.
"""

import asyncio
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from moorage.fleet.changes import HistoryGone
from moorage.store.base import StoredEvent

ANY_CHANGE = "any"  # the watch key that every commit wakes


class NodeKey(NamedTuple):
    """The watch key of a node and of the workloads on it."""

    name: str


class EventFeed:
    def __init__(self, events: list[StoredEvent], last: int, kept: int) -> None:
        self.last = last
        self.kept = kept
        self.closed = False
        self._events = events[-kept:]
        self._waiting: dict[Hashable, set[asyncio.Future[None]]] = {}

    @property
    def is_watched(self) -> bool:
        return bool(self._waiting)

    def publish(self, events: list[StoredEvent], watch_keys: Iterable[Hashable]) -> None:
        self._events += events
        self.last += len(events)
        if len(self._events) > self.kept * 9 // 8:
            del self._events[: -self.kept]
        for watch_key in (ANY_CHANGE, *watch_keys):
            self.wake(watch_key)

    def after(self, number: int, limit: int) -> list[StoredEvent]:
        behind = self.last - number
        if not 0 <= behind <= len(self._events):
            raise HistoryGone(
                f"cannot resume after event {number}: the last is {self.last}, and "
                f"{len(self._events)} are kept; list the fleet again"
            )
        start = len(self._events) - behind
        return self._events[start : start + limit]

    def newest(self, limit: int) -> Iterator[StoredEvent]:
        return islice(reversed(self._events), limit)

    async def wait(self, watch_key: Hashable, seconds: float) -> None:
        """Until a commit touches `watch_key`, the time is up, or the feed closes."""
        if self.closed:
            return
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault(watch_key, set())
        waiters.add(future)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(future, seconds)
        finally:
            waiters.discard(future)
            if not waiters and self._waiting.get(watch_key) is waiters:
                del self._waiting[watch_key]

    def close(self) -> None:
        self.closed = True
        for watch_key in list(self._waiting):
            self.wake(watch_key)

    def wake(self, watch_key: Hashable) -> None:
        for future in self._waiting.pop(watch_key, ()):
            if not future.done():
                future.set_result(None)
