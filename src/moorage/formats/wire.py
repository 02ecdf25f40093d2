"""A fleet's values as JSON, for the HTTP API and for the store. What is encoded decodes equal."""

import inspect
import json
import math
from functools import lru_cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec

from moorage.fleet import kinds
from moorage.fleet.changes import Change
from moorage.model import fields, life
from moorage.model import tenant as tenants
from moorage.model.deployments import Deployment
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote
from moorage.model.node import Node
from moorage.model.tenant import Tenant
from moorage.model.workload import (
    SECRET,
    BookedWorkload,
    Workload,
    WorkloadSpec,
    assemble,
    spec_of,
    with_port,
)

T = TypeVar("T")

FIELDS: dict[type, dict[str, None]] = {
    kind: dict.fromkeys(inspect.signature(kind).parameters) for kind in (Node, Workload, Deployment)
}
# Older clients take only a number as `port`. So `auto` is sent as `auto_port`, with the booked port.
FIELDS[Workload]["auto_port"] = None
NOT_BOOKED = 65_535


class Event(msgspec.Struct):
    """A change record, once it is stored. `at` is when. `kind` says what `value` is."""

    number: int
    at: float
    kind: str
    cause: str
    gone: bool
    value: msgspec.Raw

    def change(self) -> Change:
        return Change(self.number, self.cause, decode(self.value, kinds.BY_NAME[self.kind].type))


@lru_cache(maxsize=1_024)
def _written(spec: WorkloadSpec) -> dict[str, Any]:
    if any(claim.kind == "device" and claim.allocation is None for claim in spec.claims):
        raise InvalidInput(
            "a server cannot allocate resource claims; use moorage place on a listing"
        )
    written = assemble("example", spec).to_dict()
    return written | {"port": NOT_BOOKED, "auto_port": True} if spec.life.auto_port else written


@lru_cache(maxsize=4_096)
def _example(written: bytes) -> Workload:
    return Workload("example", **msgspec.json.decode(written))


def workload_from(given: dict[str, Any]) -> Workload:
    """`Workload(**given)`, but quicker where the same fields have come before under other names."""
    rest = dict(given)
    if fields.optional("auto_port", fields.flag, rest.pop("auto_port", None)):
        port = fields.optional("port", life.port, rest.get("port"))
        return with_port(workload_from(rest | {"port": "auto"}), port or NOT_BOOKED)
    name = rest.pop("name")
    written = msgspec.json.encode(rest)
    return _example(written).named(name) if len(written) <= 2_048 else Workload(name, **rest)


def tenant_from(given: object) -> Tenant:
    return tenants.parse(**fields.record(given, Tenant.__struct_fields__, ["name"]))


def _to_plain(value: object) -> Any:
    if isinstance(value, Workload):
        written = _written(spec_of(value)) | {"name": value.name}
        return written | {"port": value.port} if isinstance(value, BookedWorkload) else written
    if isinstance(value, Node | Deployment):
        return value.to_dict()
    raise InvalidInput(f"{quote(value)} cannot be sent as JSON")


def from_plain(kind: type, value: Any) -> Any:
    given = fields.record(value, FIELDS[kind], required=["name"])
    return workload_from(given) if kind is Workload else kind(**given)


encode = msgspec.json.Encoder(enc_hook=_to_plain).encode


def _from_answer(kind: type, value: Any) -> Any:
    """A newer server may give fields that this release has never heard of."""
    if isinstance(value, dict) and not value.keys() <= FIELDS[kind].keys():
        value = {key: item for key, item in value.items() if key in FIELDS[kind]}
    return from_plain(kind, value)


@lru_cache(maxsize=128)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_from_answer)


def decode(text: bytes | str | msgspec.Raw, kind: type[T]) -> T:
    """What Moorage itself wrote. A caller's body goes through `parse_body` and `from_plain`."""
    value: T = _decoder(kind).decode(text)  # type: ignore[arg-type]
    return value


def decode_whole(text: str, kind: type[T]) -> T:
    """As `decode`, but an unknown field at any depth is an error. For what a store holds."""
    fields_check, decoder = _strict_decoders(kind)  # type: ignore[arg-type]
    fields_check.decode(text)
    value: T = decoder.decode(text)
    return value


@lru_cache(maxsize=128)
def _strict_decoders(kind: Any) -> tuple[msgspec.json.Decoder[Any], msgspec.json.Decoder[Any]]:
    return msgspec.json.Decoder(_strict_type(kind)), msgspec.json.Decoder(kind, dec_hook=from_plain)


def _strict_type(kind: Any) -> Any:
    """The same type, with each struct in it replaced by one that forbids unknown fields."""
    if kind in FIELDS:  # `from_plain` checks these
        return Any
    if parts := get_args(kind):
        generic: Any = Union if isinstance(kind, UnionType) else get_origin(kind)
        return generic[tuple(map(_strict_type, parts))]
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        known = [(f.encode_name, _strict_type(f.type), None) for f in msgspec.structs.fields(kind)]
        array_like = kind.__struct_config__.array_like
        return msgspec.defstruct(
            kind.__name__, known, forbid_unknown_fields=True, array_like=array_like
        )
    return kind


def without_secrets(text: bytes) -> bytes:
    """JSON with no value of an `env`, and no line of a log."""
    if b'"env":{' not in text and b'"last_lines":["' not in text:
        return text
    return encode(_hidden(msgspec.json.decode(text), ""))


def _hidden(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [] if key == "last_lines" else [_hidden(item, "") for item in value]
    if not isinstance(value, dict):
        return value
    if key == "env":
        return dict.fromkeys(value, SECRET)
    return value if key == "node_quotas" else {k: _hidden(item, k) for k, item in value.items()}


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise InvalidInput("a field is given twice; keep one")
    return result


def _finite(text: str) -> float | str:
    """Past a float's range it stays text, which its field then refuses by name."""
    return number if math.isfinite(number := float(text)) else text


_STRICT = json.JSONDecoder(object_pairs_hook=unique_keys, parse_constant=str, parse_float=_finite)


def parse_body(raw: bytes) -> Any:
    """A caller's JSON as plain data. Unlike most parsers, this refuses a field given twice."""
    try:
        data = _STRICT.decode(raw.decode("utf-8-sig"))
        msgspec.json.encode(data)  # half of a surrogate pair is valid JSON, and is not text
    except InvalidInput:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {str(error)[:200]}") from None
    return data
