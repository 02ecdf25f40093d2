"""The commands that take a placed workload from state to state.

    reserved -> running <-> paused
    any state -> stopping     asked to stop; still charged
    any state -> ended        its room is freed, once

Repeating a command changes nothing, so a caller that lost the answer can simply ask again.
"""

from msgspec import structs

from moorage.fleet import placing
from moorage.fleet.state import FleetState
from moorage.model.errors import Conflict, Unplaceable
from moorage.model.fields import quote
from moorage.model.records import Placement, State
from moorage.model.workload import key_of
from moorage.placement import refusals

# For each verb: the states that it takes a workload from, the state it gives, and the cause.
TRANSITIONS: dict[str, tuple[tuple[State, ...], State, str]] = {
    "confirm": (("reserved",), "running", "confirmed"),
    "pause": (("running",), "paused", "paused"),
    "resume": (("paused",), "running", "resumed"),
    "stop": (("reserved", "running", "paused", "lost"), "stopping", "stopped"),
}


def apply(state: FleetState, verb: str, old: Placement) -> Placement:
    sources, target, cause = TRANSITIONS[verb]
    if old.state == target:
        return old
    if old.state not in sources:
        raise Conflict(
            f"cannot {verb} {quote(old.workload)}: it is {old.state}, not {' or '.join(sources)}"
        )
    new = structs.replace(old, state=target)
    state.engine.restate(old, new)
    state.placements[key_of(new.request)] = new
    state.journal.add(cause, new)
    return new


def resume(state: FleetState, old: Placement, elsewhere: bool) -> Placement:
    if old.state == "paused":
        book = state.engine.books[old.node]
        paused, running = book.charge(old), book.charge(structs.replace(old, state="running"))
        more = {resource: amount - paused[resource] for resource, amount in running.items()}
        refusal = refusals.refusal_to_resume(old.workload, state.engine.columns, book, more)
        if refusal is not None:
            if not elsewhere:
                raise Unplaceable(refusal)
            return _move(state, old)
    return apply(state, "resume", old)


def _move(state: FleetState, old: Placement) -> Placement:
    """End a paused workload's placement and give it a new one, or leave it as it was."""
    engine = state.engine
    engine.unbook(old)  # so that it does not stand in its own way, as by its anti-affinity
    try:
        new = placing.decide(engine, old.request, state.next_id() + 1)
    finally:
        engine.book(old)
    end(state, old, "moved")
    new = structs.replace(new, state="running")
    engine.book(new)
    placing.commit(state, new, "resumed")
    return new


def end(state: FleetState, old: Placement, cause: str) -> Placement:
    """Every way of ending comes through here."""
    state.engine.unbook(old)
    del state.placements[key_of(old.request)]
    ended = structs.replace(old, state="ended")
    state.journal.add(cause, ended)
    return ended
