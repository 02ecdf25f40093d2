"""A forecast of how much of a node's free room will never be used, given the recent requests.

Amounts are arrays of three rows, GPU, CPU and memory, with a column for each node or request.
`devices` has a row for each device index.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.model.quantities import DEVICE
from moorage.placement.arrays import Floats, Ints

GPU, CPU, MEMORY = range(3)

LEVELS = 32  # the most sizes of one resource that the table of misfits tells apart
GIVE_UP = 0.02  # a sliver that only this share of GPU requests fits has an even chance of use
MISFIT = 0.5  # the share of a node's room that is written off when no request fits there

Devices = NDArray[np.integer[Any]]


class Forecast:
    def __init__(self, requests: Floats, devices: Devices, cpu: Ints, memory: Ints) -> None:
        """Learn from `requests`, and from what is free on all the nodes."""
        self.free, largest = _room(devices, cpu, memory)
        demand, supply = requests.sum(axis=1), np.maximum(self.free.sum(axis=1), 1)

        # What runs out first is worst to waste, and what nobody asks for is worth nothing.
        self.pressure = demand / supply
        self.worth = ratio(self.pressure, self.pressure.max()) / supply  # of one unit

        # [r, s]: how much of r one unit of s keeps busy, among the requests that use r.
        self._feeds = ratio(demand[:, None], ((requests > 0)[:, None] * requests).sum(axis=2))
        self._feeds[[CPU, MEMORY], GPU] = 0  # these are of use without a GPU

        self._levels = [_levels(sizes) for sizes in requests]
        self._misfits = self._tabulate_misfits(requests, largest)
        self._slivers = _tabulate_slivers(requests[GPU].astype(np.int64))

    def appraise(self, devices: Devices, cpu: Ints, memory: Ints) -> tuple[Floats, Floats]:
        """For each node, the worth of the free room that will be wasted, and of all of it."""
        free, largest = _room(devices, cpu, memory)

        # Starved: more of one resource than the others can feed. Squaring forgives a slight
        # excess, which a few lean requests will absorb.
        feeds = self._feeds[:, :, None]
        fed = (feeds * free).min(axis=1, where=feeds > 0, initial=np.inf)
        wasted = np.maximum(free - fed, 0) ** 2 / np.maximum(free, 1)

        # Misfit: a node's room is useless to the requests that are too big for it.
        wasted += MISFIT * free * self._misfits[self._cells(largest, "right")]

        # Slivers: remainders of devices that no run of shares is likely to fill.
        wasted[GPU] += self._slivers[devices].sum(axis=0)

        worth = self.worth[:, None]
        return (wasted * worth).sum(axis=0), (free * worth).sum(axis=0)

    def best_device(self, devices: Devices, share: int | Ints) -> Ints:
        """For each node, the device where `share` adds least waste; the fullest among equals."""
        rise = self._slivers[np.maximum(devices - share, 0)] - self._slivers[devices]
        best: Ints = np.where(devices >= share, rise + 1e-9 * devices, np.inf).argmin(axis=0)
        return best

    def _tabulate_misfits(self, requests: Floats, largest: Floats) -> Floats:
        """By a node's level of each resource, the share of requests that are too big for it.

        A request weighs 1 / (nodes with room for it)^2, so that a rare large shape can keep whole
        the few nodes that suit it. One that has room nowhere weighs nothing.
        """
        nodes = np.zeros([len(sizes) + 1 for sizes in self._levels])
        shapes = np.zeros_like(nodes)
        np.add.at(nodes, self._cells(largest, "right"), 1)
        np.add.at(shapes[1:, 1:, 1:], self._cells(requests, "left"), 1)
        homes = np.flip(_at_or_below(np.flip(nodes)))
        fitting = _at_or_below(ratio(shapes, homes**2))
        return 1 - ratio(fitting, fitting.max())

    def _cells(self, amounts: Floats, side: Any) -> tuple[Ints, ...]:
        return tuple(
            sizes.searchsorted(row, side) for sizes, row in zip(self._levels, amounts, strict=True)
        )


def _room(devices: Devices, cpu: Ints, memory: Ints) -> tuple[Floats, Floats]:
    """For each node, what is free, and the largest request that fits."""
    free = np.maximum(np.array([devices.sum(axis=0), cpu, memory], np.float64), 0)
    largest = free.copy()
    whole = DEVICE * (devices == DEVICE).sum(axis=0)
    largest[GPU] = np.maximum(whole, devices.max(axis=0, initial=0))
    return free, largest


def _tabulate_slivers(gpu: Ints) -> Floats:
    """The final waste of a device with x free: it stays so, or it takes a share that fits."""
    waste = np.zeros(DEVICE + 1)  # a wholly free device is no sliver
    if gpu.any():
        counts = np.bincount(gpu[(gpu > 0) & (gpu < DEVICE)], minlength=DEVICE).astype(np.float64)
        stay = GIVE_UP * np.count_nonzero(gpu)
        outcomes = stay + counts.cumsum()
        for x in range(1, DEVICE):
            waste[x] = (stay * x + counts[x:0:-1] @ waste[:x]) / outcomes[x]
    # On a binary grid sums are exact, so nodes with the same devices in another order tie.
    return np.round(waste * 1_024) / 1_024


def _levels(sizes: Floats) -> Floats:
    """The distinct sizes, thinned evenly. The smallest and the largest always stay."""
    distinct = np.unique(sizes)
    kept = np.linspace(0, len(distinct) - 1, min(len(distinct), LEVELS))
    return distinct[kept.round().astype(np.int64)]


def _at_or_below(table: Floats) -> Floats:
    return table.cumsum(axis=0).cumsum(axis=1).cumsum(axis=2)


def ratio(a: Floats, b: Floats | float) -> Floats:
    """a / b, and 0 where b is 0."""
    return a / np.where(b > 0, b, np.inf)
