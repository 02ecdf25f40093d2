"""How many more of a spec fit, and how much free room no request can use."""

from collections.abc import Mapping

import numpy as np

from moorage.model.quantities import DEVICE
from moorage.model.workload import WorkloadSpec
from moorage.placement.arrays import ALL, Ints, Mask
from moorage.placement.columns import ENDLESS, Columns
from moorage.placement.engine import Engine
from moorage.placement.filters.trace import could_pass
from moorage.placement.timeline import MOST_COPIES


def copies(engine: Engine, spec: WorkloadSpec) -> int | None:
    """How many of `spec` the fleet holds, one after another. None if there is no end."""
    by_row = _copies(engine, spec, engine.trace(spec).passing)
    for filter in engine.filters(spec).timed:
        filter.limit_copies(engine.columns, by_row)
    return None if (by_row == ENDLESS).any() else int(sum(by_row.tolist()))


def copies_by_row(engine: Engine, spec: WorkloadSpec, *, room_only: bool = False) -> Ints:
    """Up to `MOST_COPIES`. Affinity and spread are left out, since other members can change them."""
    filters = engine.filters(spec)
    passing = engine.passing(filters.node).copy()
    anti = tuple(rule for rule in filters.affinity if rule.reason == "anti_affinity")
    for filter in filters.room if room_only else anti + filters.room + filters.timed:
        passing &= filter.mask(engine)
    for claims in filters.claims:
        passing &= claims.could_pass(engine)
    by_row = np.minimum(_copies(engine, spec, passing), MOST_COPIES)
    for filter in () if room_only else filters.timed:
        filter.limit_copies(engine.columns, by_row)
    repels_itself = spec.life.port or any(
        term.selector.matches(spec.labels) for term in spec.anti_affinity if not term.topology
    )
    return np.minimum(by_row, 1) if repels_itself and not room_only else by_row


def copies_when_empty(engine: Engine, spec: WorkloadSpec, *, as_held: bool = False) -> Ints:
    """For each row, up to `MOST_COPIES`. With `as_held`, the GPUs that are held stay so."""
    columns, by_row = engine.columns, np.zeros(engine.columns.width, np.int64)
    rows = np.flatnonzero(could_pass(engine, engine.filters(spec)))
    by_row[rows] = _on_empty_rows(columns, spec, rows, MOST_COPIES, as_held)
    return by_row


def _copies(engine: Engine, spec: WorkloadSpec, passing: Mask) -> Ints:
    columns, rows = engine.columns, np.flatnonzero(passing)
    copies_on = _by_resources(
        columns, spec, rows, columns.free, columns.devices[rows].astype(np.int64)
    )
    for cap in columns.caps.values():
        copies_on = np.minimum(copies_on, cap[rows])
    by_row = np.zeros(columns.width, np.int64)
    by_row[rows] = copies_on
    return by_row


def could_ever_fit(
    columns: Columns, gang: Mapping[WorkloadSpec, int], feasible: Mapping[WorkloadSpec, Mask]
) -> bool:
    """False if the gang has no room even on empty nodes. These are bounds, so True is no promise.

    `gang` has the copies of each spec, and `feasible` the nodes that would take one when empty.
    """
    if any(_total_when_empty(columns, spec, feasible[spec], n) < n for spec, n in gang.items()):
        return False
    anywhere = np.logical_or.reduce(list(feasible.values()))
    if sum(gang.values()) > columns.most_at_once[anywhere].sum(dtype=np.float64):
        return False
    return all(
        sum(spec.request.get(resource, 0) * n for spec, n in gang.items())
        <= sum(np.maximum(allocatable[anywhere], 0).tolist())
        for resource, allocatable in columns.allocatable.items()
        if columns.is_hard(resource)
    )


def _total_when_empty(columns: Columns, spec: WorkloadSpec, feasible: Mask, enough: int) -> int:
    rows = np.flatnonzero(feasible)
    copies_on = _on_empty_rows(columns, spec, rows, enough)
    most = len(rows) if spec.life.port else int(copies_on.sum())
    for term in spec.anti_affinity:
        if term.selector.matches(spec.labels):  # one to a domain, and any number outside them
            domains = columns.labels[term.topology].codes[rows] if term.topology else rows + 1
            most = min(
                most, len(np.unique(domains[domains > 0])) + int(copies_on[domains == 0].sum())
            )
    return most


def _on_empty_rows(
    columns: Columns, spec: WorkloadSpec, rows: Ints, most: int, as_held: bool = False
) -> Ints:
    held = columns.held_gpu if as_held else columns.zeros
    first_device = np.arange(columns.devices.shape[1]) * DEVICE
    devices = DEVICE * (first_device < (columns.capacity["gpu"] - held)[rows, None])
    free = {**columns.allocatable, "gpu": columns.allocatable["gpu"] - held}
    copies_on = _by_resources(columns, spec, rows, free, devices)
    return copies_on.clip(max=np.minimum(columns.most_at_once[rows], most))


def _by_resources(
    columns: Columns, spec: WorkloadSpec, rows: Ints, free: Mapping[str, Ints], devices: Ints
) -> Ints:
    """For rows that have room for one, how many they have room for."""
    copies_on = np.full(len(rows), ENDLESS)
    if not len(rows):
        return copies_on
    for resource, amount in spec.request.items():
        if columns.room[resource] is columns.free[resource]:  # other modes admit without end
            copies_on = np.minimum(copies_on, free[resource][rows] // amount)
    if spec.gpu_memory or "gpu" in spec.request:
        gpu = columns.gpu_needed(spec, rows)
        shares = (devices // np.minimum(gpu, DEVICE)[:, None]).sum(axis=1)
        copies_on = np.minimum(copies_on, shares // np.maximum(gpu // DEVICE, 1))
        copies_on = np.minimum(copies_on, free["gpu"][rows] // gpu)
    return copies_on


def unusable(engine: Engine, spec: WorkloadSpec, resource: str) -> int:
    """The free amount of `resource` that `spec` cannot reach.

    That is all of it on a node where the spec has no room, and elsewhere the devices that are
    too full for it.
    """
    columns = engine.columns
    fitting = np.logical_and.reduce([filter.mask(engine) for filter in engine.filters(spec).room])
    free = np.maximum(columns.free.get(resource, columns.zeros), 0)
    lost = np.where(fitting, 0, free)
    if resource == "gpu":
        share = np.minimum(columns.gpu_needed(spec, ALL), DEVICE)
        too_small = (columns.devices * (columns.devices < share[:, None])).sum(axis=1)
        lost = np.where(fitting, np.minimum(too_small, free), free)
    return int(sum(lost.tolist()))
