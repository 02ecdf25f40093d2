"""What a store holds, in memory: loaded whole, and on a standby then kept up with the leader's commits.

Nothing is skipped: whatever is not understood raises `StoreRefused`.
"""

import time
from collections.abc import Mapping
from typing import Any

from moorage.fleet import loading as fleet_loading
from moorage.fleet.fleet import Fleet, cycle_of, state_of
from moorage.formats import wire
from moorage.model.errors import InvalidInput
from moorage.server import settings as server_settings
from moorage.server.leadership import history, idempotency, loading, tokens
from moorage.server.leadership.feed import EventFeed
from moorage.server.settings import Settings
from moorage.store.base import Row, Snapshot, StoredEvent, StoreRefused

SETTINGS = "settings"  # the kind of the row that has the fleet's
NEW_SETTINGS = "the fleet's settings have changed"


class Diverged(Exception):
    """Memory cannot be brought up to date with the store, and must be loaded again."""


class StoredState:
    """The fleet has the `stored_settings`, overruled by those that this server was given."""

    def __init__(self, settings: Settings, snapshot: Snapshot, **clocks: Any) -> None:
        """`clocks` are as for a `Fleet`."""
        self.settings = settings
        self.unsaved: dict[tuple[str, str], Row] = {}
        self.tokens = tokens.Tokens(self.save, time.time)
        self.replies = idempotency.ReplyCache(self.save, time.time)
        self.feed = EventFeed(snapshot.events, snapshot.last, settings.events_kept)
        self.upgraded_at: float | None = None
        self.stored_settings: dict[str, Any] = {}
        values = loading.read(snapshot, self._load_row)
        self.fleet_settings = self.stored_settings | settings.fleet
        self.fleet = Fleet(**self.fleet_settings, **clocks, history=10**9)
        fleet_loading.restore(state_of(self.fleet), values, snapshot.last)

    def save(self, row: Row) -> None:
        """Put a row in the next commit."""
        earlier = self.unsaved.get((row.kind, row.key))
        row.position = max(row.position, earlier.position) if earlier else row.position
        self.unsaved[row.kind, row.key] = row

    def save_settings(self, chosen: Mapping[str, Any]) -> None:
        self.stored_settings = dict(chosen)
        self.save(Row(SETTINGS, "", 0, None, wire.encode(chosen).decode()))

    def _load_row(self, row: Row) -> None:
        """One that is no value of the fleet's. Raises `ValueError`."""
        if row.kind == tokens.KIND:
            self.tokens.load(row)
        elif row.kind == idempotency.KIND:
            self.replies.load(row)
        elif row.kind == history.UPGRADE:
            self.upgraded_at = wire.decode_whole(row.value or "", float)
        elif row.kind == SETTINGS:
            self.stored_settings = wire.decode(row.value or "", dict[str, Any])
            try:
                server_settings.check_fleet(self.stored_settings)
            except InvalidInput as error:
                raise ValueError(error) from None
        elif row.kind != loading.PROBE:
            raise ValueError("this Moorage does not know that kind of row")

    # Following

    def follow_events(self, last: int, events: list[StoredEvent]) -> None:
        """The store's `last` change, and its events from this one's last on, that one included."""
        feed = self.feed
        if events and events[0].number == feed.last:
            if list(feed.newest(1)) not in ([], events[:1]):
                raise Diverged("the store has lost changes, and has had others since")
            events = events[1:]
        is_next = [event.number for event in events] == [
            *range(feed.last + 1, feed.last + 1 + len(events))
        ]
        if not is_next or (last != feed.last and not events):
            raise Diverged(f"the store is at change {last}, and has none that follows {feed.last}")
        try:
            changes = [loading.change_of(event) for event in events]
        except StoreRefused as error:
            raise Diverged(str(error)) from None
        fleet_loading.follow(state_of(self.fleet), cycle_of(self.fleet).controllers, changes)
        feed.publish(events, ())

    def follow_rows(self, rows: list[Row], *, has_tokens: bool) -> None:
        """Those that have no events: the replies since the last that it has, and all the others."""
        if has_tokens:
            self.tokens = tokens.Tokens(self.save, time.time)
        before, flags = self.stored_settings, self.settings.fleet
        for row in rows:
            with loading.reading(row):
                self._load_row(row)
        for key in before.keys() & flags.keys():
            if flags[key] == before[key] != self.stored_settings.get(key):
                del flags[key]  # it was changed after it applied, and a takeover must not undo that
        self.replies.forget_expired()
        self.replies.trim()
        self.unsaved.clear()  # the leader has made those deletions
        if self.has_new_settings:
            raise Diverged(NEW_SETTINGS)

    @property
    def has_new_settings(self) -> bool:
        """Whether the store has others than those that the fleet was loaded with."""
        is_saved = (SETTINGS, "") not in self.unsaved
        return is_saved and self.stored_settings | self.settings.fleet != self.fleet_settings

    def differing_settings(self) -> list[str]:
        """Those that this server would change by taking the lead."""
        return [
            k for k, value in self.settings.fleet.items() if self.stored_settings.get(k) != value
        ]
