"""Runs every benchmark in turn, which takes over an hour.

    python benchmarks/everything.py --openb FOLDER --mooncake FILE --jobs FOLDER \\
        --routers PYTHON --release SRC

Each script says what it needs. The soak and llama.cpp are long, and run only when asked for.
`dynamo.py` and `real_vllm.py` need those programs, and are run by themselves.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openb", required=True, help="the folder of the openb trace")
    parser.add_argument("--mooncake", required=True, help="conversation_trace.jsonl")
    parser.add_argument("--jobs", required=True, help="the folder of KTH-SP2.swf and philly.csv")
    parser.add_argument("--routers", required=True, help="a Python that has the two Rust routers")
    parser.add_argument("--release", required=True, help="the src folder of the last release")
    parser.add_argument("--llama", nargs=2, metavar=("SERVER", "MODEL"))
    parser.add_argument("--soak", action="store_true")
    given = parser.parse_args()
    benchmarks = [
        ["speed", "--release", given.release],
        ["invalidation", "--release", given.release],
        ["growth", "--release", given.release],
        ["backfill", Path(given.jobs, "KTH-SP2.swf")],
        ["philly", Path(given.jobs, "philly.csv")],
        ["sharing"],
        ["listing"],
        ["gang", "--release", given.release],
        ["throughput"],
        ["gateway", "--peers", given.routers, "--rounds", "3"],
        ["gateway_cost", "--release", given.release],
        ["gateway_cost", "--usage"],
        ["gateway_cost", "--many"],
        ["engines", given.mooncake],
        ["engines", given.mooncake, "--release", given.release],
        ["isolation"],
        ["gateway_bodies", "--release", given.release],
        ["outliers", "--release", given.release],
        ["clients"],
        ["dashboard"],
        *(["kube", case] for case in ("speed", "soft", "claims", "volumes", "preempt", "gangs")),
        *(["deployments", case] for case in ("churn", "recovery", "idle")),
        ["autoscaling", given.mooncake],
        ["scale"],
        ["failover"],
        ["streams"],
        ["slurm"],
        ["routing", given.mooncake],
        ["planning", given.openb],
        ["vector_packing"],
        ["memory"],
        ["packing", given.openb],
        ["kube", "packing", given.openb],
        *[["llama", *(given.llama or ())]] * bool(given.llama),
        *[["soak"]] * given.soak,
    ]
    failed = []
    for name, *arguments in benchmarks:
        print(f"\n## {name}, at {time.strftime('%H:%M:%S')}\n", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        failed += [name] * bool(subprocess.run([sys.executable, script, *arguments]).returncode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
