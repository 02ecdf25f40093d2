"""The most valuable ways to fill one bin: a knapsack of several dimensions, by beam search."""

from typing import NamedTuple

import numpy as np

from moorage.placement.arrays import Floats, Ints

Pattern = tuple[int, ...]  # the items in one bin, sorted, with repeats

MOST_FOUND = 60
EPSILON = 1e-6
BALANCE = 0.6  # how far a partial fill is judged by its fullest dimension, and not by their mean


class Found(NamedTuple):
    """No pattern is worth more than `most`, whether or not the search has seen them all."""

    patterns: list[Pattern]
    most: float


def search(
    sizes: Floats, counts: Ints, values: Floats, room: Floats, least: float, width: int
) -> Found:
    """Patterns that are worth more than `least`. Each step adds an item to `width` partial fills."""
    items = np.flatnonzero((values > EPSILON) & (counts > 0) & (sizes <= room).all(axis=1))
    if not len(items):
        return Found([], least)
    shares = sizes[items] / np.maximum(room, 1)
    # A dimension counts for as much as it is in demand. Any such weights give a true bound.
    demand = counts[items] @ shares + EPSILON
    weights = (demand / demand.max()) ** 4
    weights /= weights.sum()
    density = values[items] / np.maximum(shares @ weights, EPSILON)
    order = np.argsort(-density, kind="stable")
    items, density, scale = items[order], density[order], 1 / np.maximum(room, 1)
    sizes, counts, values, index = sizes[items], counts[items], values[items], np.arange(len(items))
    is_tight = demand >= 0.8 * demand.max()

    # Items are added in that order, so each pattern is met once, and `density` bounds all that follow.
    left, worth = room[None, :], np.zeros(1)
    last, copies, taken = np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros((1, 0), np.int64)
    found: list[tuple[float, Pattern]] = []
    most = least
    while len(worth):
        fits = index >= (last + (copies >= counts[last]))[:, None]
        for dimension in range(len(room)):
            fits &= sizes[:, dimension] <= left[:, dimension, None]
        parent, item = np.nonzero(fits)
        left, worth = left[parent] - sizes[item], worth[parent] + values[item]
        most = max(most, worth.max(initial=0))
        for at in _highest(worth, MOST_FOUND, least + EPSILON).tolist():
            found.append((worth[at], tuple(sorted(items[[*taken[parent[at]], item[at]]].tolist()))))
        free = left * scale
        ceiling = worth + density[item] * (free @ weights)
        is_open = ceiling > least + EPSILON
        for dimension in range(len(room)):
            is_open &= (
                left[:, dimension] >= np.minimum.accumulate(sizes[::-1, dimension])[::-1][item]
            )
        kept = np.flatnonzero(is_open)
        if len(kept) > width:
            fullest = worth[kept] + density[item[kept]] * free[kept][:, is_tight].min(axis=1)
            chosen = kept[
                _highest(BALANCE * fullest + (1 - BALANCE) * ceiling[kept], width, -np.inf)
            ]
            is_open[chosen] = False
            most, kept = max(most, ceiling[is_open].max(initial=0)), chosen
        parent, item = parent[kept], item[kept]
        copies = np.where(item == last[parent], copies[parent], 0) + 1
        left, worth, last = left[kept], worth[kept], item
        taken = np.column_stack([taken[parent], item])
    found.sort(reverse=True)
    return Found([pattern for _, pattern in found[:MOST_FOUND]], most + EPSILON)


def _highest(scores: Floats, count: int, above: float) -> Ints:
    rows = np.flatnonzero(scores > above)
    return rows[np.argpartition(-scores[rows], count)[:count]] if len(rows) > count else rows
