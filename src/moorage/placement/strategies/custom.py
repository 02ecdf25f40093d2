"""Users' own strategies: a function that scores the candidates."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from moorage.model.errors import InvalidInput
from moorage.model.workload import Workload
from moorage.placement.arrays import Floats, Ints
from moorage.placement.columns import Columns
from moorage.placement.strategies.base import Strategy


class Candidates:
    """The nodes that a workload could go to, as read-only columns in the order that they joined.

    Amounts are millicores, bytes, thousandths of a GPU and counts, before this workload is added.
    """

    __slots__ = ("_columns", "_rows")

    def __init__(self, columns: Columns, rows: Ints) -> None:
        self._columns = columns
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def free(self, resource: str) -> Ints:
        return self._read(self._columns.free.get(resource, self._columns.zeros))

    def allocatable(self, resource: str) -> Ints:
        return self._read(self._columns.allocatable.get(resource, self._columns.zeros))

    def workloads(self) -> Ints:
        """How many reserved and running workloads each has."""
        return self._read(self._columns.active)

    def _read(self, column: Ints) -> Ints:
        copy = column[self._rows]
        copy.flags.writeable = False
        return copy


Scorer = Callable[[Candidates, Workload], ArrayLike]


class Custom(Strategy):
    """Calls the function anew for each placement, so it may compare the candidates as it likes."""

    picks_for_itself = True

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def pick(self, columns: Columns, rows: Ints, costs: Floats, workload: Workload) -> int:
        self.in_callback = True
        try:
            scores = np.asarray(self._scorer(Candidates(columns, rows), workload))
        finally:
            self.in_callback = False
        if scores.shape != rows.shape or scores.dtype.kind not in "biuf" or np.isnan(scores).any():
            raise InvalidInput(
                f"must return one number, not NaN, for each of the {len(rows)} candidates; "
                f"it gave {scores.dtype} values of shape {scores.shape}",
                ("strategy",),
            )
        return int(rows[scores.argmax()])
