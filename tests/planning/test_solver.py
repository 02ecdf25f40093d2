"""The solver's plans and bounds, against a search of every packing."""

import random
import sys
from functools import cache

import numpy as np
import pytest

from moorage import Fleet, Node, Workload
from moorage.planning import consolidating
from moorage.planning.solver import patterns
from tests.planning.test_plans import in_use, never, replayed

RESOURCES = ("cpu", "example.com/a", "example.com/b")


def one_on_each(sizes, room=100):
    def amounts(values):
        cpu, *others = values
        return {"cpu": cpu, "extended": dict(zip(RESOURCES[1:], others, strict=True))}

    fleet = Fleet(Node(f"n{i}", **amounts([room] * 3)) for i in range(len(sizes)))
    for i, size in enumerate(sizes):
        fleet.adopt(Workload(f"w{i}", **amounts(size), movable=True), f"n{i}")
    return fleet


def fitting_sets(sizes, room=100):
    members = (np.arange(2 ** len(sizes))[:, None] >> np.arange(len(sizes))) & 1
    return members, (members @ np.array(sizes) <= room).all(axis=1)


def optimum(sizes):
    sets = np.flatnonzero(fitting_sets(sizes)[1]).tolist()

    @cache
    def fewest(left):
        return left and 1 + min(
            fewest(left ^ s) for s in sets if s & left & -left and s & left == s
        )

    return fewest(2 ** len(sizes) - 1)


@pytest.mark.parametrize("seed", range(12))
def test_a_small_fleet_gets_the_optimum_and_no_bound_is_above_it(seed):
    draw = random.Random(seed)
    sizes = [[draw.randint(10, 65) for _ in RESOURCES] for _ in range(12)]
    fleet = one_on_each(sizes)
    plan = consolidating.plan(fleet, never)
    assert plan.lower_bound <= optimum(sizes) == plan.result == in_use(replayed(fleet, plan))


@pytest.mark.parametrize("width", [1, 5, 10_000])
@pytest.mark.parametrize("seed", range(10))
def test_no_pattern_is_worth_more_than_the_search_says(seed, width):
    draw = np.random.default_rng(seed)
    sizes, counts, values = draw.integers(0, 50, (7, 3)), draw.integers(1, 3, 7), draw.random(7)
    members, fits = fitting_sets(sizes.repeat(counts, axis=0))
    best = (members @ values.repeat(counts))[fits].max()
    found = patterns.search(sizes.astype(float), counts, values, np.full(3, 100.0), 0, width)
    assert found.most >= best
    assert width < 10_000 or values[list(found.patterns[0])].sum() == pytest.approx(best)
    assert all((sizes[list(own)].sum(axis=0) <= 100).all() for own in found.patterns)


def triplets(count):
    draw = random.Random(0)

    def cut():
        first, second = draw.randint(38, 49), draw.randint(25, 26)
        return draw.sample([first, second, 100 - first - second], 3)

    return [own for _ in range(count) for own in zip(cut(), cut(), cut(), strict=True)]


def test_without_the_extra_the_heuristic_runs_and_says_so(monkeypatch):
    fleet = one_on_each(triplets(10))
    solved = consolidating.plan(fleet, never)
    assert (solved.result, len(solved.steps), solved.note) == (10, 20, "")
    monkeypatch.setitem(sys.modules, "moorage.planning.solver.neighbourhoods", None)
    alone = consolidating.plan(fleet, never)
    assert (alone.result > 10, "the extra 'solver'" in alone.note) == (True, True)


def test_the_bound_knows_that_large_workloads_cannot_share():
    plan = consolidating.plan(one_on_each([[51, 1, 1]] * 10), never)
    assert (plan.result, plan.lower_bound, plan.timed_out, plan.reason) == (10, 10, False, "")


def test_the_solver_keeps_to_the_limit_of_moves():
    assert len(consolidating.plan(one_on_each(triplets(10)), never, max_moves=19).steps) <= 19
