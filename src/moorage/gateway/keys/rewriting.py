"""The changes to a named key's request."""

import msgspec

from moorage.gateway.body import json_fields
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream import stored_responses

# A file that the engine loads, and the id of a stored response.
_REMOVED_FIELDS = frozenset(["lora_path", "request_id"])


def rewrite(request: Request, name: str) -> tuple[Fields, bool]:
    """The new body's fields, and whether they ask for a chunk of usage that the client did not.

    Raises one of `prompts.UNREADABLE` unless the body is a JSON object.
    """
    given = json_fields.read(request.body)
    changed: dict[str, object] = {}
    if request.path == stored_responses.PATH:
        owner = {stored_responses.KEY_NAME_FIELD: name}
        changed["metadata"] = json_fields.inner(given, "metadata") | owner
    elif request.path.endswith(b"/completions") and json_fields.text(given, "stream") == b"true":
        options = json_fields.inner(given, "stream_options")
        if json_fields.text(options, "include_usage") != b"true":
            changed["stream_options"] = options | {"include_usage": True}
    kept = json_fields.without_transfer(json_fields.without(given, _REMOVED_FIELDS))
    for field, value in changed.items():
        kept[field] = msgspec.Raw(msgspec.json.encode(value))
    if changed or kept != given:
        request.body = msgspec.json.encode(kept)
    return kept, "stream_options" in changed
