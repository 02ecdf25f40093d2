"""Preempts victims, and keeps their room for the preemptor until they are gone.

A promise is stored, so a restart gives that room to nobody else. In memory it is a `Reservation`.
"""

from moorage.fleet.gangs.search import Job
from moorage.fleet.queue.reservations import Reservations, Specs
from moorage.fleet.queue.victim_rules import disruptions
from moorage.fleet.queue.victims import SEARCH_COST, PreemptibleIndex, Preemption, VictimSearch
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import total_usage
from moorage.fleet.workloads import lifecycle
from moorage.model.records import Placement
from moorage.model.sharing import Promise
from moorage.model.workload import spec_of
from moorage.placement.filters.reserved import Reservation
from moorage.placement.node_account import NodeAccount


class Promises:
    def __init__(self, reservations: Reservations) -> None:
        self.candidates = PreemptibleIndex()
        self.work = 0  # of the searches in this round
        self._reservations, self._by_id = reservations, reservations.promises

    def plan(self, state: FleetState, id: int, job: Job) -> Preemption | None:
        """One that has a promise looks for other victims only once one of its own is overdue."""
        if id in self._by_id and not self._is_overdue(state, self._by_id[id]):
            return None
        with state.guarantees.without_promise(id):
            search = VictimSearch(state, self.candidates, job)
            found = search.run()
        self.work += search.work + SEARCH_COST
        return found

    def make(self, state: FleetState, waiter: Placement, found: Preemption) -> None:
        nodes = tuple(placement.node or "" for placement in found.placements)
        state.record(Promise(waiter.id, nodes, tuple(v.id for v in found.victims)), "promised")
        by = "/".join(filter(None, (waiter.tenant, waiter.gang or waiter.workload)))
        state.disruptions_left.subtract(disruptions(found.victims))
        for victim in found.victims:
            lifecycle.preempt(state, state.placements[victim.tenant, victim.workload], by)

    def reserve(self, state: FleetState, promise: Promise, job: Job) -> None:
        """For one that was just made, or loaded."""
        specs, total = Specs(), total_usage(job.members)
        for node, member in zip(promise.nodes, job.members, strict=True):
            specs.setdefault(state.node(node), []).append(spec_of(member))
        self._by_id[promise.waiter] = Reservation(specs, total, victims=frozenset(promise.victims))
        state.guarantees.promise(promise.waiter, job.members[0].tenant, total)
        self._reservations.set_stale()
        self._reservations.publish(state)

    def record_ended(self, state: FleetState) -> None:
        """A promise is dropped in the midst of another change, when nothing may be recorded."""
        for promise in [p for p in state.table(Promise).values() if p.waiter not in self._by_id]:
            state.record(Promise(promise.waiter), "ended")

    def drop(self, state: FleetState, id: int) -> None:
        if self._by_id.pop(id, None):
            state.guarantees.drop_promise(id)
            self._reservations.set_stale()
            self._reservations.publish(state)

    def stopping(self, id: int) -> list[Placement]:
        """The victims that a waiter still waits for."""
        stopping = self.candidates.stopping
        return [
            stopping[victim] for victim in sorted(self._by_id[id].victims) if victim in stopping
        ]

    def broken(self, state: FleetState) -> list[int]:
        """Those on a node that no longer takes work, or has a drain planned before that would end."""
        engine, now = state.engine, state.timing.clock()

        def takes_work(account: NodeAccount) -> bool:
            return engine.accounts.get(account.name) is account and account.is_available

        return [
            id
            for id, promise in self._by_id.items()
            if not all(map(takes_work, promise.specs))
            or promise.outlasts_a_drain(engine.columns, now)
        ]

    def is_due(self, id: int) -> bool:
        """Whether all victims of a promise are gone."""
        return id in self._by_id and self.candidates.stopping.keys().isdisjoint(
            self._by_id[id].victims
        )

    def depends_on_time(self, state: FleetState) -> bool:
        """Whether a search that has failed could succeed with nothing changed."""
        if self.overdue(state):
            return True
        tenants = (state.engine.tenants.get(name or "") for name in self.candidates.running)
        return any(tenant and tenant.min_run_time for tenant in tenants)

    def overdue(self, state: FleetState) -> list[int]:
        return [id for id, promise in self._by_id.items() if self._is_overdue(state, promise)]

    def _is_overdue(self, state: FleetState, promise: Reservation) -> bool:
        overdue_before = state.timing.overdue_before()
        victims = (self.candidates.stopping.get(id) for id in promise.victims)
        return any(victim and (victim.stop_by or 0) < overdue_before for victim in victims)
