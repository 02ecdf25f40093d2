"""The queue. It is served at the end of any command that may have let an entry start.

Entries are tried in the order of `order.py`. One that fails may preempt. The first that still lacks room
gets a reservation, and those after it may start only if they do not delay it.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from msgspec import structs

from moorage.fleet import admission, retry, transaction
from moorage.fleet.gangs import commands as gangs
from moorage.fleet.kinds import Value
from moorage.fleet.queue import victims
from moorage.fleet.queue.aging import Aging
from moorage.fleet.queue.heads import LACKS, MOST_EXAMINED, Heads, job_of
from moorage.fleet.queue.order import Order
from moorage.fleet.queue.promises import Promises
from moorage.fleet.queue.recent_use import RecentUses
from moorage.fleet.queue.reservations import Reservations
from moorage.fleet.retry import ASLEEP, AWAKE, RetryController
from moorage.fleet.state import FleetState, RecordedNode
from moorage.fleet.tenants.quotas import total_usage, usage_of
from moorage.fleet.wait_list import Entry, Waiter
from moorage.model.deployments import DEPLOYMENT
from moorage.model.gangs import GangRecord
from moorage.model.records import Placement, spec_in
from moorage.model.sharing import Promise
from moorage.model.tenant import WORKLOADS, Tenant
from moorage.model.workload import key_of, spec_of
from moorage.placement.arrays import Mask
from moorage.placement.node_account import NodeAccount

# In the column `waits_for`: a preemptor that a restart has loaded. It waits for any of these.
NOT_TRIED = retry.ROOM | retry.QUOTA | retry.GUARANTEE


class Queue(RetryController):
    def __init__(self, state: FleetState, recent_uses: RecentUses) -> None:
        super().__init__(state)
        self.order, self.reservations = Order(self.waiting, recent_uses), Reservations()
        self.heads = Heads(self.waiting, self.order, self.reservations)
        self.promises, self._aging = Promises(self.reservations), Aging(self.waiting)
        self._flagged_at = 0  # the last change when every entry was last flagged `may_preempt`
        self._broken: set[int] = set()  # promises on nodes that have changed

    # What waits

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if new.node is not None and (new.stop_by or spec_in(new).life.preemptible):
            self.promises.candidates.update(new)
        if new.state == "queued" and new.gang is None:
            spec = spec_in(new)
            self._enqueue(state, new, Entry(((spec, 1),), None, usage_of(spec)))
        elif self.waiting.entries and new.state != "queued":
            if new.id in self.waiting.entry_of:
                self._dequeue(state, new.id)
            super().placement_changed(state, old, new)
            self.order.stale.add(new.tenant)
            if new.node in state.engine.accounts and (
                self.reservations.note(state, old, new) or self.reservations.promises
            ):
                state.woken.add(self)
            if self.promises.candidates.running and new.state in ("stopping", "ended"):
                self._flag(state, self.waiting.of_tenants([new.tenant]))  # they may be claims now

    def value_changed(self, state: FleetState, value: Value) -> None:
        if isinstance(value, GangRecord) and value.state == "queued":
            gang = value.gang
            specs = tuple(Counter(map(spec_of, gang.members)).items())
            entry = Entry(specs, (gang.within, gang.near), total_usage(gang.members))
            self._enqueue(state, state.placements[key_of(gang.members[0])], entry)
        elif isinstance(value, Promise) and value.nodes:
            self._take_promise(state, value)
        elif isinstance(value, Promise) and value.waiter in self.reservations.promises:
            self._break_promise(state, value.waiter)  # the fleet that this one follows has done so
        elif isinstance(value, Tenant) and self.waiting.entries:
            super().value_changed(state, value)
            self.reservations.set_stale()
            self._flag(state, self.waiting.columns["waits_for"] != 0)

    def node_changed(
        self, state: FleetState, account: NodeAccount, old: RecordedNode | None
    ) -> None:
        super().node_changed(state, account, old)
        self.reservations.set_stale()
        for head in self.reservations.heads_on([account.name]):
            head.preemptors_behind.clear()
        if old is not None and (old.machine, old.gpu_holds) != (account.machine, account.gpu_holds):
            for id, promise in list(self.reservations.promises.items()):
                if account in promise.specs:  # it is made again if it still helps
                    self._broken.add(id)
        if state.engine.reservations or self.reservations.promises:
            if old is not None and old.machine != account.machine:  # it may be in another domain
                self.reservations.lifted += (
                    r for r in state.engine.reservations if account in r.specs
                )
            state.woken.add(self)

    def room_freed(
        self, state: FleetState, account: NodeAccount, amounts: Mapping[str, int] | None
    ) -> None:
        super().room_freed(state, account, amounts)
        for head in self.reservations.all_heads() if amounts and WORKLOADS not in amounts else ():
            head.freed_early.add(account.row)  # load that nobody booked has gone

    def items_freed(self, state: FleetState) -> None:
        super().items_freed(state)
        if self.waiting.entries:
            self._flag(state, self.waiting.columns["has_claims"])

    def followed(self, state: FleetState) -> None:
        self._broken.clear()
        self.reservations.lifted.clear()

    def budget_raised(self, state: FleetState) -> None:
        """A disruption budget allows more, so a search for victims that has failed may succeed."""
        self._flag(state, self.waiting.columns["waits_for"] != 0)

    def take_freed(self, state: FleetState) -> None:
        """A reservation also holds back its tenant's quota, and whole domains from what its rules pick."""
        columns = self.waiting.columns
        while self.reservations.lifted:
            specs = self.reservations.lifted.pop().distinct_specs
            has_rules = (columns["affinity"] > 0) | any(spec.terms for spec in specs)
            is_concerned = (
                self.waiting.of_tenants([specs[0].tenant]) & has_rules & self.heads.lacking_room()
            )
            self.wake(state, is_concerned | (columns["waits_for"] == LACKS["reservation"]))
        super().take_freed(state)

    def _enqueue(self, state: FleetState, waiter: Placement, like: Entry) -> Entry:
        if waiter.id in self.waiting.entry_of:  # it has a new priority
            self._dequeue(state, waiter.id)
        if not self.waiting.entries:
            self.order.reset()
        entry = self.add(state, Waiter(waiter.since or 0, waiter.id, waiter), like)
        self.order.added(state, entry)
        if len(entry.waiters) == 1:
            self.waiting.columns["may_preempt"][entry.slot] = bool(self.promises.candidates)
        state.woken.add(self)
        return entry

    def _dequeue(self, state: FleetState, id: int) -> None:
        tenant = self.waiting.entry_of[id][0].spec.tenant
        if id in self.reservations.promises:  # which counts as its tenant's use
            self.order.stale.add(tenant)
            state.woken.add(self)
        self.remove(id)
        self.promises.drop(state, id)
        if tenant in state.aged and state.aged[tenant].id == id:
            del state.aged[tenant]
            self._wake_held_back(state, tenant)
        if self.heads.is_first(id):
            self.reservations.first = None
        if self.reservations.heads.pop(id, None):
            self.reservations.publish(state)
            state.woken.add(self)

    def _wake_held_back(self, state: FleetState, tenant: str | None) -> None:
        is_held_back = self.waiting.columns["waits_for"] == LACKS["reservation"]
        self.wake(state, is_held_back & self.waiting.of_tenants([tenant]))

    def _flag(self, state: FleetState, entries: Mask) -> None:
        """Not those with a promise, which look for other victims only once their own are overdue."""
        if self.promises.candidates:
            columns = self.waiting.columns
            columns["may_preempt"] |= entries & (columns["id"] > 0) & ~columns["is_promised"]
            state.woken.add(self)

    # Serving

    def tick(self, state: FleetState) -> None:
        if not self.waiting.entries:
            self.promises.record_ended(state)
            return
        columns = self.waiting.columns
        is_news = self._flagged_at != state.journal.last or self.promises.depends_on_time(state)
        if is_news and not columns["may_preempt"].any():  # or else the last round has yet to finish
            self._flagged_at = state.journal.last
            self._flag(state, columns["waits_for"] != 0)
            for id in self.promises.overdue(state):
                columns["may_preempt"][self.waiting.entry_of[id][0].slot] = True
        for tenant in self._aging.drop_hopeless(state) if state.aged else ():
            self._wake_held_back(state, tenant)
        if newly_aged := self._aging.add_oldest(state):  # which may hold back their younger work
            self.wake(state, self.heads.lacking_room() & self.waiting.of_tenants(newly_aged))
        self.reservations.note_overdue(state)
        self.reservations.note_planned_drains(state)
        self.reconcile(state)
        if self.waiting.entries:
            self.heads.reserve_for_overdue(state)
        if self.reservations.lifted:
            state.woken.add(self)
            self._flagged_at = 0  # a preemptor may now have those nodes

    def reconcile(self, state: FleetState) -> None:
        waiting, reserved = self.waiting, self.reservations
        broken, self._broken = self._broken.union(self.promises.broken(state)), set()
        for id in sorted(broken & reserved.promises.keys()):
            self._break_promise(state, id)
        self.promises.work = examined = 0
        # First those whose victims are gone. Or else all that wait would try the room that is theirs.
        for id in sorted(filter(self.promises.is_due, reserved.promises)):
            promised = waiting.entry_of[id][0]
            waiting.columns["woken"][promised.slot] = AWAKE
            self._serve(state, promised, is_first=True)
        # While no room can be reserved at once, nobody needs to know which entry is first.
        seeks_first = bool(state.time_limited or reserved.heads or state.guarantees.is_counting)
        while waiting.entries:
            self.take_freed(state)
            columns = waiting.columns
            due = (columns["woken"] != ASLEEP) | self._preemptors(state)
            if seeks_first:
                due |= self.heads.lacking_room()
            entry = self.order.first(state, due, backfill=not seeks_first and bool(reserved.heads))
            if entry is None:
                break
            if not self._serve(state, entry, is_first=seeks_first) and seeks_first:
                examined += 1
                seeks_first = examined < MOST_EXAMINED and not self.heads.make_first(state, entry)
        if seeks_first and reserved.heads:  # no entry lacks only room
            reserved.heads, reserved.first = {}, None
            reserved.publish(state)
        if waiting.entries:
            self.take_freed(state)
        reserved.lifted.clear()
        self.promises.record_ended(state)
        self.finish(state)

    def _serve(self, state: FleetState, entry: Entry, *, is_first: bool) -> bool:
        """True if its first waiter has started or has preempted."""
        columns, slot, id = self.waiting.columns, entry.slot, entry.first.id
        if is_first and not self.heads.is_first(id) and self.heads.lacking_room()[slot]:
            columns["woken"][slot] = AWAKE  # a reservation that held it back no longer does
        if id in self.reservations.promises:  # it is first only for the room that it was promised
            is_first = self.promises.is_due(id)
        with self.reservations.as_seen_by(state, id, is_first=is_first):
            if columns["woken"][slot] and self.attempt(state, entry):
                return True
            if self.promises.is_due(id):  # something else has taken the room
                self._break_promise(state, id)
                return True
            if not (columns["may_preempt"][slot] and self._preemptors(state)[slot]):
                return False
            columns["may_preempt"][slot] = False
            found = self.promises.plan(state, id, job_of(state, entry.first))
            binding = state.engine.reservations
        if found is None:
            similar = self.waiting.alike(entry, "tenant") & self.waiting.at_least(entry)
            # A replica may not preempt its own deployment's, which similar entries may.
            similar &= DEPLOYMENT not in entry.spec.labels
            columns["may_preempt"][similar & ~(columns["is_promised"] | columns["is_capped"])] = (
                False
            )
            return False
        columns["may_preempt"][slot] = len(entry.waiters) > 1  # the next of them acts at once too
        self.reservations.note_preemptor(id, {p.node for p in found.placements}, binding)
        self.promises.make(state, entry.first, found)
        return True

    def try_place(self, state: FleetState, entry: Entry) -> int:
        waiter = entry.first
        if limit := admission.limit_reached_later(state, entry.spec, entry.total):
            return LACKS[limit]
        if waiter.gang is not None:
            return (
                retry.ROOM if gangs.try_start(state, state.gangs[waiter.tenant, waiter.gang]) else 0
            )
        placement = transaction.best_placement(state, waiter.request, check_quota=False)
        if placement is None:
            return retry.ROOM
        if entry.spec.gpu_memory and not transaction.is_admitted(state, placement):
            return retry.ROOM_OR_QUOTA  # its share of that node's GPU is too much
        placement = structs.replace(placement, id=waiter.id, queued_at=waiter.since)
        transaction.book(state, placement, "placed")
        return 0

    def exempt_from_pruning(self) -> list[int]:
        return [*self.reservations.heads, *self.reservations.promises]

    # Preempting

    def _preemptors(self, state: FleetState) -> Mask:
        """Those flagged `may_preempt` that are claims or may outrank a candidate. Others lose the flag."""
        columns, candidates = self.waiting.columns, self.promises.candidates
        flagged: Mask = columns["may_preempt"]
        if not candidates or self.promises.work > victims.BUDGET:
            return np.zeros_like(flagged)
        if len(slots := flagged.nonzero()[0]):
            could = columns["priority"][slots] > candidates.lowest_priority()
            could |= columns["is_promised"][slots] | columns["is_capped"][slots]
            if state.guarantees.is_counting and state.guarantees.resources:
                could |= self.order.claims(state, slots)
            flagged[slots] = could & ~columns["never_preempts"][slots]
        return flagged

    def _take_promise(self, state: FleetState, promise: Promise) -> None:
        """Its waiter gets an entry of its own."""
        entry, (_, id, waiter) = self.waiting.find(promise.waiter)
        was_tried = self.waiting.columns["waits_for"][entry.slot] != 0
        own = self._enqueue(state, waiter, Entry(entry.specs, (entry.group_key, id), entry.total))
        columns, slot = self.waiting.columns, own.slot
        columns["is_promised"][slot], columns["may_preempt"][slot] = True, False
        if not was_tried:  # after a restart, it must not take the room of a head that is not back
            columns["woken"][slot] = ASLEEP
            columns["waits_for"][slot] = NOT_TRIED
        self.promises.reserve(state, promise, job_of(state, waiter))
        self.order.stale.add(waiter.tenant)

    def _break_promise(self, state: FleetState, id: int) -> None:
        entry, _ = self.waiting.entry_of[id]
        self.promises.drop(state, id)
        self.order.stale.add(entry.spec.tenant)
        for column, value in (("is_promised", False), ("may_preempt", True), ("woken", AWAKE)):
            self.waiting.columns[column][entry.slot] = value
