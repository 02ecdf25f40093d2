"""How many more of a shape fit, and how much free room no request can use."""

from collections.abc import Mapping

import numpy as np

from moorage.model.quantities import DEVICE
from moorage.model.workload import Shape
from moorage.placement import filters
from moorage.placement.arrays import ALL, Ints, Mask
from moorage.placement.columns import ENDLESS, Columns


def copies(columns: Columns, shape: Shape, fitting: Mask) -> int | None:
    """How many of `shape` the `fitting` nodes hold, one after another. None if there is no end."""
    rows = np.flatnonzero(fitting)
    each = _by_resources(columns, shape, rows, columns.free, columns.devices[rows].astype(np.int64))
    for cap in columns.caps.values():
        each = np.minimum(each, cap[rows])
    return None if (each == ENDLESS).any() else int(sum(each.tolist()))


def copies_when_empty(columns: Columns, shape: Shape, among: Mask, enough: int) -> int:
    """How many of `shape` the nodes would hold if they held nothing else, up to `enough`."""
    for resource, amount in filters.needs(shape).items():
        among = among & (columns.room_when_empty.get(resource, columns.zeros) >= amount)
    if enough == 1:
        return int(among.any())
    rows = np.flatnonzero(among)
    first_device = np.arange(columns.devices.shape[1]) * DEVICE
    devices = DEVICE * (first_device < columns.capacity["gpu"][rows, None])
    each = _by_resources(columns, shape, rows, columns.allocatable, devices)
    return min(int(np.minimum(each, enough).sum()), enough)


def _by_resources(
    columns: Columns, shape: Shape, rows: Ints, free: Mapping[str, Ints], devices: Ints
) -> Ints:
    """For rows that have room for one, how many they have room for."""
    each = np.full(len(rows), ENDLESS)
    if not len(rows):
        return each
    for resource, amount in shape.request.items():
        if columns.room[resource] is columns.free[resource]:  # other modes admit without end
            each = np.minimum(each, free[resource][rows] // amount)
    if shape.gpu_memory or "gpu" in shape.request:
        gpu = columns.gpu_needed(shape, rows)
        shares = (devices // np.minimum(gpu, DEVICE)[:, None]).sum(axis=1)
        each = np.minimum(each, shares // np.maximum(gpu // DEVICE, 1))
        each = np.minimum(each, free["gpu"][rows] // gpu)
    return each


def unusable(columns: Columns, shape: Shape, resource: str) -> int:
    """The free amount of `resource` that `shape` cannot reach.

    That is all of it on a node where the shape has no room, and elsewhere the devices that are
    too full for it.
    """
    fitting = np.logical_and.reduce([mask for _, mask in filters.room(columns, shape, ALL)])
    free = np.maximum(columns.free.get(resource, columns.zeros), 0)
    lost = np.where(fitting, 0, free)
    if resource == "gpu":
        share = np.minimum(columns.gpu_needed(shape, ALL), DEVICE)
        slivers = (columns.devices * (columns.devices < share[:, None])).sum(axis=1)
        lost = np.where(fitting, np.minimum(slivers, free), free)
    return int(sum(lost.tolist()))
