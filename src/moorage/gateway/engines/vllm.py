"""vLLM: its gauges, where its cache events are, and its handoff from a prefiller to a decoder."""

import re

import msgspec
from msgspec import Raw, Struct

from moorage.gateway.body import json_fields
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.engines import dialect
from moorage.gateway.engines.dialect import Dialect, EventPorts, Events, Gauges, NoEvents

_BINDS = re.compile(r"tcp://(?:\*|\[::\]):(\d{1,5})", re.ASCII)
_ANY_HOST = re.compile(r"tcp://.*:(\d{1,5})", re.ASCII)


class _Publisher(Struct):
    endpoint: str
    replay_endpoint: str | None = None


def _ports(reply: bytes) -> EventPorts:
    ranks = list(msgspec.json.decode(reply, type=dict[str, _Publisher]).values())
    if len(ranks) != 1:
        raise NoEvents(dialect.SEVERAL_RANKS if ranks else dialect.SWITCHED_OFF)
    if not (live := _BINDS.fullmatch(ranks[0].endpoint)):
        raise NoEvents(dialect.DOES_NOT_BIND)
    replay = _ANY_HOST.fullmatch(ranks[0].replay_endpoint or "")
    return EventPorts(int(live[1]), int(replay[1]) if replay else None)


EVENTS = Events(
    b"/kv_event_sources",
    _ports,
    stored=("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    removed=("group_idx",),
)
DIALECT = Dialect(
    "vllm",
    Gauges(
        running="vllm:num_requests_running",
        waiting="vllm:num_requests_waiting",
        cache_used="vllm:kv_cache_usage_perc",
        tokens="vllm:inter_token_latency_seconds_count",
        seconds="vllm:inter_token_latency_seconds_sum",
        rank="engine",
    ),
    EVENTS,
)

# The handoff: the prefiller generates one token, and its reply says where the decoder can fetch the
# prompt's blocks from.

_NOT_FOR_PREFILL = frozenset(["stream_options", "min_tokens"])
_FOR_REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}
_BATCH = re.compile(rb'\[\s*["\[]')


class _Prefilled(Struct):
    kv_transfer_params: dict[str, Raw] | None = None


def can_hand_off(fields: Fields) -> bool:
    """A handoff is of one sequence, and has no log probabilities of the prompt."""
    return (
        json_fields.text(fields, "n") in (b"null", b"1")
        and json_fields.text(fields, "prompt_logprobs") == b"null"
        and b"true" not in (json_fields.text(fields, name) for name in ("echo", "use_beam_search"))
        and not _BATCH.match(fields.get("prompt", b""))
    )


def prefill_body(fields: Fields) -> bytes:
    changed = {"stream": False, "max_tokens": 1, "kv_transfer_params": _FOR_REMOTE_DECODE}
    if "max_completion_tokens" in fields:
        changed["max_completion_tokens"] = 1
    return msgspec.json.encode(json_fields.without(fields, _NOT_FOR_PREFILL) | changed)


def decode_body(fields: Fields, prefill_reply: bytes) -> bytes | None:
    """None if the prefiller offers nothing. What it offers varies by release, and goes on whole."""
    offer = msgspec.json.decode(prefill_reply, type=_Prefilled).kv_transfer_params
    return msgspec.json.encode(fields | {"kv_transfer_params": offer}) if offer else None
