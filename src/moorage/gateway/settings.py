"""The gateway's settings. Each is a flag of the same name, and times are in seconds."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from moorage import listening
from moorage.gateway.body.block_keys import PACKED_BLOCK
from moorage.model import fields, life, quantities
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote
from moorage.routing.router import POLICIES
from moorage.routing.splitting import SPLIT_TOKENS

TICK = 0.25  # timeouts count ticks and not the clock, so a suspended gateway times no worker out


class Settings(Struct, frozen=True, kw_only=True):
    listen: tuple[str, int] = ("127.0.0.1", 7448)
    policy: str = "least-loaded"
    ratio: int = 8
    block_bytes: int = 256
    cache_events: bool = False
    split_tokens: int = SPLIT_TOKENS

    worker: tuple[str, ...] = ()
    workers_file: Path | None = None
    service: tuple[str, ...] = ()
    tenant: str | None = None
    name: str | None = None
    cap: int | None = None
    cache_tokens: int = 500_000

    keys: Path | None = None
    usage_log: Path | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    worker_ca: str | None = None

    health_path: str | None = "/health"
    metrics_path: str | None = "/metrics"
    health_interval: float = 2
    health_timeout: float = 25  # SGLang's check generates a token, and may take 20 s over it
    retries: int = 3
    queue: int = 1_000
    queue_timeout: float = 30
    connect_timeout: float = 3
    first_byte_timeout: float = 600  # as long as the `openai` client waits
    stream_timeout: float = 120
    client_timeout: float = 20
    stop_timeout: float = 60
    max_header: int = 64 * 2**10
    max_body: int = 32 * 2**20
    max_buffered: int = 256 * 2**20
    max_connections: int = 10_000
    access_log: bool = False


def _whole(low: int, high: int = 10**9) -> Callable[[object], int]:
    return lambda value: fields.whole(value, low, high)


def _size(value: object) -> int:
    match = re.fullmatch(r"(\d{1,12}) ?([A-Za-z]*)", fields.text(value).strip(), re.ASCII)
    scale = match and quantities.unit_scale("memory", match[2])
    if not (match and scale):
        raise InvalidInput(f"expected bytes, or a size like 64Ki or 32Mi, not {quote(value)}")
    return fields.whole(int(match[1]) * scale, 1, 2**31)


def _path(value: object) -> str | None:
    if value != "none" and not re.fullmatch(r"/[!-~]*", fields.text(value)):
        raise InvalidInput(f"expected a path that starts with /, or none, not {quote(value)}")
    return None if value == "none" else str(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "listen": listening.host_and_port,
    "policy": lambda value: fields.choice(value, POLICIES, "policy"),
    "block_bytes": _whole(16, 2**20),
    "worker": tuple,
    "workers_file": Path,
    "keys": Path,
    "usage_log": Path,
    "cap": _whole(1),
    "cache_tokens": _whole(0),
    "health_path": _path,
    "metrics_path": _path,
    "split_tokens": _whole(0),
    "health_interval": life.duration,
    "retries": _whole(0, 16),
    "queue": _whole(0),
    "max_header": _size,
    "max_body": _size,
    "max_buffered": _size,
    "max_connections": _whole(1),
    "service": lambda value: tuple(dict.fromkeys(fields.items(value, fields.name))),
    **dict.fromkeys(("tenant", "name"), fields.name),
    **{key: life.duration for key in Settings.__struct_fields__ if key.endswith("_timeout")},
}


def settings(flags: dict[str, Any]) -> Settings:
    if flags.get("cache_events"):
        if flags.get("block_bytes", PACKED_BLOCK) != PACKED_BLOCK:
            raise InvalidInput("with --cache-events, a block is 16 tokens", ("--block-bytes",))
        flags = {"policy": "prefix-aware", **flags, "block_bytes": PACKED_BLOCK}
    chosen = Settings(
        **{
            key: fields.field(f"--{key.replace('_', '-')}", _PARSERS.get(key, lambda v: v), value)
            for key, value in flags.items()
        }
    )
    if sum(map(bool, (chosen.worker, chosen.workers_file, chosen.service))) != 1:
        raise InvalidInput("give one of --worker URL, --workers-file FILE and --service NAME")
    if not chosen.service and (chosen.tenant or chosen.name):
        raise InvalidInput("--tenant and --name go with --service")
    return chosen
