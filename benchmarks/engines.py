"""Real gateways in front of eight simulated engines, on Mooncake's trace. See docs/replay.md for it.

    python benchmarks/engines.py conversation_trace.jsonl                          # four gateways
    python benchmarks/engines.py conversation_trace.jsonl --release CHECKOUT/src   # mixed speeds

The engines are those of the tests, with the rates and caches of `moorage replay routing`. Time runs
faster, so the gauges that a gateway reads each second are that much older than they would be.
"""

import argparse
import asyncio
import os
import random
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean

import engine_rig
import proxying
from engine_rig import SCALE

from moorage.formats.requests_file import read_requests
from moorage.replay import routing

sys.path.append(str(Path(__file__).parents[1]))
from tests.gateway.engine import Engine

MODEL = routing.Model()
LOG = Path(os.devnull)


@contextmanager
def engines(speed, slownesses):
    started = [
        Engine(
            blocks=MODEL.cache_blocks,
            prefill_seconds=SCALE / MODEL.prefill_tokens_per_second * slowness / speed,
            token_seconds=MODEL.decode_ms_per_token / 1_000 * slowness / speed,
        )
        for slowness in slownesses
    ]
    try:
        yield [part for engine in started for part in ("--worker", engine.url)]
    finally:
        for engine in started:
            engine.die()


def four_gateways(requests, speed=20):
    """Halfway through, one is stopped, and a new process takes its place once it is ready."""
    ports, draw = proxying.free_ports(5), random.Random(0)
    urls = proxying.urls(ports)
    with engines(speed, [1] * MODEL.workers) as flags, ExitStack() as stack:

        def start(number):
            command = proxying.gateway_command(ports[number], "prefix-aware", "--cache-events")
            process = stack.enter_context(engine_rig.started([*command, *flags], LOG))
            engine_rig.wait_for(lambda: engine_rig.http.get(f"{urls[number]}/-/readyz"), 30)
            return process

        def restart():
            del serving[0]
            processes[0].terminate()
            start(4)
            serving.append(urls[4])

        def url_of(number):
            if number == len(requests) // 2:
                threading.Timer(0, restart).start()
            return draw.choice(serving)

        processes, serving = [start(number) for number in range(4)], urls[:4]
        bodies = [engine_rig.body_of(request) for request in requests]
        answers = asyncio.run(engine_rig.replay(requests, bodies, speed, url_of))
    ours, pooled = engine_rig.hit_rate(requests, answers), routing.pooled_hit_rate(requests, MODEL)
    print(
        f"{ours:.1f}% hit, and {pooled:.1f}% in one pooled cache: {100 * ours / pooled:.1f}% of it"
    )


def first_token(requests, policy, rate, speed, **variables):
    """A block of the trace is 96 bytes of JSON, so both versions are told the caches' true size."""
    (port,), cache = proxying.free_ports(1), MODEL.cache_blocks * 96 // 4
    sizes = ["--block-bytes", 96, "--cache-tokens", cache]
    bodies = [engine_rig.body_of(request, stream=True) for request in requests]
    with engines(speed, [1, 3] * (MODEL.workers // 2)) as flags:
        (url,), command = proxying.urls([port]), proxying.gateway_command(port, policy, *sizes)
        with engine_rig.started([*command, *flags], LOG, **variables):
            engine_rig.wait_for(lambda: engine_rig.http.get(f"{url}/-/readyz").is_success, 30)
            answers = asyncio.run(engine_rig.replay(requests, bodies, speed * rate, lambda _: url))
    return speed * mean(wait for wait, _ in answers)


def mixed_speeds(requests, release, rate, speed=30):
    print("| policy | mean seconds to a first token | the release's | ratio |")
    for policy in ("least-loaded", "prefix-aware"):
        ours = first_token(requests, policy, rate, speed)
        theirs = first_token(requests, policy, rate, speed, PYTHONPATH=str(release.resolve()))
        print(f"| {policy} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--release", type=Path, help="its folder src")
    parser.add_argument("--rate", type=float, default=2 / 3, help="as the fleet is 2/3 as fast")
    given = parser.parse_args()
    requests = read_requests(given.trace, MODEL.block_tokens)
    if given.release:
        mixed_speeds(requests[:4_000], given.release, given.rate)
    else:
        four_gateways(requests)


if __name__ == "__main__":
    main()
