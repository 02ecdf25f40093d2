"""Replays LLM requests through real `Router`s, onto the workers of `engine_model.py`.

Each request comes through a gateway that is drawn at random. A failing worker answers every request
with an error at once, and the request gets one more try.
"""

import heapq
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
from msgspec import Struct

from moorage.formats.requests_file import TracedRequest
from moorage.replay.engine_model import Engine
from moorage.routing import Permit, Router, Worker
from moorage.routing.cache_index import Blocks, CacheIndex
from moorage.routing.splitting import SPLIT_TOKENS

REPORT_SECONDS = 1  # between two readings of a worker's load, as in the gateway


class Model(Struct, frozen=True, kw_only=True):
    """`rate` multiplies the trace's rate of arrival. `failing`, `slow` and `prefillers` are workers."""

    workers: int = 8
    cache_blocks: int = 4_000
    block_tokens: int = 512
    prefill_tokens_per_second: int = 10_000
    decode_ms_per_token: int = 30
    rate: float = 1
    failing: int = 0  # the first ones
    slow: int = 0  # spread evenly
    slowdown: float = 3
    prefillers: int = 0  # the last ones. All others then decode
    gateways: int = 1
    cache_events: bool = False  # gateways follow the caches, and are not told their sizes
    restart: bool = False  # of the first gateway, halfway through


class RoutingResult(Struct, frozen=True, kw_only=True):
    """`hit_rate` is a percentage of blocks, and `failed` and `split` of requests.

    `busiest` is one worker's prefill over the mean.
    """

    hit_rate: float
    failed: float
    busiest: float
    first_token_mean: float
    first_token_p50: float
    first_token_p99: float
    curve: tuple[float, ...]  # seconds to the first token, at each percentile from 0 to 100
    split: float = 0


def pooled_hit_rate(requests: Sequence[TracedRequest], model: Model) -> float:
    """The hit rate of one cache as large as all the workers' together: a policy's target."""
    cache, hits = CacheIndex(model.workers * model.cache_blocks), 0
    for request in requests:
        hits += cache.match(request.hash_ids)
        cache.add(request.hash_ids)
    return _percent(hits, requests)


def run(
    requests: Sequence[TracedRequest], model: Model, policy: str, seed: int = 0
) -> RoutingResult:
    replay, waits = _Replay(model, policy, seed), []
    for number, request in enumerate(requests):
        replay.advance((request.timestamp - requests[0].timestamp) / 1_000 / model.rate)
        if model.restart and number == len(requests) // 2:
            replay.restart()
        if (wait := replay.serve(request)) is not None:
            waits.append(wait)

    failed, waits = len(requests) - len(waits), waits or [0.0]
    curve = tuple(np.percentile(waits, range(101)).tolist())
    prefilled = [engine.prefilled for engine in replay.engines.values()]
    return RoutingResult(
        hit_rate=_percent(replay.hits, requests),
        failed=100 * failed / len(requests),
        busiest=max(prefilled) * model.workers / sum(prefilled) if any(prefilled) else 1,
        first_token_mean=sum(waits) / len(waits),
        first_token_p50=curve[50],
        first_token_p99=curve[99],
        curve=curve,
        split=100 * replay.splits / len(requests),
    )


class _Replay:
    def __init__(self, model: Model, policy: str, seed: int) -> None:
        self._model, self._policy, self._now = model, policy, 0.0
        self._sample, self._balancer = random.Random(seed).randrange, random.Random(seed + 1)
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self.hits = self.splits = 0
        self.engines = {str(number): _engine(number, model) for number in range(model.workers)}
        self._routers = [self._new_router() for _ in range(model.gateways)]
        self._read_at = [0.0] * model.gateways

    def _new_router(self) -> Router:
        """With cache events it knows the caches at once, as after a replay of the events so far."""
        model = self._model
        workers = [_worker(number, model) for number in range(model.workers)]
        router = Router(workers, policy=self._policy, clock=lambda: self._now, sample=self._sample)
        if model.cache_events:
            for name, engine in self.engines.items():
                router.report_cache(name, stored=engine.published)
        return router

    def restart(self) -> None:
        self._routers[0] = self._new_router()

    def advance(self, to: float) -> None:
        self._now = to
        while self._due and self._due[0][0] <= to:
            heapq.heappop(self._due)[2]()

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._order), action))

    def serve(self, request: TracedRequest) -> float | None:
        """The seconds to its first token, or None if it fails."""
        permit = self._acquire(self._gateway(), request.hash_ids)
        if permit is None:
            return None
        computing = permit.prefill or permit
        prefiller, decoder = self.engines[computing.worker.name], self.engines[permit.worker.name]
        cached = prefiller.cache.match(request.hash_ids)
        tokens = max(request.input_length - cached * self._model.block_tokens, 0)
        first_token = prefiller.prefill(tokens, self._now)
        self._at(first_token, partial(prefiller.begin, decoder))
        self._at(first_token, permit.responding)
        for name in dict.fromkeys([computing.worker.name, permit.worker.name]):
            self.engines[name].cache.add(request.hash_ids)
            if self._model.cache_events:
                self._at(first_token, partial(self._publish, name, *self.engines[name].changes()))
        last_token = first_token + request.output_length * decoder.token_seconds
        self._at(last_token, partial(decoder.end, request.output_length))
        self._at(last_token, permit.release)
        self.hits += cached
        self.splits += permit.prefill is not None
        return first_token - self._now

    def _gateway(self) -> Router:
        number = self._balancer.randrange(len(self._routers))
        router, reads_loads = self._routers[number], self._model.gateways > 1 or self._model.slow
        if reads_loads and self._now >= self._read_at[number] + REPORT_SECONDS:
            self._read_at[number] = self._now
            for name, engine in self.engines.items():
                router.report_load(name, engine.load())
        return router

    def _publish(self, name: str, stored: Blocks, removed: Blocks) -> None:
        self.engines[name].publish(stored, removed)
        for router in self._routers:
            router.report_cache(name, stored=stored, removed=removed)

    def _acquire(self, router: Router, prefix: Blocks) -> Permit | None:
        """A permit on a worker that does not fail, tried for as the gateway does."""
        model = self._model
        split_over = SPLIT_TOKENS // model.block_tokens if model.prefillers else None
        first = router.acquire(prefix=prefix, split_over=split_over)
        if int(first.worker.name) >= model.failing:
            return first
        may_retry = router.available(avoid=[first.worker.name]) and first.claim_retry()
        first.release("error")
        if may_retry:
            second = router.acquire(prefix=prefix, split_over=split_over, retry_of=first)
            if int(second.worker.name) >= model.failing:
                return second
            second.release("error")
        return None


def _worker(number: int, model: Model) -> Worker:
    is_prefiller = number >= model.workers - model.prefillers
    role = "prefill" if is_prefiller else "decode" if model.prefillers else "both"
    return Worker(
        str(number), cache_blocks=0 if model.cache_events else model.cache_blocks, role=role
    )


def _engine(number: int, model: Model) -> Engine:
    slowness = model.slowdown if number * model.slow % model.workers < model.slow else 1
    return Engine(
        model.cache_blocks,
        model.prefill_tokens_per_second / slowness,
        model.decode_ms_per_token / 1_000 * slowness,
        has_events=model.cache_events,
    )


def _percent(blocks: int, requests: Sequence[TracedRequest]) -> float:
    return 100 * blocks / max(sum(len(request.hash_ids) for request in requests), 1)
