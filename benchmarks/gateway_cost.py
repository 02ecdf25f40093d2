"""The CPU that the gateway spends on a request, beside another version of it. About a minute.

    python benchmarks/gateway_cost.py --release CHECKOUT/src
    python benchmarks/gateway_cost.py --usage      # with a usage log, beside the same version with none
    python benchmarks/gateway_cost.py --many       # with 1,000 workers, beside the same with 10

Both run at once, and take short turns, so that a change in the machine's speed reaches both.
"""

import argparse
import os
import tempfile
from pathlib import Path

import proxying
import uvloop

from moorage.gateway.http import sockets
from moorage.routing import router

POLICIES = ("round-robin", "least-loaded", "prefix-aware")
# requests in a turn, bytes of prompt, whether it streams, clients
CASES = {
    "2 KB POST": (3_000, 2_000, False, 32),
    "stream": (64, 2_000, True, 32),
    "100 KB POST": (200, 100_000, False, 32),
}


def compare(gateways, rounds, count, size, stream, clients):
    """Microseconds for a request, on each of `gateways`. The first round warms them up."""
    spent = dict.fromkeys(gateways, 0)
    for seed in range(rounds + 1):
        requests = proxying.chats(count, size, stream, seed)
        for port in sorted(gateways, reverse=bool(seed % 2)):
            before = proxying.cpu_seconds(gateways[port])
            uvloop.run(proxying.drive(port, requests, clients))
            spent[port] += (proxying.cpu_seconds(gateways[port]) - before) * (seed > 0)
    return [1e6 * seconds / (count * rounds) for seconds in spent.values()]


def many_workers(rounds):
    """Each turn is long enough to have its share of the health checks and the readings of gauges."""
    sockets.raise_file_limit(20_000)
    many_port, few_port, *behind = proxying.free_ports(1_002)
    flags = [part for url in proxying.urls(behind) for part in ("--worker", url)]
    print("| policy | 1,000 workers | 10 | ratio |\n|---|---|---|---|")
    with proxying.workers(behind):
        for policy in router.POLICIES:
            with (
                proxying.moorage(many_port, policy, *flags) as many,
                proxying.moorage(few_port, policy, *flags[:20]) as few,
            ):
                gateways = {many_port: many, few_port: few}
                ours, theirs = compare(gateways, rounds, 20_000, 2_000, False, 32)
            print(f"| {policy} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--release", type=Path, help="its folder src")
    peer.add_argument("--usage", action="store_true")
    peer.add_argument("--many", action="store_true")
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    if given.many:
        many_workers(given.rounds)
        return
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
