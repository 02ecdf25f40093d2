"""Slurm and Kubernetes as sources of a drain. A server asks them, and files their word here."""

from collections.abc import Iterator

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


def absences(state: FleetState, book: Book) -> Iterator[tuple[Blocker, bool]]:
    """Each system that has not lately shown the node in service, and whether it has shown it out."""
    for system in book.machine.sharing.names if book.machine.sharing else ():
        standing = state.in_service.get(system, {}).get(book.name)
        if standing is None or state.timing.monotonic() - standing.at > TRUSTED_SECONDS:
            yield Blocker(source=system, name=book.name, reason="is yet to be asked after"), False
        elif not standing.serves:
            reason = standing.why or "takes no work there"
            yield Blocker(source=system, name=book.name, reason=reason), standing.serves is False
