"""Reads what a store holds. Nothing is skipped: whatever is not understood raises `StoreRefused`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moorage.fleet import kinds
from moorage.fleet.changes import Change
from moorage.fleet.kinds import Value
from moorage.formats import wire
from moorage.model.records import NodeState, Placement
from moorage.server.leadership import rows
from moorage.store.base import Row, Snapshot, StoredEvent, StoreRefused

PROBE = "probe"  # the kind of a trial write, which holds nothing


@contextmanager
def reading(row: Row) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _unreadable(row.kind, row.key, str(error)) from None


def change_of(event: StoredEvent) -> Change:
    try:
        own = wire.decode(event.body, wire.Event)
        value = wire.decode_whole(bytes(own.value).decode(), kinds.BY_NAME[own.kind].type)
    except (ValueError, KeyError) as error:
        raise StoreRefused(f"event {event.number} cannot be read: {error}") from None
    return Change(event.number, own.cause, value)


def read(snapshot: Snapshot, load_other: Callable[[Row], None]) -> list[Value]:
    """The fleet's values, in order. Each other row is given to `load_other`.

    This empties `snapshot.rows`: letting go of each row as it is read halves the peak of memory.
    """
    _check_events(snapshot)
    values = []
    snapshot.rows.reverse()
    while snapshot.rows:
        row = snapshot.rows.pop()
        try:
            if row.kind in kinds.BY_NAME:
                values.append(_value_of(row))
            else:
                load_other(row)
        except ValueError as error:
            raise _unreadable(row.kind, row.key, str(error)) from None
    _check_nodes(values)
    return values


def _value_of(row: Row) -> Value:
    value: Value = wire.decode_whole(row.value or "", kinds.BY_NAME[row.kind].type)
    if rows.key_of(value) != row.key:
        raise ValueError(f"it holds the value of {_shown(rows.key_of(value))}")
    return value


def _check_nodes(values: list[Value]) -> None:
    nodes = {value.name for value in values if isinstance(value, NodeState)}
    for placed in values:
        if not isinstance(placed, Placement) or placed.state in ("queued", "ended"):
            continue
        if placed.node not in nodes:
            cause = f"its node {placed.node!r} is not stored"
            raise _unreadable("workload", rows.key_of(placed), cause)


def _check_events(snapshot: Snapshot) -> None:
    """Readers find an event by counting back from the last, so there must be no gap."""
    for expected, event in zip(
        range(snapshot.last, -1, -1), reversed(snapshot.events), strict=False
    ):
        if event.number != expected:
            raise StoreRefused(f"event {event.number} is stored where event {expected} should be")


def _unreadable(kind: str, key: str, cause: str) -> StoreRefused:
    return StoreRefused(f"the stored {kind} {_shown(key)} cannot be read: {cause}")


def _shown(key: str) -> str:
    return repr(key.removeprefix("\x1f").replace("\x1f", "/"))
