"""`plan consolidate` on the openb fleet after heavy churn, beside placing everything afresh.

python benchmarks/planning.py FOLDER      # with the openb files; see docs/replay.md
"""

import argparse
import random
import time
from contextlib import suppress
from pathlib import Path

from moorage import Fleet, Unplaceable, Workload
from moorage.formats import read_fleet, read_workloads
from moorage.placement.strategies import BUILT_IN
from moorage.planning import consolidating, plans

CHURN = 20_000  # arrivals, each after a random departure


def churned(nodes, shapes, strategy, share):
    """Filled until it refuses 100, churned, and then thinned at random to that share of its GPUs."""
    draw, fleet, live, refused = random.Random(0), Fleet(nodes, strategy=strategy), [], 0

    def leave():
        index = draw.randrange(len(live))
        live[index], live[-1] = live[-1], live[index]
        return fleet.release(live.pop())

    def arrive(name):
        with suppress(Unplaceable):
            live.append(fleet.place(draw.choice(shapes).named(name)).workload)
            return True
        return False

    while refused < 100:
        refused += not arrive(f"f{fleet.last_change()}")
    full = len(live)
    for number in range(CHURN):
        if len(live) >= full:
            leave()
        arrive(f"c{number}")
    totals = fleet.summary()
    excess = totals.charged["gpu"] - share * totals.allocatable["gpu"]
    while excess > 0:
        excess -= leave().request.resources.get("gpu", 0)
    return fleet


def afresh(nodes, fleet):
    """The fewest nodes that any strategy uses, largest first, and how many workloads that moves."""
    sizes = ("gpu", "cpu", "memory")
    ordered = sorted(
        fleet.placements(), key=lambda p: [-p.request.resources.get(r, 0) for r in sizes]
    )
    results = []
    for strategy in BUILT_IN:
        with suppress(Unplaceable):
            new = Fleet(nodes, strategy=strategy)
            homes = [new.place(each.request).node for each in ordered]
            moves = sum(home != each.node for home, each in zip(homes, ordered, strict=True))
            results.append((len(set(homes)), moves, strategy))
    return min(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    nodes = [each.node for each in read_fleet(folder / "openb_node_list_gpu_node.csv").nodes()]
    trace = read_workloads(folder / "openb_pod_list_default.csv")
    shapes = [Workload(**each.to_dict(), movable=True) for each in trace]
    print("| churn | in use | plan | bound | afresh | ratio | moves | afresh | ratio | seconds |")
    for strategy, share in (("tight", 0.3), ("tight", 0.5), ("tight", 0.7), ("least-loaded", 0.5)):
        fleet = churned(nodes, shapes, strategy, share)
        used, moves, best = afresh(nodes, fleet)
        started = time.monotonic()
        plan = consolidating.plan(fleet, lambda end=started + 30: time.monotonic() > end)
        seconds = time.monotonic() - started
        plans.take(fleet, plan.steps)
        assert sum(bool(each.workloads) for each in fleet.nodes()) == plan.result
        print(
            f"| {strategy}, {share:.0%} | {plan.before} | {plan.result} | {plan.lower_bound} "
            f"| {used} ({best}) | {plan.result / used:.2f} | {len(plan.steps)} | {moves} "
            f"| {len(plan.steps) / moves:.2f} | {seconds:.0f}{'+' * plan.timed_out} |"
        )


if __name__ == "__main__":
    main()
