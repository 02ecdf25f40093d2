"""Leader election: takes the store's lease or stands by, and reloads after the store fails.

Where several servers can share the store, each loads and follows it first. Only then does it ask for the
lease, so one that has just started never takes it from one that could serve at once.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from moorage.backoff import LogOnce
from moorage.fleet.usage import DAY_SECONDS
from moorage.model.errors import InvalidInput, Unavailable
from moorage.server.leadership import follower, loading, stored_state
from moorage.server.leadership.follower import Follower
from moorage.server.leadership.leader_state import LeaderState
from moorage.server.leadership.store_thread import LOAD_TIMEOUT, StoreThread
from moorage.server.leadership.stored_state import Diverged, StoredState
from moorage.server.metrics import Metrics
from moorage.server.settings import Settings
from moorage.store.base import Batch, Deposed, Outdated, Row, SharedStore, Store, StoreRefused

RETRY_SECONDS = 0.4  # after a failure
ASK_SECONDS = 0.1  # whether the lease is free
RENEW_SECONDS = 1.0  # well inside PostgreSQL's lease
TICK_SECONDS = 0.25
PRUNE_SECONDS = 10.0

log = structlog.get_logger()


class LeaderElector:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        address: str,
        on_started_leading: Callable[[LeaderState], Any],
    ) -> None:
        self.settings = settings
        self.address = address
        self._follower = Follower(store, settings) if isinstance(store, SharedStore) else None
        self.metrics = Metrics(
            lambda: self.leader.tenant_metrics if self.leader else None,
            lambda: self._follower.behind if self._follower else None,
        )
        self.leader: LeaderState | None = None  # while we lead
        self.leader_url: str | None = None  # while another does
        self.leader_gone = asyncio.Event()  # set, and replaced, when `leader_url` changes
        self._errors: LogOnce[str] = LogOnce()
        self.stopping = False
        self.leader_known = asyncio.Event()  # we have led, or found who does
        self._store = store
        self._on_started_leading = on_started_leading
        self._thread = StoreThread(store)
        self._call = self._thread.call
        self._write_failed = False
        self._last_committed = 0

    async def run(self) -> None:
        """Until cancelled, or until the store is refused for good."""
        try:
            while True:
                try:
                    await self._lead(await self._be_elected())
                except Diverged as error:
                    log.info("loading the fleet again", cause=str(error))
                except Unavailable as error:
                    self._observe_leader(None)
                    self._log_error(error)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            await self._thread.close()
            if self._follower is not None:
                await self._follower.close()

    def begin_shutdown(self) -> None:
        """Let streams and long polls end, so that the server can stop."""
        self.stopping = True
        self.leader_gone.set()
        if self.leader is not None:
            self.leader.feed.close()

    async def _be_elected(self) -> StoredState:
        store, standby = self._store, self._follower
        if standby is None:
            with suppress(Outdated):  # an older store is migrated only once it has loaded
                await self._call(partial(store.lead, migrate=False), self.address)
            stored = await follower.load(store, self._thread, self.settings)
            await self._take_lease()
            return stored
        assert isinstance(store, SharedStore)
        while True:
            leader_url = await self._call(store.leader)
            self._observe_leader(leader_url)
            if standby.is_warm() and leader_url in (None, self.address):
                if await self._take_lease() is None:
                    return await standby.take_over()
            elif self.leader_url is not None:
                standby.warn_of_settings()
            await asyncio.sleep(ASK_SECONDS if standby.is_warm() else ASK_SECONDS / 5)

    async def _take_lease(self) -> str | None:
        try:
            return await self._call(partial(self._store.lead, migrate=False), self.address)
        except Outdated as error:
            log.info("migrating", cause=str(error))
            return await self._call(self._store.lead, self.address, timeout=LOAD_TIMEOUT)

    def _observe_leader(self, leader_url: str | None) -> None:
        # If the lease has this server's own address, it is that of an earlier process, now gone.
        if leader_url in (self.address, ""):
            leader_url = None
            self._errors.reset()
        if leader_url != self.leader_url:
            self.leader_url = leader_url
            self.leader_gone.set()
            self.leader_gone = asyncio.Event()
            if leader_url is not None:
                self.leader_known.set()
                log.info("standing by", leader=leader_url)

    def _log_error(self, error: Unavailable) -> None:
        if self._errors.is_new(str(error)):
            log.error(
                "deposed" if isinstance(error, Deposed) else "store unavailable", cause=str(error)
            )

    async def _lead(self, stored: StoredState) -> None:
        self._errors.reset()
        if stored.feed.last < self._last_committed:  # as after a failover to a replica that lagged
            log.error("the store has lost changes", had=self._last_committed, has=stored.feed.last)
        if keys := stored.differing_settings():
            log.info("storing the settings that this server was given", keys=keys)
        leader = LeaderState(stored, self._store)
        leader.writable = not self._write_failed
        self.leader, why = leader, "the server is stopping"
        self.leader_known.set()
        log.info("leading", store=self._store.name, last_change=leader.feed.last)
        tasks = [
            asyncio.create_task(work)
            for work in (self._commit(leader), self._tick(leader), self._on_started_leading(leader))
        ]
        try:
            await asyncio.gather(*tasks)
        except Unavailable as error:
            why = "another server leads now" if isinstance(error, Deposed) else "the store failed"
            self._write_failed = not isinstance(error, Deposed)
            self.metrics.failed_commits.inc()
            raise
        except Diverged as error:
            why = str(error)
            raise
        except (StoreRefused, InvalidInput):
            raise
        except Exception as error:  # a bug: memory may be wrong, so reload from the store
            log.exception("leading failed")
            raise Unavailable("the server is reloading its fleet") from error
        finally:
            self.leader = None
            leader.end(why)
            leader.health_log.flush()
            for task in tasks:
                task.cancel()

    async def _commit(self, leader: LeaderState) -> None:
        pruned, has_old_history = time.monotonic(), True
        while True:
            if not leader.commit_requested.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_SECONDS):
                        await leader.commit_requested.wait()
            started = time.monotonic()
            batch = await leader.commit(lambda work: self._call(self._store.commit, work))
            self._last_committed = batch.last
            leader.health_log.flush_if_due(started)
            if batch.rows:
                self.metrics.committed(len(batch.events), time.monotonic() - started)
            if leader.stored.has_new_settings:
                raise Diverged(stored_state.NEW_SETTINGS)
            if not leader.writable:
                await self._try_write(leader)
            elif started > pruned + PRUNE_SECONDS:
                pruned, has_old_history = started, True
                leader.tokens.forget_expired()
                leader.replies.forget_expired()
                await self._call(
                    self._store.prune, time.time(), leader.feed.last - leader.feed.kept + 1
                )
            elif has_old_history:
                now, settings = time.time(), self.settings
                oldest_day = int((now - settings.keep_usage) // DAY_SECONDS)
                has_old_history = await self._call(
                    self._store.prune_history, now - settings.keep_history, oldest_day
                )

    async def _try_write(self, leader: LeaderState) -> None:
        """Serve reads from what is stored, and take no write until a trial one has worked.

        Otherwise, on a full disk, every caller's retry would cost a whole reload.
        """
        last = leader.feed.last
        trial = Row(loading.PROBE, "", 0, 0.0, f'"{time.time():65536}"')
        try:
            await self._call(self._store.commit, Batch(last, last, [trial], []))
        except Deposed:
            raise
        except Unavailable as error:
            self._log_error(error)
            return
        leader.writable, self._write_failed = True, False
        leader.fleet.forgive_silence()
        log.info("store recovered")

    async def _tick(self, leader: LeaderState) -> None:
        max_stall = max(leader.state.timing.heartbeat_interval / 2, 4 * TICK_SECONDS)
        leader.fleet.forgive_silence()
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            if time.monotonic() - before > max_stall:  # suspended, or too busy to read heartbeats
                leader.fleet.forgive_silence()
            if leader.writable:
                leader.fleet.tick()
                if leader.is_dirty:
                    leader.commit_requested.set()
