"""Makes room for one workload, by moving as few others off one node as can be found."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice

import numpy as np

from moorage.fleet.transaction import Transaction
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload, WorkloadSpec, spec_of
from moorage.placement.arrays import Mask
from moorage.placement.filters.trace import could_pass_if_emptied
from moorage.placement.node_account import NodeAccount
from moorage.planning import bounds
from moorage.planning.draft import Draft

MOST_SETS = 100  # of one size, on one node
NODES_TO_CLEAR = 12  # that are tried, for one workload that fits nowhere


def make_room(
    draft: Draft,
    workload: Workload,
    allowed: Mask,
    *,
    onto: Mask | None = None,
    nodes: int | None = None,
    most: int = 256,
) -> NodeAccount | None:
    """Moves at `most` so many workloads off one of the `allowed` nodes, and returns that node.

    They go `onto` those nodes, by default the allowed ones. With `nodes`, only that many are tried,
    those that lack least first.
    """
    spec, options, onto = spec_of(workload), [], allowed if onto is None else onto
    has_somewhere: dict[tuple[WorkloadSpec, int], bool] = {}
    for account in islice(feasible_nodes(draft, spec, allowed), nodes):
        if draft.is_late():
            return None
        movable = draft.movable(account)
        if bounds.moves_for(draft.columns, account, workload, movable) is None:
            continue
        for placement in movable:
            if (key := (spec_in(placement), account.row)) not in has_somewhere:
                has_somewhere[key] = draft.target(placement, onto) is not None
        movable = [p for p in movable if has_somewhere[spec_in(p), account.row]]
        if (least := bounds.moves_for(draft.columns, account, workload, movable)) is not None:
            options.append((least, account, movable))
    for count in range(1, most + 1):
        for least, account, movable in options:
            for leaving in _sets(movable, count) if least <= count <= len(movable) else ():
                if draft.is_late():
                    return None
                if _clears(draft, spec, account, leaving, onto):
                    return account
    return None


def make_room_by_chains(draft: Draft, workload: Workload) -> NodeAccount | None:
    """Where what must leave fits nowhere either, until others have moved aside for it."""
    spec, everywhere = spec_of(workload), draft.columns.present
    accounts = list(islice(feasible_nodes(draft, spec, everywhere), NODES_TO_CLEAR))
    for count in (1, 2, 3):
        for account in accounts:
            others = draft.columns.all_but([account])
            for leaving in _sets(draft.movable(account), count):
                if draft.is_late():
                    return None
                if _clears(draft, spec, account, leaving, others, forcing=True):
                    return account
    return None


def forced_target(draft: Draft, placement: Placement, allowed: Mask) -> NodeAccount | None:
    """For one that fits nowhere now. Up to two others may have moved aside, even if it is None."""
    make_room(draft, placement.request, allowed, nodes=NODES_TO_CLEAR, most=2)
    return draft.target(placement, allowed)


def could_take(draft: Draft, spec: WorkloadSpec) -> Mask:
    return could_pass_if_emptied(draft.engine, draft.engine.filters(spec))


def feasible_nodes(draft: Draft, spec: WorkloadSpec, allowed: Mask) -> Iterator[NodeAccount]:
    columns = draft.columns
    rows = np.flatnonzero(allowed & could_take(draft, spec))
    lack = np.zeros(len(rows))
    for resource, amount in spec.needs.items():
        lack += np.maximum(1 - columns.room.get(resource, columns.zeros)[rows] / amount, 0)
    return (columns.accounts[row] for row in rows[lack.argsort(kind="stable")].tolist())


def _sets(movable: list[Placement], count: int) -> Iterator[tuple[Placement, ...]]:
    """The largest first. For whole GPUs, also those on the devices that are easiest to clear."""
    yield from islice(combinations(movable, count), MOST_SETS)
    on_devices = [placement for placement in movable if placement.gpus]
    if len(on_devices) >= count and len(movable) > count + 1:
        sharers = [
            sum(other.gpus == placement.gpus for other in on_devices) for placement in on_devices
        ]
        ranked = sorted(zip(sharers, on_devices, strict=True), key=lambda e: (e[0], e[1].gpus))
        yield tuple(placement for _, placement in ranked[:count])


def _clears(
    draft: Draft,
    spec: WorkloadSpec,
    account: NodeAccount,
    leaving: Sequence[Placement],
    allowed: Mask,
    *,
    forcing: bool = False,
) -> bool:
    engine, kept = draft.engine, len(draft.moves)
    with Transaction(draft.state) as what_if:
        for placement in leaving:
            what_if.remove(placement)
        if not all(
            room.passes_row(draft.columns, account.row) for room in engine.filters(spec).room
        ):
            return False
    for placement in leaving:
        target = draft.target(placement, allowed)
        if target is None and forcing:
            target = forced_target(draft, placement, allowed)
        if target is None:
            break
        draft.move(placement, target)
    else:
        if engine.trace(spec).verdict(account.row) is None:
            return True
    draft.undo(kept)
    return False
