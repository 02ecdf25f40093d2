"""Packs items into the fewest bins, by Gilmore and Gomory's column generation.

A linear program chooses how often to use each known pattern. Its duals say what each item is worth,
`patterns.py` finds patterns that are worth more than their bins cost, and so on until there are none.
Its optimum is a bound that is rarely a whole bin too low. A dive then fixes its most used patterns one
after another, and the last few bins are solved as an integer program.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import highspy
import numpy as np

from moorage.placement.arrays import Floats, Ints, Mask
from moorage.planning.solver import patterns
from moorage.planning.solver.patterns import Pattern

Bin = tuple[int, Pattern]  # its kind, and what it holds

WIDTHS = (150, 1_000, 6_000)  # of the search for patterns: each is tried when the last finds none
FIRST_ROUNDS, LATER_ROUNDS = 60, 4  # of adding patterns: before a dive, and at each of its steps
LAST_BINS = 6
MOST_NODES = 200  # of the integer program's search tree
UNPACKED = 10.0  # the cost of leaving an item out, which keeps the program feasible
ROUNDING = 1e-4


class Packing(NamedTuple):
    """There are `counts` of each item and a `supply` of each kind of bin, at a cost of 0 or 1."""

    sizes: Floats  # by item and dimension
    counts: Ints
    rooms: Floats  # by kind and dimension
    supply: Ints
    costs: Ints
    allowed: Mask  # by kind and item

    def cost(self, bins: Iterable[Bin]) -> int:
        return sum(self.costs.item(kind) for kind, _ in bins)


def _new_program() -> Any:
    program = highspy.Highs()  # type: ignore[no-untyped-call]
    program.silent()
    program.setOptionValue("threads", 1)
    return program


class Solver:
    """`start` is any solution. No solution costs less than `bound`."""

    def __init__(self, packing: Packing, start: list[Bin], is_late: Callable[[], bool]) -> None:
        self._packing, self._is_late = packing, is_late
        self._counts, self._supply = packing.counts.copy(), packing.supply.copy()
        self._columns: list[Bin] = []
        self._known: set[Bin] = set()
        self._program = _new_program()
        # The primal simplex, which new columns leave feasible.
        self._program.setOptionValue("simplex_strategy", 4)
        items, rows = len(packing.counts), len(packing.counts) + len(packing.supply)
        self._program.addRows(rows, np.zeros(rows), np.zeros(rows), 0, [], [], [])
        for item in range(items):
            self._program.addCol(UNPACKED, 0, math.inf, 1, [item], [1])
        self._add(start)
        self.bound, self._start_cost = 0, packing.cost(start)
        self._set_rows()
        self._relax(FIRST_ROUNDS, WIDTHS, is_whole=True)

    def _set_rows(self) -> None:
        lower = np.concatenate([self._counts, np.zeros(len(self._supply))])
        upper = np.concatenate([np.full(len(self._counts), math.inf), self._supply])
        for row in range(len(lower)):
            self._program.changeRowBounds(row, lower[row], upper[row])

    def _add(self, bins: Iterable[Bin]) -> int:
        new = [own for own in dict.fromkeys(bins) if own not in self._known]
        for kind, pattern in new:
            entries = Counter([*pattern, len(self._counts) + kind])
            cost = self._packing.costs.item(kind)
            self._program.addCol(cost, 0, math.inf, len(entries), [*entries], [*entries.values()])
        self._known.update(new)
        self._columns += new
        return len(new)

    def _relax(self, rounds: int, widths: tuple[int, ...], *, is_whole: bool = False) -> float:
        """The linear program's cost, once it has had patterns added."""
        packing, items, level = self._packing, len(self._counts), 0
        for _ in range(rounds):
            self._program.run()
            cost = self._program.getObjectiveValue()
            enough = self.bound if is_whole else -1
            if (
                self._is_late()
                or math.ceil(cost - ROUNDING) <= enough
                or enough >= self._start_cost
            ):
                break
            duals = np.array(self._program.getSolution().row_dual)
            values, most, added = np.maximum(duals[:items], 0), np.zeros(len(self._supply)), 0
            for kind in np.flatnonzero(self._supply).tolist():
                least, counts = (
                    packing.costs[kind] - duals[items + kind],
                    self._counts * packing.allowed[kind],
                )
                found = patterns.search(
                    packing.sizes, counts, values, packing.rooms[kind], least, widths[level]
                )
                most[kind] = found.most
                added += self._add((kind, pattern) for pattern in found.patterns)
            if is_whole:
                self.bound = max(self.bound, self._lagrangian(float(values @ self._counts), most))
            if not added and (level := level + 1) == len(widths):
                break
        self._program.run()
        return float(self._program.getObjectiveValue())

    def _lagrangian(self, total: float, most: Floats) -> int:
        """The items are worth `total`, and no bin holds more than `most`. Any scale of those will do."""
        costs, supply = self._packing.costs, self._packing.supply
        scales = np.append(costs / np.maximum(most, ROUNDING), 1)[:, None]
        bounds = scales[:, 0] * total + np.minimum(costs - scales * most, 0) @ supply
        return math.ceil(float(bounds.max()) - ROUNDING)

    def dive(self, draw: np.random.Generator) -> list[Bin] | None:
        """A solution, which may be no better than the start. Each call may give another."""
        self._counts, self._supply = self._packing.counts.copy(), self._packing.supply.copy()
        chosen: list[Bin] = []
        while self._counts.any():
            self._set_rows()
            cost = self._relax(LATER_ROUNDS, WIDTHS[:2])
            if self._is_late():
                return None
            uses = np.array(self._program.getSolution().col_value[len(self._counts) :])
            if cost <= LAST_BINS and (last := self._exactly()) is not None:
                due = last
            else:
                due = np.repeat(np.arange(len(uses)), (uses + ROUNDING).astype(int)).tolist()
                due = due or [int((uses * draw.uniform(0.7, 1, len(uses))).argmax())]
            taken = [own for column in due if (own := self._take(self._columns[column]))]
            if not taken:
                return None
            chosen += taken
        return chosen

    def _take(self, column: Bin) -> Bin | None:
        """As much of it as is still to be packed."""
        kind, pattern = column
        kept = []
        for item in pattern if self._supply[kind] else ():
            if self._counts[item]:
                self._counts[item] -= 1
                kept.append(item)
        self._supply[kind] -= bool(kept)
        return (kind, tuple(kept)) if kept else None

    def _exactly(self) -> list[int] | None:
        """The columns that pack what is left best."""
        parts: dict[Bin, int] = {}
        for column, (kind, pattern) in enumerate(self._columns):
            if part := tuple(item for item in pattern if self._counts[item]):
                parts.setdefault((kind, part), column)
        items, columns = len(self._counts), np.array([*parts.values()], np.int32)
        program = _new_program()
        program.setOptionValue("mip_max_nodes", MOST_NODES)
        program.setOptionValue("time_limit", 1.0)
        program.passModel(self._program.getLp())
        unwanted = np.setdiff1d(np.arange(program.getNumCol()), columns + items).astype(np.int32)
        program.deleteCols(len(unwanted), unwanted)
        every = np.arange(len(columns), dtype=np.int32)
        program.changeColsIntegrality(len(every), every, np.ones(len(every), np.uint8))
        program.run()
        solution = program.getSolution()
        uses = np.rint(solution.col_value).astype(int)
        return np.repeat(columns, uses).tolist() if solution.value_valid else None
