"""The policies: their hits and balance on traces, their cost by the number of workers, and the index.

python benchmarks/routing.py conversation_trace.jsonl      # Mooncake's; see docs/replay.md
"""

import argparse
import random
import time
import tracemalloc
from statistics import median

import traffic

from moorage.formats.requests_file import read_requests
from moorage.replay import routing
from moorage.routing import Router, Worker


def hits(name, requests):
    for rate in (1, 0.1):
        model = routing.Model(rate=rate)
        pooled = routing.pooled_hit_rate(requests, model)
        ours, peer = (routing.run(requests, model, p) for p in ("prefix-aware", "round-robin"))
        print(
            f"| {name} | {rate} | {pooled:.1f}% | {100 * ours.hit_rate / pooled:.1f}% "
            f"| {ours.busiest:.2f} | {ours.first_token_mean:.2f} "
            f"| {100 * peer.hit_rate / pooled:.1f}% | {peer.first_token_mean:.2f} |"
        )


def microseconds(router, count=20_000):
    started = time.process_time()
    for _ in range(count):
        router.acquire().release()
    return 1e6 * (time.process_time() - started) / count


def cost(policy):
    routers = [
        Router([Worker(str(i), cap=8) for i in range(n)], policy=policy) for n in (10, 1_000)
    ]
    rounds = [[microseconds(each) for each in routers] for _ in range(15)]
    few, many = map(median, zip(*rounds, strict=True))
    print(f"| {policy} | {few:.1f} | {many:.1f} | {many / few:.2f} |")


def index(workers=8, bound=4_000):
    """No block is ever seen twice."""
    draw = random.Random(0)
    tracemalloc.start()
    router = Router(
        [Worker(str(i), cache_blocks=bound) for i in range(workers)], policy="prefix-aware"
    )
    for sent in range(1, 40_001):
        router.acquire(prefix=[draw.getrandbits(60) for _ in range(50)]).release()
        if sent in (4_000, 40_000):
            most = max(each.indexed_blocks for each in router.workers())
            mib = tracemalloc.get_traced_memory()[0] / 2**20
            print(f"after {50 * sent:,} blocks: {most:,} of {bound:,} on a worker, {mib:.1f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    hits("Mooncake", read_requests(parser.parse_args().trace, 512))
    for name, requests in traffic.traces():
        hits(name, requests)
    for policy in ("round-robin", "random", "p2c", "least-loaded", "device-aware", "prefix-aware"):
        cost(policy)
    index()


if __name__ == "__main__":
    main()
