"""The cheapest node for a spec with no cached costs, found without costing most of the nodes.

Each row keeps a lower bound on its cost that is linear in the request. The exact costs of a sample
give a cost to beat, and only the rows whose bounds reach it are costed. The answer is a full scan's.
"""

import numpy as np

from moorage.model.workload import WorkloadSpec
from moorage.placement.arrays import ALL, Ints, Mask, Rows
from moorage.placement.columns import Columns
from moorage.placement.strategies.tight.costs import Costs

RESOURCES = ("gpu", "cpu", "memory")
BLOCKS = 64  # the sample has the row with the lowest bound from each of about this many blocks
MOST_STALE = 64  # changes; up to this many, it is quicker to cost their rows than to bound them
ROUNDING = 1e-6  # a bound is lowered by this share, to cover the errors of 32-bit floats
EXCLUDED = np.float32(1e30)  # above any cost. Adding it takes a quarter of the time of `np.where`


class Bounds:
    def __init__(self, columns: Columns, costs: Costs) -> None:
        self._columns, self._costs = columns, costs
        self._tangents = np.empty((len(RESOURCES) + 1, columns.width), np.float32)
        self._write(ALL)
        self._block = max(columns.width // BLOCKS, 1)
        self._starts = np.arange(columns.width // self._block) * self._block

    def cheapest(self, passing: Mask, spec: WorkloadSpec) -> int:
        """The first row with the lowest cost among those `passing`. `spec` has no `gpu_memory`."""
        unbounded = self._unbounded_rows(spec)
        request = np.array([*(spec.request.get(name, 0) for name in RESOURCES), 1], np.float32)
        bounds = np.einsum("i,ij->j", request, self._tangents)  # `@` may start threads
        bounds += ~passing * EXCLUDED

        blocks = bounds[: len(self._starts) * self._block].reshape(-1, self._block)
        rows = np.concatenate(
            [self._starts + blocks.argmin(axis=1), [passing.argmax()], *unbounded]
        )
        rows = rows[passing[rows]]
        costs = self._costs.of(rows, spec)

        bounds[rows] = EXCLUDED
        to_beat = float(costs.min()) - self._costs.least_fragment_cost(spec.request.get("gpu", 0))
        if len(rivals := (bounds <= to_beat).nonzero()[0]):
            rows = np.concatenate([rows, rivals])
            costs = np.concatenate([costs, self._costs.of(rivals, spec)])
        return int(rows[costs == costs.min()].min())

    def _unbounded_rows(self, spec: WorkloadSpec) -> list[Ints]:
        """The rows that changed since their bounds were written, and those that `spec` overbooks."""
        columns, log = self._columns, self._columns.changes
        if log.version - self._version > MOST_STALE:
            self._write(log.since(self._version))
        return [np.asarray(log.last(log.version - self._version))] + [
            np.flatnonzero(columns.free[name] < spec.request[name])
            for name in RESOURCES
            if name in spec.request and not columns.is_hard(name)
        ]

    def _write(self, rows: Rows) -> None:
        tangents = self._costs.tangents(rows)
        self._tangents[:, rows] = tangents - ROUNDING * np.abs(tangents)
        self._version: int = self._columns.changes.version
