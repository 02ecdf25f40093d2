"""Rolling drains: hold a few nodes at a time, and the next as each comes back into service."""

from collections.abc import Sequence

from msgspec import structs

from moorage.fleet import drains, sharing
from moorage.fleet.state import FleetState
from moorage.model import limits
from moorage.model.drains import Blocker, Hold, Rollout
from moorage.model.errors import Conflict, NotFound
from moorage.model.fields import quote
from moorage.placement.book import Book


def start(state: FleetState, names: Sequence[str], owner: str, reason: str, most: int) -> Rollout:
    nodes = tuple(dict.fromkeys(state.node(name).name for name in names))
    running = state.rollouts.get(owner)
    if running is not None and (running.nodes, running.max_unavailable) != (nodes, most):
        raise Conflict(f"{quote(owner)} has another rolling drain under way; cancel it first")
    new = Rollout(
        owner=owner, reason=reason, max_unavailable=most, nodes=nodes, pending=nodes, held=()
    )
    return advance(state, running or new)


def advance(state: FleetState, rollout: Rollout) -> Rollout:
    """A node is done when its owner has lifted the hold. It counts as out until it is in service."""
    books, most = state.engine.books, rollout.max_unavailable
    found = {name: _absences(state, books[name]) for name in rollout.nodes if name in books}
    out = {name for name, absences in found.items() if absences}
    held = [
        name for name in rollout.held if name in books and _has_hold(books[name], rollout.owner)
    ]
    pending = []
    for book in (books[name] for name in rollout.pending if name in books):
        # A node that is known to be out already costs nothing more to take.
        is_out = any(is_known for _, is_known in found[book.name])
        has_turn = is_out or len(out) - (book.name in out) < most
        if has_turn and len(held) < most and len(book.holds) < limits.ITEMS:
            out.add(book.name)
            held.append(book.name)
            if not _has_hold(book, rollout.owner):
                drains.drain(state, book, Hold(rollout.owner, rollout.reason))
        else:
            pending.append(book.name)
    now = structs.replace(rollout, pending=tuple(pending), held=tuple(held))
    awaited = sorted(out.difference(held))[: limits.ITEMS] if _has_a_turn_to_give(now) else ()
    waits_for = tuple(found[name][0][0] for name in awaited)
    return _record(state, structs.replace(now, waits_for=waits_for), "rolled")


def in_question(state: FleetState) -> set[str]:
    """The nodes whose being in service decides whether a roll goes on."""
    waiting = filter(_has_a_turn_to_give, state.rollouts.values())
    names = {name for rollout in waiting for name in rollout.nodes}
    return {name for name in names if name in state.engine.books and name not in state.held}


def cancel(state: FleetState, owner: str) -> Rollout:
    """Hold no more nodes. Those that are held stay so: work on them may be under way."""
    left = structs.replace(find(state, owner), pending=(), waits_for=())
    _record(state, structs.replace(left, held=()), "cancelled")
    return left


def find(state: FleetState, owner: str) -> Rollout:
    if owner not in state.rollouts:
        raise NotFound(f"{quote(owner)} has no rolling drain under way")
    return state.rollouts[owner]


def _record(state: FleetState, rollout: Rollout, cause: str) -> Rollout:
    if state.rollouts.get(rollout.owner) != rollout:
        state.rollouts[rollout.owner] = rollout
        if rollout.finished:
            del state.rollouts[rollout.owner]
        state.journal.add(cause, rollout)
    return rollout


def _has_a_turn_to_give(rollout: Rollout) -> bool:
    return bool(rollout.pending) and len(rollout.held) < rollout.max_unavailable


def _absences(state: FleetState, book: Book) -> list[tuple[Blocker, bool]]:
    """Why a node counts as out, each with whether it is known to be."""
    if book.status == "ready" and not book.holds:
        return list(sharing.absences(state, book))
    reason = f"is held by {book.holds[0].owner}" if book.holds else f"is {book.status}"
    return [(Blocker(source="books", name=book.name, reason=reason), True)]


def _has_hold(book: Book, owner: str) -> bool:
    return any(hold.owner == owner for hold in book.holds)
