"""Tries waiting workloads again, but only after a change that could let them fit.

The queue and the drains both wait through this. An entry that fails goes to sleep until one of these:

    it lacked        and is woken when
    room             a node gains enough room that it did not have, or becomes available
    quota            its own tenant, or one under the same parent, frees enough or gets new settings
    a guarantee      work that is not preemptible ends, or the fleet grows
    a resource       a node with an extended resource is described, if no node had that resource
    its affinity     a workload that one of its rules picks comes or goes, or the domains change
    its claims       a workload with claims or a port ends, or there are new volumes or devices
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from moorage.fleet.kinds import Value
from moorage.fleet.state import Controller, FleetState, RecordedNode
from moorage.fleet.wait_list import Entry, Waiter, WaitList
from moorage.model.quantities import STANDARD
from moorage.model.records import Placement, spec_in
from moorage.model.tenant import WORKLOADS, Tenant, priority_cap, priority_of
from moorage.placement.affinity.index import is_leaving
from moorage.placement.affinity.labels import SelectorMap, scoped
from moorage.placement.arrays import Mask
from moorage.placement.filters.nodes import NodeQuota
from moorage.placement.filters.pipeline import Pipeline
from moorage.placement.node_account import NodeAccount

# The column `woken`. One that is woken FOR_ROOM can fit only on the nodes that have gained room.
ASLEEP, FOR_ROOM, AWAKE = range(3)
# The bits of the column `waits_for`.
ROOM, QUOTA, GUARANTEE, RESOURCE, NODE_QUOTA = 1, 2, 4, 8, 16
# Either may help: its share of a node's GPU is over its quota, or that quota is set aside for another.
ROOM_OR_QUOTA = ROOM | QUOTA
# The column `affinity`: whether it has affinity filters, and whether one of them is a spread.
NO_AFFINITY, AFFINITY, SPREAD = range(3)


class RetryController(Controller):
    """A subclass says what waits, with `add` and `remove`, and how it is placed, in `try_place`."""

    def __init__(self, state: FleetState) -> None:
        self.waiting = WaitList()
        self._engine, self._quotas, self._aged = state.engine, state.quotas, state.aged
        self._freed: dict[NodeAccount, Counter[str] | None] = {}  # not yet looked at
        self._gained: list[NodeAccount] = []  # those that entries were woken for, in this round
        # For each selector in an affinity filter, the entries that have it, counted by their `rules`.
        self._watched: SelectorMap[Counter[int]] = SelectorMap()

    def try_place(self, state: FleetState, entry: Entry) -> int:
        """Place its first waiter, which must also remove it, and return 0. Or else return what it lacks."""
        raise NotImplementedError

    def exempt_from_pruning(self) -> list[int]:
        """The ids of waiters that may fit where a smaller one has failed."""
        return []

    def add(self, state: FleetState, waiter: Waiter, like: Entry) -> Entry:
        entry = self.waiting.add(waiter, like)
        if len(entry.waiters) == 1:
            self._describe(entry)
            self.waiting.columns["woken"][entry.slot] = AWAKE
            state.woken.add(self)
        return entry

    def remove(self, id: int) -> None:
        if len((entry := self.waiting.entry_of[id][0]).waiters) == 1:
            self._unwatch(entry)
        self.waiting.remove(id)

    # Waking

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if not self.waiting.entries or new.node is None:
            return
        is_new, has_ended = old is None or old.node is None, new.state == "ended"
        if old is not None and not is_new and (old.state, old.cause) != (new.state, new.cause):
            account = self._engine.account_of(old)
            freed = Counter(account.charge(old))
            if not has_ended:
                freed -= Counter(account.charge(new))
            # Under `max_starting`, one that has started lets another start.
            if freed or has_ended or account.machine.max_starting is not None:
                freed[WORKLOADS] = 1
                self.room_freed(state, account, freed)
        if has_ended:
            self._wake_for_limits(state, new)
            if spec_in(new).takes_items or new.rank:
                self._wake_for_claims(state)
        if self._watched.entries and (
            is_new or has_ended or (old and is_leaving(old)) != is_leaving(new)
        ):
            spec = spec_in(new)
            avoided = (
                self._watched.entries.get(scoped(spec.tenant, t.selector))
                for t in spec.anti_affinity
            )
            if rules := set().union(*self._watched.picking(spec), *filter(None, avoided)):
                concerned = np.isin(self.waiting.columns["rules"], list(rules))
                self.wake(state, self._having_room(concerned & self._waiting_for(ROOM)))

    def items_freed(self, state: FleetState) -> None:
        if self.waiting.entries:
            self.waiting.columns["infeasible"][self.waiting.columns["has_claims"]] = False
            self._wake_for_claims(state)

    def _wake_for_claims(self, state: FleetState) -> None:
        lacking = self.waiting.columns["has_claims"] & self._waiting_for(ROOM)
        self.wake(state, self._having_room(lacking))

    def _wake_for_limits(self, state: FleetState, ended: Placement) -> None:
        tenant, waiting, guarantees = ended.tenant, self.waiting, state.guarantees
        if tenant is not None and (self._quotas.left(tenant) or self._quotas.has_node_quotas):
            *below, top = state.tree.chain(tenant)
            if below or state.tree.has_parents:
                family = [t for t in state.tree.tenants if state.tree.chain(t)[-1] == top]
                own = waiting.of_tenants([*family, tenant])
            else:
                own = self._within_quota(tenant)
            self.wake(state, self._waiting_for(QUOTA | NODE_QUOTA) & own)
        if not guarantees.is_counting or spec_in(ended).life.preemptible:
            return
        if (blocked := self._waiting_for(GUARANTEE)).any():
            capacity = guarantees.capacity()
            has_spare = any(capacity.get(r, 0) > n for r, n in guarantees.committed().items())
            # With nothing to spare, only a guarantee that this one was using has more room.
            is_own = waiting.of_tenants([tenant]) | state.tree.has_parents
            self.wake(state, blocked & (is_own | has_spare))

    def node_changed(
        self, state: FleetState, account: NodeAccount, old: RecordedNode | None
    ) -> None:
        is_gone = account.name not in self._engine.accounts
        is_described = old is None or (old.machine, old.planned, old.gpu_holds) != (
            account.machine,
            account.planned,
            account.gpu_holds,
        )
        if is_gone:
            self._freed.pop(account, None)
        if not self.waiting.entries:
            return
        is_available = account.is_available
        was_available = old is not None and old.status == "ready" and not old.holds
        if not (is_gone or is_described or is_available != was_available):
            return
        columns = self.waiting.columns
        columns["infeasible"][:] = False
        if is_available and not is_gone:
            self.room_freed(state, account, None)
        # Any node can be a domain of a spread, and one with new labels takes its workloads to another.
        woken = columns["affinity"] >= (AFFINITY if is_described and account.placements else SPREAD)
        woken = self._having_room(woken & self._waiting_for(ROOM))
        woken |= columns["waits_for"] == ROOM_OR_QUOTA
        woken |= self._waiting_for(GUARANTEE | NODE_QUOTA)
        if is_described and account.machine.capacity.keys() - STANDARD:
            woken |= self._waiting_for(RESOURCE)
        self.wake(state, woken)

    def value_changed(self, state: FleetState, value: Value) -> None:
        if isinstance(value, Tenant) and self.waiting.entries:
            own = self.waiting.of_tenants([value.name])
            for entry in self.waiting.selected(own):
                self._describe(entry)
            self.waiting.columns["infeasible"][:] = False
            shared = GUARANTEE | (QUOTA | NODE_QUOTA if state.tree.has_parents else 0)
            self.wake(state, own | self._waiting_for(shared))

    def room_freed(
        self, state: FleetState, account: NodeAccount, amounts: Mapping[str, int] | None
    ) -> None:
        if self.waiting.entries and account.is_available:
            before = self._freed.get(account, Counter())
            self._freed[account] = (
                None if before is None or amounts is None else before + Counter(amounts)
            )
            state.woken.add(self)

    def wake(self, state: FleetState, entries: Mask) -> None:
        if entries.any():
            self.waiting.columns["woken"][entries] = AWAKE
            state.woken.add(self)

    def _having_room(self, entries: Mask) -> Mask:
        """Less those that are too large for every node, which no rule's change can help."""
        room = self._engine.columns.room
        if not entries.any():
            return entries
        return entries & self.waiting.at_most(
            {r: int(room[r].max()) for r in self.waiting.asked_for(room)}
        )

    def _waiting_for(self, what: int) -> Mask:
        mask: Mask = self.waiting.columns["waits_for"] & what != 0
        return mask

    def _within_quota(self, tenant: str | None) -> Mask:
        left = self._quotas.left(tenant)
        return self.waiting.of_tenants([tenant]) & self.waiting.at_most(left, in_total=True)

    # Trying

    def reconcile(self, state: FleetState) -> None:
        """Try each entry that is woken, oldest first. A placement may wake others, which then join in."""
        while self.waiting.entries:
            self.take_freed(state)
            slots = self.waiting.columns["woken"].nonzero()[0]
            if not len(slots):
                break
            since, ids = (self.waiting.columns[column][slots] for column in ("since", "id"))
            entry = self.waiting.at(int(slots[np.lexsort((ids, since))[0]]))
            assert entry is not None
            self.attempt(state, entry)
        self.finish(state)

    def take_freed(self, state: FleetState) -> None:
        if self._freed:
            self._gained += self._wake_for_room()

    def attempt(self, state: FleetState, entry: Entry) -> bool:
        """Place the first waiter of an entry that is woken, or else put the entry to sleep."""
        waiting, woken = self.waiting, self.waiting.columns["woken"]
        if woken[entry.slot] == FOR_ROOM and not self._may_use(entry, self._gained):
            woken[(woken == FOR_ROOM) & waiting.alike(entry, "node_filters")] = ASLEEP
            return False
        if lacks := self.try_place(state, entry):
            self._put_to_sleep(entry, lacks)
        elif self._gained and waiting.entries:
            woken[(woken == FOR_ROOM) & ~waiting.at_most(self._most_room(self._gained))] = ASLEEP
        return not lacks

    def finish(self, state: FleetState) -> None:
        """Its own placements have woken it, and it has seen to those."""
        if not self.waiting.columns["woken"].any():
            self._gained = []
        if not self.waiting.entries:
            self._freed.clear()
        if not (self._freed or self.waiting.columns["woken"].any()):
            state.woken.discard(self)

    def _wake_for_room(self) -> list[NodeAccount]:
        """Wake the entries that may fit one of the nodes with more room, and were too large before."""
        freed, self._freed = self._freed, {}
        accounts, waiting = list(freed), self.waiting
        fitting = self._waiting_for(ROOM) & waiting.at_most(self._most_room(accounts))
        if fitting.any():
            if (before := self._least_room_before(freed)) is not None:
                fitting &= ~waiting.at_most(before) | waiting.columns["is_gang"]
            np.maximum(waiting.columns["woken"], fitting, out=waiting.columns["woken"])
        return accounts

    def _most_room(self, accounts: list[NodeAccount]) -> dict[str, int]:
        room, rows = self._engine.columns.room, [account.row for account in accounts]
        return {r: max(room[r][rows].tolist()) for r in self.waiting.asked_for(room)}

    def _least_room_before(
        self, freed: Mapping[NodeAccount, Counter[str] | None]
    ) -> dict[str, int] | None:
        """None if their earlier room is unknown, or a cap or a reservation may have kept entries out."""
        columns, least = self._engine.columns, dict[str, int]()
        for account, amounts in freed.items():
            if (
                amounts is None
                or any(left[account.row] <= amounts[WORKLOADS] for left in columns.caps.values())
                or any(account in reserved.specs for reserved in self._engine.reservations)
            ):
                return None
            for resource in self.waiting.asked_for(columns.room):
                had = columns.room[resource].item(account.row) - amounts[resource]
                if resource in ("gpu", "gpu_memory") and amounts["gpu"]:
                    had = 0  # a share that is freed can make a whole device
                least[resource] = min(least.get(resource, had), had)
        return least

    def _may_use(self, entry: Entry, accounts: list[NodeAccount]) -> bool:
        return bool(self._engine.passing(entry.filters.node)[[a.row for a in accounts]].any())

    def _put_to_sleep(self, entry: Entry, lacks: int) -> None:
        """With it go the woken entries that would fail as it just has."""
        waiting, columns = self.waiting, self.waiting.columns
        self._describe(entry)
        if lacks == QUOTA:
            failing = waiting.alike(entry, "tenant") & ~self._within_quota(entry.spec.tenant)
        elif lacks == ROOM and not entry.needs.keys() <= self._engine.columns.room.keys():
            lacks, failing = RESOURCE, np.zeros(len(columns["woken"]), np.bool_)
        else:
            failing = waiting.at_least(entry)
            if lacks != ROOM:  # a limit of its tenant, which a preemptible one may be free of
                failing &= waiting.alike(entry, "tenant") & (not entry.spec.gpu_memory)
                if aged := self._aged.get(entry.spec.tenant):
                    failing &= columns["id"] > aged.id
            elif any(isinstance(filter, NodeQuota) for filter in entry.filters.node):
                lacks |= NODE_QUOTA
            if any(
                reserved.conflicting_terms(entry.spec) for reserved in self._engine.reservations
            ):
                failing[:] = False  # it may be for its labels, which the others need not have
            for id in self.exempt_from_pruning():
                failing[waiting.entry_of[id][0].slot] = False
        failing[entry.slot] = True
        failing &= columns["woken"] != ASLEEP
        if columns["infeasible"].any():  # which was judged by what it lacked then
            columns["infeasible"][failing & (columns["waits_for"] != lacks)] = False
        columns["woken"][failing], columns["waits_for"][failing] = ASLEEP, lacks

    def _describe(self, entry: Entry) -> None:
        """Note its filters as they are now. A gang of mixed members may use any node that one may."""
        self._unwatch(entry)
        columns, spec, slot = self.waiting.columns, entry.spec, entry.slot
        filters = self._engine.filters(spec)
        for other in (self._engine.filters(other) for other, _ in entry.specs[1:]):
            node = filters.node if other.node == filters.node else ()
            affinity = tuple(dict.fromkeys(filters.affinity + other.affinity))
            filters = Pipeline(node, affinity, claims=filters.claims or other.claims)
        shape = entry.specs if len(entry.specs) > 1 else (entry.specs[0][1], spec.life.preemptible)
        entry.filters, rules = (
            filters,
            hash((filters.node, filters.affinity, filters.claims, entry.group_key, shape)),
        )
        for selector in {rule.term.selector for rule in filters.affinity}:
            if scoped(spec.tenant, selector) not in self._watched.entries:
                self._watched.put(spec.tenant, selector, Counter())
            self._watched.entries[scoped(spec.tenant, selector)][rules] += 1
        levels = (SPREAD if rule.counts_domains else AFFINITY for rule in filters.affinity)
        columns["affinity"][slot] = max(levels, default=NO_AFFINITY)
        columns["node_filters"][slot], columns["rules"][slot] = hash(filters.node), rules
        tenants = self._engine.tenants
        columns["priority"][slot] = priority_of(spec.tenant, spec.life.priority, tenants)
        columns["is_capped"][slot] = priority_cap(spec.tenant, tenants) is not None

    def _unwatch(self, entry: Entry) -> None:
        tenant, rules = entry.spec.tenant, self.waiting.columns["rules"].item(entry.slot)
        for selector in {rule.term.selector for rule in entry.filters.affinity}:
            counts = self._watched.entries[scoped(tenant, selector)]
            counts[rules] -= 1
            if not counts[rules]:
                del counts[rules]
            if not counts:
                self._watched.remove(tenant, selector)
