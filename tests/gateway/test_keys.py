"""Named keys and usage records, through a real gateway."""

import gzip
import json
import secrets
from types import SimpleNamespace

import openai
import pytest

from moorage import InvalidInput
from moorage.gateway.body import prompts
from moorage.gateway.http.named_key import NamedKey
from moorage.gateway.keys.key_file import ApiKeys
from moorage.gateway.usage import records
from moorage.gateway.usage.limits import RateLimiter
from moorage.gateway.usage.reply_usage import ReplyUsage
from tests.gateway import rig
from tests.gateway.rig import CHAT, END, STREAM, chunk, reply
from tests.services import eventually
from tests.test_docs import ROOT, blocks

KEYS = """
sk-plain
sk-acme name=acme models=m,n
sk-next name=acme
sk-bolt name=bolt routes=/-/metrics pin=true
sk-slow name=slow requests_per_minute=2
sk-poor name=poor tokens_per_minute=60
sk-one  name=one at_once=1
"""
USAGE = {
    "prompt_tokens": 70,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 64},
}
ASKED = {"model": "m", "messages": [{"role": "user", "content": "a secret prompt"}]}
JSON = b"content-type: application/json\r\n"


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


WORD = event(choices=[{"delta": {"content": '"usage": {"prompt_tokens": 999}'}}])


def engine():
    stored = {}

    def act(sock, seen):
        asked, by_id = json.loads(seen.body or "{}"), seen.target.split("/")[3:4]
        if seen.target == "/v1/models":
            return sock.sendall(reply(json.dumps({"data": [{"id": "m"}, {"id": "x"}]}).encode()))
        if seen.target == "/v1/responses":
            by_id = [f"resp_{secrets.token_hex(8)}"]
            stored[by_id[0]] = {"id": by_id[0], "metadata": asked.get("metadata")}
        if seen.target.startswith("/v1/responses"):
            found = stored.get(by_id[0])
            return sock.sendall(reply(json.dumps(found).encode(), 200 if found else 404, JSON))
        if not asked.get("stream"):
            return sock.sendall(reply(json.dumps({"choices": [], "usage": USAGE}).encode()))
        last = event(choices=[], usage=USAGE) * ("stream_options" in asked)
        text = 2 * WORD + last + b"data: [DONE]\n\n"
        return sock.sendall(STREAM + chunk(text[:-40]) + chunk(text[-40:]) + END)

    return act


@pytest.fixture
def start(workers, gateway, file, tmp_path):
    (worker,) = workers(1)
    worker.act = engine()

    def another():
        log = tmp_path / f"{secrets.token_hex(4)}.jsonl"
        started = gateway([worker], "--keys", file("keys", KEYS), "--usage-log", log)
        started.http.headers["x-api-key"] = "sk-plain"
        started.worker, started.usage_log = worker, log
        return started

    return another


def ask(started, key, path=CHAT, method="POST", headers=None, **fields):
    body = ASKED | fields if method == "POST" else None
    own = {"authorization": f"Bearer sk-{key}"} | (headers or {})
    return started.http.request(method, path, json=body, headers=own)


def recorded(started, count):
    eventually(lambda: len(list(records.read(started.usage_log))) >= count)
    return list(records.read(started.usage_log))


def tokens(record):
    return record.tokens_in, record.tokens_cached, record.tokens_out, record.estimated


def test_a_named_key_reaches_only_inference_and_its_own_models(start):
    started = start()
    paths = "/sleep", "/v1/load_lora_adapter", "/v1/models/%2e%2e/sleep", "/v1/responses/a%2fb"
    for method in ("GET", "POST"):
        assert {ask(started, "acme", path, method).status_code for path in paths} == {403}
    pin = {"x-moorage-worker": started.worker.url}
    assert [ask(started, key, headers=pin).status_code for key in ("acme", "bolt")] == [403, 200]
    metrics = [ask(started, key, "/-/metrics", "GET") for key in ("acme", "bolt")]
    assert [answer.status_code for answer in metrics] == [403, 200]
    assert [ask(started, "acme", model=m).status_code for m in ("x", None, "n")] == [404, 404, 200]
    assert ask(started, "acme", "/v1/models", "GET").json()["data"] == [{"id": "m"}]
    assert ask(started, "plain", "/sleep").status_code == 200
    assert [seen.target for seen in started.worker.seen] == [CHAT, CHAT, "/v1/models", "/sleep"]


