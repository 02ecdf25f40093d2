"""How a change record is stored: as an event, and as the row that holds its thing's last value."""

from collections.abc import Hashable, Iterator

import msgspec

from moorage.fleet.changes import Change
from moorage.formats import wire
from moorage.model.drains import Rollout
from moorage.model.records import NodeState, Placement
from moorage.model.services import Gateway
from moorage.model.tenant import Tenant
from moorage.server.feed import OnNode
from moorage.store.base import Row, StoredEvent


def stored(change: Change, now: float, keep_ended: float) -> tuple[Row, StoredEvent]:
    value, kind = change.value, wire.KIND_OF[type(change.value)]
    encoded = wire.encode(value)
    position, expires, gone = 0, None, change.gone
    match value:
        case Placement():
            # No name has a control character, so no two keys can be alike.
            key, tenant = f"{value.tenant or ''}\x1f{value.workload}", value.tenant
            expires = now + keep_ended if gone else None
        case NodeState():
            key, tenant = value.name, value.node.tenant
            position = change.number if change.cause == "joined" else 0
        case Tenant():
            key = tenant = value.name
        case Rollout():
            key, tenant = value.owner, None
        case Gateway():
            key, tenant = f"{value.tenant or ''}\x1f{value.name}", value.tenant
    event = wire.Event(change.number, now, kind, change.cause, gone, msgspec.Raw(encoded))
    return (
        Row(kind, key, position, expires, None if gone and not expires else encoded.decode()),
        StoredEvent(change.number, tenant, wire.encode(event).decode()),
    )


def node_of(change: Change) -> str:
    """The node that a change is about or on, if any."""
    value = change.value
    return value.name if isinstance(value, NodeState) else getattr(value, "node", None) or ""


def topics(changes: list[Change]) -> Iterator[Hashable]:
    """What a long poll may be waiting for: a node, or a workload by its key."""
    for change in changes:
        yield OnNode(node_of(change))
        if isinstance(change.value, Placement):
            yield change.value.tenant, change.value.workload
