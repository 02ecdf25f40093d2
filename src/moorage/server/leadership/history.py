"""Turns change records into the rows of history and usage that are committed with them."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from moorage.fleet.changes import Change
from moorage.fleet.kinds import Value
from moorage.fleet.usage import DailyTotals
from moorage.fleet.workloads.placing import stem_of
from moorage.formats import wire
from moorage.model.records import Placement
from moorage.model.selectors import Labels
from moorage.model.usage import HistoryEntry
from moorage.store.base import StoredEntry, StoredTotal

UPGRADE = "upgrade"  # the kind of the row that has the time from which older placements count

# A call also sets off what the server decides, such as a lease's end or a preemption. These are the
# causes of the changes that the caller itself asked for, and the same for one that is asked to stop.
_ASKED_FOR = {
    "queued", "adopted", "confirmed", "pausing", "paused", "resuming", "resumed", "moved",
    "reprioritized", "extended", "released", "failed", "fenced", "preempted",
}  # fmt: skip
_ASKED_TO_STOP = {"asked", "released", "failed"}
# These changes only move a lease or a deadline, and are no step of a workload's life.
_UNLISTED = {"renewed", "deadline_shared", "readdressed"}


class _Body(HistoryEntry, frozen=True, gc=False, omit_defaults=True):
    pass


class HistoryWriter:
    def __init__(self, loaded: Sequence[Value], upgraded_at: float | None) -> None:
        self.upgraded_at = upgraded_at
        self._totals = DailyTotals(loaded, upgraded_at)
        self._callers: dict[int, tuple[str, str | None, str]] = {}  # by change, until its commit

    def note_call(self, numbers: range, token: str, tenant: str | None, verb: str) -> None:
        """These changes were made during a call of `verb`, with a token of that tenant."""
        for number in numbers:
            self._callers[number] = token, tenant, verb

    def rows(
        self, changes: list[Change], now: float
    ) -> tuple[list[StoredEntry], list[StoredTotal]]:
        entries = []
        for change in changes:
            self._totals.add(change)
            if isinstance(change.value, Placement) and change.cause not in _UNLISTED:
                entries.append(self._entry(change, change.value, now))
        totals = []
        for (day, tenant, labels, resource), amount in self._totals.ended.items():
            key, text = _key_and_text(tenant, labels, resource)
            totals.append(StoredTotal(day, key, tenant, text, resource, float(amount)))
        self._totals.ended.clear()
        self._callers.clear()
        return entries, totals

    def _entry(self, change: Change, new: Placement, now: float) -> StoredEntry:
        number, name = change.number, new.workload
        body = _Body(
            number, now, change.cause, name, new.tenant, new.id, new.state, new.node, new.gpus,
            new.cause, self._asked_by(change, new), new.gang, new.preempted_by, new.replaces,
            new.replaced_by, new.fault, new.request if new.id == number else None,
        )  # fmt: skip
        text = wire.without_secrets(wire.encode(body)).decode()
        return StoredEntry(number, now, new.tenant, stem_of(name), new.gang, new.node, text)

    def _asked_by(self, change: Change, new: Placement) -> str | None:
        if (caller := self._callers.get(change.number)) is None:
            return None
        token, tenant, verb = caller
        match change.cause:
            case "placed":
                is_asked = new.queued_at is None
            case "stopping":
                is_asked = new.cause in _ASKED_TO_STOP
            case "expired":
                is_asked = new.stop_cause is not None
            case "replacing":
                is_asked = verb == "move"
            case cause:
                is_asked = cause in _ASKED_FOR
        return token if is_asked and tenant in (None, new.tenant) else None


@lru_cache(maxsize=16_384)
def _key_and_text(tenant: str | None, labels: Labels, resource: str) -> tuple[str, str]:
    """The key is a hash, since labels can be longer than an index allows."""
    key = hashlib.blake2b(msgspec.json.encode((tenant, labels, resource)), digest_size=16)
    return key.hexdigest(), msgspec.json.encode(labels).decode()
