"""What a leader holds in memory, from the moment that it is elected.

Commands change memory at once, and many share one commit. Every response, even a read or a refusal,
is computed from memory and then held back until that memory is committed. So no caller sees what
could still be lost. If a commit fails, the state is discarded and the leader is elected anew.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain

from moorage.fleet.changes import Change, node_of
from moorage.fleet.fleet import state_of
from moorage.fleet.nodes import health
from moorage.model.errors import Unavailable
from moorage.model.records import Placement
from moorage.model.workload import Key
from moorage.server.leadership import history, rows
from moorage.server.leadership.feed import ServiceKey
from moorage.server.leadership.health_log import HealthLog
from moorage.server.leadership.log_relay import LogRelay
from moorage.server.leadership.stored_state import StoredState
from moorage.store.base import Batch, Row, Store, StoredEvent
from moorage.tenant_metrics import TenantMetrics

# After this long with no commit, as when the process was frozen, another server may lead.
LEASE_VALID_SECONDS = 2.0


class LeaderState:
    is_kubernetes = False  # see `kube_dashboard.py`, which also has the only `shown_names`

    def __init__(self, stored: StoredState, store: Store | None = None) -> None:
        self.stored, self.settings = stored, stored.settings
        self.store = store  # for its `reader` only
        self.fleet, self.state, self.feed = stored.fleet, state_of(stored.fleet), stored.feed
        self.tokens, self.replies = stored.tokens, stored.replies
        self.logs = LogRelay(self.feed)
        self.writable = True  # False from a failed commit until the store takes writes again
        self.commit_requested = asyncio.Event()
        self.slurm_counts: dict[str, int] | None = None  # by state, while Slurm answers
        self.shown_names: dict[str, str] = {}  # for a workload or gang, where that is not its own

        self._last_batched = self.feed.last  # the last change in a commit, done or under way
        self._loaded = self.feed.last
        self._last_change_on: dict[str, int] = {}  # by node
        self._next_commit: list[asyncio.Future[None]] = []
        self._committing: list[asyncio.Future[None]] | None = None
        self._lease_valid_until = 0.0
        self._failure: str | None = None

        self._services_changed: set[Key] = set()
        self.state.services.changed = self._services_changed
        self.state.started_at = self.state.timing.monotonic()
        health.forgive_silence(self.state)

        if stored.fleet_settings != stored.stored_settings:
            stored.save_settings(stored.fleet_settings)
        upgraded_at, nodes = stored.upgraded_at, self.fleet.nodes()
        if upgraded_at is None and any(map(_has_no_start, self.state.placements.values())):
            upgraded_at = self.state.timing.clock()
            stored.save(Row(history.UPGRADE, "", 0, None, repr(upgraded_at)))
        self.history, self.health_log = history.HistoryWriter(nodes, upgraded_at), HealthLog(nodes)
        self.tenant_metrics = TenantMetrics(self.fleet, self.settings.tenants_in_metrics)

    @property
    def uncommitted(self) -> int:
        return self.state.journal.last - self.feed.last

    def changed_nodes(self, after: int) -> list[str]:
        return [node for node, change in self._last_change_on.items() if change > after]

    def has_changed(self, node: str, after: int) -> bool:
        """Whether a commit since change `after` may have touched a node or its workloads."""
        return self._last_change_on.get(node, self._loaded) > after

    @property
    def is_dirty(self) -> bool:
        return self.state.journal.last > self._last_batched or bool(self.stored.unsaved)

    async def wait_committed(self, *, verify: bool = False) -> None:
        """Wait until every change so far is committed. `verify` also checks that we still lead."""
        if self._failure is not None:
            raise Unavailable(self._failure)
        if verify or self.is_dirty or time.monotonic() > self._lease_valid_until:
            waiters = self._next_commit
            self.commit_requested.set()
        elif self._committing is not None:
            waiters = self._committing
        else:
            return
        waiters.append(future := asyncio.get_running_loop().create_future())
        await future

    async def commit(self, write: Callable[[Batch], Awaitable[None]]) -> Batch:
        """Store all that has changed since the last commit, then wake those in `wait_committed`."""
        self.commit_requested.clear()
        changes, now, started = self.state.journal.take(), time.time(), time.monotonic()
        events = []
        for change in changes:
            row, event = rows.stored(change, now, self.state.timing.keep_ended)
            self.stored.save(row)
            events.append(event)
        last, past = self.state.journal.last, self.history.rows(changes, now)
        batch = Batch(self._last_batched, last, list(self.stored.unsaved.values()), events, *past)
        self.stored.unsaved, self._last_batched = {}, batch.last
        self._committing, self._next_commit = self._next_commit, []
        braked, services = frozenset(self.state.agents.braked), [*self._services_changed]
        self._services_changed.clear()

        await write(batch)

        self._lease_valid_until = started + LEASE_VALID_SECONDS
        self.health_log.collect(changes, braked)
        self.tenant_metrics.add(changes)
        self.publish(changes, events, services)
        waiters, self._committing = self._committing, None
        for future in waiters:
            if not future.done():
                future.set_result(None)
        return batch

    def publish(
        self, changes: list[Change], events: list[StoredEvent], services: Iterable[Key]
    ) -> None:
        for change in changes:
            if (node := node_of(change)) in self.state.engine.accounts:
                self._last_change_on[node] = change.number
            else:
                self._last_change_on.pop(node, None)
        if events:
            keys = chain(rows.watch_keys(changes, events), map(ServiceKey, services))
            self.feed.publish(events, keys if self.feed.is_watched else ())

    def end(self, why: str) -> None:
        self._failure = f"{why}; the outcome is unknown, and it is safe to repeat the call"
        self.feed.close()
        for future in (*self._next_commit, *(self._committing or ())):
            if not future.done():
                future.set_exception(Unavailable(self._failure))


def _has_no_start(placement: Placement) -> bool:
    """As those that were stored in format 1."""
    return placement.node is not None and placement.booked_at is None