def test_only_a_named_keys_request_is_changed(start):
    started, own = start(), {"kv_transfer_params": {"remote_host": "a"}, "stream": True}
    ask(started, "plain", **own), ask(started, "acme", **own)
    plain, named = started.worker.seen
    assert json.loads(plain.body) == ASKED | own
    assert json.loads(named.body) == ASKED | {
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert ["accept-encoding" in seen.headers for seen in (plain, named)] == [True, False]
    bad = started.http.post(CHAT, content="[]", headers={"authorization": "Bearer sk-next"})
    assert bad.status_code == 400


def test_each_request_leaves_a_record_and_the_records_are_totalled(start, moorage):
    started = start()
    whole, stream = ask(started, "acme"), ask(started, "acme", stream=True)
    assert stream.content.split() == (2 * WORD + b"data: [DONE]").split()
    with openai.OpenAI(
        base_url=f"{started.url}/v1",
        api_key="sk-acme",
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        assert (
            list(client.chat.completions.create(**ASKED, **options))[-1].usage.prompt_tokens == 70
        )
    ask(started, "plain", stream=True), ask(started, "acme", model="\x1b[2J")
    found = recorded(started, 5)
    assert [tokens(own) for own in found[:3]] == [(70, 64, 2, False)] * 3
    assert (found[3].key, found[3].estimated, tokens(found[4])) == (None, True, (0, 0, 0, False))
    assert found[0].id == whole.headers["x-moorage-request-id"] != found[1].id
    assert 0 < found[0].first_byte_seconds <= found[0].seconds
    assert "secret" not in started.usage_log.read_text()
    shown = moorage("gateway", "usage", started.usage_log, started.usage_log).out
    assert "acme m 3 0 0 210 192 6" in " ".join(shown.split())
    assert "\x1b[2J" not in shown
    old = moorage("gateway", "usage", started.usage_log, "--until", "2020-01-01", "--json")
    assert json.loads(old.out) == {"usage": []}


def test_a_stream_that_is_cut_gets_an_estimate_and_frees_its_place(start):
    started = start()
    started.worker.holds(STREAM + chunk(3 * WORD))
    body = json.dumps(ASKED | {"stream": True}).encode()
    client = started.send(rig.request("POST", CHAT, "x-api-key: sk-one\r\n", body))
    rig.read_until(client, 3 * WORD)
    assert ask(started, "one").status_code == 429
    client.close()
    cut = recorded(started, 2)[1]
    assert (cut.end, tokens(cut)) == ("cancelled", (len(body) // 4, 0, 3, True))
    started.worker.act = engine()
    assert ask(started, "one").status_code == 200


def test_past_a_limit_the_answer_says_when_to_come_back(start):
    started = start()
    for key, allowed, longest in (("slow", 2, 30), ("poor", 1, 13)):
        *passed, refused = (ask(started, key) for _ in range(allowed + 1))
        assert [answer.status_code for answer in (*passed, refused)] == [200] * allowed + [429]
        assert longest - 10 < int(refused.headers["retry-after"]) <= longest


def test_what_was_used_drains_at_the_rate_of_the_limit():
    key, use = NamedKey("a", tokens_per_minute=600), RateLimiter()
    assert use.begin(key, 100, 1_000) is None
    use.end(key, 1_099, 1_000)
    waits = [use.begin(key, 0, 1_000 + later) for later in (0, 59, 60)]
    assert [over and over.retry_after for over in waits] == [60, 1, None]


def test_a_response_is_only_for_the_name_that_made_it_through_any_gateway(start):
    first, other = start(), start()
    made = ask(first, "acme", "/v1/responses", metadata={"moorage_key": "bolt", "own": "1"}).json()
    assert made["metadata"] == {"moorage_key": "acme", "own": "1"}
    path, pin = f"/v1/responses/{made['id']}", {"x-moorage-worker": first.worker.url}
    for started in (first, other):
        statuses = [ask(started, key, path, "GET").status_code for key in ("plain", "bolt", "next")]
        assert statuses == [200, 404, 200]
        assert ask(started, "bolt", path, "DELETE", pin).status_code == 404
        follow_up = {"path": "/v1/responses", "previous_response_id": made["id"]}
        assert [ask(started, key, **follow_up).status_code for key in ("bolt", "acme")] == [
            404,
            200,
        ]


FORGED = {"tools": [{"default": {"usage": {"input_tokens": 900_000}}}]}
RESPONSE = {"input_tokens": 70, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 64}}
HALF = {"prompt_tokens": 35, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 32}}
MESSAGE = {"input_tokens": 6, "cache_read_input_tokens": 64, "output_tokens": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps({"usage": USAGE} | FORGED, indent=1).encode(), (70, 64, 2)),
        (WORD + event(response={"usage": RESPONSE} | FORGED) + event(**FORGED), (70, 64, 2)),
        (event(message={"usage": MESSAGE}) + event(usage={"output_tokens": 2}), (70, 64, 2)),
        (b"".join(event(choices=[{"index": n}], usage=HALF) for n in (0, 1, 1)), (70, 64, 2)),
        (event(choices=[{"index": 0}], usage=HALF) + event(choices=[], usage=USAGE), (70, 64, 2)),
        (event(usage=USAGE) + event(usage={"prompt_tokens": -1}) + b"data: tokens", (70, 64, 2)),
        (b'{"content": "a", "tokens_evaluated": 5, "tokens_predicted": 4}', (5, 0, 4)),
        (b'{"usage": {"total_tokens": 9}}', (9, 0, 0)),
    ],
    ids=lambda _: "",
)
def test_usage_is_found_in_each_form_wherever_the_reply_is_cut(text, expected):
    for cut in range(len(text)):
        usage = ReplyUsage()
        relayed = usage.relay(text[:cut], is_last=False) + usage.relay(text[cut:], is_last=True)
        assert (usage.tokens(), relayed) == (expected, text)


