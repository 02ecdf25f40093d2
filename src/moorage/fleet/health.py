"""Heartbeats, and what follows from silence.

    ready --3 missed beats--> unresponsive --a longer silence--> down, and its workloads are lost
    one good beat --> ready

When more than half of a pool falls silent together, the fault is more likely ours than theirs. The
brake then keeps every node of it from going down, until they return or an administrator says so.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import structs

from moorage.fleet import lifecycle
from moorage.fleet.state import FleetState
from moorage.model import limits
from moorage.model.frozen import FrozenMap
from moorage.model.node import Agent, Report, Status
from moorage.model.records import Assignments, NodeState, Placement
from moorage.placement.book import Book

MISSED_UNTIL_UNRESPONSIVE = 3
SMALLEST_BRAKED_POOL = 5
UNTRACKED_DRIFT = 0.05  # of allocatable; a smaller drift is used at once, but is not worth a record


def handle(placement: Placement) -> str:
    """The name by which an agent knows a placement: safe in any command, and never used twice."""
    return f"moorage-{placement.id}"


def hear(state: FleetState, book: Book, news: Report) -> None:
    """Take news of a node, from a heartbeat or from its operator. The caller records the node."""
    status = book.status
    state.engine.hear(book, structs.replace(news, used=None))
    if book.status != "down":
        book.fenced_by = None
    if book.heartbeat and book.status != "down":
        if book.name not in state.heard or news.status == "ready":
            _reset_silence(state, book)
    else:
        state.heard.pop(book.name, None)
    if book.status != status:
        state.listed.pop(book.name, None)
        state.queue.wake_for_node(book)
        for placement in current(book):
            _follow_node(state, book, placement)
    # Last, so that it is set against the workloads that are there.
    if _take_use(state, book, Report(used=news.used)):
        state.queue.wake(book, None)


def _take_use(state: FleetState, book: Book, news: Report) -> bool:
    """True if the node has more room for it."""
    before = book.untracked
    if news.used is not None or news.cached is not None:
        state.engine.hear(book, news)
    return any(book.untracked.get(r, 0) < amount for r, amount in before.items())


def _reset_silence(state: FleetState, book: Book) -> None:
    state.heard[book.name] = state.timing.monotonic()
    state.heard.move_to_end(book.name)


def _follow_node(state: FleetState, book: Book, placement: Placement) -> None:
    if book.status == "down" and placement.state not in ("stopping", "lost"):
        lifecycle.change(state, placement, "lost", state="lost", was=placement.state)
    elif book.status == "ready" and book.agent == "none":  # it is taken to have them all
        _found(state, placement)
        if placement.cause == "expired":
            lifecycle.end(state, placement, "expired")


def _found(state: FleetState, placement: Placement) -> Placement:
    if placement.state != "lost":
        return placement
    return lifecycle.change(state, placement, "found", state=placement.was, was=None)


def current(book: Book) -> Iterator[Placement]:
    """A node's placements, each as it is when its turn comes: one may change the next."""
    for id in sorted(book.placements):
        if id in book.placements:
            yield book.placements[id]


def heartbeat(
    state: FleetState,
    book: Book,
    news: Report,
    listing: Sequence[str] | None,
    starting: Sequence[str],
    seen: int,
) -> Assignments:
    before = _recorded_part(book)
    beats = None if book.heartbeat is False else True
    lists: Agent | None = "lists" if listing is not None and book.agent == "none" else None
    if book.status == "ready" and book.heartbeat and not (book.missed_beats or lists):
        _reset_silence(state, book)  # as nearly every beat finds it
    else:
        hear(state, book, Report("ready", 0, heartbeat=beats, agent=lists))
    if listing is None:
        state.listed.pop(book.name, None)
    else:
        # A number from the future is of another history, as after a restore. It vouches for nothing.
        seen = seen if seen <= state.journal.last else 0
        _settle(state, book, set(listing), set(starting), seen)
        state.listed[book.name] = seen
    if _take_use(state, book, news):
        state.queue.wake_later(book)
    if _recorded_part(book) != before or _has_drifted(state, book):
        state.record_node(book, "reported")
    return assignments(state, book)


