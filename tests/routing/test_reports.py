"""What workers report of their loads and caches."""

from collections import Counter

import pytest

from moorage import InvalidInput
from moorage.routing import LoadReport, Router, Worker


def router_of(names, **options):
    return Router([Worker(name) for name in names], **options)


def shares(router, count, **asked):
    return Counter(router.acquire(**asked).worker.name for _ in range(count))


def generate(router, **seconds_for_a_token):
    for tokens in (0, 100, 200):
        for name, seconds in seconds_for_a_token.items():
            router.report_load(name, LoadReport(running=0, tokens=tokens, seconds=tokens * seconds))


@pytest.mark.parametrize("policy", ["least-loaded", "p2c", "device-aware"])
def test_requests_from_other_routers_count_as_load(policy):
    router = router_of("ab", policy=policy)
    for _ in range(6):
        router.report_load("a", LoadReport(running=7, waiting=3))
    assert router.worker("a").others == 10
    assert shares(router, 10) == {"b": 10}


def test_a_routers_own_requests_are_not_counted_twice():
    router = router_of("a")
    shares(router, 5)
    router.report_load("a", LoadReport(running=5))
    assert router.worker("a").others == 0


@pytest.mark.parametrize("workers", [2, 40])
@pytest.mark.parametrize("policy", ["least-loaded", "device-aware", "prefix-aware"])
def test_a_worker_that_is_three_times_slower_gets_a_third(policy, workers):
    names = [f"w{number}" for number in range(workers)]
    router = router_of(names, policy=policy)
    generate(router, **{name: 0.03 if i % 2 else 0.01 for i, name in enumerate(names)})
    got = Counter(router.acquire(prefix=[n]).worker.name for n in range(20 * workers))
    slow = sum(got[name] for name in names[1::2])
    assert 0.2 <= slow / got.total() <= 0.3


def test_alike_workers_stay_alike_and_other_models_are_not_compared():
    router = Router([Worker("a"), Worker("b"), Worker("large", models=["large"])])
    generate(router, a=0.010, b=0.012, large=0.1)
    assert [state.slowness for state in router.workers()] == [1, 1, 1]


def test_a_slow_worker_that_generates_nothing_is_tried_again_in_the_end():
    now = 0
    router = router_of("ab", clock=lambda: now)
    generate(router, a=0.01, b=0.04)
    assert router.worker("b").slowness == 4
    now = 200
    for name, seconds in ("a", 2), ("b", 8):
        router.report_load(name, LoadReport(running=0, tokens=200, seconds=seconds))
    assert router.worker("b").slowness == 1


def test_no_report_goes_back_to_the_routers_own_counts():
    router = router_of("ab")
    router.report_load("a", LoadReport(running=50, cache_used=1))
    assert router.worker("a").slowness == 2
    router.report_load("a", None)
    assert shares(router, 10) == {"a": 5, "b": 5}


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "3", None])
def test_a_report_has_plain_numbers(bad):
    with pytest.raises(InvalidInput, match="waiting: expected a number from 0 up"):
        LoadReport(running=1, waiting=bad)


@pytest.mark.parametrize("workers", [3, 50])
def test_a_reported_cache_replaces_the_estimate(workers):
    router = router_of(map(str, range(workers)), policy="prefix-aware")
    for number in range(workers):
        router.report_cache(str(number))
    router.acquire(prefix=[7, 8, 9]).release()
    with router.acquire(prefix=[7, 8, 9]) as permit:
        assert permit.cache_hits == 0
    router.report_cache("2", stored=[7, 8, 9, 9])
    router.report_cache("2", removed=[9])
    with router.acquire(prefix=[7, 8, 9]) as permit:
        assert (permit.worker.name, permit.cache_hits) == ("2", 3)
    router.report_cache("2", removed=[9, 404])
    with router.acquire(prefix=[7, 8, 9]) as permit:
        assert (permit.worker.name, permit.cache_hits) == ("2", 2)
    router.restarted("2")
    assert router.acquire(prefix=[7, 8, 9]).cache_hits == 0


def test_an_open_request_counts_as_cached_until_the_worker_has_reported_it():
    router = router_of("ab", policy="prefix-aware")
    router.report_cache("a")
    router.report_cache("b")
    first, second = router.acquire(prefix=[1, 2, 3]), router.acquire(prefix=[1, 2, 3, 4])
    assert (second.worker, second.cache_hits) == (first.worker, 3)
    router.report_cache(first.worker.name, stored=[1, 2])
    first.release()
    second.release()
    assert router.worker(first.worker.name).indexed_blocks == 2


def test_blocks_that_nobody_reports_are_still_estimated():
    router = router_of("a", policy="prefix-aware")
    router.report_cache("a")
    router.acquire(prefix=[1, 2], estimated=True).release()
    assert router.acquire(prefix=[1, 2], estimated=True).cache_hits == 2
