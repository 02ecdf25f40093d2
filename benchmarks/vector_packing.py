"""`plan consolidate` on 120 workloads with three resources, beside the optimum and the heuristic alone.

python benchmarks/vector_packing.py

Each workload starts on a node of its own. The optimum of the triplets is known, since they are cut from
full nodes. For the others the solver's bound stands for it, so a gap may be smaller than it is shown.
"""

import argparse
import random
import sys
import time
from unittest.mock import patch

from moorage import Fleet, Node, Workload
from moorage.planning import consolidating, plans

COUNT, ROOM, SECONDS = 120, 1_000, 10
RESOURCES = ("example.com/a", "example.com/b", "example.com/c")


def uniform(low, high):
    return lambda draw: [[draw.randint(low, high) for _ in RESOURCES] for _ in range(COUNT)]


def correlated(draw):
    bases = (draw.randint(150, 550) for _ in range(COUNT))
    return [[base + draw.randint(-80, 80) for _ in RESOURCES] for base in bases]


def opposed(draw):
    bases = (draw.randint(100, 550) for _ in range(COUNT))
    return [[base, 650 - base + draw.randint(-60, 60), draw.randint(100, 500)] for base in bases]


def triplets(draw):
    def cut():
        first = draw.randint(380, 490)
        second = draw.randint(250, (ROOM - first) // 2)
        return draw.sample([first, second, ROOM - first - second], 3)

    sizes = [own for _ in range(COUNT // 3) for own in zip(cut(), cut(), cut(), strict=True)]
    return draw.sample(sizes, COUNT)


KINDS = {
    "uniform, 100 to 400": uniform(100, 400),
    "uniform, 1 to 1,000": uniform(1, ROOM),
    "uniform, 200 to 600": uniform(200, 600),
    "uniform, 25 to 250": uniform(25, 250),
    "correlated": correlated,
    "opposed": opposed,
    "triplets": triplets,
}


def fleet_of(sizes):
    fleet = Fleet(Node(f"n{i}", extended=dict.fromkeys(RESOURCES, ROOM)) for i in range(COUNT))
    for i, size in enumerate(sizes):
        workload = Workload(f"w{i}", extended=dict(zip(RESOURCES, size, strict=True)), movable=True)
        fleet.adopt(workload, f"n{i}")
    return fleet


def planned(sizes):
    fleet, start = fleet_of(sizes), time.monotonic()
    plan = consolidating.plan(fleet, lambda: time.monotonic() > start + SECONDS - 0.5, 10 * COUNT)
    seconds = time.monotonic() - start
    plans.take(fleet, plan.steps)
    assert sum(bool(node.workloads) for node in fleet.nodes()) == plan.result
    return plan, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, totals = parser.parse_args().seeds, [0] * 4
    print("| kind | nodes | bound | heuristic alone | its bound | most seconds |")
    for name, generate in KINDS.items():
        sums, longest = [0] * 4, 0
        for seed in range(seeds):
            sizes = generate(random.Random(seed))
            plan, seconds = planned(sizes)
            with patch.dict(sys.modules, {"moorage.planning.solver.neighbourhoods": None}):
                alone, _ = planned(sizes)
            own = plan.result, plan.lower_bound, alone.result, alone.lower_bound
            sums, longest = [a + b for a, b in zip(sums, own, strict=True)], max(longest, seconds)
        totals = [a + b for a, b in zip(totals, sums, strict=True)]
        print(f"| {name} | {' | '.join(map(str, sums))} | {longest:.1f} |", flush=True)
    gaps = (100 * (totals[index] / totals[1] - 1) for index in (0, 2))
    print("above the bound: {:.2f}%, and the heuristic alone {:.2f}%".format(*gaps))


if __name__ == "__main__":
    main()