def assignments(state: FleetState, book: Book) -> Assignments:
    placements = (
        sorted(book.placements.values(), key=lambda p: p.id) if book.agent == "runs" else ()
    )
    return Assignments(state.journal.last, state.timing.heartbeat_interval, tuple(placements))


def _settle(
    state: FleetState, book: Book, listing: set[str], starting: set[str], seen: int
) -> None:
    """Square the books with what the agent says is there, as of change `seen`."""
    orphans = listing | starting
    for placement in current(book):
        names = {handle(placement), placement.workload, f"{placement.tenant}/{placement.workload}"}
        there = not names.isdisjoint(listing)
        orphans -= names
        # Another runtime may take its time to start what is reserved. An agent says when it does.
        on_its_way = handle(placement) in starting or (
            placement.state == "reserved" and book.agent != "runs"
        )
        if there or on_its_way or placement.booked_by > seen:
            placement = _found(state, placement)
            if there and not on_its_way and placement.state == "reserved" and book.agent == "runs":
                lifecycle.confirm(state, placement)
        elif placement.state == "stopping":
            lifecycle.end(state, placement, lifecycle.ENDING.get(placement.cause or "", "released"))
        else:
            lifecycle.end(state, placement, "failed")
    book.orphans = tuple(sorted(orphans)[: limits.ITEMS])


def _recorded_part(book: Book) -> tuple[object, ...]:
    return book.status, book.heartbeat, book.agent, book.cached, book.orphans, book.fenced_by


def _has_drifted(state: FleetState, book: Book) -> bool:
    told = state.told_untracked[book.name]
    return any(
        abs(book.untracked.get(r, 0) - told.get(r, 0)) > UNTRACKED_DRIFT * max(allocatable, 0)
        for r, allocatable in book.allocatable.items()
    )


def count_silence(state: FleetState) -> None:
    """Count missed beats, and act on them. This runs at each tick, and visits only silent nodes."""
    timing, now = state.timing, state.timing.monotonic()
    silent = []
    for name, heard in state.heard.items():
        if now - heard < timing.heartbeat_interval:
            break
        silent.append((state.engine.books[name], now - heard))
    for book, silence in silent:
        missed = int(silence / timing.heartbeat_interval)
        if missed > book.missed_beats:
            state.engine.hear(book, Report(missed_beats=missed))
        if missed >= MISSED_UNTIL_UNRESPONSIVE and book.status == "ready":
            _declare(state, book, "unresponsive")

    was_braked, state.braked = state.braked, _silent_pools(state, [book for book, _ in silent])
    for book, silence in silent:
        pool = book.machine.tenant
        if pool in state.braked or book.status == "ready":
            continue
        if pool in was_braked:  # the others are coming back, so give it its time too
            _reset_silence(state, book)
        elif silence >= timing.down_after:
            _declare(state, book, "down")


def _silent_pools(state: FleetState, silent: list[Book]) -> set[str | None]:
    lost = Counter(book.machine.tenant for book in silent if book.status != "ready")
    if max(lost.values(), default=0) <= SMALLEST_BRAKED_POOL // 2:
        return set()
    sizes = Counter(book.machine.tenant for book in state.engine.books.values() if book.heartbeat)
    return {
        pool
        for pool, count in lost.items()
        if sizes[pool] >= SMALLEST_BRAKED_POOL and 2 * count > sizes[pool]
    }


def _declare(state: FleetState, book: Book, status: Status) -> None:
    hear(state, book, Report(status))
    state.record_node(book, status)


def release_brake(state: FleetState, pool: str | None) -> None:
    if pool in state.braked:
        state.braked.remove(pool)
        for name in list(state.heard):
            book = state.engine.books[name]
            if book.machine.tenant == pool and book.status == "unresponsive":
                _declare(state, book, "down")


def forgive_silence(state: FleetState) -> None:
    now = state.timing.monotonic()
    for name in state.heard:
        state.heard[name] = now
    state.listed.clear()


def fence(state: FleetState, book: Book, by: str) -> NodeState:
    if book.fenced_by is not None and not book.placements:
        return book.state()
    for placement in current(book):
        lifecycle.end(state, placement, "fenced")
    hear(state, book, Report("down", used=FrozenMap(dict.fromkeys(book.untracked, 0))))
    book.orphans, book.fenced_by = (), by
    return state.record_node(book, "fenced")
