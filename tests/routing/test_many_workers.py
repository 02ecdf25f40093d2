"""Among many workers a router reads indexes and not every worker. It must choose as well."""

import random
from collections import Counter

import pytest

from moorage.routing import LoadReport, Router, Unroutable, Worker
from moorage.routing.router import POLICIES

NAMES = [str(number) for number in range(60)]


def test_a_chat_stays_on_its_worker_and_a_system_prompt_spreads():
    router, homes = Router(map(Worker, NAMES), policy="prefix-aware"), {}
    for turn in range(1, 4):
        for chat in range(600):
            with router.acquire(prefix=["system", *((chat, i) for i in range(8 * turn))]) as permit:
                assert homes.setdefault(chat, permit.worker.name) == permit.worker.name
    counts = Counter(homes.values())
    assert len(counts) == len(NAMES)
    assert max(counts.values()) <= 30


def test_a_holder_of_another_model_or_that_drains_is_not_chosen():
    workers = [Worker(name, models=[f"m{int(name) % 2}"]) for name in NAMES]
    router = Router(workers, policy="prefix-aware")
    first = router.acquire(model="m0", prefix=[1, 2, 3])
    assert router.acquire(model="m1", prefix=[1, 2, 3]).worker.models == ("m1",)
    router.drain(first.worker.name)
    assert router.acquire(model="m0", prefix=[1, 2, 3]).cache_hits == 0


def test_devices_get_the_shares_that_a_scan_gives_them():
    workers = [Worker(name, device="cpu" if int(name) % 3 else "gpu") for name in NAMES]
    indexed, scanning = (
        Router(workers, policy="device-aware", sample=sample) for sample in (None, random.randrange)
    )
    devices = [[own.acquire().worker.device for _ in range(900)] for own in (indexed, scanning)]
    assert devices[0] == devices[1]
    first = indexed.acquire(items=["cat", "dog"])
    assert indexed.acquire(items=["dog", "cat"]).worker == first.worker
    assert indexed.acquire(items=["dog", "bird"]).cache_hits < 2


@pytest.mark.parametrize("policy", POLICIES)
def test_nothing_is_left_behind_by_any_order_of_events(policy):
    draw, permits = random.Random(policy), []
    router = Router(policy=policy)
    for _ in range(4_000):
        name, blocks = (
            draw.choice(NAMES),
            [(draw.randrange(9), i) for i in range(draw.randrange(6))],
        )
        if name not in router._accounts or draw.random() < 0.02:
            role = draw.choice(["both", "decode", "prefill"])
            router.put_worker(Worker(name, cap=2, cache_blocks=draw.randrange(8), role=role))
        match draw.randrange(12):
            case 0:
                draw.choice([router.remove_worker, router.restarted, router.undrain])(name)
            case 1:
                router.report_cache(name, stored=blocks[:2], removed=blocks[2:])
            case 2:
                router.report_load(name, LoadReport(running=draw.randrange(4)))
            case 3 | 4 | 5 | 6 if permits:
                permits.pop(draw.randrange(len(permits))).release()
            case _:
                try:
                    permits.append(router.acquire(prefix=blocks, items=blocks, split_over=1))
                    assert router.worker(permits[-1].worker.name).in_flight <= 2
                except Unroutable:
                    assert not router.available()
    for permit in permits:
        permit.release()
    for state in router.workers():
        assert (state.in_flight, state.occupancy, state.queued_blocks) == (0, 0, 0)
        router.remove_worker(state.worker.name)
    assert router._shortlists._holders == {}
