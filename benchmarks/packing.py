"""How much each strategy allocates on Alibaba's openb traces, inflated to 130%.

    python benchmarks/packing.py FOLDER [--seeds 10]

FOLDER has openb_node_list_gpu_node.csv, and any number of openb_pod_list_*.csv.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from moorage.formats.fleet_file import FleetFile
from moorage.formats.workloads_file import open_workloads
from moorage.replay.placement import Replay, mean, without_gpus

STRATEGIES = ("tight", "manual", "binpack")

# Percent allocated at 130%, as published by Weng et al., "Beware of Fragmentation", ATC 2023.
FGD = {
    "default": 95.39,
    "gpushare100": 86.90,
    "multigpu50": 97.18,
    "gpuspec33": 94.55,
    "cpu250": 93.41,
}


def measure(path, seeds, gpus):
    jobs = open_workloads(path).jobs()
    fleet = FleetFile(path.with_name("openb_node_list_gpu_node.csv"))
    replay = Replay(fleet, jobs if gpus else without_gpus(jobs), load=130)
    runs = {name: [replay.run(name, seed) for seed in range(seeds)] for name in STRATEGIES}
    trace = path.stem.removeprefix("openb_pod_list_")
    means = [mean(outcomes) for outcomes in runs.values()]
    cells = [
        trace,
        f"{means[0].allocated:.2f}",
        f"{min(each.allocated for each in runs['tight']):.2f}",
        *([f"{FGD[trace]:.2f}" if trace in FGD else "-"] if gpus else []),
        *(f"{each.allocated:.2f}" for each in means[1:]),
        " / ".join(f"{each.first_refusal:.1f}" for each in means),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("openb_pod_list_*.csv"))
    if not paths:
        parser.error(f"{arguments.folder} has no openb_pod_list_*.csv")
    with ProcessPoolExecutor() as pool:
        for gpus in (True, False):
            print("\nPercent of GPU allocated\n" if gpus else "\nWithout GPUs: percent of CPU\n")
            headings = ["trace", "tight", "its worst seed", *["FGD"] * gpus, "manual", "binpack"]
            print(f"| {' | '.join(headings)} | first refusal: {' / '.join(STRATEGIES)} |")
            print("|---" * (len(headings) + 1) + "|")
            for row in [pool.submit(measure, path, arguments.seeds, gpus) for path in paths]:
                print(row.result(), flush=True)


if __name__ == "__main__":
    main()
