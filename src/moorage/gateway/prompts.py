"""What routing reads from a request's body. The body itself is never changed."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

BYTES_PER_TOKEN = 4
MOST_PROMPT = 4 * 2**20  # bytes that are hashed, which is about a million tokens
MOST_ITEMS = 256

_BASE64 = b";base64,"
_FORM_MODEL = re.compile(
    rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,253})\r\n--'
)
_NOT_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Named(Struct):
    model: Any = None


class _Prompt(_Named):
    """The fields in which OpenAI, Anthropic, SGLang, TGI and llama.cpp put a prompt."""

    tools: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    prompt: Any = None
    input: Any = None
    inputs: Any = None
    input_ids: Any = None
    text: Any = None


_decode_named = msgspec.json.Decoder(_Named).decode
_decode_prompt = msgspec.json.Decoder(_Prompt).decode
_encode = msgspec.json.Encoder(order="sorted").encode  # so a client's own spelling is of no account


def model(body: bytes) -> str | None:
    try:
        return _name(_decode_named(body))
    except _NOT_JSON:
        if body.startswith(b"--"):
            found = _FORM_MODEL.search(body)
            return found[1].decode(errors="replace") if found else None
    try:  # as the workers read it: with half an emoji, Infinity or a raw tab
        return _name(_Named(json.loads(body, strict=False).get("model")))
    except (ValueError, AttributeError, RecursionError):
        return None


def _name(named: _Named) -> str | None:
    return named.model[:1_024] if isinstance(named.model, str) and named.model else None


def model_and_blocks(body: bytes, size: int) -> tuple[str | None, list[int]]:
    """Each block's hash covers the model and all before it. What is not JSON is hashed as it is."""
    try:
        p = _decode_prompt(body)
        name = _name(p)
        prompt = p.messages or p.prompt or p.input or p.inputs or p.input_ids or p.text
        text = _encode((p.tools, p.system, p.instructions, prompt)) if prompt else b""
    except _NOT_JSON:
        name, text = model(body), body
    if len(text) > 8_192 and _BASE64 in text:
        text = b"".join(_without_files(text))
    link, end = hash(name), min(len(text), MOST_PROMPT)
    return name, [link := hash((link, text[at : at + size])) for at in range(0, end, size)]


def _without_files(text: bytes) -> Iterator[bytes]:
    """An image is a megabyte here, and a few hundred tokens to a worker. Its hash stands for it."""
    first, *others = text.split(_BASE64, MOST_ITEMS)
    yield first
    for part in others:
        data, _, rest = part.partition(b'"')
        yield b"%x%b" % (hash(data), rest)


def model_and_images(body: bytes) -> tuple[str | None, list[int]]:
    try:
        p = _decode_prompt(body)
        name = _name(p)
        images = [
            part.get("image_url") or part.get("source") or part.get("image") or part.get("file_id")
            for message in _dicts(p.messages or p.input)
            for part in _dicts(message.get("content"))
            if part.get("type") in ("image_url", "input_image", "image")
        ]
        urls = (each.get("url", each) if isinstance(each, dict) else each for each in images)
        return name, [hash((name, _encode(url))) for url in urls if url][:MOST_ITEMS]
    except _NOT_JSON:
        return model(body), []


def _dicts(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
