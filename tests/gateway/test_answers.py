"""What a gateway says itself, and what it lets in with no key."""

import json
from email.utils import parsedate_to_datetime

import pytest

from tests.gateway.rig import CHAT, reply
from tests.services import eventually

PREFLIGHT = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}


@pytest.fixture
def keyed(workers, gateway, file):
    (worker,) = workers(1)
    listed = file("w.json", json.dumps([{"url": worker.url, "models": "m", "key": "its-own"}]))
    flags = "--workers-file", listed, "--keys", file("keys", "sk-1"), "--max-body", "1Ki"
    started = gateway([], *flags)
    yield worker, started
    started.http.headers["x-api-key"] = "sk-1"


def test_a_preflight_needs_no_key_and_is_lent_none(keyed):
    worker, started = keyed
    worker.says(reply(b"", lines=b"access-control-allow-origin: *\r\n"))
    for path in (CHAT, "/v1/responses/resp_1"):
        answer = started.http.options(path, headers=PREFLIGHT)
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, "*")
    assert [seen.headers.get("authorization") for seen in worker.seen] == [None, None]
    others = [
        started.http.options(CHAT),
        started.http.post(CHAT, headers=PREFLIGHT),
        started.http.request("OPTIONS", CHAT, headers=PREFLIGHT, content="{}"),
    ]
    assert [answer.status_code for answer in others] == [401] * 3


def test_errors_have_a_date_and_the_shape_of_the_route(keyed):
    _, started = keyed
    for key, body, status, kind in [
        ("wrong", {}, 401, "authentication_error"),
        ("sk-1", {"model": "other"}, 404, "not_found_error"),
        ("sk-1", {"system": "x" * 2_000}, 413, "request_too_large"),
    ]:
        for path in ("/v1/messages?beta=true", "/v1/messages/count_tokens"):
            answer = started.http.post(path, json=body, headers={"x-api-key": key})
            message = answer.json()["error"]["message"]
            assert answer.json() == {"type": "error", "error": {"type": kind, "message": message}}
            assert answer.status_code == status
    for answer in (started.http.post(CHAT), started.http.get("/-/healthz")):
        assert parsedate_to_datetime(answer.headers["date"]).tzname() == "UTC"
        assert "type" not in answer.json()


def test_a_worker_that_declares_no_models_is_routed_by_what_it_lists(workers, gateway):
    first, second = behind = workers(2)
    first.models, second.models = ["base", "a"], ["base"]
    started = gateway(behind, "--health-interval", "0.1s")

    def serving(model, **headers):
        answers = [
            started.http.post(CHAT, json={"model": model}, headers=headers) for _ in range(4)
        ]
        return {answer.headers.get("x-moorage-worker") for answer in answers}

    eventually(lambda: serving("a") == {first.url})
    assert serving("base") == serving("nobody's") == {first.url, second.url}
    assert serving("a", **{"x-moorage-worker": second.url}) == {second.url}
    first.models, second.models = ["base"], ["base", "a"]
    eventually(lambda: serving("a") == {second.url})
    first.models = [None]  # which is no listing, so the last one stays
    second.models = ["a"]
    eventually(lambda: serving("base") == {first.url})
