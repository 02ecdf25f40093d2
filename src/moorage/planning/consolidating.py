"""Empties as many nodes as it can, in few moves.

1. Empty nodes in turn, the small first or those with fewest workloads, onto those that will be kept.
2. Try the rest again, now also moving others aside to make room.
3. Bring an empty node into use, where that empties two.
4. With the extra `solver`, repack the best result of those: see `solver/`.

A node is emptied wholly or not at all, so the search can stop at any moment with a valid plan.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import numpy as np
from msgspec import structs

from moorage.fleet.copying import copy_of
from moorage.fleet.fleet import Fleet
from moorage.model.errors import Conflict
from moorage.model.records import spec_in
from moorage.placement.arrays import Mask
from moorage.placement.node_account import NodeAccount
from moorage.planning import arranging, bounds, clearing, plans
from moorage.planning.draft import STRATEGIES, Draft, IsLate, steps, untracked_note
from moorage.planning.plans import Plan, Step

MOVED_SHARE = 0.45  # every move is a restart, so by default most workloads stay where they are
FEW_MOVES = 100
NO_SOLVER = "a better plan and bound may need the extra 'solver'; pip install '.[solver]'"
SMALLER_TRIED = 12  # nodes, for each that is brought in


def plan(fleet: Fleet, is_late: IsLate, max_moves: int | None = None) -> Plan:
    if max_moves is None:
        max_moves = max(int(MOVED_SHARE * len(fleet.placements())), FEW_MOVES)
    found: list[tuple[Plan, Search]] = []
    for strategy, by_count in product(STRATEGIES, (False, True)):
        search = Search(Draft(copy_of(fleet, strategy), is_late), max_moves, by_count=by_count)
        search.run()
        found.append((search.as_plan(_without_detours(fleet, steps(search.draft.moves))), search))
        if is_late() or (by_count and any(p.result == p.lower_bound for p, _ in found)):
            break
    best, search = min(found, key=lambda pair: (pair[0].result, len(pair[0].steps)))
    if best.result > best.lower_bound and not is_late():
        best = _with_solver(fleet, search, best, max_moves)
    is_open = best.result > best.lower_bound
    return structs.replace(best, timed_out=is_open and is_late(), capped=is_open and best.capped)


def _with_solver(fleet: Fleet, search: "Search", best: Plan, max_moves: int) -> Plan:
    try:
        from moorage.planning.solver.neighbourhoods import Improver
    except ImportError:
        return structs.replace(best, note="; ".join(filter(None, (best.note, NO_SOLVER))))
    draft, improver = search.draft, Improver(search.draft, best.lower_bound, max_moves)
    improved_at = [len(draft.moves) for _ in improver.improvements()]
    for count in reversed(improved_at):
        draft.undo(count)
        if len(moves := _fewest_steps(fleet, draft)) <= max_moves:
            best = search.as_plan(moves)
            break
    reason = "" if best.result == improver.bound > best.lower_bound else best.reason
    return structs.replace(best, lower_bound=improver.bound, reason=reason)


def _fewest_steps(fleet: Fleet, draft: Draft) -> tuple[Step, ...]:
    """To where the draft has come, by going there afresh if that is shorter."""
    direct = Draft(copy_of(fleet, "tight"), draft.is_late)
    homes = {new.id: direct.engine.accounts[new.node or ""] for _, new in draft.moves}
    is_shorter = arranging.arrange(direct, homes) and len(direct.moves) < len(draft.moves)
    return steps((direct if is_shorter else draft).moves)


class Search:
    def __init__(self, draft: Draft, max_moves: int, *, by_count: bool) -> None:
        """Small nodes first leaves the fewest in use. `by_count` of workloads takes the fewest moves."""
        self._by_count = by_count
        self.draft, columns = draft, draft.columns
        self._most, self._is_capped = max_moves, False
        self._sizes = draft.node_sizes()
        self._at_first = [account for account in columns.accounts if account.placements]
        self._in_use: Mask = np.zeros(columns.width, np.bool_)
        self._in_use[[account.row for account in self._at_first]] = True
        self._available = columns.available()
        self._fixed = dict.fromkeys(
            account
            for account in self._at_first
            if account.status != "ready" or len(draft.movable(account)) < len(account.placements)
        )
        others = (a for a in columns.accounts if a.placements or self._available[a.row])
        self._bound = bounds.nodes_in_use(
            columns, self._fixed, [account for account in others if account not in self._fixed]
        )

    def run(self) -> None:
        kept = self._likely_kept()
        for account in self._in_turn():
            self._empty(account, kept)
        for account in self._in_turn(by_load=True):
            self._empty(account, self._in_use, forcing=True)
        self._bring_in_larger()

    def _in_turn(self, *, by_load: bool = False) -> Iterator[NodeAccount]:
        def cost(account: NodeAccount) -> tuple[bool, float, int, float]:
            load = sum(
                self.draft.size(placement.request) for placement in account.placements.values()
            )
            size, count = load if by_load else self._sizes[account.row], len(account.placements)
            return not account.holds, count if self._by_count else size, count, load

        accounts = (
            self.draft.columns.accounts[row] for row in np.flatnonzero(self._in_use).tolist()
        )
        for account in sorted(
            (account for account in accounts if account not in self._fixed), key=cost
        ):
            if self._is_over():
                return
            yield account

    def _is_over(self) -> bool:
        return self._in_use.sum() <= self._bound or self.draft.is_late()

    def _likely_kept(self) -> Mask:
        """The last in turn that could hold everything. What moves onto these need not move again."""
        columns, kept = self.draft.columns, self._in_use.copy()
        spare = {r: sum(free[kept].tolist()) for r, free in columns.free.items()}
        for account in self._in_turn():
            room = {r: n for r, n in account.allocatable.items() if columns.is_hard(r)}
            if all(spare[resource] >= amount for resource, amount in room.items()):
                kept[account.row] = False
                spare |= {resource: spare[resource] - amount for resource, amount in room.items()}
        return kept

    def _empty(self, account: NodeAccount, preferred: Mask, *, forcing: bool = False) -> bool:
        draft, before = self.draft, len(self.draft.moves)
        if before + len(account.placements) > self._most:
            self._is_capped = True
            return False
        self._in_use[account.row] = False
        # One with an affinity goes last, since what it is drawn to may have to go first.
        for placement in sorted(draft.movable(account), key=lambda p: bool(spec_in(p).affinity)):
            target = draft.target(placement, preferred & self._in_use)
            if target is None and preferred is not self._in_use:
                target = draft.target(placement, self._in_use)
            if target is None and forcing:
                target = clearing.forced_target(draft, placement, self._in_use)
            if target is None or len(draft.moves) >= self._most or draft.is_late():
                draft.undo(before)
                self._in_use[account.row] = True
                return False
            draft.move(placement, target)
        return True

    def _bring_in_larger(self) -> None:
        """One that does not pay is not tried again, nor is any of its size."""
        draft, hopeless = self.draft, set()
        spare = np.flatnonzero(self._available & ~self._in_use)
        for row in spare[np.argsort(-self._sizes[spare], kind="stable")].tolist():
            if self._sizes[row] in hopeless or self._is_over():
                continue
            before, in_use = len(draft.moves), self._in_use.copy()
            smaller = [
                a for a in self._in_turn(by_load=True) if self._sizes[a.row] < self._sizes[row]
            ]
            self._in_use[row] = True
            if sum(self._empty(account, self._in_use) for account in smaller[:SMALLER_TRIED]) < 2:
                draft.undo(before)
                self._in_use = in_use
                hopeless.add(self._sizes[row])

    def as_plan(self, moves: tuple[Step, ...]) -> Plan:
        in_use = sum(bool(account.placements) for account in self.draft.columns.accounts)
        timed_out = in_use > self._bound and self.draft.is_late()
        reason = ""
        if self._at_first and len(self._fixed) == len(self._at_first):
            reason = "every node in use is not ready, or has a workload that cannot be moved"
        elif not moves and self._is_capped:
            reason = "no node can be emptied in so few moves"
        elif not moves and in_use > self._bound:
            reason = (
                "the search ran out of time"
                if timed_out
                else "no node was found whose workloads all fit elsewhere"
            )
        return Plan(
            goal="consolidate",
            met=True,
            note=untracked_note(account for account in self._at_first if not account.placements),
            reason=reason,
            measure="nodes in use",
            before=len(self._at_first),
            result=in_use,
            lower_bound=self._bound,
            timed_out=timed_out,
            capped=self._is_capped and in_use > self._bound,
            steps=moves,
            emptied=tuple(account.name for account in self._at_first if not account.placements),
        )


def _without_detours(fleet: Fleet, moves: tuple[Step, ...]) -> tuple[Step, ...]:
    """A workload that moves twice goes straight to its last node, if the plan is then still valid."""
    first = {(step.tenant, step.workload): step.source for step in reversed(moves)}
    if len(first) == len(moves):
        return moves
    last = {(step.tenant, step.workload): index for index, step in enumerate(moves)}
    direct = [
        structs.replace(step, source=first[step.tenant, step.workload])
        for index, step in enumerate(moves)
        if last[step.tenant, step.workload] == index
    ]
    with suppress(Conflict):
        plans.take(copy_of(fleet), direct)
        return tuple(direct)
    return moves
