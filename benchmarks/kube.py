"""`moorage kube schedule` beside kube-scheduler, on a real etcd and API server.

    .ci/kube.sh install
    python benchmarks/kube.py speed               # plain pods
    python benchmarks/kube.py soft                # soft spread and preferred anti-affinity
    python benchmarks/kube.py claims              # a resource claim for each pod
    python benchmarks/kube.py volumes             # a volume claim for each pod
    python benchmarks/kube.py preempt             # every pod must evict
    python benchmarks/kube.py gangs               # jobs and gangs arrive at a full cluster
    python benchmarks/kube.py packing FOLDER      # with the openb files; see docs/replay.md

Each scheduler gets a new cluster with the same objects. kube_rate.py and kube_jobs.py say what is measured.
"""

import argparse
import csv
import random
from collections import Counter
from pathlib import Path

import kube_job_load
import kube_jobs
import kube_loads
from kube_cluster import ours, theirs
from kube_loads import ZONE, ZONES, node, plain_fleet, pod
from kube_rate import schedule

QUIET_SECONDS = 8  # with no bind, after which a scheduler is taken to be done packing
MOST_SECONDS = (
    60  # with claims and volumes, where kube-scheduler may need many minutes for all the pods
)

LEAST_LOADED = ["--strategy", "least-loaded"]
TIGHT = ["--strategy", "tight"]
MOORAGE = ("Moorage, least-loaded", ours, LEAST_LOADED)
DEFAULT = ("kube-scheduler, default", theirs, {})
MOST_ALLOCATED = ("kube-scheduler, MostAllocated", theirs, {"KUBE_SCORING": "MostAllocated"})

RATE_COLUMNS = {
    "pods a second": ("pods_per_second", ".1f"),
    "CPU for each, ms": ("cpu_ms", ".2f"),
    "from its start: pods a second": ("total_pods_per_second", ".1f"),
    "from its start: CPU for each, ms": ("total_cpu_ms", ".2f"),
    "MiB": ("mib", ".0f"),
}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def chosen(given, *schedulers):
    """Each one's title, and its function, its setting and the name of its log."""
    for title, scheduler, setting in schedulers:
        if given.only in (None, "moorage" if scheduler is ours else "kube-scheduler"):
            log = "-".join([given.what, *title.lower().replace(",", "").split()])
            yield title, (scheduler, setting, log)


def ratio(first, second):
    return f"{first / second:.2f}" if second else "-"


def rates(given, load, *schedulers, seconds=None):
    """The ratios are of the first scheduler to the last. Returns the results, by title."""
    items, pods = load
    row("scheduler", f"bound, of {len(pods):,}", *RATE_COLUMNS, "evicted")
    results = {}
    for title, scheduler in chosen(given, *schedulers):
        result = results[title] = schedule(items, pods, *scheduler, seconds=seconds)
        figures = (format(getattr(result, field), form) for field, form in RATE_COLUMNS.values())
        row(title, f"{len(result.bound):,}", *figures, result.evicted)
    if not given.only:
        first, *_, last = results.values()
        fields = [field for field, _ in RATE_COLUMNS.values()] + ["evicted"]
        ratios = (ratio(getattr(first, field), getattr(last, field)) for field in fields)
        row("Moorage / kube-scheduler's default", "", *ratios)
    return results


def speed(given):
    every_node = ("kube-scheduler, scoring every node", theirs, {"KUBE_SCORE_PERCENT": "100"})
    sample = ("kube-scheduler, scoring a sample", theirs, {})
    rates(given, plain_fleet(given.nodes, given.pods or 3_000), MOORAGE, every_node, sample)


def soft(given):
    """Says too how well the rules were kept, since to ignore them would be fast."""
    nodes, pods = load = kube_loads.soft_rules(given.nodes, given.pods or 3_000)
    zone_of, app_of = (
        {item["metadata"]["name"]: item["metadata"]["labels"][label] for item in items}
        for items, label in ((nodes, ZONE), (pods, "app"))
    )
    for title, result in rates(given, load, MOORAGE, DEFAULT).items():
        places = [(app_of[name], host) for name, host in result.bound.items()]
        in_zone = Counter((app, zone_of[host]) for app, host in places)
        counts = ([in_zone[app, f"z{z}"] for z in range(ZONES)] for app in set(app_of.values()))
        skew, beside = max(max(own) - min(own) for own in counts), len(places) - len(set(places))
        print(f"{title}: widest skew over zones {skew}; {beside} pods joined a node with their app")


