"""The CPU that the gateway spends on a request, beside another version of it. About a minute.

    python benchmarks/gateway_cost.py --release CHECKOUT/src
    python benchmarks/gateway_cost.py --usage      # with a usage log, beside the same version with none

Both run at once, and take short turns, so that a change in the machine's speed reaches both.
"""

import argparse
import os
import tempfile
from pathlib import Path

import proxying
import uvloop

POLICIES = ("round-robin", "least-loaded", "prefix-aware")
# requests in a turn, bytes of prompt, whether it streams, clients
CASES = {
    "2 KB POST": (3_000, 2_000, False, 32),
    "stream": (64, 2_000, True, 32),
    "100 KB POST": (200, 100_000, False, 32),
}


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def compare(gateways, rounds, count, size, stream, clients):
    """Microseconds for a request, on each of `gateways`. The first round warms them up."""
    for seed in range(rounds + 1):
        if seed == 1:
            before = {port: cpu_seconds(process) for port, process in gateways.items()}
        requests = proxying.chats(count, size, stream, seed)
        for port in sorted(gateways, reverse=bool(seed % 2)):
            uvloop.run(proxying.drive(port, requests, clients))
    spent = (cpu_seconds(process) - before[port] for port, process in gateways.items())
    return [1e6 * seconds / (count * rounds) for seconds in spent]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--release", type=Path, help="its folder src")
    peer.add_argument("--usage", action="store_true")
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    if given.release and not (given.release / "moorage").is_dir():
        parser.error(f"{given.release} has no folder moorage")
    released = given.release and os.environ | {"PYTHONPATH": str(given.release.resolve())}
    *behind, new_port, old_port = proxying.free_ports(6)
    flags = [part for url in proxying.urls(behind) for part in ("--worker", url)]
    print("| policy | case | microseconds | the peer's | ratio |\n|---|---|---|---|---|")
    with proxying.workers(behind, pace=0.001), tempfile.NamedTemporaryFile() as log:
        own = ["--usage-log", log.name] * given.usage
        for policy in POLICIES:
            with (
                proxying.moorage(new_port, policy, *flags, *own) as new,
                proxying.moorage(old_port, policy, *flags, env=released) as old,
            ):
                for case, load in CASES.items():
                    ours, theirs = compare({new_port: new, old_port: old}, given.rounds, *load)
                    print(
                        f"| {policy} | {case} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |"
                    )


if __name__ == "__main__":
    main()
