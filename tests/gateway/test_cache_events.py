"""A real gateway, following the caches of simulated engines."""

import json
import random
import threading
import time

import pytest

from tests.gateway.engine import Engine, json_reply
from tests.gateway.rig import CHAT, reply
from tests.services import eventually


def words(topic, count):
    return " ".join(f"{topic}{number}" for number in range(count))


def sources(proxy, subject="cache"):
    return [own["sources"].get(subject) for own in proxy.http.get("/-/workers").json()["workers"]]


def following(gateway, engines, *flags):
    proxy = gateway(engines, "--policy", "prefix-aware", "--cache-events", *flags)
    eventually(lambda: sources(proxy) == [engine.dialect for engine in engines])
    return proxy


def ask(proxy, text, **more):
    """The tokens that the gateway predicts to be cached, and those that are."""
    before = sum(proxy.metric("prefix_hits_total"))
    answer = proxy.http.post(CHAT, json={"messages": [{"role": "user", "content": text}], **more})
    assert answer.status_code == 200, answer.text
    cached = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return 16 * (sum(proxy.metric("prefix_hits_total")) - before), cached


def in_step(proxy, engines, seconds=5):
    held = [len(engine.cache) * engine.block_size // 16 for engine in engines]
    eventually(lambda: proxy.metric("indexed_blocks") == held, seconds)


@pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 64, "is_old": True}, {"dialect": "sglang", "block_size": 32}],
    ids=["vllm", "old vllm", "sglang"],
)
def test_predicted_hits_are_the_engines_own_evictions_included(gateway, workers, options):
    engines = workers(2, Engine, blocks=384 // options.get("block_size", 16), **options)
    proxy, draw, seen = following(gateway, engines), random.Random(1), []
    for _ in range(30):
        seen.append(ask(proxy, words(draw.choice("abcdefgh"), draw.randrange(100, 200))))
        in_step(proxy, engines)
    predicted, cached = zip(*seen, strict=True)
    assert predicted == cached
    assert 8 < cached.count(0) < 25


def test_gateways_agree_and_one_that_starts_late_catches_up(gateway, workers):
    engines = workers(4, Engine)
    first = following(gateway, engines)
    for topic in "abcdef":
        ask(first, words(topic, 100))
    late = following(gateway, engines)
    in_step(late, engines)
    assert [ask(late, words(topic, 120)) for topic in "abcdef"] == [(96, 96)] * 6


def test_blocks_under_a_prefix_that_is_older_than_the_replay_are_found(gateway, workers):
    (engine,) = workers(1, Engine, kept=3)
    first, system = following(gateway, [engine]), words("system", 63)
    for topic in "abcd":
        ask(first, f"{system} {words(topic, 70)}")
    late = following(gateway, [engine])
    assert ask(late, f"{system} {words('new', 70)}") == (0, 64)
    eventually(lambda: late.metric("indexed_blocks") == [4 + 4 * 4])
    assert ask(late, f"{system} {words('c', 70)}") == (128, 128)


@pytest.mark.parametrize("fault", ["lost", "repeated", "out of order", "garbage"])
def test_faulty_events_are_mended_by_a_replay(gateway, workers, fault):
    (engine,) = workers(1, Engine, blocks=12)
    proxy, publisher, held_back = following(gateway, [engine]), engine.publisher, []
    for number in range(9):
        publisher.send = held_back.append if number % 3 == 1 else publisher.really_send
        ask(proxy, words(f"t{number}-", 70))
        if number % 3 == 2:
            frames = held_back.pop()
            late = {
                "lost": [],
                "repeated": [publisher.kept[-1], publisher.kept[0]],
                "out of order": [frames],
                "garbage": [[b"?"], [b"", b"short", b""], [b"", frames[1], b"\xc1 no msgpack"]],
            }
            for each in late[fault]:
                publisher.really_send(each)
    in_step(proxy, [engine])
    assert ask(proxy, words("t7-", 70)) == (64, 64)
    assert ask(proxy, words("t1-", 70)) == (0, 0)


def test_a_gap_that_cannot_be_filled_gives_no_false_hit(gateway, workers):
    (engine,) = workers(1, Engine, blocks=8, kept=1)
    proxy, publisher = following(gateway, [engine]), engine.publisher
    ask(proxy, words("a", 70))
    in_step(proxy, [engine])
    publisher.send = lambda frames: None
    ask(proxy, words("b", 140))
    publisher.send = publisher.really_send
    ask(proxy, words("c", 70))
    eventually(lambda: proxy.metric("event_losses_total") == [1])
    assert ask(proxy, words("a", 70)) == (0, 0)


def test_an_engine_that_restarts_is_followed_anew(gateway, workers):
    (engine,) = workers(1, Engine)
    proxy = following(gateway, [engine])
    ask(proxy, words("a", 70))
    engine.restart()
    eventually(
        lambda: proxy.logged("worker does not report its cache") and sources(proxy) == ["vllm"]
    )
    assert ask(proxy, words("a", 70)) == (0, 0)
    in_step(proxy, [engine])
    assert ask(proxy, words("a", 70)) == (64, 64)


def test_a_hanging_tokenizer_delays_one_request_and_then_none(gateway, workers):
    (engine,) = workers(1, Engine)
    proxy, never = following(gateway, [engine]), threading.Event()
    engine.own_routes["/tokenize"] = lambda: b"" * never.wait(20)
    predicted = [ask(proxy, words("a", 100))[0] for _ in range(3)]
    assert predicted[0] == 0 < predicted[1]
    assert proxy.metric("tokenize_failures_total") == [1]
    never.set()


def test_a_prompt_that_cannot_be_tokenized_costs_no_other_its_hits(gateway, workers):
    (engine,) = workers(1, Engine)
    proxy = following(gateway, [engine])
    ask(proxy, words("a", 70))
    engine.own_routes["/tokenize"] = lambda: reply(status=500)
    for _ in range(4):
        ask(proxy, "odd")
    assert sources(proxy, "tokens") == ["estimate: /tokenize answered 500, with no tokens"]
    engine.own_routes.clear()
    assert (ask(proxy, words("a", 70)), sources(proxy, "tokens")) == ((64, 64), ["vllm"])


def test_an_adapter_that_no_event_has_named_has_no_hits(gateway, workers):
    (engine,) = workers(1, Engine)
    listing = {"data": [{"id": "base", "parent": None}, {"id": "sql", "parent": "base"}]}
    engine.own_routes["/v1/models"] = lambda: json_reply(listing)
    proxy = following(gateway, [engine])
    ask(proxy, words("a", 70), model="base")
    assert ask(proxy, words("a", 70), model="sql")[0] == 0


def test_a_client_may_leave_while_its_prompt_is_tokenized(gateway, workers):
    (engine,) = workers(1, Engine)
    proxy, asked = following(gateway, [engine]), threading.Event()
    engine.own_routes["/tokenize"] = lambda: asked.set() or time.sleep(0.3) or json_reply({})
    body = json.dumps({"prompt": "a b"}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
    with proxy.send(head + body):
        assert asked.wait(5)
    time.sleep(0.5)
    assert engine.seen == []


def test_token_ids_need_no_tokenizer_and_a_salted_prompt_is_estimated(gateway, workers):
    (engine,) = workers(1, Engine)
    proxy = following(gateway, [engine])
    engine.own_routes["/tokenize"] = lambda: reply(status=500)
    for _ in range(2):
        proxy.http.post("/v1/completions", json={"prompt": list(range(70))})
        in_step(proxy, [engine])
    assert proxy.metric("prefix_hits_total") == [4]
    assert ask(proxy, words("a", 70), cache_salt="one")[0] == 0
    assert ask(proxy, words("a", 70), cache_salt="two")[0] == 0
    assert proxy.metric("tokenize_failures_total") == [0]


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (json_reply({}), "started without --kv-events-config"),
        (json_reply({"0": {"endpoint": "tcp://127.0.0.1:5557"}}), "does not listen"),
        (json_reply({rank: {"endpoint": "tcp://*:1"} for rank in "01"}), "several data-parallel"),
        (json_reply({"0": 5}), "is not as expected"),
        (reply(status=401), "answered 401"),
        (reply(status=404), "give it an events_port"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_worker_without_events_is_estimated_and_says_why(gateway, workers, answer, why):
    (engine,) = workers(1, Engine)
    engine.own_routes["/kv_event_sources"] = lambda: answer
    proxy = gateway([engine], "--policy", "prefix-aware", "--cache-events")
    eventually(lambda: why in sources(proxy)[0])
    assert proxy.metric("reported", subject="cache") == [0]
    assert ask(proxy, words("a", 100))[0] == 0 < ask(proxy, words("a", 100))[0]


def test_ports_can_be_given_and_a_worker_can_leave(gateway, workers, tmp_path):
    engines, path = workers(2, Engine), tmp_path / "workers.json"
    entries = []
    for engine in engines:
        engine.own_routes["/kv_event_sources"] = lambda: reply(status=404)
        entries.append({"url": engine.url, "events_port": engine.publisher.ports[0]})
    path.write_text(json.dumps({"workers": entries}))
    proxy = gateway([], "--policy", "prefix-aware", "--cache-events", "--workers-file", str(path))
    eventually(lambda: sources(proxy) == ["vllm", "vllm"])
    path.write_text(json.dumps({"workers": entries[1:]}))
    eventually(lambda: sources(proxy) == ["vllm"])
    ask(proxy, words("a", 70))
    in_step(proxy, engines[1:])
