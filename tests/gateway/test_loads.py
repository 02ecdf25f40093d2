"""A real gateway, reading the gauges of simulated engines."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage.gateway.engines.loads import read_page
from moorage.routing import LoadReport
from tests.gateway.engine import Engine
from tests.gateway.rig import CHAT, reply
from tests.gateway.test_cache_events import sources
from tests.services import eventually

QUICK = "--policy", "least-loaded", "--health-interval", "0.1s"


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_a_worker_that_others_keep_busy_is_passed_over(gateway, workers, dialect):
    busy, idle = workers(2, Engine, dialect=dialect)
    busy.running = 5
    proxy = gateway([busy, idle], *QUICK)
    eventually(lambda: proxy.metric("others") == [5, 0])
    for _ in range(10):
        proxy.http.post(CHAT, json={})
    assert (len(busy.seen), len(idle.seen)) == (0, 10)
    assert sources(proxy, "load") == [dialect, dialect]


def test_speeds_are_learned(gateway, workers):
    engines = workers(1, Engine, token_seconds=0.001) + workers(1, Engine, token_seconds=0.004)
    proxy = gateway(engines, *QUICK)
    eventually(lambda: sources(proxy, "load") == ["vllm", "vllm"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: proxy.http.post(CHAT, json={"max_tokens": 20}), range(40)))
    eventually(lambda: proxy.metric("slowness") == [1, 4])


@pytest.mark.parametrize("fault", ["hangs", "fails", "lies"])
def test_gauges_that_fail_leave_the_gateways_own_counts(gateway, workers, fault):
    (engine,), never = workers(1, Engine), threading.Event()
    engine.running = 5
    proxy = gateway([engine], *QUICK)
    eventually(lambda: proxy.metric("others") == [5])
    engine.own_routes["/metrics"] = {
        "hangs": lambda: b"" * never.wait(20),
        "fails": lambda: reply(status=500),
        "lies": lambda: reply(b"vllm:num_requests_running NaN\n"),
    }[fault]
    eventually(lambda: proxy.metric("others") == [0])
    assert sources(proxy, "load")[0].startswith("estimate: ")
    assert proxy.http.post(CHAT, json={}).status_code == 200
    never.set()


@pytest.mark.parametrize("flags", [("--metrics-path", "none", *QUICK), ("--policy", "random")])
def test_gauges_are_not_always_read(gateway, workers, flags):
    assert sources(gateway(workers(1, Engine), *flags), "load") == [None]


def test_ranks_are_summed_and_other_labels_are_not():
    page = b"""# HELP sglang:num_running_reqs The number of running requests.
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 5.0
sglang:num_running_reqs{dp_rank="0",priority="1",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 5.0
sglang:num_running_reqs{dp_rank="1",model_name="a} 9 b",tp_rank="2"} 2.0
sglang:num_running_reqs_offline_batch{dp_rank="1"} 70.0
sglang:token_usage{dp_rank="0"} 0.25
sglang:token_usage{dp_rank="1"} 5e-1 1700000000
"""
    assert read_page(page) == ("sglang", LoadReport(running=7, cache_used=0.5))


def test_llama_cpp():
    page = b"llamacpp:requests_processing 2\r\nllamacpp:requests_deferred 1\r\n"
    assert read_page(page) == ("llama.cpp", LoadReport(running=2, waiting=1))
