"""SGLang: its gauges, and where its cache events are."""

import msgspec
from msgspec import Struct

from moorage.gateway.engines import dialect
from moorage.gateway.engines.dialect import Dialect, EventPorts, Events, Gauges, NoEvents


class _Publisher(Struct):
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    dp_size: int = 1


class _ServerInfo(Struct):
    kv_events: _Publisher | None = None


def _ports(reply: bytes) -> EventPorts:
    publisher = msgspec.json.decode(reply, type=_ServerInfo).kv_events
    if publisher is None or publisher.dp_size != 1:
        raise NoEvents(dialect.SEVERAL_RANKS if publisher else dialect.SWITCHED_OFF)
    return EventPorts(publisher.endpoint_port_base, publisher.replay_endpoint_port_base)


DIALECT = Dialect(
    "sglang",
    Gauges(
        running="sglang:num_running_reqs",
        waiting="sglang:num_queue_reqs",
        cache_used="sglang:token_usage",
        tokens="sglang:inter_token_latency_seconds_count",
        seconds="sglang:inter_token_latency_seconds_sum",
        rank="dp_rank",
    ),
    Events(b"/server_info", _ports, stored=("cache_salt", "session_id", "lora_name"), removed=()),
)
