"""Requests whose prompts are computed on one simulated engine, and answered on another."""

import gzip
import json
import time

import pytest

from tests.gateway.engine import Engine, json_reply
from tests.gateway.rig import CHAT, END, STREAM, chunk, reply, request
from tests.gateway.test_cache_events import in_step, sources, words
from tests.services import eventually

LONG = {"model": "m", "messages": [{"role": "user", "content": words("a", 500)}]}


@pytest.fixture
def split(gateway, workers, tmp_path):
    """A gateway with a prefiller and some decoders. `describe` writes its file anew."""

    def start(*flags, decoders=1):
        engines, path = workers(1 + decoders, Engine), tmp_path / "workers.json"

        def describe(behind):
            roles = [{"url": e.url, "role": "decode"} for e in behind if e is not engines[0]]
            roles += [{"url": e.url, "role": "prefill"} for e in behind if e is engines[0]]
            path.write_text(json.dumps({"workers": roles[::-1]}))

        describe(engines)
        proxy = gateway([], "--workers-file", str(path), "--split-tokens", "64", *flags)
        proxy.describe = describe
        return proxy, *engines

    return start


def sent(engine):
    return [json.loads(seen.body) for seen in engine.seen]


def send(proxy, body=LONG):
    return proxy.send(request("POST", CHAT, body=json.dumps(body).encode()))


@pytest.mark.parametrize("policy", ["round-robin", "least-loaded", "device-aware", "prefix-aware"])
def test_the_handoff(split, policy):
    proxy, prefiller, decoder = split("--policy", policy)
    asked = LONG | {
        "stream": True,
        "stream_options": {},
        "min_tokens": 5,
        "max_completion_tokens": 9,
    }
    answer = proxy.http.post(CHAT, json=asked)
    assert (answer.status_code, answer.headers["x-moorage-worker"]) == (200, decoder.url)
    (first,), (second,) = sent(prefiller), sent(decoder)
    assert first.pop("kv_transfer_params")["do_remote_decode"] is True
    assert first == LONG | {"stream": False, "max_tokens": 1, "max_completion_tokens": 1}
    offer = {"do_remote_prefill": True, "remote_port": prefiller.port}
    assert second == asked | {"kv_transfer_params": offer}
    assert prefiller.seen[0].headers["x-request-id"] == decoder.seen[0].headers["x-request-id"]
    assert (proxy.metric("splits_total"), proxy.metric("splits_failed_total")) == ([1], [0])


def test_what_is_not_split(split):
    proxy, prefiller, decoder = split("--policy", "prefix-aware", "--cache-events")
    eventually(lambda: sources(proxy) == ["vllm", "vllm"])
    proxy.http.post(CHAT, json=LONG)
    in_step(proxy, [decoder, prefiller])
    follow_up = {"messages": [*LONG["messages"], {"role": "user", "content": words("b", 70)}]}
    for body in (
        LONG | follow_up,
        {"messages": [{"role": "user", "content": "short"}]},
        {"prompt": words("c", 300), "n": 2},
        {"prompt": words("d", 300), "echo": True},
    ):
        assert proxy.http.post(CHAT, json=body).status_code == 200
    assert (len(prefiller.seen), len(decoder.seen)) == (1, 5)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/invocations"])
def test_a_clients_own_transfer_fields_are_removed(split, path):
    proxy, _, decoder = split()
    body = b'{"kv_transfer_param\\u0073": {"remote_host": "h"}, "bootstrap_host": "h", "seed": 1}'
    proxy.http.post(path, content=body)
    proxy.http.post(path, content=gzip.compress(body), headers={"content-encoding": "gzip"})
    assert sent(decoder) == [{"seed": 1}] * 2
    proxy.http.post(path, json={"vllm_xargs": {"kv_transfer_params": "x", "own": 1}})
    assert sent(decoder)[2] == {"vllm_xargs": {"own": 1}}
    unreadable = {"kv_transfer_params": {}, "text": '":' * 800_000}
    assert proxy.http.post(path, json=unreadable).status_code == 400


@pytest.mark.parametrize(
    "fault",
    [
        lambda own: own.die(),
        lambda own: own.says(b"", close=True),
        lambda own: own.says(STREAM + chunk(b'{"kv_transfer'), close=True),
        lambda own: own.says(reply(status=500)),
        lambda own: own.says(reply(status=400)),
        lambda own: own.says(reply(b"not json")),
        lambda own: own.says(json_reply({"kv_transfer_params": None})),
        lambda own: own.holds(STREAM + chunk(b" " * 5_000_000)),
        lambda own: own.holds(),
    ],
    ids=["dead", "hangs up", "cut", "500", "400", "garbage", "no offer", "endless", "silent"],
)
def test_a_decoder_answers_alone_when_its_prefiller_fails(split, fault):
    proxy, prefiller, decoder = split("--first-byte-timeout", "1s")
    fault(prefiller)
    assert proxy.http.post(CHAT, json=LONG).status_code == 200
    assert sent(decoder) == [LONG]
    assert proxy.metric("splits_failed_total") == [1]


def test_a_decoder_that_cannot_fetch_is_asked_again_without_the_handoff(split):
    proxy, _, decoder = split()
    decoder.act = lambda sock, seen: sock.sendall(reply(status=500 if b"kv_" in seen.body else 200))
    assert proxy.http.post(CHAT, json=LONG).status_code == 200
    assert sent(decoder)[1] == LONG
    assert sum(proxy.metric("errors_total", worker=decoder.url)) == 0
    for topic in "bcdef":
        assert proxy.http.post("/v1/completions", json={"prompt": words(topic, 300)}).is_success
    assert proxy.metric("splits_total") == [3], "splits that always fail are given up for a while"


@pytest.mark.parametrize("fault", ["dead", "hangs up"])
def test_another_decoder_takes_over(split, fault):
    proxy, _, sound, broken = split(decoders=2)
    broken.die() if fault == "dead" else broken.says(b"", close=True)
    assert proxy.http.post(CHAT, json=LONG).headers["x-moorage-worker"] == sound.url
    assert proxy.metric("retries_total") == [1]
    assert sound.fetched > 0


def test_a_lone_decoder_that_dies_gives_a_clean_error(split):
    proxy, _, decoder = split()
    decoder.says(b"", close=True)
    assert proxy.http.post(CHAT, json=LONG).json()["error"]["code"] == "worker_broken"


@pytest.mark.parametrize("leg", [0, 1])
def test_a_client_that_leaves_cancels_the_leg_that_is_under_way(split, leg):
    proxy, *engines = split()
    engines[leg].holds()
    with send(proxy):
        eventually(lambda: engines[leg].seen)
        assert proxy.metric("in_flight") == [1, 1]
    eventually(lambda: engines[leg].cancelled)
    time.sleep(0.1)
    assert len(engines[1].seen) == leg


def test_a_prefiller_that_has_left_is_in_use_until_the_decoders_first_byte(split):
    proxy, prefiller, decoder = split()

    def act(sock, _):
        for part in (STREAM, chunk(b"data: 1\n\n"), END):
            sock.sendall(part)
            assert decoder.go_on.wait(10) or part == END
            decoder.go_on.clear()

    decoder.act = act
    send(proxy)
    eventually(lambda: decoder.seen)
    proxy.describe([decoder])
    eventually(lambda: proxy.logged("worker left"))
    assert proxy.metric("in_flight", worker=prefiller.url) == [1]
    decoder.go_on.set()
    eventually(lambda: proxy.metric("in_flight") == [1])
    decoder.go_on.set()
    eventually(lambda: proxy.metric("in_flight") == [0])
    decoder.go_on.set()