def claims(given):
    load = kube_loads.resource_claims(given.nodes, given.pods or 1_000)
    rates(given, load, MOORAGE, DEFAULT, seconds=given.seconds)


def volumes(given):
    load = kube_loads.volume_claims(given.nodes, given.pods or 500)
    rates(given, load, MOORAGE, DEFAULT, seconds=given.seconds)


def preempt(given):
    pods = given.pods or min(1_000, given.nodes)
    moorage = ("Moorage, least-loaded", ours, [*LEAST_LOADED, "--preempt"])
    rates(given, kube_loads.preemption(given.nodes, pods), moorage, DEFAULT)
    print(f"The fewest evictions that would do: {pods + pods // 4:,}")


def gangs(given):
    """Both pack, as one would have them do on GPUs."""
    jobs = kube_job_load.jobs(given.nodes, given.pods or 500)
    waits = ("arrived", "mean wait, s", "p95, s", "never started")
    row(
        "scheduler",
        "GPU seconds held by partial gangs",
        "longest spell, s",
        "pods evicted",
        "evicted jobs still stopped",
        *(f"{kind}: {column}" for kind in ("gangs", "others") for column in waits),
    )
    moorage = ("Moorage, tight", ours, [*TIGHT, "--preempt"])
    for title, scheduler in chosen(given, moorage, MOST_ALLOCATED):
        result = kube_jobs.play(given.nodes, jobs, *scheduler)
        cells = [f"{result.partial_gpu_seconds:,.1f}", f"{result.longest_partial:.3f}"]
        cells += [result.evicted, result.still_stopped]
        for own in (result.gangs, result.others):
            cells += [own.jobs, f"{own.mean:.2f}", f"{own.p95:.2f}", own.never_started]
        row(title, *cells)


def _amounts(record, gpus):
    return {
        "cpu": f"{record['cpu_milli']}m",
        "memory": f"{record['memory_mib']}Mi",
        "nvidia.com/gpu": record[gpus],
    }


def packing(given):
    """The pods that want whole GPUs are drawn at random until they want 130% of all."""
    machines, requests = (
        list(csv.DictReader(Path(given.folder, f"openb_{name}.csv").read_text().splitlines()))
        for name in ("node_list_gpu_node", "pod_list_default")
    )
    whole = [r for r in requests if r["num_gpu"] != "0" and r["gpu_milli"] == "1000"]
    total, draw, drawn, wanted = sum(int(m["gpu"]) for m in machines), random.Random(0), {}, 0
    while wanted < 1.3 * total:
        request = drawn[f"p{len(drawn):05}"] = draw.choice(whole)
        wanted += int(request["num_gpu"])
    nodes = [node(machine["sn"], _amounts(machine, "gpu")) for machine in machines]
    pods = [pod(name, _amounts(request, "num_gpu")) for name, request in drawn.items()]
    row("scheduler", f"GPUs allocated, of {total:,}", f"pods bound, of {len(pods):,}")
    for title, scheduler in chosen(given, ("Moorage, tight", ours, TIGHT), DEFAULT, MOST_ALLOCATED):
        bound = schedule(nodes, pods, *scheduler, quiet=QUIET_SECONDS).bound
        gpus = sum(int(drawn[name]["num_gpu"]) for name in bound)
        row(title, f"{gpus:,} ({gpus / total:.2%})", f"{len(bound):,}")


if __name__ == "__main__":
    cases = {c.__name__: c for c in (speed, soft, claims, volumes, preempt, gangs, packing)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=cases)
    parser.add_argument("folder", nargs="?", help="for packing, whose size the files set")
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--pods", type=int, help="that wait or arrive; each case has a default")
    parser.add_argument("--only", choices=["moorage", "kube-scheduler"])
    parser.add_argument(
        "--seconds",
        type=float,
        default=MOST_SECONDS,
        help="claims and volumes stop this long after the first write; 0 waits for every pod",
    )
    arguments = parser.parse_args()
    if arguments.what == "packing" and not arguments.folder:
        parser.error("packing needs the folder of the openb files")
    cases[arguments.what](arguments)
