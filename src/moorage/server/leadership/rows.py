"""How a change record is stored: as an event, and as the row with its object's latest value."""

from collections.abc import Hashable, Iterator

import msgspec

from moorage.fleet import kinds
from moorage.fleet.changes import Change, node_of
from moorage.fleet.kinds import Value
from moorage.formats import wire
from moorage.model.records import NodeState, Placement
from moorage.server.leadership.feed import NodeKey, TenantKey
from moorage.store.base import Row, StoredEvent


def key_of(value: Value) -> str:
    """No name has a control character, so no two keys can be alike."""
    key = kinds.BY_TYPE[type(value)].key(value)
    return key if isinstance(key, str) else f"{key[0] or ''}\x1f{key[1]}"


def stored(change: Change, now: float, keep_ended: float) -> tuple[Row, StoredEvent]:
    """Nodes keep the order of their joining, and a workload that has ended is kept for a while."""
    value, kind, gone = change.value, kinds.BY_TYPE[type(change.value)], change.gone
    encoded = wire.encode(value)
    position = change.number if isinstance(value, NodeState) and change.cause == "joined" else 0
    expires = now + keep_ended if isinstance(value, Placement) and gone else None
    event = wire.Event(change.number, now, kind.name, change.cause, gone, msgspec.Raw(encoded))
    text = None if gone and not expires else encoded.decode()
    return (
        Row(kind.name, key_of(value), position, expires, text),
        StoredEvent(change.number, kind.tenant(value), wire.encode(event).decode()),
    )


def watch_keys(changes: list[Change], events: list[StoredEvent]) -> Iterator[Hashable]:
    """Those of the changes' tenants, nodes and workloads."""
    yield from map(TenantKey, {event.tenant for event in events})
    yield from map(NodeKey, set(map(node_of, changes)))
    for change in changes:
        if isinstance(change.value, Placement):
            yield change.value.tenant, change.value.workload
