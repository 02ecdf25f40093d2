import asyncio
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from moorage import InvalidInput, NotFound
from moorage.routing import Router, Unroutable, Worker
from moorage.routing import router as module
from moorage.routing.permit import OUTCOMES


def router_of(names, cap=None, **options):
    return Router([Worker(name, cap=cap) for name in names], **options)


def counts(router, field="in_flight"):
    return [getattr(each, field) for each in router.workers()]


def used(router, times=12, **request):
    permits = []
    for _ in range(times):
        with router.acquire(**request) as permit:
            permits.append(permit)
    return "".join(sorted({permit.worker.name for permit in permits}))


def refusal(router, **request):
    with pytest.raises(Unroutable) as raised:
        router.acquire(**request)
    return raised.value.code


@pytest.mark.usefixtures("busy_threads")
def test_choosing_and_counting_are_one_step_under_threads():
    router = router_of("abc")
    with ThreadPoolExecutor(16) as threads:
        for _ in range(20):
            permits = list(threads.map(lambda _: router.acquire(), range(90)))
            assert counts(router) == [30, 30, 30]
            list(threads.map(lambda permit: permit.release(), [p for p in permits for _ in "12"]))
            assert counts(router) == counts(router, "occupancy") == [0, 0, 0]


def test_cancelled_tasks_give_their_permits_back():
    router = router_of("abc")

    async def request():
        with router.acquire():
            await asyncio.Event().wait()

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(90)]
        await asyncio.sleep(0)
        assert counts(router) == [30, 30, 30]
        assert len(tasks) == 90

    asyncio.run(main())
    assert counts(router) == [0, 0, 0]
    assert not any(counts(router, "inhibited"))


@pytest.mark.parametrize("policy", module.POLICIES)
@pytest.mark.parametrize("how", [{}, {"pin": "a"}, {"key": "chat"}])
def test_every_request_is_in_flight_and_only_some_policies_take_occupancy(policy, how):
    router = router_of("a", policy=policy)
    router.acquire(**how), router.acquire(**how)
    assert counts(router) == [2]
    assert counts(router, "occupancy") == [0 if policy in ("round-robin", "random") else 2]


@pytest.mark.parametrize("policy", module.POLICIES)
def test_a_refusal_comes_only_when_all_are_at_their_cap(policy):
    router = router_of("abcd", cap=2, policy=policy)
    permits = [router.acquire(pin=name) for name in "aabbcc"]
    assert [router.acquire().worker.name for _ in "12"] == ["d", "d"]
    assert refusal(router) == "at_capacity"
    permits[2].release()
    assert used(router) == "b"


def test_an_old_permit_cannot_lower_the_count_of_a_worker_that_came_back():
    router = router_of("a", cap=1)
    old = router.acquire()
    router.remove_worker("a")
    assert refusal(router) == "no_worker"
    router.put_worker(Worker("a", cap=1))
    router.acquire()
    old.release("failed")
    assert (counts(router), counts(router, "inhibited"), refusal(router)) == (
        [1],
        [False],
        "at_capacity",
    )


def test_candidates_serve_the_model_are_ready_and_are_not_draining():
    declared = Worker("a", models="x"), Worker("b", models=["x", "y"]), Worker("c", ready=False)
    router = Router(declared, policy="round-robin")
    assert [used(router, model=model) for model in ("x", "y", None)] == ["ab", "b", "ab"]
    router.checked("c", passed=True)
    router.drain("b")
    assert [used(router, model=model) for model in ("x", "y", "z")] == ["ac", "c", "c"]
    router.remove_worker("c")
    assert (refusal(router, model="y"), refusal(router, model="z")) == (
        "no_worker",
        "unknown_model",
    )
    router.undrain("b")
    assert used(router, model="y") == "b"


def test_inhibition_lasts_five_seconds_and_longer_on_repeats(clock):
    router = router_of("ab", policy="round-robin", clock=clock)
    for seconds in (5, 10, 20, 40, 60, 60):
        for permit in [router.acquire(pin="a") for _ in range(3)]:
            permit.release("failed")
        clock.now += seconds - 0.1
        assert used(router) == "b"
        clock.now += 0.1
        assert not router.worker("a").inhibited
    assert used(router) == "ab"
    router.acquire(pin="a").release("failed")
    clock.now += 5
    assert used(router) == "ab"


def test_a_reply_that_began_before_a_failure_does_not_lift_the_inhibition(clock):
    router = router_of("a", clock=clock)
    earlier = router.acquire()
    router.acquire().release("failed")
    earlier.release()
    assert router.worker("a").inhibited
    router.acquire().release()  # all are inhibited, so one is tried anyway
    assert not router.worker("a").inhibited


def test_a_check_that_passes_ends_only_what_it_disproves(clock):
    router = router_of("abcd", policy="round-robin", clock=clock)
    router.acquire(pin="a").release("failed")
    router.acquire(pin="b").release("unreachable")
    router.checked("c", passed=False)
    assert used(router) == "d"
    for name in "abc":
        router.checked(name, passed=True)
    assert used(router) == "bcd"


def test_a_failed_check_outlasts_the_next_one_however_slow(clock):
    router = router_of("ab", policy="round-robin", clock=clock)
    router.checked("a", passed=False)
    clock.now += 59
    assert used(router) == "b"
    clock.now += 1
    assert used(router) == "ab"


def test_each_model_has_its_own_turns():
    router = Router([Worker(m + n, models=m) for m in "ab" for n in "12"], policy="round-robin")
    for turn in range(40):
        router.acquire(model="ab"[turn % 2])
        router.put_worker(Worker("b2", models="b"))
    assert counts(router) == [10, 10, 10, 10]


