"""The events that are stored, for readers to follow and for long polls to wait on.

A reader keeps only the number of its last event. Nothing is queued for it, so a slow one costs nothing.
It waits on a watch key, and a commit wakes only those whose keys it touches. A key is `ANY_CHANGE`, one
of the classes here, or a workload's `(tenant, name)`.
"""

import asyncio
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from moorage.fleet.changes import HistoryGone
from moorage.model.workload import Key
from moorage.store.base import StoredEvent

ANY_CHANGE = "any"  # the watch key that every commit wakes


@dataclass(frozen=True, slots=True)
class NodeKey:
    """The watch key of a node and of the workloads on it."""

    name: str


@dataclass(frozen=True, slots=True)
class TenantKey:
    """Of every event that a tenant may see."""

    name: str | None


@dataclass(frozen=True, slots=True)
class ServiceKey:
    service: Key


class EventFeed:
    def __init__(self, events: list[StoredEvent], last: int, kept: int) -> None:
        self.last = last
        self.kept = kept
        self.closed = False
        self._events = events[-kept:]
        self._waiting: dict[Hashable, set[asyncio.Future[int]]] = {}

    @property
    def is_watched(self) -> bool:
        return bool(self._waiting)

    def publish(self, events: list[StoredEvent], watch_keys: Iterable[Hashable]) -> None:
        for watch_key in (ANY_CHANGE, *watch_keys):
            self.wake(watch_key)
        self._events += events
        self.last += len(events)
        if len(self._events) > self.kept * 9 // 8:
            del self._events[: -self.kept]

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

    async def wait(self, watch_key: Hashable, seconds: float) -> int:
        """Until a commit touches `watch_key`, the time is up, or the feed closes.

        Returns the last event before that, so a reader can pass over all that did not concern it.
        """
        if self.closed:
            return self.last
        loop = asyncio.get_running_loop()
        future: asyncio.Future[int] = loop.create_future()
        waiters = self._waiting.setdefault(watch_key, set())
        waiters.add(future)
        timer = loop.call_later(seconds, self._end_wait, future)
        try:
            return await future
        finally:
            timer.cancel()
            waiters.discard(future)
            if not waiters and self._waiting.get(watch_key) is waiters:
                del self._waiting[watch_key]

    def close(self) -> None:
        self.closed = True
        for watch_key in list(self._waiting):
            self.wake(watch_key)

    def wake(self, watch_key: Hashable) -> None:
        for future in self._waiting.pop(watch_key, ()):
            self._end_wait(future)

    def _end_wait(self, future: asyncio.Future[int]) -> None:
        if not future.done():
            future.set_result(self.last)
