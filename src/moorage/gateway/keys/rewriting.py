"""The changes to a named key's request. Any other request reaches its worker as it came."""

import re

import msgspec
from msgspec import Raw

from moorage.gateway.body import prompts
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream import stored_responses

# Each names a host that the engine connects to, a file that it loads, or the id of a stored response.
_REMOVED_FIELDS = frozenset(
    [
        "kv_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "lora_path",
        "request_id",
    ]
)
MAX_FIELDS = 500_000
_ACCEPT_ENCODING = re.compile(rb"(?im)^accept-encoding:.*\n")

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw] | None).decode


def rewrite(request: Request, name: str) -> bool:
    """Returns whether it has asked for a chunk of usage that the client has not.

    Raises one of `prompts.UNREADABLE` unless the body is a JSON object.
    """
    if len(request.body) > 4 * MAX_FIELDS and request.body.count(b'":') > MAX_FIELDS:
        raise msgspec.ValidationError(f"it has over {MAX_FIELDS:,} fields")
    given = prompts.read_json(_decode_fields, request.body)
    changed: dict[str, object] = {}
    if request.path == stored_responses.PATH:
        changed["metadata"] = _object(given, "metadata") | {stored_responses.KEY_NAME_FIELD: name}
    elif request.path.endswith(b"/completions") and bytes(given.get("stream", b"")) == b"true":
        options = _object(given, "stream_options")
        if bytes(options.get("include_usage", b"")) != b"true":
            changed["stream_options"] = options | {"include_usage": True}
    if changed or not _REMOVED_FIELDS.isdisjoint(given):
        kept = {field: value for field, value in given.items() if field not in _REMOVED_FIELDS}
        request.body = msgspec.json.encode(kept | changed)
    return "stream_options" in changed


def ask_for_plain_text(request: Request) -> None:
    """The usage in a compressed reply could not be read."""
    request.lines = _ACCEPT_ENCODING.sub(b"", request.lines)


def _object(given: dict[str, Raw], field: str) -> dict[str, Raw]:
    return _decode_object(given.get(field, b"null")) or {}
