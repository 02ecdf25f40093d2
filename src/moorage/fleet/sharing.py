"""Slurm and Kubernetes as sources of a drain. A server asks them, and files their word here."""

from collections.abc import Iterator
from math import inf

from moorage.fleet.state import FleetState
from moorage.model.drains import Blocker
from moorage.placement.book import Book

TRUSTED_SECONDS = 15  # from when it was asked


def still_in_use(state: FleetState, book: Book) -> Iterator[Blocker]:
    """A word counts only if it was asked for under this hold, and lately."""
    for system, name in book.machine.sharing.names.items() if book.machine.sharing else ():
        word = state.words.get(system, {}).get(book.name)
        if not book.holds:
            reason = "may have work there"
        elif word is None or word.name != name or word.change < state.held[book.name]:
            reason = "has yet to confirm what is there"
        elif word.blockers or state.timing.monotonic() - word.at <= TRUSTED_SECONDS:
            yield from word.blockers
            continue
        else:
            reason = "has not answered lately"
        yield Blocker(source=system, name=name, reason=reason)


def is_in_service(state: FleetState, book: Book) -> bool | None:
    """In each system that has the node. None if one has not said so lately, since its last hold."""
    verdict: bool | None = True
    for system in book.machine.sharing.names if book.machine.sharing else ():
        at, serves = state.in_service.get(system, {}).get(book.name, (-inf, False))
        if state.timing.monotonic() - at > TRUSTED_SECONDS:
            verdict = None
        elif not serves:
            return False
    return verdict
