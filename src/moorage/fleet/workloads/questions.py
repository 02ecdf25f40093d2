"""The questions that a fleet answers without changing."""

import heapq
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from moorage.fleet.state import FleetState
from moorage.fleet.tenants import quotas
from moorage.fleet.transaction import Transaction, best_placement
from moorage.fleet.workloads import placing
from moorage.model import fields
from moorage.model.errors import InvalidInput, Unplaceable
from moorage.model.records import Explanation, Placement, Ranked
from moorage.model.selectors import EVERYTHING, Selector
from moorage.model.workload import Workload, concerns_itself, spec_of
from moorage.placement import counting
from moorage.placement.engine import Engine
from moorage.placement.filters.nodes import visible_to
from moorage.placement.strategies.simple import score

MOST_TRIED = 100_000  # copies


def peek(state: FleetState, workload: Workload) -> Placement:
    placement = placing.repeat_of(state, workload) or best_placement(state, workload)
    if placement is None:
        raise Unplaceable(placing.refusal(state, workload))
    return placement


def explain(state: FleetState, workload: Workload) -> Explanation:
    trace, placement = state.engine.trace(spec_of(workload)), best_placement(state, workload)
    return Explanation(
        placement=placement,
        refusal=placing.refusal(state, workload) if placement is None else None,
        checked=trace.checked,
        reasons=trace.reasons(),
        verdicts=trace.verdicts(state.engine.passing((visible_to(workload.tenant),))),
    )


def rank(engine: Engine, workload: Workload) -> list[Ranked]:
    columns, spec = engine.columns, spec_of(workload)
    fits = engine.trace(spec).passing
    rows = np.flatnonzero(columns.ready & engine.passing((visible_to(spec.tenant),)))
    scores = score(columns, rows, spec)
    order = np.argsort(-scores, kind="stable")
    return [
        Ranked(columns.accounts[row].name, points, bool(fits[row]))
        for row, points in zip(rows[order].tolist(), scores[order].tolist(), strict=True)
    ]


def is_counted_one_by_one(state: FleetState, workload: Workload) -> bool:
    """Whether each copy changes where the next may go, or how much of a quota it takes."""
    is_bound = bool(state.guarantees.resources) and not spec_of(workload).life.preemptible
    is_limited = state.engine.reservations and state.quotas.left(workload.tenant)
    return bool(
        is_bound
        or is_limited
        or state.quotas.depends_on_node(workload)
        or concerns_itself(workload)
        or spec_of(workload).takes_items
    )


def capacity(state: FleetState, workload: Workload, limit: int | None) -> int | None:
    engine, spec = state.engine, spec_of(workload)
    left, needs = state.quotas.left(spec.tenant), quotas.usage_of(spec)
    bounds = [limit, *(left[resource] // needs[resource] for resource in left.keys() & needs)]
    if not is_counted_one_by_one(state, workload):
        bounds.append(counting.copies(engine, spec))
        return min((bound for bound in bounds if bound is not None), default=None)
    count, most = 0, min(MOST_TRIED + 1, limit or MOST_TRIED + 1)
    with Transaction(state) as what_if:
        while count < most and what_if.try_place(workload):
            count += 1
    if count > MOST_TRIED:
        raise InvalidInput(
            f"more than {MOST_TRIED:,} fit, and a workload whose rules concern its own copies "
            "is counted no further; give a limit"
        )
    return count


def stranded(engine: Engine, workloads: Iterable[Workload], resource: str) -> int:
    """Only room counts, and no other filter: room that a selector keeps for others is not stranded."""
    resource = fields.choice(resource, engine.columns.free, "resource")
    specs = (spec_of(workload) for workload in workloads)
    wanting = Counter(
        spec
        for spec in specs
        if resource in spec.request or (resource == "gpu" and spec.gpu_memory)
    )
    lost = sum(n * counting.unusable(engine, spec, resource) for spec, n in wanting.items())
    return lost // max(wanting.total(), 1)


def listed(state: FleetState, labels: Selector, with_ended: bool) -> Iterable[Placement]:
    """By id."""
    found: Iterable[Placement] = state.placements.values()
    if with_ended:
        by_id = attrgetter("id")
        found = heapq.merge(found, sorted(state.ended.values(), key=by_id), key=by_id)
    return found if labels == EVERYTHING else (p for p in found if labels.matches(p.request.labels))
