"""Empties held nodes and GPUs: replaces movable workloads, and at a deadline asks the rest to stop."""

import math
from collections.abc import Collection, Iterator

from moorage.fleet.drain import holds, replacements
from moorage.fleet.retry import ROOM, RetryController
from moorage.fleet.state import FleetState, RecordedNode
from moorage.fleet.wait_list import Entry, Waiter
from moorage.fleet.workloads import lifecycle, moving
from moorage.model.records import Placement, spec_in
from moorage.placement.node_account import NodeAccount


class Drains(RetryController):
    """A workload with nowhere to go waits in the wait list. A held node is looked at only when its holds
    or workloads change, at its deadline, and while a replacement for it is under way."""

    def __init__(self, state: FleetState) -> None:
        super().__init__(state)
        self._due_now: dict[str, None] = {}
        self._due_at_tick: dict[str, None] = {}
        # Nodes whose workloads' `drain_at` may be out of date.
        self._to_tell: dict[NodeAccount, None] = {}
        self._deadlines: dict[str, float] = {}
        self._planned: dict[str, float] = {}  # when the first planned hold of each node begins
        self._next_deadline = math.inf  # the least of those two

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if not (state.held or state.gpus_held):
            return
        if new.node in state.held or new.node in state.gpus_held:
            self._due_at_tick[new.node or ""] = None
            if new.id in self.waiting.entry_of and not replacements.is_wanted(new):
                self.remove(new.id)
        super().placement_changed(state, old, new)

    def node_changed(
        self, state: FleetState, account: NodeAccount, old: RecordedNode | None
    ) -> None:
        name = account.name
        if account.planned and name in state.engine.accounts:
            self._planned[name] = min(hold.at or 0 for hold in account.planned)
            self._next_deadline = min(self._next_deadline, self._planned[name])
        else:
            self._planned.pop(name, None)
        is_held = name in state.held or name in state.gpus_held
        has_new_holds = old is None or (old.holds, old.gpu_holds) != (
            account.holds,
            account.gpu_holds,
        )
        if not is_held or (has_new_holds and (account.gpu_holds or (old and old.gpu_holds))):
            self._deadlines.pop(name, None)
            for id in self.waiting.entry_of.keys() & account.placements.keys():
                self.remove(id)  # one that is still held is added again
        if is_held and has_new_holds:
            self.look_again(state, account)
        if account.placements and old and (has_new_holds or old.planned != account.planned):
            self._to_tell[account] = None
            state.woken.add(self)
        super().node_changed(state, account, old)

    def look_again(self, state: FleetState, account: NodeAccount) -> None:
        """A drain that is repeated changes nothing, and yet need not wait for the next tick."""
        self._due_now[account.name] = None
        state.woken.add(self)

    def tick(self, state: FleetState) -> None:
        if (now := state.timing.clock()) >= self._next_deadline:
            for name in [name for name, at in self._planned.items() if at <= now]:
                holds.begin_planned(state, state.engine.accounts[name])
            self._due_now |= {name: None for name, at in self._deadlines.items() if at <= now}
            self._deadlines = {name: at for name, at in self._deadlines.items() if at > now}
            self._next_deadline = min(
                (*self._deadlines.values(), *self._planned.values()), default=math.inf
            )
        self._due_now |= self._due_at_tick
        self._due_at_tick = {}
        self.reconcile(state)

    def reconcile(self, state: FleetState) -> None:
        names = (name for name in self._due_now if name in state.held or name in state.gpus_held)
        accounts = [state.engine.accounts[name] for name in names]
        self._due_now, to_tell, self._to_tell = {}, self._to_tell, {}
        for account in to_tell:
            _tell_of_deadlines(state, account)
        for account in accounts:
            for placement in filter(account.is_held, account.oldest_first()):
                self._follow_up(state, account, placement)
        super().reconcile(state)
        for account in accounts:
            self._enforce_deadlines(state, account)

    def _enforce_deadlines(self, state: FleetState, account: NodeAccount) -> None:
        now = state.timing.clock()
        for placement in filter(account.is_held, account.oldest_first()):
            if any(at <= now for at in _deadlines(account, placement.gpus)):
                lifecycle.ask_to_stop(state, placement, "deadline")
        to_come = (at for at in _deadlines(account, account.held_gpus) if at > now)
        self._deadlines[account.name] = min(to_come, default=math.inf)
        self._next_deadline = min(self._next_deadline, self._deadlines[account.name])

    def try_place(self, state: FleetState, entry: Entry) -> int:
        original = state.placements[entry.first.tenant, entry.first.workload]
        new = replacements.find(state, original)
        if new is None:
            return ROOM
        moving.book_replacement(state, original, new)
        return 0

    def _follow_up(self, state: FleetState, account: NodeAccount, placement: Placement) -> None:
        original = lifecycle.original_of(state, placement)
        pending = lifecycle.pending_replacement(state, placement)
        if original and original.state != "stopping" and placement.state == "reserved":
            lifecycle.ask_to_stop(state, placement, "cancelled")  # its original gets another
        elif pending and pending.was == "reserved":  # lost before it ran
            lifecycle.ask_to_stop(state, pending, "cancelled")
        elif lifecycle.is_replaced(state, placement):
            lifecycle.hand_over(state, placement)
        placement = account.placements[placement.id]
        if replacements.is_waiting_to_retry(state, placement):
            self._due_at_tick[account.name] = None
        elif replacements.is_wanted(placement) and placement.id not in self.waiting.entry_of:
            spec = spec_in(placement)
            group_key = account.name if spec.terms else None  # its own rules count it on its node
            if not account.holds:  # it may stay on its node, which others like it may not
                group_key = f"{account.name}/{placement.id}"
            since = (state.held if account.holds else state.gpus_held)[account.name]
            waiter = Waiter(since, placement.id, placement)
            self.add(state, waiter, Entry(((spec, 1),), group_key, {}))
        elif placement.replaced_by and placement.state != "stopping":
            self._due_at_tick[account.name] = None


def _tell_of_deadlines(state: FleetState, account: NodeAccount) -> None:
    planned = [hold.deadline for hold in account.planned if hold.deadline is not None]
    for placement in account.oldest_first():
        at = min([*_deadlines(account, placement.gpus), *planned], default=None)
        if at != placement.drain_at and placement.state != "stopping":
            lifecycle.change(state, placement, "drain_notice", drain_at=at)


def _deadlines(account: NodeAccount, gpus: Collection[int]) -> Iterator[float]:
    """Of the holds on the node, and on those devices."""
    yield from (hold.deadline for hold in account.holds if hold.deadline is not None)
    yield from (h.deadline for h in account.gpu_holds if h.gpu in gpus and h.deadline is not None)
