"""Keeps a standby's memory up with a store that another server leads, so that it can take over at once."""

import asyncio
import gc
import time

import structlog

from moorage.backoff import LogOnce
from moorage.fleet import kinds
from moorage.model.errors import Unavailable
from moorage.server.leadership import tokens
from moorage.server.leadership.store_thread import LOAD_TIMEOUT, StoreThread
from moorage.server.leadership.stored_state import Diverged, StoredState
from moorage.server.settings import Settings
from moorage.store.base import SharedStore, Store, StoreRefused, damaged

POLL_SECONDS = 0.05
ROWS_SECONDS = 1.0  # between readings of the rows that have no events
MOST_EVENTS = 500  # in one step, during which no call is passed on

log = structlog.get_logger()


async def load(store: Store, thread: StoreThread, settings: Settings) -> StoredState:
    gc.unfreeze()
    gc.collect()  # free the previous state before loading another
    snapshot = await thread.call(store.load, timeout=LOAD_TIMEOUT)
    if snapshot.last and not snapshot.rows:  # a fleet always has an administrator's token
        raise damaged(store.name, f"it has had {snapshot.last:,} changes, yet holds no rows")
    try:
        stored = await asyncio.to_thread(StoredState, settings, snapshot)
    except StoreRefused as error:
        raise damaged(store.name, str(error)) from None
    gc.freeze()  # or each full collection walks the whole fleet, and stalls every caller
    return stored


class Follower:
    """It has a connection and a thread of its own."""

    def __init__(self, store: SharedStore, settings: Settings) -> None:
        self._store, self._settings = store.reader(), settings
        self._thread = StoreThread(self._store)
        self._stored: StoredState | None = None
        self._task: asyncio.Task[None] | None = None
        self._errors: LogOnce[str] = LogOnce()
        self._warned_of: list[str] = []
        self.behind: int | None = None  # changes, once it has loaded

    def is_warm(self) -> bool:
        """It starts to follow, if it does not yet. Raises `StoreRefused` if it cannot go on."""
        if self._task is None:
            self._task = asyncio.create_task(self._follow())
        if self._task.done():
            self._task.result()
        return self.behind is not None

    async def _follow(self) -> None:
        rows_due = 0.0
        while True:
            try:
                if self._stored is None:
                    self._stored = await load(self._store, self._thread, self._settings)
                await self._read_events(self._stored)
                if time.monotonic() >= rows_due:
                    await self._read_rows(self._stored, has_tokens=False)
                    rows_due = time.monotonic() + ROWS_SECONDS
                self._errors.reset()
            except Diverged as error:
                log.info("loading the fleet again", cause=str(error))
                self._stored = self.behind = None
            except Unavailable as error:
                if self._errors.is_new(str(error)):
                    log.warning("cannot follow the store", cause=str(error))
            await asyncio.sleep(POLL_SECONDS)

    async def _read_events(self, stored: StoredState) -> None:
        while True:
            last, events = await self._thread.call(
                self._store.events, stored.feed.last, MOST_EVENTS
            )
            stored.follow_events(last, events)
            self.behind = last - stored.feed.last
            if not self.behind:
                return

    async def _read_rows(self, stored: StoredState, *, has_tokens: bool) -> None:
        left_out = [*kinds.BY_NAME, *([] if has_tokens else [tokens.KIND])]
        after = stored.replies.last_position
        rows = await self._thread.call(self._store.rows_except, left_out, after)
        try:
            stored.follow_rows(rows, has_tokens=has_tokens)
        except StoreRefused as error:
            raise damaged(self._store.name, str(error)) from None

    def warn_of_settings(self) -> None:
        differing = self._stored.differing_settings() if self._stored else self._warned_of
        if differing and differing != self._warned_of:
            log.warning("settings differ from the fleet's, and apply on a takeover", keys=differing)
        self._warned_of = differing

    async def take_over(self) -> StoredState:
        """Call it with the lease held. Raises `Diverged` if the fleet must be loaded again first."""
        self._stop()
        stored, self._stored = self._stored, None
        try:
            if stored is None:
                raise Diverged("it has not loaded yet")
            await self._read_events(stored)
            await self._read_rows(stored, has_tokens=True)
            return stored
        finally:
            self.behind = None

    def _stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = None

    async def close(self) -> None:
        self._stop()
        await self._thread.close()
