"""Durable placements a second over HTTP, beside kube-scheduler's pods a second in the same run.

python benchmarks/throughput.py      # after .ci/kube.sh install
"""

import argparse
import json
import statistics
import time

import kube
import uvloop
from harness import cpu_seconds, database, drive, fetch, server

NODE = {"cpu": 64, "memory": "512Gi", "max_workloads": 110, "heartbeat": False}
BULK = 500  # in one call
CASES = ("", ", with Idempotency-Key", ", in bulk", ", in bulk, with Idempotency-Key")
REQUEST = {"cpu": "100m", "memory": "128Mi"}


def in_bulk(first, keyed):
    workloads = [REQUEST | {"name": f"w{i}"} for i in range(first, first + BULK)]
    return 200, "POST", "/v1/bulk/place", {"workloads": workloads}, keyed and f"key{first}"


async def measure(port, process, nodes, placements, case):
    def node(i):
        labels = {"kubernetes.io/hostname": f"n{i}", "topology.kubernetes.io/zone": f"z{i % 3}"}
        return 201, "PUT", f"/v1/nodes/n{i}", NODE | {"labels": labels}

    await drive(port, map(node, range(nodes)))
    keyed, clients = "Idempotency-Key" in case, 64
    calls = (
        (201, "PUT", f"/v1/workloads/w{i}", REQUEST, keyed and f"key{i}") for i in range(placements)
    )
    if "bulk" in case:
        placements, clients = 3 * placements, 4
        calls = (in_bulk(first, keyed) for first in range(0, placements, BULK))
    started, cpu = time.perf_counter(), cpu_seconds(process)
    seconds = await drive(port, calls, clients)
    rate = placements / (time.perf_counter() - started)
    assert json.loads(await fetch(port, "/v1/summary"))["workloads"]["reserved"] == placements
    p50, p99 = (1e3 * seconds[int(part * len(seconds))] for part in (0.5, 0.99))
    return rate, p50, p99, 1e6 * (cpu_seconds(process) - cpu) / placements


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--placements", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--stores", nargs="+", choices=["sqlite", "postgres"], default=["sqlite", "postgres"]
    )
    arguments = parser.parse_args()
    peers, ours = [], {}
    for _ in range(arguments.rounds):
        if not arguments.no_peer:
            peers.append(round(kube.schedule(*kube.plain_fleet(), kube.theirs, {}).pods_per_second))
        for store in arguments.stores:
            for case in CASES:
                with (
                    database(store) as db,
                    server(db, "--strategy", "least-loaded") as (port, process, _),
                ):
                    result = uvloop.run(
                        measure(port, process, arguments.nodes, arguments.placements, case)
                    )
                ours.setdefault(store + case, []).append(result)
    print(
        "| store | placements a second | p50, ms | p99, ms | server CPU for each, us | times the peer |"
    )
    print("|---" * 6 + "|")
    for case, results in ours.items():
        rate, p50, p99, cpu = map(statistics.median, zip(*results, strict=True))
        ratio = f"{rate / statistics.median(peers):.1f}" if peers else "-"
        print(f"| {case} | {rate:,.0f} | {p50:.1f} | {p99:.1f} | {cpu:.0f} | {ratio} |")
    print(f"\nkube-scheduler, pods a second in each round: {peers}")


if __name__ == "__main__":
    main()
