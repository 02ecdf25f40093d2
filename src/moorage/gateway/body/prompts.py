"""What routing reads from a request's body."""

import json
import re
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from moorage.gateway.body import block_keys, forms, prompt_text
from moorage.gateway.body.block_keys import BYTES_PER_TOKEN

MAX_PROMPT = 4 * 2**20  # bytes that are hashed, which is about a million tokens
MAX_OBJECTS = 200_000  # in a body that is decoded, where each takes over 200 bytes
MAX_UNDECODED = 16 * 2**10

T = TypeVar("T")

# What decoding JSON can raise, whether it is from a client, a worker or a file.
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)

_MODEL = rb'"model": ?"([ !#-\[\]-~]{1,200})"'
_MODEL_FIRST = re.compile(rb"\{" + _MODEL)
_MODEL_LAST = re.compile(rb", ?" + _MODEL + rb'(?:, ?"\w+": ?[\w.]+)*\}\Z')


class _Named(Struct):
    model: Any = None


_decode_named = msgspec.json.Decoder(_Named).decode
_decode_request = msgspec.json.Decoder(prompt_text.PromptFields).decode


def model(body: bytes) -> str | None:
    try:
        return _name(read_json(_decode_named, body).model)
    except UNREADABLE:
        return _name(forms.field(body, "model"))


def model_at_either_end(body: bytes) -> str | None:
    """Where SDKs put it, so a long prompt need not be read. A body that names two may mislead it."""
    found = _MODEL_FIRST.match(body) or _MODEL_LAST.search(body, max(len(body) - 256, 0))
    return found[1].decode() if found else None


def model_and_blocks(body: bytes, size: int) -> tuple[str | None, list[int]]:
    """Each block's hash covers the model and all before it.

    An upload has no blocks, since no engine caches it. Any other unknown body is hashed as it is.
    """
    try:
        request = read_json(_request, body)
        name, namespace = _name(request.model), prompt_text.namespace(request)
        text = prompt_text.text(request)
    except UNREADABLE:
        name, namespace, text = model(body), b"", b"" if forms.boundary(body) else body
    root = block_keys.of(namespace, block_keys.of_text(name))
    keys = block_keys.of_blocks(text := text[:MAX_PROMPT], size, root)
    if rest := len(text) % size:
        keys.append(block_keys.of(text[-rest:], keys[-1] if keys else root))
    return name, keys


def model_and_images(body: bytes) -> tuple[str | None, list[int]]:
    try:
        request = read_json(_request, body)
        name, images = _name(request.model), prompt_text.images(request.messages or request.input)
        root, images = block_keys.of_text(name), islice(images, prompt_text.MAX_FILES)
        return name, [block_keys.of_text(image, root) for image in images]
    except UNREADABLE:
        return model(body), []


def estimate_tokens(body: bytes) -> int:
    """A short body is not decoded. In a long one, a file counts as a few bytes."""
    if len(body) > MAX_UNDECODED:
        try:
            request = read_json(_request, body)
            is_known = request.messages or request.input or request.prompt
            body = prompt_text.text(request) if is_known else body
        except UNREADABLE:
            body = b"" if forms.boundary(body) else body
    return len(body) // BYTES_PER_TOKEN


def _name(value: object) -> str | None:
    return value[:1_024] if isinstance(value, str) and value else None


def _request(body: bytes) -> prompt_text.PromptFields:
    if len(body) > 3 * MAX_OBJECTS and body.count(b"{") > MAX_OBJECTS:
        raise msgspec.ValidationError("too many objects")
    return _decode_request(body)


def read_json(decode: Callable[[bytes], T], body: bytes) -> T:
    try:
        return decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        if isinstance(error, msgspec.ValidationError) or not body or forms.boundary(body):
            raise
    # Workers accept more than strict JSON: half an emoji, Infinity, a raw tab, a byte order mark.
    lenient = json.loads(body, strict=False, parse_constant=str)
    return decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
