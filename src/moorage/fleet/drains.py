"""Drains: holds on a node, and one honest answer to "may I switch this machine off?".

A node is drained only while every source, asked now, has nothing on it. The books, the node's
agent, the gateways, Slurm and Kubernetes are sources.
"""

from collections.abc import Iterable, Iterator

from moorage.fleet import lifecycle, placing
from moorage.fleet.state import FleetState
from moorage.model import limits
from moorage.model.drains import UNBOUNDED, Blocker, DrainStatus, Hold
from moorage.model.errors import InvalidInput, Refusal
from moorage.model.records import Placement
from moorage.model.selectors import Selector
from moorage.model.workload import shape_of
from moorage.placement.book import Book


def drain(state: FleetState, book: Book, hold: Hold) -> None:
    holds = {each.owner: each for each in book.holds} | {hold.owner: hold}
    if len(holds) > limits.ITEMS:
        raise InvalidInput(f"a node is limited to {limits.ITEMS} holds")
    if book.machine.sharing and not book.holds:
        # It may have been switched on since, and given work that we never saw.
        book.fenced_by = None
    state.held.setdefault(book.name, state.next_id())
    for known in state.in_service.values():
        known.pop(book.name, None)
    _set_holds(state, book, holds.values(), "held")
    press(state, book)


def undrain(state: FleetState, book: Book, owner: str, force: bool) -> None:
    _set_holds(
        state, book, (each for each in book.holds if each.owner != owner and not force), "lifted"
    )
    if not book.holds and state.held.pop(book.name, None) is not None:
        state.stuck.pop(book.name, None)
        for placement in book.in_turn():
            replacement = lifecycle.pending_replacement(state, placement)
            if replacement is not None and placement.state != "stopping":
                lifecycle.ask_to_stop(state, replacement, "cancelled")
            elif lifecycle.is_replaced(state, placement):
                lifecycle.ask_to_stop(state, placement, "replaced")


def _set_holds(state: FleetState, book: Book, holds: Iterable[Hold], cause: str) -> None:
    if (new := tuple(holds)) != book.holds:
        state.engine.hold(book, new)
        state.record_node(book, cause)
        state.queue.wake_for_node(book)


def press(state: FleetState, book: Book) -> None:
    """Do what a held node's drain calls for now. This also runs at each tick."""
    now = state.timing.clock()
    overdue = any(hold.deadline is not None and hold.deadline <= now for hold in book.holds)
    state.stuck.pop(book.name, None)
    for placement in book.in_turn():
        original = lifecycle.original_of(state, placement)
        if original and original.state != "stopping" and placement.state == "reserved":
            lifecycle.ask_to_stop(state, placement, "cancelled")  # its original gets another
            continue
        pending = lifecycle.pending_replacement(state, placement)
        if pending and pending.was == "reserved":  # lost before it ran
            lifecycle.ask_to_stop(state, pending, "cancelled")
        elif lifecycle.is_replaced(state, placement):
            lifecycle.hand_over(state, book.placements[placement.id])
        if _wants_replacement(book.placements[placement.id]):
            _replace(state, book.placements[placement.id])
        if overdue:
            lifecycle.ask_to_stop(state, book.placements[placement.id], "deadline")


def _wants_replacement(placement: Placement) -> bool:
    movable = shape_of(placement.request).life.movable
    return movable and placement.replaced_by is None and placement.state != "stopping"


def _replace(state: FleetState, original: Placement) -> None:
    new = _stand_in(state, original)
    if isinstance(new, Refusal):
        state.stuck[original.node or ""] = None
        return
    lifecycle.replace(state, original, new)


def _stand_in(state: FleetState, original: Placement) -> Placement | Refusal:
    """A replacement that is not yet booked, or why there is none."""
    books = state.engine.books
    tried = [books[name].row for name in state.failed_on.get(original.id, ()) if name in books]
    return placing.successor(state, original, placing.stand_in(state, original), tried)


def status(state: FleetState, book: Book) -> DrainStatus:
    # A fence is the last word: the machine is off, whatever a source does or does not know.
    sources = () if book.fenced_by and not book.placements else state.sources
    blockers = tuple(blocker for source in sources for blocker in source(state, book))
    deadlines = [each.deadline for each in blockers if each.deadline is not None]
    return DrainStatus(
        node=book.name,
        state="active" if not book.holds else "draining" if blockers else "drained",
        holds=book.holds,
        blockers=blockers,
        expected_end=UNBOUNDED if len(deadlines) < len(blockers) else max(deadlines, default=None),
    )


def in_the_books(state: FleetState, book: Book) -> Iterator[Blocker]:
    for placement in book.in_turn():
        reason = f"{placement.state} ({placement.cause})" if placement.cause else placement.state
        if placement.state != "stopping" and lifecycle.is_replaced(state, placement):
            awaited = "let go" if lifecycle.is_relieved(state, placement) else "find that healthy"
            reason += (
                f"; is replaced by {placement.replaced_by}, and waits for the gateways to {awaited}"
            )
        elif placement.replaced_by and placement.state != "stopping":
            reason += f"; waits for its replacement {placement.replaced_by} to run"
        elif book.holds and _wants_replacement(placement):
            why = _stand_in(state, placement)
            reason += f"; has nowhere to go: {why.message}" if isinstance(why, Refusal) else ""
        reason += f"; {placement.fault}" if placement.fault else ""
        yield Blocker(
            source="books",
            name=placement.workload,
            tenant=placement.tenant,
            reason=reason,
            deadline=placement.deadline,
        )


def known_to_the_agent(state: FleetState, book: Book) -> Iterator[Blocker]:
    for orphan in book.orphans:
        yield Blocker(source="agent", name=orphan, reason="runs there, and is not in the books")
    if book.agent == "none":
        return
    if book.status != "ready" or book.missed_beats:
        yield Blocker(source="agent", name=book.name, reason="is silent; fence it if it is off")
    elif book.holds and state.listed.get(book.name, -1) < state.held[book.name]:
        yield Blocker(source="agent", name=book.name, reason="has yet to confirm what is there")


def pick(state: FleetState, count: int, selector: Selector, tenant: str | None) -> list[str]:
    def cost(book: Book) -> tuple[int, bool, float, int]:
        deadlines = (each.deadline or float("inf") for each in book.placements.values())
        unseen = bool(book.orphans or book.machine.sharing)
        busy = unseen or bool(book.placements)
        unhealthy_first = ("down", "unresponsive", "ready").index(book.status)
        end = float("inf") if unseen else max(deadlines, default=0)
        return unhealthy_first, busy, end, len(book.placements)

    books = (
        book
        for book in state.engine.books.values()
        if tenant in (None, book.machine.tenant) and selector.matches(book.machine.labels)
    )
    return [book.name for book in sorted(books, key=cost)[:count]]
