"""The questions that a fleet answers without changing."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from moorage.fleet import placing
from moorage.fleet.state import FleetState
from moorage.model.errors import InvalidInput
from moorage.model.frozen import FrozenMap
from moorage.model.records import Explanation, Placement, Ranked
from moorage.model.workload import Workload, shape_of
from moorage.placement import counting, filters, refusals
from moorage.placement.engine import Engine
from moorage.placement.funnel import Funnel
from moorage.placement.strategies.simple import score

MOST_REHEARSED = 100_000


def peek(state: FleetState, workload: Workload) -> Placement:
    return placing.repeat_of(state, workload) or placing.decide(state.engine, workload, 0)


def explain(engine: Engine, workload: Workload) -> Explanation:
    funnel = Funnel(engine, shape_of(workload))
    book = engine.choose(workload)
    return Explanation(
        placement=None if book is None else engine.seat(book, workload, 0),
        refusal=refusals.refusal(workload.name, funnel) if book is None else None,
        checked=funnel.checked,
        reasons=FrozenMap(funnel.reasons()),
        verdicts=FrozenMap(funnel.verdicts()),
    )


def rank(engine: Engine, workload: Workload) -> list[Ranked]:
    columns, shape = engine.columns, shape_of(workload)
    fits = Funnel(engine, shape).survivors
    rows = np.flatnonzero(columns.ready & filters.visible_to(columns, shape.tenant))
    scores = score(columns, rows, shape)
    order = np.argsort(-scores, kind="stable")
    return [
        Ranked(columns.books[row].name, points, bool(fits[row]))
        for row, points in zip(rows[order].tolist(), scores[order].tolist(), strict=True)
    ]


def capacity(state: FleetState, workload: Workload, limit: int | None) -> int | None:
    engine, shape = state.engine, shape_of(workload)
    if not any(term.selector.matches(shape.labels) for term in shape.terms):
        count = counting.copies(engine.columns, shape, Funnel(engine, shape).survivors)
        return limit if count is None or (limit is not None and limit < count) else count
    count = _rehearse(state, workload, min(MOST_REHEARSED + 1, limit or MOST_REHEARSED + 1))
    if count > MOST_REHEARSED:
        raise InvalidInput(
            f"more than {MOST_REHEARSED:,} fit, and a workload whose rules concern its own copies "
            "is counted no further; give a limit"
        )
    return count


def _rehearse(state: FleetState, workload: Workload, most: int) -> int:
    """Each copy changes where the next may go, so book them one by one, then take them all back."""
    engine = state.engine
    booked: list[Placement] = []
    try:
        while len(booked) < most and (book := engine.choose(workload)):
            booked.append(engine.seat(book, workload, state.next_id() + len(booked)))
            engine.book(booked[-1])
        return len(booked)
    finally:
        for placement in reversed(booked):
            engine.unbook(placement)


def stranded(engine: Engine, workloads: Iterable[Workload], resource: str) -> int:
    """Filters 1 to 5 are left out: room that a selector keeps for others is not stranded."""
    shapes = (shape_of(workload) for workload in workloads)
    wanting = Counter(
        shape
        for shape in shapes
        if resource in shape.request or (resource == "gpu" and shape.gpu_memory)
    )
    lost = sum(
        n * counting.unusable(engine.columns, shape, resource) for shape, n in wanting.items()
    )
    return lost // max(wanting.total(), 1)
