"""The CPU that the gateway spends on a request, beside two Rust routers and HAProxy.

    python -m venv peers && peers/bin/pip install sglang-router==0.3.2 vllm-router==0.1.17
    python benchmarks/gateway.py --peers peers/bin/python      # haproxy must be on the PATH

The gateway runs with its defaults, so with metrics, timeouts, retries and health checks.
"""

import argparse
from collections import defaultdict
from functools import partial
from statistics import median

import proxying
import uvloop

# requests, bytes of prompt, whether it streams, clients
CASES = {
    "2 KB POST": (15_000, 2_000, False, 32),
    "stream": (320, 2_000, True, 16),
    "100 KB POST": (1_500, 100_000, False, 32),
}


def proxies(python, behind):
    flags = [part for url in proxying.urls(behind) for part in ("--worker", url)]
    for ours, theirs in (("round-robin", "round_robin"), ("prefix-aware", "cache_aware")):
        yield ours, "moorage", lambda port, policy=ours: proxying.moorage(port, policy, *flags)
        for package in ("sglang_router", "vllm_router"):
            yield (
                ours,
                package,
                partial(proxying.rust_router, python, package, policy=theirs, behind=behind),
            )
    yield "round-robin", "haproxy", partial(proxying.haproxy, behind=behind)


def microseconds(process, port, count, size, stream, clients):
    uvloop.run(proxying.drive(port, proxying.chats(count // 5, size, stream, seed=1), clients))
    requests = proxying.chats(count, size, stream, seed=2)
    before = proxying.cpu_seconds(process)
    uvloop.run(proxying.drive(port, requests, clients))
    return 1e6 * (proxying.cpu_seconds(process) - before) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has both routers")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    behind, costs = proxying.free_ports(4), defaultdict(lambda: defaultdict(list))
    with proxying.workers(behind):
        for _ in range(arguments.rounds):
            for policy, name, start in proxies(arguments.peers, behind):
                (port,) = proxying.free_ports(1)
                with start(port) as process:
                    for case, load in CASES.items():
                        costs[policy, name][case].append(microseconds(process, port, *load))

    print(
        f"CPU microseconds for a request: median (range)\n{'':28}",
        *(f"{case:>24}" for case in CASES),
    )
    for (policy, name), by_case in costs.items():
        cells = (f"{median(c):,.0f} ({min(c):,.0f}-{max(c):,.0f})" for c in by_case.values())
        print(f"{policy:14}{name:14}", *(f"{cell:>24}" for cell in cells))
    for policy in ("round-robin", "prefix-aware"):
        ratios = (
            median(costs[policy, "moorage"][case])
            / min(median(costs[policy, peer][case]) for peer in ("sglang_router", "vllm_router"))
            for case in CASES
        )
        print(f"{policy:14}{'over cheaper':14}", *(f"{ratio:24.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
