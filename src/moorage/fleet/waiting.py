"""The rules of the queue.

It is served by priority, then by arrival, at the end of any command that may have made room. One
that does not fit is passed over, but not for ever: once it has waited out the fleet's patience and
is the first of those that have, room is set aside for it. Nothing is ever preempted.
"""

from collections.abc import Iterable

import numpy as np
from msgspec import structs

from moorage.fleet import placing
from moorage.fleet.state import FleetState, Head
from moorage.model.frozen import EMPTY
from moorage.model.life import Life
from moorage.model.quantities import STANDARD
from moorage.model.records import Demand, Placement
from moorage.model.tenant import WORKLOADS
from moorage.model.workload import Shape, shape_of
from moorage.placement import counting, filters
from moorage.placement.arrays import ALL, Ints, Mask
from moorage.placement.book import Book
from moorage.placement.claim import Claim

MOST_PROBED = 256  # shapes that one tick examines in search of a head


def serve(state: FleetState) -> None:
    queue = state.queue
    while queue.stirred:
        _drop_claim_if_met(state)
        books = [book for book in queue.roomier if state.engine.books.get(book.name) is book]
        rows = np.array([book.row for book in books], np.int64)
        picky = queue.columns["picky"] & queue.of_tenants(queue.stirred)
        queue.roomier, queue.stirred = set(), set()
        slots = np.flatnonzero(picky | _may_fit(state, ALL, rows))
        while len(slots):
            slot, waiter = queue.first(slots)
            if not queue.columns["picky"][slot] and not _reaches(state, waiter, rows):
                slots = slots[queue.columns["picky"][slots] | ~queue.alike(slots, slot, "reach")]
                continue
            placement = placing.attempt(state, waiter.request, waiter.id)
            if placement is None:
                slots = slots[~_ruled_out(state, slots, slot, waiter)]
                continue
            placement = structs.replace(placement, booked_by=state.next_id())
            state.charge(placement)
            placing.commit(state, placement, "placed")
            if _drop_claim_if_met(state):  # room that was set aside is open: start from the top
                queue.roomier.update(books)
                queue.stirred.update(queue.lengths)
                break
            slots = slots[queue.columns["picky"][slots] | _may_fit(state, slots, rows)]


def _may_fit(state: FleetState, slots: Ints | slice, rows: Ints) -> Mask:
    """False only for a waiter that none of `rows` has room for."""
    if not len(rows):
        return np.zeros_like(state.queue.columns["used"][slots])
    room, listed = state.engine.columns.room, rows.tolist()
    if len(listed) == 1:
        return state.queue.within(slots, {r: room[r].item(listed[0]) for r in STANDARD})
    return state.queue.within(slots, {r: int(room[r][rows].max()) for r in STANDARD})


def _reaches(state: FleetState, waiter: Placement, rows: Ints) -> bool:
    reach = filters.reach_of(shape_of(waiter.request), state.engine.tenants)
    return bool(state.engine.pool(reach).eligible[rows].any())


def _ruled_out(state: FleetState, slots: Ints, slot: int, waiter: Placement) -> Mask:
    """The waiters that would fail as this one just has."""
    queue, engine, shape = state.queue, state.engine, shape_of(waiter.request)
    out = queue.alike(slots, slot, "shape")
    left = state.quotas.left(waiter.tenant)
    over = bool(left) and state.quotas.refusal(waiter.request) is not None
    if over:
        out |= _over_quota(state, slots, slot, waiter)
    by_share = bool(shape.gpu_memory) and "gpu" in left
    picky = over or by_share or engine.neighbours.concern(shape)
    if not picky and filters.needs(shape).keys() <= set(STANDARD):
        # It lacks room on every node, and so does one that asks for as much or more.
        larger = queue.alike(slots, slot, "reach") & queue.at_least(slots, shape.request)
        if engine.claim is not None:
            larger &= queue.columns["shape"][slots] != hash(engine.claim.shape)
        out |= larger
    queue.columns["picky"][slots[out]] = picky
    return out


def _over_quota(state: FleetState, slots: Ints, slot: int, waiter: Placement) -> Mask:
    left, fellows = state.quotas.left(waiter.tenant), state.queue.alike(slots, slot, "tenant")
    return fellows if left.get(WORKLOADS) == 0 else fellows & ~state.queue.within(slots, left)


