"""When, and on which nodes, a job will have room, if what runs now runs to its time limit."""

import math
from typing import NamedTuple

import numpy as np

from moorage.fleet.gangs.search import Job, shapes_of
from moorage.fleet.state import FleetState
from moorage.model.records import Placement
from moorage.model.workload import WorkloadSpec, spec_of
from moorage.placement.arrays import Floats, Mask
from moorage.placement.cache import Cache
from moorage.placement.filters.trace import could_pass_if_emptied
from moorage.placement.node_account import NodeAccount
from moorage.placement.row_caches import CostCache
from moorage.placement.timeline import MOST_COPIES, Timeline, expected_end, footprint

CACHE_BYTES = 16 * 2**20


class Start(NamedTuple):
    at: float
    specs: dict[NodeAccount, list[WorkloadSpec]]


class Forecast:
    def __init__(self) -> None:
        self._timeline: Timeline | None = None
        self._first_fits: Cache[CostCache] = Cache(CACHE_BYTES)

    def start(self, state: FleetState, job: Job, among: Mask | None = None) -> Start | None:
        """None if work with no time limit is in the way. Each shape of a gang gets nodes of its own."""
        columns = state.engine.columns
        among = columns.present if among is None else among
        while (start := self._earliest(state, job, among)) and columns.drain_planned:
            # A gang starts with its last member, which may be too late for a planned drain.
            duration = max(spec_of(member).life.duration for member in job.members)
            drained_first = columns.drain_begins < start.at + duration
            if not any(drained_first[account.row] for account in start.specs):
                break
            among = among & ~drained_first
        return start

    def _earliest(self, state: FleetState, job: Job, among: Mask) -> Start | None:
        engine, columns, now = state.engine, state.engine.columns, state.timing.clock()
        start, specs, domains = now, dict[NodeAccount, list[WorkloadSpec]](), None
        for spec, count in shapes_of(engine, job.members):
            first_fit = np.maximum(self._first_fit(state, spec), start)
            usable = among & usable_when_emptied(state, spec) & (first_fit < math.inf)
            if columns.drain_planned:
                usable &= first_fit + spec.life.duration <= columns.drain_begins
            if len(job.members) == 1 and job.within is None:
                row = int(np.where(usable, first_fit, np.inf).argmin())
                return (
                    Start(float(first_fit[row]), {columns.accounts[row]: [spec]})
                    if usable[row]
                    else None
                )
            if domains is None:
                domains = job.domains(columns)
            is_apart = any(term.selector.matches(spec.labels) for term in spec.anti_affinity)
            found = self._timeline_of(state).earliest(
                spec, count, usable & (domains > 0), domains, 1 if is_apart else MOST_COPIES
            )
            if found is None:
                return None
            start, rows = max(start, found[0]), found[1]
            among = among & (domains == domains[rows[0]])
            among[rows] = False
            for row in rows.tolist():
                specs.setdefault(columns.accounts[row], []).append(spec)
        return Start(start, specs)

    def first_fit_on(self, state: FleetState, job: Job, rows: list[int]) -> float:
        """When the first of `rows` has room for any one member."""
        specs = dict.fromkeys(map(spec_of, job.members))
        return min(float(self._first_fit(state, spec)[rows].min()) for spec in specs)

    def _first_fit(self, state: FleetState, spec: WorkloadSpec) -> Floats:
        timeline, key = self._timeline_of(state), tuple(footprint(spec).items())
        size = 8 * timeline.columns.width
        cache = self._first_fits.get(key) or self._first_fits.put(key, CostCache(), size)
        return cache.read(timeline.columns, lambda rows: timeline.first_fit(spec, rows))

    def _timeline_of(self, state: FleetState) -> Timeline:
        if self._timeline is None or self._timeline.columns is not state.engine.columns:
            self._timeline = Timeline(state.engine.columns, state.timing.overdue_before)
            self._first_fits.clear()
        return self._timeline


def usable_when_emptied(
    state: FleetState, spec: WorkloadSpec, *, rules_as_now: bool = True
) -> Mask:
    """Rules on other workloads are taken to stay as they are, or else only those that no end can cure."""
    engine, filters = state.engine, state.engine.filters(spec)
    usable = engine.passing(filters.node) & could_pass_if_emptied(
        engine, filters.room + filters.claims + filters.timed
    )
    for rule in filters.affinity:
        if rules_as_now or rule.reason != "anti_affinity":
            usable &= rule.mask(engine)
    return usable


def in_the_way(start: Start) -> list[Placement]:
    """What it waits for on those nodes, the last to end first."""
    ending = [
        (end, placement)
        for account in start.specs
        for placement in account.placements.values()
        if (end := expected_end(placement, -math.inf)) <= start.at
    ]
    return [placement for _, placement in sorted(ending, key=lambda pair: -pair[0])]
