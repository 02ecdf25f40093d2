import json

import pytest

from tests.test_docs import ROOT


def line(timestamp, blocks, tokens=None):
    tokens = 512 * len(blocks) if tokens is None else tokens
    fields = {
        "timestamp": timestamp,
        "input_length": tokens,
        "output_length": 10,
        "hash_ids": blocks,
    }
    return json.dumps(fields) + "\n"


def test_a_trace_small_enough_to_work_out_by_hand(moorage, file, tmp_path):
    trace = file(
        "t.jsonl", line(9_000, [1, 2, 3]) + line(0, [1, 2]) + "\n" + line(500, [1, 2], 600)
    )
    flags = "--workers", 2, "--prefill", 1_024, "--policy", "round-robin,prefix-aware", "--json"
    result = json.loads(
        moorage("replay", "routing", trace, *flags, "--plot", tmp_path / "p.png").out
    )
    in_turn, by_prefix = result["policies"]
    assert result["pooled_hit_rate"] == by_prefix["hit_rate"] == pytest.approx(400 / 7)
    assert (by_prefix["first_token_mean"], by_prefix["busiest"]) == (pytest.approx(2 / 3), 2)
    assert in_turn["hit_rate"] == pytest.approx(200 / 7)
    assert in_turn["first_token_mean"] == pytest.approx((1 + 600 / 1_024 + 0.5) / 3)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"timestamp": 1}', "missing required field input_length"),
        (line(0, [1])[:-9], "truncated"),
        (line(-1, [1]), "timestamp"),
        (line(0, [1, 2, 3], 48), "--block-tokens"),
    ],
)
def test_a_bad_line_is_named(moorage, file, bad, cause):
    result = moorage("replay", "routing", file("t.jsonl", line(0, [1]) + bad))
    assert (result.status, "t.jsonl, line 2" in result.err, cause in result.err) == (2, True, True)


def test_a_failing_worker_is_ejected_under_every_policy(moorage, file):
    trace = file("t.jsonl", "".join(line(100 * n, [0, n + 1]) for n in range(600)))
    result = json.loads(moorage("replay", "routing", trace, "--failing", 1, "--json").out)
    assert [outcome["failed"] for outcome in result["policies"]] == [0] * 5
    most = json.loads(moorage("replay", "routing", trace, "--failing", 7, "--json").out)
    assert all(outcome["failed"] > 0 for outcome in most["policies"])
    assert moorage("replay", "routing", trace, "--failing", 8).status == 2


def replayed(moorage, *flags):
    trace = ROOT / "examples/chats.jsonl"
    flags = "--workers", 4, "--policy", "prefix-aware", "--json", *flags
    return json.loads(moorage("replay", "routing", trace, *flags).out)["policies"][0]


def test_with_cache_events_four_gateways_hit_as_one_does(moorage):
    several = "--gateways", 4, "--restart"
    one, estimating, following = (
        replayed(moorage, *flags)["hit_rate"]
        for flags in ((), several, (*several, "--cache-events"))
    )
    assert estimating < 0.8 * one
    assert following > 0.98 * one


def test_slow_workers_get_less_and_long_prompts_are_split(moorage, file):
    trace = file("t.jsonl", "".join(line(400 * n, [2 * n, 2 * n + 1]) for n in range(200)))
    flags = "--workers", 2, "--slow", 1, "--policy", "least-loaded", "--json"
    (result,) = json.loads(moorage("replay", "routing", trace, *flags).out)["policies"]
    assert result["busiest"] > 1.9
    assert 0 == replayed(moorage)["split"] < replayed(moorage, "--prefillers", 2)["split"] < 100
