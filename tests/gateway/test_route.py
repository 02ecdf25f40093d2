"""What is read of a request and changed in it, with no socket opened."""

import asyncio
import gzip
import json
from unittest.mock import Mock

import pytest

from moorage.gateway.body import json_fields
from moorage.gateway.exchange import Exchange
from moorage.gateway.http.named_key import NamedKey
from moorage.gateway.http.requests import Request
from moorage.gateway.proxy import Proxy
from moorage.gateway.route import Route
from moorage.gateway.settings import settings
from moorage.gateway.upstream.attempt import Attempt
from moorage.gateway.upstream.retries import Failure, RetryState
from moorage.gateway.upstream.targets import Target
from moorage.gateway.usage.meter import Meter
from moorage.routing import Worker

ASKED = {"model": "m", "prompt": list(range(161)), "stream": True}  # ten blocks


def proxy_with(*roles):
    flags = {"worker": ["unused"], "cache_events": True, "split_tokens": 64, "health_path": "none"}
    proxy = Proxy(settings(flags))
    proxy.backends.followers.clear()
    proxy.backends.set(Target(Worker(role, role=role), "http://127.0.0.1:1") for role in roles)
    return proxy


def completion(body, key=None):
    data = gzip.compress(json.dumps(body).encode())
    lines = b"content-encoding: gzip\r\n"
    return Request(b"POST", b"/v1/completions", lines, {}, True, False, data, key=key)


@pytest.mark.parametrize("key", [None, NamedKey("acme")])
@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]])
def test_a_body_is_split_into_its_fields_once(monkeypatch, key, roles):
    monkeypatch.setattr(json_fields, "read", read := Mock(wraps=json_fields.read))
    proxy, request = proxy_with(*roles), completion(ASKED | {"bootstrap_host": "h"}, key)
    route = Route(proxy, request)
    assert route.check(Meter(request, route.model, 0)) is None
    asyncio.run(route.tokenize(proxy.caches))
    permit = route.acquire(RetryState())
    assert read.call_count == 1
    assert proxy.router.worker(permit.worker.name).indexed_blocks == 10
    expected = ASKED | ({"stream_options": {"include_usage": True}} if key else {})
    if key or permit.prefill:
        assert json.loads(request.body) == expected
    if "prefill" in roles:
        assert {name: json.loads(bytes(raw)) for name, raw in route.splittable.items()} == expected


def test_a_decoder_whose_prefiller_fails_is_counted_for_the_whole_prompt(monkeypatch):
    monkeypatch.setattr(Attempt, "start", lambda *_, **__: None)
    proxy = proxy_with("prefill", "decode")
    exchange = Exchange(proxy, Mock(), completion(ASKED))

    def queued():
        return [state.queued_blocks for state in proxy.router.workers()]

    async def route():
        exchange.start()
        await asyncio.sleep(0)

    asyncio.run(route())
    assert queued() == [10, 1]
    prefill = exchange._prefill
    prefill.on_failure(prefill.attempt, Failure("failed", "broken", 502, "hung up"))
    assert queued() == [0, 10]
    exchange.attempt.permit.responding()
    assert queued() == [0, 0]
