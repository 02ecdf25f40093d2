"""What a service's workload tells gateways about itself, in metadata such as `gateway/cap`."""

from collections.abc import Callable, Mapping
from typing import Any

from moorage.model import fields
from moorage.model.errors import InvalidInput

PREFIX = "gateway/"
DEVICES = ("accelerator", "gpu", "cpu")
ROLES = ("both", "prefill", "decode")


def cap(value: object) -> int:
    return fields.whole(value, 1, 10**9)


def cache_tokens(value: object) -> int:
    return fields.whole(value, 0, 10**9)


def device(value: object) -> str:
    return fields.choice(value, DEVICES, "device")


def role(value: object) -> str:
    return fields.choice(value, ROLES, "role")


def models(value: object) -> tuple[str, ...]:
    """A list, or one text with commas."""
    if value and isinstance(value, str):
        value = [model.strip() for model in value.split(",")]
    return fields.items(value or (), fields.name)


_PARSERS: dict[str, Callable[[object], Any]] = {
    "gateway/scheme": lambda value: fields.choice(value, ("http", "https"), "scheme"),
    "gateway/device": device,
    "gateway/models": models,
    "gateway/role": role,
    "gateway/cap": cap,
    "gateway/cache_tokens": cache_tokens,
}


def check(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The parsed `gateway/` values, by their keys less that prefix. Other keys are not read.

    Raises `InvalidInput`, with a path that starts at `metadata`.
    """
    parsed = {}
    for key, value in metadata.items():
        if not key.startswith(PREFIX):
            continue
        if key not in _PARSERS:
            raise InvalidInput(fields.unknown("key", key, _PARSERS), ("metadata",))
        parsed[key.removeprefix(PREFIX)] = fields.field(
            "metadata", fields.field, key, _PARSERS[key], value
        )
    return parsed
