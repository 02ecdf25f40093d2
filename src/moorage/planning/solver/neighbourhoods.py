"""Repacks the movable workloads of some nodes at a time, so that they need fewer of those nodes.

The solver knows only amounts, and which nodes a workload may use. So each of its answers is then tried as
moves through the fleet's own filters, and is dropped if they refuse it, as for an affinity or a GPU.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from moorage.model.records import Placement, spec_in
from moorage.model.workload import WorkloadSpec
from moorage.placement.filters.trace import could_pass_if_emptied
from moorage.placement.node_account import NodeAccount
from moorage.planning import arranging
from moorage.planning.draft import Draft
from moorage.planning.solver.packing import Bin, Packing, Solver

MOST_SPECS, MOST_KINDS = 400, 40  # in a fleet that is bounded as a whole
MOST_WORKLOADS = 160  # in a fleet that is repacked as a whole
NEIGHBOURHOOD = 48  # workloads
MOST_FAILURES = 200  # neighbourhoods in a row, or as many as there are nodes in use


class Neighbourhood:
    """Workloads with one spec are one item, and nodes that are alike are one kind of bin."""

    def __init__(self, draft: Draft, accounts: Sequence[NodeAccount]) -> None:
        engine, resources = draft.engine, list(draft.columns.free)
        self._draft = draft
        self._movable = {
            own: draft.movable(own) if own.status == "ready" else [] for own in accounts
        }
        specs = Counter(spec_in(p) for there in self._movable.values() for p in there)
        self._item: dict[WorkloadSpec, int] = {spec: item for item, spec in enumerate(specs)}
        usable = np.zeros((len(specs), draft.columns.width), np.bool_)
        for spec, item in self._item.items():
            filters = engine.filters(spec)
            usable[item] = could_pass_if_emptied(engine, filters.node) & draft.columns.available()
        kinds: dict[tuple[tuple[int, ...], bool, bytes], list[NodeAccount]] = defaultdict(list)
        for account, there in self._movable.items():
            room = Counter({r: max(account.free.get(r, 0), 0) for r in resources})
            for placement in there:
                room.update(account.charge(placement))
            allowed = usable[:, account.row].copy()
            allowed[[self._item[spec_in(placement)] for placement in there]] = True
            can_empty = len(there) == len(account.placements)
            kinds[tuple(room[r] for r in resources), can_empty, allowed.tobytes()].append(account)
        self._nodes = list(kinds.values())
        self.fixed = sum(len(nodes) for (_, can_empty, _), nodes in kinds.items() if not can_empty)
        self.packing = Packing(
            np.array([[spec.request.get(r, 0) for r in resources] for spec in specs], float),
            np.array([*specs.values()]),
            np.array([room for room, _, _ in kinds], float),
            np.array([len(nodes) for nodes in self._nodes]),
            np.array([int(can_empty) for _, can_empty, _ in kinds]),
            np.array([np.frombuffer(allowed, np.bool_) for _, _, allowed in kinds]),
        )

    def present(self) -> list[Bin]:
        return [
            (kind, tuple(sorted(self._item[spec_in(p)] for p in self._movable[account])))
            for kind, nodes in enumerate(self._nodes)
            for account in nodes
            if self._movable[account]
        ]

    def homes(self, bins: list[Bin]) -> dict[int, NodeAccount]:
        """A node for each workload, by its id. As many as can be stay where they were at first."""
        left: dict[int, list[Placement]] = defaultdict(list)
        at_first: dict[str | None, Counter[int]] = defaultdict(Counter)
        for placement in (p for there in self._movable.values() for p in there):
            left[item := self._item[spec_in(placement)]].append(placement)
            at_first[self._draft.first_node(placement)][item] += 1
        pairs = sorted(
            (-(Counter(pattern) & at_first[node.name]).total(), not node.placements, index, at)
            for index, (kind, pattern) in enumerate(bins)
            for at, node in enumerate(self._nodes[kind])
        )
        node_of: dict[int, NodeAccount] = {}
        wanted: dict[NodeAccount, Counter[int]] = {}
        for _, _, index, at in pairs:
            kind, pattern = bins[index]
            if index not in node_of and (node := self._nodes[kind][at]) not in wanted:
                node_of[index], wanted[node] = node, Counter(pattern)
        homes: dict[int, NodeAccount] = {}
        for must_stay in (True, False):
            for node, items in wanted.items():
                for placement in (p for item in items for p in left[item] if p.id not in homes):
                    item = self._item[spec_in(placement)]
                    stays = self._draft.first_node(placement) == node.name
                    if items[item] and (stays or not must_stay):
                        homes[placement.id] = node
                        items[item] -= 1
        return homes


class Improver:
    """No plan leaves fewer nodes in use than `bound`."""

    def __init__(self, draft: Draft, bound: int, max_moves: int) -> None:
        self._draft, self.bound, self._max_moves = draft, bound, max_moves
        self._draw = np.random.default_rng(0)
        available = draft.columns.available()
        self._accounts = [a for a in draft.columns.accounts if a.placements or available[a.row]]

    def _in_use(self) -> list[NodeAccount]:
        return [account for account in self._accounts if account.placements]

    def improvements(self) -> Iterator[None]:
        """Yields whenever the draft has come to use fewer nodes."""
        draft, whole = self._draft, Neighbourhood(self._draft, self._accounts)
        specs, kinds = len(whole.packing.counts), len(whole.packing.supply)
        if not specs:
            return
        solver = None
        if specs <= MOST_SPECS and kinds <= MOST_KINDS:
            solver = Solver(whole.packing, whole.present(), draft.is_late)
            self.bound = max(self.bound, whole.fixed + solver.bound)
        if whole.packing.counts.sum() > MOST_WORKLOADS:
            solver = None
        failures, most_failures = 0, min(MOST_FAILURES, len(self._in_use()))
        for turn in count():
            before = len(self._in_use())
            if before <= self.bound or failures >= most_failures or draft.is_late():
                return
            if solver is not None and turn % 4 == 0:
                self._try(whole, solver, before - whole.fixed)
            else:
                self._try_some_nodes()
            failures = 0 if len(self._in_use()) < before else failures + 1
            if not failures:
                yield

    def _try_some_nodes(self) -> None:
        """One of the emptiest, and others at random."""
        draft, draw = self._draft, self._draw
        sizes, in_use = draft.node_sizes(), self._in_use()

        def fullness(account: NodeAccount) -> float:
            load = sum(draft.size(placement.request) for placement in account.placements.values())
            return load / (sizes[account.row] or 1) * draw.uniform(0.8, 1)

        chosen, workloads = [], 0
        for account in dict.fromkeys(
            [*sorted(in_use, key=fullness)[:3], *sorted(in_use, key=lambda _: draw.random())]
        ):
            if workloads < NEIGHBOURHOOD:
                chosen.append(account)
                workloads += max(len(draft.movable(account)), 1)
        part = Neighbourhood(draft, chosen)
        if len(part.packing.counts):
            solver, cost = (
                Solver(part.packing, part.present(), draft.is_late),
                len(chosen) - part.fixed,
            )
            if solver.bound < cost:
                self._try(part, solver, cost)

    def _try(self, part: Neighbourhood, solver: Solver, cost: int) -> None:
        bins = solver.dive(self._draw)
        if bins is not None and part.packing.cost(bins) < cost:
            draft, before = self._draft, len(self._draft.moves)
            if not arranging.arrange(draft, part.homes(bins)) or draft.moved() > self._max_moves:
                draft.undo(before)
