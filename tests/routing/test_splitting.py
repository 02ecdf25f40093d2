import pytest

from moorage.routing import Router, Unroutable, Worker
from moorage.routing.router import POLICIES

LONG = list(range(20))


def split_router(policy="prefix-aware", prefillers=2, decoders=2, **options):
    workers = [Worker(f"p{i}", role="prefill", **options) for i in range(prefillers)]
    return Router(
        workers + [Worker(f"d{i}", role="decode") for i in range(decoders)], policy=policy
    )


def in_flight(router):
    return {state.worker.name: state.in_flight for state in router.workers() if state.in_flight}


@pytest.mark.parametrize("size", [2, 30])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_prefiller_is_chosen_by_its_cache(policy, size):
    router = split_router(policy, size, size)
    with router.acquire(prefix=LONG, split_over=4) as first:
        pass
    second = router.acquire(prefix=[*LONG[:10], *"abcdefghij"], split_over=4)
    assert second.worker.role == "decode"
    assert (second.prefill.worker, second.prefill.cache_hits) == (first.prefill.worker, 10)


def test_the_decoder_is_chosen_by_its_load():
    router = split_router()
    first = router.acquire(prefix=LONG, split_over=4)
    assert router.acquire(prefix=[*LONG[:10], *"abcdefghij"], split_over=4).worker != first.worker


def test_a_short_or_mostly_cached_prompt_is_not_split():
    router = split_router()
    assert router.acquire(prefix=list("abcd"), split_over=4).prefill is None
    first = router.acquire(prefix=LONG, split_over=1)
    follow_up = router.acquire(prefix=[*LONG, "x", "y", "z"], split_over=1)
    assert (follow_up.worker, follow_up.prefill) == (first.worker, None)


def test_a_prefiller_is_held_until_the_decoder_responds():
    router = split_router(prefillers=1, decoders=1)
    permit = router.acquire(prefix=LONG, split_over=0)
    permit.prefill.responding()
    assert in_flight(router) == {"p0": 1, "d0": 1}
    permit.responding()
    assert in_flight(router) == {"d0": 1}
    permit.release()
    router.acquire(prefix=list("another"), split_over=0).release("failed")
    assert in_flight(router) == {}
    assert not router.worker("p0").inhibited


def test_with_no_prefiller_free_the_decoder_does_it_all():
    router = split_router(prefillers=1, cap=1)
    assert router.acquire(prefix=LONG, split_over=0).prefill is not None
    assert router.acquire(prefix=list("another"), split_over=0).prefill is None


def test_only_a_decode_worker_takes_a_split():
    router = Router([Worker("p", role="prefill"), Worker("whole")])
    permit = router.acquire(prefix=LONG, split_over=0)
    assert (permit.worker.name, permit.prefill) == ("whole", None)


def test_a_prefiller_answers_only_what_is_pinned_to_it():
    router = Router([Worker("p", role="prefill", models=["m"])])
    with pytest.raises(Unroutable) as refusal:
        router.acquire(model="m")
    assert refusal.value.code == "no_worker"
    assert router.acquire(model="m", pin="p").worker.name == "p"


@pytest.mark.parametrize("model", ["b", None])
def test_a_prefiller_of_another_model_is_not_chosen(model):
    router = Router([Worker("p", role="prefill"), Worker("d", role="decode", models=["b"])])
    assert router.acquire(model=model, prefix=LONG, split_over=0).prefill is not None
    router.listed("p", ["a"])
    assert router.acquire(model=model, prefix=list("another"), split_over=0).prefill is None


def test_a_policy_that_reads_no_prefix_takes_any():
    assert Router([Worker("a")]).acquire(prefix=None).worker.name == "a"