def set_room_aside(state: FleetState) -> None:
    """Keep a claim for the head of the queue. This runs at each tick.

    Any one node may hold a workload that never ends, so the claim takes one more node each time the
    wait doubles. It never covers more than half of those that would do: then it moves along.
    """
    found = _head(state)
    if found is None or state.head is None or state.head.id != found[0].id:
        _drop_claim(state)
    if found is None:
        return
    waiter, homes = found
    engine, now = state.engine, state.timing.clock()
    head = state.head = state.head or Head(waiter.id, now)
    claim = engine.claim = engine.claim or Claim(shape_of(waiter.request))
    before = list(claim.books)
    claim.books = [book for book in before if homes[book.row]]
    if not claim.books or now - head.since >= state.timing.queue_patience * (2**head.rounds - 1):
        head.rounds += bool(claim.books) or not head.rounds
        candidates = [engine.columns.books[row] for row in np.flatnonzero(homes).tolist()]
        if all(book.name in head.tried or book in claim.books for book in candidates):
            head.tried.clear()
        fresh = [b for b in candidates if b.name not in head.tried and b not in claim.books]
        if fresh:
            claim.books.append(min(fresh, key=lambda book: _distance(book, claim.shape)))
            head.tried.add(claim.books[-1].name)
        claim.books = claim.books[-max(len(candidates) // 2, 1) :]
    for book in set(before).difference(claim.books):
        state.queue.wake(book, None)


def _head(state: FleetState) -> tuple[Placement, Mask] | None:
    """The first waiter out of patience for which only room is lacking, and the nodes that would do."""
    queue, engine = state.queue, state.engine
    overdue = queue.columns["since"] <= state.timing.clock() - state.timing.queue_patience
    slots = np.flatnonzero(queue.columns["used"] & ~queue.columns["hopeless"] & overdue)
    for _ in range(MOST_PROBED):
        if not len(slots):
            break
        slot, waiter = queue.first(slots)
        shape, out = shape_of(waiter.request), queue.alike(slots, slot, "shape")
        pool = engine.pool(filters.reach_of(shape, engine.tenants))
        homes = counting.fitting_when_empty(engine.columns, shape, pool.eligible)
        if not homes.any():
            queue.columns["hopeless"][slots[out]] = True
        elif state.quotas.refusal(waiter.request):
            out |= _over_quota(state, slots, slot, waiter)
        else:
            for reason, _term, passing in engine.neighbour_filters(shape, pool):
                if reason != "anti_affinity":  # emptying a node helps only with that rule
                    homes = homes & passing
            if homes.any():
                return waiter, homes
        slots = slots[~out]
    return None


def _distance(book: Book, shape: Shape) -> tuple[int, float]:
    """How far a node is from having room: its workloads with no end in sight, then what it lacks."""
    endless = sum(p.deadline is None and p.state != "stopping" for p in book.placements.values())
    lacking = (1 - book.free.get(r, 0) / amount for r, amount in shape.request.items())
    return endless, max(lacking, default=0)


def _drop_claim_if_met(state: FleetState) -> bool:
    met = state.head is not None and state.head.id not in state.queue.slot_of
    if met:
        _drop_claim(state)
    return met


def _drop_claim(state: FleetState) -> None:
    for book in state.engine.claim.books if state.engine.claim else ():
        state.queue.wake(book, None)
    state.head = state.engine.claim = None


def demand(state: FleetState, waiters: Iterable[Placement], most: int) -> list[Demand]:
    """The `most` commonest shapes that wait. Labels and the like do not tell two shapes apart."""
    groups: dict[Shape, list[Placement]] = {}
    kinds: dict[Shape, Shape] = {}
    for waiter in waiters:
        shape = shape_of(waiter.request)
        if shape not in kinds:
            life = Life(wait=True, priority=shape.life.priority)
            kinds[shape] = structs.replace(
                shape, life=life, labels=shape.labels if shape.terms else EMPTY
            )
        groups.setdefault(kinds[shape], []).append(waiter)
    found = []
    for group in sorted(groups.values(), key=len, reverse=True)[:most]:
        first = min(group, key=lambda waiter: waiter.id)
        why = placing.refusal(state, first.request)
        found.append(
            Demand(example=first.request, count=len(group), since=first.since or 0, refusal=why)
        )
    return found
