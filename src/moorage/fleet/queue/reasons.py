"""Puts into words why an entry waits."""

from msgspec import structs

from moorage.fleet import admission
from moorage.fleet.gangs import refusals
from moorage.fleet.gangs.search import GangSearch
from moorage.fleet.queue.controller import Queue
from moorage.fleet.queue.heads import job_of
from moorage.fleet.queue.victims import VictimSearch
from moorage.fleet.state import FleetState
from moorage.fleet.tenants import quotas
from moorage.fleet.transaction import Transaction
from moorage.fleet.wait_list import Entry
from moorage.fleet.workloads import placing
from moorage.model.errors import Refusal
from moorage.model.records import Placement, spec_in
from moorage.model.sharing import WaitReason
from moorage.model.tenant import QUOTA_EXCEEDED

MOST_DIAGNOSED = 4  # claims in one answer, since each takes a walk over the candidates

Reason = tuple[WaitReason, str]


class Reasons:
    """For one answer about the queue. Entries that are alike share the work."""

    def __init__(self, state: FleetState, queue: Queue) -> None:
        self._state, self._queue = state, queue
        self._by_entry: dict[Entry, Reason] = {}
        self._no_room: dict[object, Refusal] = {}  # by the filters that no node passes
        self._diagnosed = 0

    def of(self, entry: Entry) -> Reason:
        if entry not in self._by_entry:
            self._by_entry[entry] = self._work_out(entry)
        return self._by_entry[entry]

    def refusal(self, waiter: Placement) -> Refusal:
        with self._queue.reservations.as_seen_by(self._state, waiter.id, is_first=False):
            return self._refusal(waiter)

    def _refusal(self, waiter: Placement) -> Refusal:
        state, spec = self._state, spec_in(waiter)
        if waiter.gang is not None:
            return refusals.gang_refusal(state, waiter.gang, job_of(state, waiter), gave_up=False)
        if spec.gpu_memory or admission.limit_reached_later(state, spec, quotas.usage_of(spec)):
            return placing.refusal(state, waiter.request)
        filters = state.engine.filters(spec)
        key = filters.node, filters.affinity, filters.room, filters.claims
        if why := self._no_room.get(key):
            return structs.replace(why, workload=waiter.workload)
        why = placing.refusal(state, waiter.request)
        if not any(filter.reason in why.reasons for filter in filters.timed):
            self._no_room[key] = why
        return why

    def _work_out(self, entry: Entry) -> Reason:
        state, queue, waiter = self._state, self._queue, entry.first
        if waiter.id in queue.reservations.promises:
            stopping = queue.promises.stopping(waiter.id)
            kind = "preempted workload" if all(p.preempted_by for p in stopping) else "workload"
            return (
                "victims",
                f"waits for {len(stopping):,} {kind}{'s' * (len(stopping) != 1)} to stop",
            )
        with queue.reservations.as_seen_by(state, waiter.id, is_first=False):
            limit = admission.limit_reached_later(state, entry.spec, entry.total)
            why = self._refusal(waiter)
        if limit or why.code == QUOTA_EXCEEDED:
            hint = self._held_on_down_nodes(waiter) if limit == "quota" else ""
            return limit or "quota", why.message + hint
        if "set_aside" in why.reasons or (waiter.gang and self._fits_but_for_reservations(waiter)):
            return "reservation", why.message
        if why.retryable and state.guarantees.claims(waiter.tenant, entry.total):
            return "room", f"{why.message}; it is within its guarantee{self._obstacle(waiter)}"
        return "room", why.message + admission.shrunk_guarantee(state, waiter.tenant, entry.total)

    def _fits_but_for_reservations(self, waiter: Placement) -> bool:
        state, reservations = self._state, self._queue.reservations
        with (
            reservations.as_seen_by(state, waiter.id, is_first=True),
            Transaction(state) as what_if,
        ):
            return bool(
                reservations.heads and GangSearch(state, what_if, job_of(state, waiter)).run()
            )

    def _held_on_down_nodes(self, waiter: Placement) -> str:
        for account in map(self._state.node, sorted(self._state.down)):
            if any(other.tenant == waiter.tenant for other in account.placements.values()):
                return f"; its work on {account.name}, which is down, counts until that is fenced"
        return ""

    def _obstacle(self, waiter: Placement) -> str:
        """What keeps a claim from preempting."""
        self._diagnosed += 1
        if self._diagnosed > MOST_DIAGNOSED:
            return ""
        job = job_of(self._state, waiter)
        if VictimSearch(self._state, self._queue.promises.candidates, job).has_enough_in_total():
            return ", but the room that can be freed for it is fragmented"
        budgets = "is kept by a disruption budget, " * bool(self._state.disruptions_left)
        return (
            f", but too little can be preempted now: the rest is not preemptible, {budgets}"
            "is within its min_run_time, or has yet to stop"
        )