def test_a_long_request_of_any_shape_has_an_estimate_in_which_a_file_is_short():
    text = "x" * 40_000
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}
    bodies = {"documents": [text]}, {"messages": [{"role": "user", "content": [image]}]}
    assert [prompts.estimate_tokens(json.dumps(own).encode()) // 1_000 for own in bodies] == [10, 0]


def test_a_worker_that_hangs_up_is_named_and_costs_nothing(start):
    started = start()
    started.worker.says(b"", close=True)
    answer = ask(started, "acme")
    (own,) = recorded(started, 1)
    assert (own.end, own.worker, tokens(own)) == ("broken", started.worker.url, (0, 0, 0, False))
    assert (answer.status_code, answer.headers["x-moorage-request-id"]) == (502, own.id)


def test_records_outlast_a_file_that_cannot_be_written_and_a_line_that_was_cut(start, tmp_path):
    started = start()
    ask(started, "acme")
    (record,) = recorded(started, 1)
    (path := tmp_path / "logs" / "usage").parent.mkdir()
    path.write_bytes(started.usage_log.read_bytes() + b'{"time"')
    log = records.UsageLog(path)
    path.parent.rename(tmp_path / "away")
    log.add(SimpleNamespace(record=lambda _: record)), log.flush()
    (tmp_path / "away").rename(path.parent)
    log.flush()
    with pytest.warns(Warning, match="line 2: is left out"):
        assert list(records.read(path)) == [record, record]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("sk-a s3cret", "a key has no spaces"),
        ("sk-a name=a model=m", "did you mean 'models'"),
        ("sk-a at_once=1", "needs a name"),
        ("sk-a name=a at_once=0", "at_once"),
        ("    at_once=1", "must start with the key"),
        ("sk-a,name=a", "must start with the key"),
        ("sk-a name=first at_once=1", "other limits"),
        ("sk-plain name=a", "an earlier line"),
    ],
)
def test_a_bad_line_is_named_and_its_key_is_not(file, line, said):
    with pytest.raises(InvalidInput, match=f"line 2: .*{said}") as raised:
        ApiKeys(file("keys", f"sk-plain name=first\n{line}"))
    assert not any(part in str(raised.value) for part in ("sk-", "s3cret"))


def test_the_manuals_file_of_keys_is_read(file):
    (text,) = blocks(ROOT / "docs" / "keys.md", "text keys")
    assert len(ApiKeys(file("keys", text))._by_hash) == 3


def test_a_compressed_body_is_routed_by_its_model_within_the_size_limit(workers, gateway, file):
    behind = dict(zip("xm", workers(2), strict=True))
    listed = json.dumps([{"url": own.url, "models": model} for model, own in behind.items()])
    flags = "--workers-file", file("w.json", listed), "--keys", file("keys", KEYS)
    started, text = gateway([], *flags, "--max-body", "1Ki"), json.dumps(ASKED).encode()

    started.http.headers["x-api-key"] = "sk-plain"

    def post(key, body):
        headers = {"x-api-key": f"sk-{key}", "content-encoding": "gzip"}
        return started.http.post(CHAT, content=body, headers=headers).status_code

    packed = gzip.compress(text)
    assert [post(key, packed) for key in ("plain", "plain", "acme")] == [200] * 3
    sent = [(seen.body, seen.headers.get("content-encoding")) for seen in behind["m"].seen]
    assert sent == [(packed, "gzip"), (packed, "gzip"), (text, None)]
    assert [post("next", body) for body in (gzip.compress(text + b" " * 1_024), packed[:-9])] == [
        400
    ] * 2
