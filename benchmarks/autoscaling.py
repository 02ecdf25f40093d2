"""A deployment's autoscaling on a replayed trace, beside a scaler that knows the future and the peak fleet.

    python benchmarks/autoscaling.py conversation_trace.jsonl

The trace's rate is made to swing tenfold, once. The real `Fleet` scales and the real `Router` routes,
onto the modelled workers of `moorage replay routing`. A replica is paid for until its last request ends.
"""

import argparse
import heapq
import random
from collections import Counter
from itertools import count

import numpy as np

from moorage import Deployment, Fleet, Node, Traffic
from moorage.formats.requests_file import read_requests
from moorage.replay.routing import Model
from moorage.routing import Router, Worker
from moorage.routing.cache_index import CacheIndex

MODEL = Model()
STEP = 2  # seconds between a gateway's reports
MOST = 40


def arrivals(requests):
    """The same requests in the same time, at a rate that rises to ten times its lowest and falls again."""
    times = np.array([request.timestamp for request in requests]) / 1_000
    grid = np.linspace(0, times[-1], 10_000)
    passed = np.cumsum(5.5 - 4.5 * np.cos(2 * np.pi * grid / times[-1]))
    return np.interp(times, passed * times[-1] / passed[-1], grid).tolist()


class Autoscaled:
    def __init__(self, start_seconds, **bounds):
        self._now, self._start_seconds, self._seen = 0, start_seconds, 0
        self._fleet = Fleet([Node("n", gpu=2 * MOST)], clock=lambda: self._now)
        workload = {"gpu": 1, "service": "chat", "port": "auto", "grace": "10m"}
        replicas = {"min": 1, "max": MOST, **bounds}
        self._fleet.apply(deployments=[Deployment("d", workload=workload, replicas=replicas)])
        self._fleet.confirm("d-0")

    def __call__(self, now, in_flight):
        """The workers that take requests, and how many replicas are paid for."""
        self._now, fleet = now, self._fleet
        for placement in fleet.placements():
            if placement.state == "reserved" and now >= placement.booked_at + self._start_seconds:
                fleet.confirm(placement.workload)
            elif placement.state == "stopping" and not placement.finishing:
                fleet.release(placement.workload)
        traffic = [Traffic(name, "n", requests) for name, requests in in_flight.items()]
        told = fleet.gateway_heartbeat("g", "chat", traffic=traffic, seen=self._seen, queued={})
        self._seen = told.last_change
        return [worker.workload for worker in told.workers], len(fleet.placements())


def planned(counts, start_seconds):
    """Has `counts[step]` workers at each step, and starts each just in time."""

    def at(now, in_flight):
        step = min(now // STEP, len(counts) - 1)
        names = [str(index) for index in range(counts[step])]
        paid = {*map(str, range(max(counts[step : step + start_seconds // STEP + 1])))}
        return names, len(paid.union(name for name, requests in in_flight.items() if requests))

    return at


def replay(requests, times, scaler):
    """Returns the replica-hours, the p99 to the first token, and the requests in flight by step."""
    now, order, events, waits, load, paid = 0, count(), [], [], [], 0
    router = Router([], policy="prefix-aware", clock=lambda: now, sample=random.Random(0).randrange)
    caches, free_at, in_flight, next_step = {}, {}, Counter(), 0

    def finish_until(moment):
        while events and events[0][0] <= moment:
            _, _, permit, is_last = heapq.heappop(events)
            permit.release() if is_last else permit.responding()
            in_flight[permit.worker.name] -= is_last

    for request, arrival in zip(requests, times, strict=True):
        while next_step <= arrival:
            finish_until(now := next_step)
            names, replicas = scaler(now, dict.fromkeys(caches, 0) | +in_flight)
            for name in caches.keys() - names:
                router.remove_worker(name)
                del caches[name]
            for name in (name for name in names if name not in caches):
                router.put_worker(Worker(name, cache_blocks=MODEL.cache_blocks))
                caches[name], free_at[name] = CacheIndex(MODEL.cache_blocks), now
            load.append(in_flight.total())
            paid, next_step = paid + replicas * STEP, next_step + STEP
        finish_until(now := arrival)
        permit = router.acquire(prefix=request.hash_ids)
        name = permit.worker.name
        tokens = request.input_length - caches[name].match(request.hash_ids) * MODEL.block_tokens
        caches[name].add(request.hash_ids)
        first = free_at[name] = (
            max(free_at[name], now) + max(tokens, 0) / MODEL.prefill_tokens_per_second
        )
        last = first + request.output_length * MODEL.decode_ms_per_token / 1_000
        heapq.heappush(events, (first, next(order), permit, False))
        heapq.heappush(events, (last, next(order), permit, True))
        in_flight[name] += 1
        waits.append(first - now)
    return paid / 3_600, float(np.percentile(waits, 99)), load


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace")
    parser.add_argument("--start-seconds", type=int, default=60, help="of a replica")
    parser.add_argument("--in-flight", type=int, default=6)
    parser.add_argument("--quiet", default=None, help="default: a deployment's own")
    given = parser.parse_args()
    requests = read_requests(given.trace, MODEL.block_tokens)
    times = arrivals(requests)
    # The future: the mean in flight over the minute around each step, on a fleet with no queues.
    load, window = replay(requests, times, planned([MOST], 0))[2], 60 // STEP
    needs = np.ceil(np.convolve(load, np.ones(window) / window, "same") / given.in_flight)
    counts = np.maximum(needs, 1).astype(int).tolist()
    scalers = {
        f"the peak fleet, of {max(counts)}": planned([max(counts)], 0),
        "knowing the future": planned(counts, given.start_seconds),
        "Moorage": Autoscaled(given.start_seconds, in_flight=given.in_flight, quiet=given.quiet),
    }
    results = {name: replay(requests, times, scaler) for name, scaler in scalers.items()}
    (_, peak_p99, _), (least_hours, *_), _ = results.values()
    print(
        "| scaler | replica-hours | to foresight's | p99 to first token, s | to the peak fleet's |"
    )
    for name, (hours, p99, _) in results.items():
        print(
            f"| {name} | {hours:.2f} | {hours / least_hours:.2f} | {p99:.1f} | {p99 / peak_p99:.2f} |"
        )


if __name__ == "__main__":
    main()
