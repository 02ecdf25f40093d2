"""A JSON body as its top-level fields, so that some can be changed and the rest left as they came."""

import msgspec
from msgspec import Raw

from moorage.gateway.body import prompts

MAX_FIELDS = 500_000

# Each names a host that the engine connects to, or a place in that host's cache.
_TRANSFER = frozenset(
    [
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
    ]
)

Fields = dict[str, Raw]

_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_object = msgspec.json.Decoder(Fields | None).decode


def read(body: bytes) -> Fields:
    """Raises one of `prompts.UNREADABLE` unless the body is a JSON object."""
    if len(body) > 4 * MAX_FIELDS and body.count(b'":') > MAX_FIELDS:
        raise msgspec.ValidationError(f"it has over {MAX_FIELDS:,} fields")
    return prompts.read_json(_decode_fields, body)


def text(fields: Fields, name: str) -> bytes:
    """A field's JSON."""
    return bytes(fields.get(name, b"null"))


def inner(fields: Fields, name: str) -> Fields:
    return _decode_object(fields.get(name, b"null")) or {}


def without_transfer(fields: Fields) -> Fields:
    """vLLM also takes them from inside `vllm_xargs`."""
    kept, extra = without(fields, _TRANSFER), text(fields, "vllm_xargs")
    if extra.startswith(b"{") and not _TRANSFER.isdisjoint(given := inner(fields, "vllm_xargs")):
        kept["vllm_xargs"] = Raw(msgspec.json.encode(without(given, _TRANSFER)))
    return kept


def without(fields: Fields, names: frozenset[str]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