@pytest.mark.parametrize(
    "given", [{"avoid": "ab"}, {"prefix": "text"}, {"key": [1]}, {"prefix": [1, [2]]}]
)
def test_a_bad_request_is_refused_and_takes_nothing(given):
    router = router_of("a", policy="prefix-aware")
    with pytest.raises(InvalidInput):
        router.acquire(**given)
    assert counts(router) == counts(router, "queued_blocks") == [0]


def test_an_overloaded_worker_is_passed_over_briefly_unless_all_are(clock):
    router = router_of("ab", cap=1, policy="round-robin", clock=clock)
    router.acquire(pin="a").release("overloaded")
    assert (used(router), router.available(avoid=["b"])) == ("b", False)
    with router.acquire() as permit:
        assert refusal(router) == "at_capacity"
        permit.release("overloaded")
    assert used(router) == "ab"
    clock.now += 1
    assert used(router) == "ab"


def test_a_key_sticks_while_its_worker_is_available_and_takes_no_turns(monkeypatch):
    router = router_of("abc", policy="round-robin")
    assert used(router, key="k") == "a"
    assert [used(router, 1) + used(router, 1, key="k") for _ in range(3)] == ["ba", "ca", "aa"]
    router.drain("a")
    moved = used(router, key="k")
    router.undrain("a")
    assert used(router, key="k") == moved != "a"
    monkeypatch.setattr(module, "MAX_KEYS", 5)
    for key in range(20):
        used(router, 1, key=key)
    assert len(router._sticky) == 5


def test_a_pin_is_never_served_by_another():
    router = router_of("ab", cap=1)
    router.acquire(pin="a")
    router.drain("b")
    assert [refusal(router, pin=name) for name in "abz"] == [
        "at_capacity",
        "no_worker",
        "no_worker",
    ]


def test_device_aware_remembers_whole_items():
    router = Router([Worker("cpu", device="cpu"), Worker("gpu")], policy="device-aware")
    assert Counter(router.acquire().worker.name for _ in range(9)) == {"gpu": 8, "cpu": 1}
    router.acquire(pin="cpu", items=["cat", "dog"]).release()
    hit = router.acquire(items=["dog", "cat", "dog"])
    assert (hit.worker.name, hit.cache_hits, counts(router, "occupancy")) == ("cpu", 2, [1, 8])
    assert router.acquire(items=["cat", "owl"]).worker.name == "gpu"


@pytest.mark.parametrize("policy", module.POLICIES)
def test_counts_and_lists_stay_right_under_random_use(policy, clock):
    random = Random(policy)
    router, permits = Router(policy=policy, clock=clock, sample=random.randrange), []
    for _ in range(3_000):
        name, step, model = random.choice("abcde"), random.random(), random.choice(["x", "y", None])
        clock.now += random.random()
        try:
            if step < 0.4:
                before = {each.worker.name: each for each in router.workers()}
                permits.append(router.acquire(model=model, prefix=range(random.randrange(9))))
                got = before[permits[-1].worker.name]
                assert got.in_flight < got.worker.cap
                assert not got.draining
                assert model is None or model in (got.worker.models or [model])
            elif step < 0.8 and permits:
                permits.pop(random.randrange(len(permits))).release(random.choice(OUTCOMES))
            elif step < 0.9:
                router.put_worker(Worker(name, cap=random.randint(1, 4), models=model))
            else:
                random.choice([router.drain, router.undrain, router.remove_worker])(name)
        except (Unroutable, NotFound):
            pass
        states = [each for each in router.workers() if not (each.draining or each.inhibited)]
        assert [slot.worker for slot in router._subset(None).available] == [
            s.worker for s in states if s.in_flight < s.worker.cap and not s.overloaded
        ]
    for permit in permits:
        permit.release()
    assert not any(counts(router) + counts(router, "occupancy") + counts(router, "queued_blocks"))


def test_bad_workers_are_refused():
    for build in (
        lambda: Worker(""),
        lambda: Worker("a", cap=0),
        lambda: Worker("a", device="tpu?"),
        lambda: Router(["a"]),
        lambda: router_of("aa"),
        lambda: router_of("a").acquire().release("fine"),
    ):
        with pytest.raises(InvalidInput):
            build()


@pytest.mark.parametrize("seed", range(5))
def test_among_many_workers_the_least_loaded_is_chosen_whatever_happens(seed):
    draw, now = random.Random(seed), [0]

    def worker(number):
        return Worker(f"w{number}", cap=draw.choice([None, 2]), models=draw.choice([(), "a", "b"]))

    router, permits = Router(map(worker, range(40)), clock=lambda: now[0]), []
    for _ in range(2_000):
        now[0] += 0.1
        model, name = draw.choice([None, "a", "b"]), f"w{draw.randrange(40)}"
        loads = {
            own.worker.name: own.occupancy
            for own in router.workers()
            if not (own.draining or own.inhibited or own.overloaded)
            and own.in_flight < (own.worker.cap or 10**9)
            and (model is None or not own.worker.models or model in own.worker.models)
        }
        permits.append(router.acquire(model=model))
        assert loads[permits[-1].worker.name] == min(loads.values())
        if draw.random() < 0.95:
            outcome = draw.choice(["served"] * 30 + ["overloaded", "unreachable", "cancelled"])
            permits.pop(draw.randrange(len(permits))).release(outcome)
        if draw.random() < 0.05:
            draw.choice([router.drain, router.undrain, router.undrain, router.undrain])(name)
        if draw.random() < 0.01:
            router.put_worker(worker(name[1:]))


def test_each_of_many_equals_is_chosen_about_as_often():
    router, chosen = Router(Worker(f"w{n}") for n in range(20)), Counter()
    for _ in range(20_000):
        with router.acquire() as permit:
            chosen[permit.worker.name] += 1
    assert (len(chosen), min(chosen.values()) > 750) == (20, True)
