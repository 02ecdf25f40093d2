"""CPU time of `place`, as a ratio to a plain scan timed in the same run.

    python benchmarks/speed.py [--nodes 5000 100000] [--only least-loaded] [--release CHECKOUT/src]

Each figure is the median, over batches, of the CPU time of a batch divided by its placements. It
includes booking, the change record, and a release after every second placement. Batches of the
scan and of Moorage take turns, so that both see the same machine.
"""

import argparse
import random
import statistics
import time
from itertools import count

import versions

from moorage import Fleet, Node, Unplaceable, Workload

GI = 2**30
ZONES = 5
SHAPES = 50
BATCHES = 15


def machines(size):
    rng = random.Random(1)
    kinds = [(16, 64, 500), (32, 128, 1000), (64, 256, 1000), (96, 768, 4000)]
    return [(f"n{i}", f"z{i % ZONES}", *rng.choice(kinds)) for i in range(size)]


def shape(rng, index):
    """Millicores, bytes, bytes, and for every third shape a zone."""
    zone = f"z{rng.randrange(ZONES)}" if index % 3 == 0 else None
    return (
        rng.randrange(1, 17) * 250,
        rng.randrange(256, 8192) * 2**20,
        rng.randrange(1, 20) * GI,
        zone,
    )


def workload(name, cpu, memory, disk, zone, **rules):
    selector = zone and f"zone={zone}"
    return Workload(name, cpu=f"{cpu}m", memory=memory, disk=disk, selector=selector, **rules)


class Scan:
    """The peer: one inlined loop that checks a label and three resources. It books nothing."""

    def __init__(self, size, shapes):
        self.shapes = shapes
        self.nodes = []
        rng = random.Random(2)
        for _, zone, cores, memory, disk in machines(size):
            total = cores * 1000, memory * GI, disk * GI
            free = [int(each * rng.uniform(0.5, 1)) for each in total]
            self.nodes.append(({"zone": zone}, *free, *total))

    def best(self, cpu, memory, disk, zone):
        best, chosen = -1.0, None
        for node in self.nodes:
            labels, free_cpu, free_memory, free_disk, all_cpu, all_memory, all_disk = node
            if zone is not None and labels.get("zone") != zone:
                continue
            if free_cpu < cpu or free_memory < memory or free_disk < disk:
                continue
            headroom = min(free_cpu / all_cpu, free_memory / all_memory, free_disk / all_disk)
            if headroom > best:
                best, chosen = headroom, node
        return chosen

    def batch(self):
        shapes = self.shapes[:6]  # two of the six have a zone, as a third of all shapes do
        start = time.process_time()
        for each in shapes:
            self.best(*each)
        return (time.process_time() - start) / len(shapes)


class Stream:
    """Placements on a fleet that starts with two workloads for each node."""

    def __init__(self, size, shapes, strategy, make, batch=1000, build_timed=False):
        self.fleet = Fleet(
            [
                Node(name, cpu=cores, memory=memory * GI, disk=disk * GI, labels={"zone": zone})
                for name, zone, cores, memory, disk in machines(size)
            ],
            strategy=strategy,
        )
        self.rng, self.shapes, self.make = random.Random(3), shapes, make
        self.size, self.build_timed = batch, build_timed
        self.names = (f"w{i}" for i in count())
        self.live = []
        templates = [workload("template", *each) for each in shapes]
        for i in range(2 * size):
            self.live.append(next(self.names))
            self.fleet.adopt(self.rng.choice(templates).named(self.live[-1]), f"n{i % size}")
        self.batch()  # fills the caches

    def batch(self):
        fleet, rng, live = self.fleet, self.rng, self.live
        names = [next(self.names) for _ in range(self.size)]
        workloads = (self.make(self, name) for name in names)
        if not self.build_timed:
            workloads = list(workloads)
        leaving = [live.pop(rng.randrange(len(live))) for _ in range(self.size // 2)]
        start = time.process_time()
        for index, each in enumerate(workloads):
            fleet.place(each)
            if index % 2:
                fleet.release(leaving.pop())
        spent = time.process_time() - start
        live += names
        return spent / self.size


class Refusals(Stream):
    """Every node is full, and every request is refused with its sentence."""

    def batch(self):
        if self.live:
            for node in self.fleet.nodes():
                self.fleet.report(node.name, used={"memory": node.allocatable["memory"]})
            self.live.clear()
        workloads = [self.make(self, next(self.names)) for _ in range(self.size)]
        refused = 0
        start = time.process_time()
        for each in workloads:
            try:
                self.fleet.place(each)
            except Unplaceable:
                refused += 1
        spent = time.process_time() - start
        assert refused == self.size
        return spent / self.size


def repeating(stream, name):
    return workload(name, *stream.rng.choice(stream.shapes))


def always_new(stream, name):
    return workload(name, *shape(stream.rng, stream.rng.randrange(3)))


def with_rule(**rule):
    def make(stream, name):
        labels = {"app": f"app{stream.rng.randrange(20)}"}
        return workload(name, *stream.rng.choice(stream.shapes)[:3], None, labels=labels, **rule)

    return make


def most_free_cpu(nodes, workload):
    return nodes.free("cpu")


CASES = {
    "least-loaded": (Stream, "least-loaded", repeating, {}),
    "least-loaded, building each Workload too": (
        Stream,
        "least-loaded",
        repeating,
        {"build_timed": True},
    ),
    **{
        name: (Stream, name, repeating, {})
        for name in ("binpack", "spread", "manual", "score", "tight")
    },
    "a user's function": (Stream, most_free_cpu, repeating, {"batch": 200}),
    "every shape new, least-loaded": (Stream, "least-loaded", always_new, {}),
    "every shape new, binpack": (Stream, "binpack", always_new, {"batch": 200}),
    "every shape new, tight": (Stream, "tight", always_new, {"batch": 20}),
    "anti-affinity by node": (Stream, "least-loaded", with_rule(anti_affinity={}), {"batch": 200}),
    "spread over zones": (
        Stream,
        "least-loaded",
        with_rule(spread={"topology": "zone"}),
        {"batch": 200},
    ),
    "soft anti-affinity and two soft spreads": (
        Stream,
        "least-loaded",
        with_rule(soft_anti_affinity={}, soft_spread=[{}, {"topology": "zone"}]),
        {"batch": 200},
    ),
    "refusal on a full fleet": (Refusals, "least-loaded", repeating, {"batch": 200}),
}
NOT_IN_THE_RELEASE = {"soft anti-affinity and two soft spreads"}


def shapes():
    rng = random.Random(0)
    return [shape(rng, index) for index in range(SHAPES)]


def batches(case, size):
    kind, strategy, make, options = CASES[case]
    return kind(size, shapes(), strategy, make, **options).batch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[5_000, 100_000])
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--release", help="the folder src of another version, to run beside this")
    given = parser.parse_args()
    print("| nodes | case | Moorage, us | scan, us | times faster | over the release's time |")
    print("|---|---|---|---|---|---|")
    for size in given.nodes:
        scan = Scan(size, shapes())
        for case in given.only:
            release = None if case in NOT_IN_THE_RELEASE else given.release
            with versions.running(batches, (case, size), release) as runs:
                rounds = [(scan.batch(), *(run() for run in runs)) for _ in range(BATCHES)]
            peer, ours, *_ = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            ratio = f"{statistics.median(r[1] / r[2] for r in rounds):.2f}" if release else ""
            figures = f"{ours:,.1f} | {peer:,.0f} | {peer / ours:.1f} | {ratio}"
            print(f"| {size:,} | {case} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
