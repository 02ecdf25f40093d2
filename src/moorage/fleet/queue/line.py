"""Answers about the queue: what waits, each one's place in line, why it waits, and when it should start."""

import numpy as np
from msgspec import structs

from moorage.fleet.gangs import commands as gangs
from moorage.fleet.gangs.search import GangSearch, Job
from moorage.fleet.queue.controller import Queue
from moorage.fleet.queue.expected_starts import expected_starts
from moorage.fleet.queue.reasons import Reasons
from moorage.fleet.queue.victims import VictimSearch
from moorage.fleet.state import FleetState
from moorage.fleet.transaction import Transaction
from moorage.model.frozen import EMPTY
from moorage.model.life import Life
from moorage.model.records import Demand, Placement
from moorage.model.sharing import Waiting
from moorage.model.workload import WorkloadSpec, key_of
from moorage.placement.arrays import Ints


def waiting(
    state: FleetState, queue: Queue, name: str | None, tenant: str | None, limit: int
) -> list[Waiting]:
    wait_list = queue.waiting
    slots, ids = in_order(state, queue)
    if name is not None:
        indexes = np.flatnonzero(np.isin(ids, _ids_of(state, tenant, name)))
    elif tenant is not None:
        indexes = np.flatnonzero(wait_list.of_tenants([tenant])[slots])
    else:
        indexes = np.arange(len(ids))
    indexes = indexes[:limit]
    return _describe(state, queue, dict(zip(ids[indexes].tolist(), indexes.tolist(), strict=True)))


def in_order(state: FleetState, queue: Queue) -> tuple[Ints, Ints]:
    """The slot and the id of each waiter, the first in line first."""
    slots, since, ids = queue.waiting.waiters_of(np.flatnonzero(queue.waiting.columns["id"]))
    order = queue.order.sort(state, slots, since, ids)
    return slots[order], ids[order]


def _ids_of(state: FleetState, tenant: str | None, name: str) -> list[int]:
    """A member waits as its gang does, and a gang as its first member."""
    own = state.placements.get((tenant, name))
    record = state.gangs.get((tenant, own.gang if own and own.gang else name))
    first = record and state.placements.get(key_of(record.gang.members[0]))
    return [placement.id for placement in (own, first) if placement]


def expected_start(state: FleetState, queue: Queue, waiter: Placement) -> float | None:
    return expected_starts(state, queue, {waiter.id}).get(waiter.id, (None, []))[0]


def _describe(state: FleetState, queue: Queue, indexes: dict[int, int]) -> list[Waiting]:
    """`indexes` has the index in line of each waiter, by its id."""
    starts, reasons, found = expected_starts(state, queue, set(indexes)), Reasons(state, queue), []
    for id, index in indexes.items():
        entry, (since, _, placement) = queue.waiting.find(id)
        start, awaited = starts.get(id, (None, []))
        reason, message = reasons.of(entry)
        found.append(
            Waiting(
                name=placement.gang or placement.workload,
                tenant=placement.tenant,
                is_gang=placement.gang is not None,
                members=sum(count for _, count in entry.specs),
                priority=entry.spec.life.priority,
                since=since,
                position=index + 1,
                reason=reason,
                message=message,
                expected_start=start,
                waits_for=tuple(dict.fromkeys((p.tenant, p.gang or p.workload) for p in awaited)),
            )
        )
    return found


def victims_for(state: FleetState, queue: Queue, job: Job) -> list[Placement]:
    """Whom a job would preempt if it were queued now."""
    gangs.check_topology(state, job)
    with Transaction(state) as what_if:
        if GangSearch(state, what_if, job).run():
            return []
    with queue.reservations.as_seen_by(state, None, is_first=queue.heads.is_claim(state, job)):
        found = VictimSearch(state, queue.promises.candidates, job).run()
    return [victim for victim in found.victims if victim.state != "stopping"] if found else []


def demand(state: FleetState, queue: Queue, tenant: str | None, most: int) -> list[Demand]:
    """The `most` commonest requests that wait. Labels and the like do not tell two requests apart."""
    groups: dict[WorkloadSpec, tuple[int, Placement]] = {}
    entries = (e for e in queue.waiting.entries.values() if tenant in (None, e.spec.tenant))
    reasons = Reasons(state, queue)
    for entry in sorted(entries, key=lambda entry: entry.first.id):
        spec, members = entry.spec, sum(count for _, count in entry.specs)
        life, labels = (
            Life(wait=True, priority=spec.life.priority),
            spec.labels if spec.terms else EMPTY,
        )
        key = structs.replace(spec, life=life, labels=labels)
        count, first = groups.get(key, (0, entry.first))
        groups[key] = count + members * len(entry.waiters), first
    return [
        Demand(
            example=first.request,
            count=count,
            since=first.since or 0,
            refusal=reasons.refusal(first),
        )
        for count, first in sorted(groups.values(), key=lambda group: -group[0])[:most]
    ]
