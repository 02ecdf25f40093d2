"""When the first in line should start, and what each of them waits for."""

import math

import numpy as np
from msgspec import structs

from moorage.fleet.queue.controller import Queue
from moorage.fleet.queue.forecast import Start, in_the_way
from moorage.fleet.queue.heads import job_of
from moorage.fleet.state import FleetState
from moorage.fleet.transaction import Transaction, placement_on
from moorage.fleet.wait_list import Entry, Waiter
from moorage.model.records import Placement
from moorage.model.workload import assemble

MOST_FORECAST = 16  # the first in line, whose starts are worked out


def expected_starts(
    state: FleetState, queue: Queue, wanted: set[int]
) -> dict[int, tuple[float | None, list[Placement]]]:
    """Starts the first in line one after another in a what-if, each once what is in its way has ended.

    That is a promise only for the first, since others may be overtaken. It stops at one that has no time,
    or after the last of the ids `wanted`.
    """
    found, after, now = {}, state.timing.clock(), state.timing.clock()
    for id in queue.reservations.promises:
        stopping = queue.promises.stopping(id)
        last = max((victim.stop_by or 0 for victim in stopping), default=now)
        found[id] = last if last >= now else None, stopping
    first = _first_in_line(state, queue) if state.time_limited else []
    while first and first[-1][1].id not in wanted:
        first.pop()
    among = queue.heads.unpromised(state)
    with Transaction(state) as what_if:
        for entry, waiter in first:
            job = job_of(state, waiter.placement)
            start = queue.reservations.forecast.start(state, job, among)
            has_rules = entry.filters.affinity or entry.filters.claims
            if start is None or has_rules or _has_class_quota(state, entry, start):
                break
            after = max(after, start.at)
            ending = in_the_way(Start(after, start.specs))
            if not all(_is_sure_to_end(placement, now) for placement in ending):
                break
            found[waiter.id] = after, ending[:1]
            for placement in ending:
                what_if.remove(placement)
            for account, specs in start.specs.items():
                for spec in specs:
                    new = placement_on(
                        state,
                        account,
                        assemble(waiter.placement.gang or waiter.placement.workload, spec),
                    )
                    deadline = after + (spec.life.time_limit or math.inf)
                    what_if.add(structs.replace(new, state="running", deadline=deadline))
    return found


def _first_in_line(state: FleetState, queue: Queue) -> list[tuple[Entry, Waiter]]:
    """Of those that lack only room. Each entry's waiters are in order, so the first entries have them."""
    slots, columns = np.flatnonzero(queue.heads.lacking_room()), queue.waiting.columns
    if len(slots) > MOST_FORECAST:
        order = queue.order.sort(state, slots, columns["since"][slots], columns["id"][slots])
        slots = slots[order[:MOST_FORECAST]]
    slots, since, ids = queue.waiting.waiters_of(slots, MOST_FORECAST)
    first = ids[queue.order.sort(state, slots, since, ids)[:MOST_FORECAST]]
    return [queue.waiting.find(id) for id in first.tolist()]


def _has_class_quota(state: FleetState, entry: Entry, start: Start) -> bool:
    """A reservation keeps nothing of a quota for a class of nodes, so backfill may use that up."""
    selectors = (selector for _, selector, _ in state.quotas.node_limits(entry.spec.tenant))
    return any(s.matches(account.machine.labels) for s in selectors for account in start.specs)


def _is_sure_to_end(placement: Placement, now: float) -> bool:
    """Not one that has yet to be confirmed, whose time has not begun, nor one that is past its time."""
    end = placement.stop_by or placement.deadline
    return end is not None and end >= now and placement.state != "reserved"
