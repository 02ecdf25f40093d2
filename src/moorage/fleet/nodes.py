"""The commands on nodes."""

from collections.abc import Iterable

from moorage.fleet import lifecycle
from moorage.fleet.state import FleetState
from moorage.model import limits
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import field, quote
from moorage.model.node import Machine, Node, Report, check_declared, parts_of
from moorage.model.records import Hold, NodeState, Placement
from moorage.placement.book import Book


def put(state: FleetState, node: Node) -> NodeState:
    machine, news = parts_of(node)
    engine = state.engine
    engine.columns.check_room_for(machine.capacity)
    book = engine.books.get(node.name)
    if book is None:
        if len(engine.books) >= limits.NODES:
            raise InvalidInput(f"a fleet is limited to {limits.NODES:,} nodes")
        before, book = None, engine.join(node.name, machine)
    else:
        before = book.state()
        if machine != book.machine:
            _check_handover(book, machine)
            engine.redeclare(book, machine)
    if news != Report():
        engine.hear(book, news)
    return _record(state, book, before, "joined" if before is None else "updated")


def _check_handover(book: Book, machine: Machine) -> None:
    if machine.tenant not in (None, book.machine.tenant):
        others = [each for each in book.placements.values() if each.tenant != machine.tenant]
        if others:
            raise Conflict(
                f"{quote(book.name)} cannot be dedicated to {quote(machine.tenant)} while it holds "
                "workloads of others; drain it first"
            )


def remove(state: FleetState, book: Book, force: bool) -> None:
    held = sorted(book.placements.values(), key=lambda placement: placement.id)
    if held and not force:
        raise Conflict(f"{quote(book.name)} holds {_names(held)}; release them, or force it")
    for placement in held:
        lifecycle.end(state, placement, "failed")
    state.engine.leave(book)
    state.journal.add("removed", book.state())


def report(state: FleetState, book: Book, news: Report) -> NodeState:
    field("used", check_declared, book.machine, news.used or {})
    before = book.state()
    state.engine.hear(book, news)
    return _record(state, book, before, "reported")


def drain(state: FleetState, book: Book, hold: Hold) -> NodeState:
    holds = {each.owner: each for each in book.holds} | {hold.owner: hold}
    if len(holds) > limits.ITEMS:
        raise InvalidInput(f"a node is limited to {limits.ITEMS} holds")
    return _hold(state, book, holds.values(), "held")


def undrain(state: FleetState, book: Book, owner: str, force: bool) -> NodeState:
    kept = [each for each in book.holds if each.owner != owner and not force]
    return _hold(state, book, kept, "lifted")


def _hold(state: FleetState, book: Book, holds: Iterable[Hold], cause: str) -> NodeState:
    before = book.state()
    state.engine.hold(book, tuple(holds))
    return _record(state, book, before, cause)


def _record(state: FleetState, book: Book, before: NodeState | None, cause: str) -> NodeState:
    after = book.state()
    if after != before:
        state.journal.add(cause, after)
    return after


def _names(placements: list[Placement], most: int = 20) -> str:
    more = f" and {len(placements) - most:,} more" if len(placements) > most else ""
    return ", ".join(each.workload for each in placements[:most]) + more
