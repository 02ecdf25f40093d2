"""Rebuilds a fleet from the last value of each thing in it, as its change records gave them."""

from collections.abc import Iterable

from msgspec import structs

from moorage.fleet import kinds
from moorage.fleet.changes import Change
from moorage.fleet.kinds import Value
from moorage.fleet.nodes import health
from moorage.fleet.state import Controller, FleetState
from moorage.model.records import NodeState, Placement, spec_in


def restore(state: FleetState, values: Iterable[Value], last_change: int) -> None:
    """Fill an empty fleet. Give the nodes in the order of joining. Each gets a fresh grace."""
    by_type: dict[type, list[Value]] = {kind.type: [] for kind in kinds.KINDS}
    for value in values:
        by_type[type(value)].append(_as_loaded(value))
    by_type[Placement].sort(key=_order)
    state.engine.expect(len(by_type[NodeState]))
    state.journal.last = state.services.last_emptied = last_change
    for of_kind in by_type.values():
        for value in of_kind:
            state.apply(Change(last_change, "restored", value))
    health.forgive_silence(state)


def follow(state: FleetState, controllers: Iterable[Controller], changes: list[Change]) -> None:
    """Take the changes that another fleet has made since. This one decides nothing meanwhile."""
    for change in changes:
        state.apply(Change(change.number, change.cause, _as_loaded(change.value)))
    for controller in controllers if changes else ():
        controller.followed(state)


def _as_loaded(value: Value) -> Value:
    if isinstance(value, NodeState) and value.status == "ready" and value.heartbeat:
        return structs.replace(value, missed_beats=0)
    if isinstance(value, Placement) and value.node and value.port is None:
        return _with_port(value)
    return value


def _with_port(placement: Placement) -> Placement:
    """In format 1 only its request had the number."""
    port = spec_in(placement).life.port
    return structs.replace(placement, port=port) if port else placement


def _order(placement: Value) -> tuple[float, int]:
    """The live ones by id, then the ended ones by when they ended."""
    assert isinstance(placement, Placement)
    return placement.since or 0 if placement.state == "ended" else 0, placement.id
