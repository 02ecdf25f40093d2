"""The text that a model sees of a request, whichever API and SDK it was written with.

The structs name only what reaches the model, so decoding drops the rest at no cost: `cache_control`
markers, the ids, status and annotations of echoed items, and sampling settings. Earlier reasoning
is dropped too, since clients and chat templates remove it as a chat goes on.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from moorage.gateway.body import block_keys

MAX_FILES = 256

_SYSTEM_ROLES = ("system", "developer")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_BASE64 = ";base64,"
_TGI_IMAGE = "![](data:"
# Claude Code starts its system prompt with this line, which changes in each request, and vLLM
# removes it. A proxy that joins the system blocks may leave no newline after its last `key=value;`.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:(?:(?: ?\w+=[^;\s]*;)++(?=\S)|.*\n*)")

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(order="sorted").encode


class Item(Struct, gc=False):
    """A message, a part of its content, a tool, a call to a tool, or a call's result."""

    type: str | None = None
    role: str | None = None
    name: str | None = None
    text: str | None = None
    refusal: str | None = None
    content: "Content" = None
    output: "Content" = None
    tool_calls: "Content" = None
    function: "Item | None" = None
    function_call: "Item | None" = None
    description: str | None = None
    defer_loading: bool | None = None  # of a tool that stays out of the prompt until it is found
    parameters: Any = None
    input_schema: Any = None
    arguments: Any = None
    input: Any = None
    # Files, each as a URL, an id or an object that holds one
    image_url: Any = None
    image: Any = None
    source: Any = None
    file_id: Any = None
    file: Any = None
    file_data: Any = None
    file_url: Any = None
    input_audio: Any = None
    audio_url: Any = None
    video_url: Any = None


Content = str | Item | list[str | Item] | None


class PromptFields(Struct, gc=False):
    """The fields in which OpenAI, Anthropic, vLLM, SGLang, TGI and llama.cpp take a prompt."""

    model: Any = None
    tools: Content = None
    documents: Any = None
    system: Content = None
    instructions: Content = None
    messages: Content = None
    input: str | Item | list[str | Item | int | list[int]] | None = None
    prompt: Any = None
    inputs: Any = None
    input_ids: Any = None
    text: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    lora_path: Any = None
    chat_template: Any = None
    previous_response_id: Any = None


def namespace(request: PromptFields) -> bytes:
    """Requests that differ in this share nothing in an engine's cache, however alike their text."""
    values = (
        request.cache_salt,
        request.extra_key,
        request.lora_path,
        request.chat_template,
        request.previous_response_id,
    )
    return _encode(values) if any(values) else b""


def text(request: PromptFields) -> bytes:
    """A chat's next turn starts with the text of the turn before."""
    chat: Any = request.messages or request.input
    if not chat:
        return _plain(request.prompt or request.inputs or request.input_ids or request.text)
    if isinstance(chat, list) and not isinstance(chat[0], Item):  # texts or token ids to embed
        return _encode(chat)
    pieces: list[str] = []
    if request.tools:
        _write(request.tools, "", pieces)
    if system := request.system or request.instructions:
        _write(Item(role="system", content=system), "", pieces)
    if request.documents:
        pieces.append(_encode(request.documents).decode())
    _write(Item(role="user", content=chat) if isinstance(chat, str) else chat, "", pieces)
    return "".join(pieces).encode()


def images(content: object) -> Iterator[str]:
    """A key for each image, also for those in a tool's result."""
    for item in content if isinstance(content, list) else (content,):
        if isinstance(item, Item):
            if item.type in _IMAGE_TYPES and (file := _file(item)):
                yield _file_key(file)
            elif inner := item.content or item.output:
                yield from images(inner)


def _plain(prompt: object) -> bytes:
    if not isinstance(prompt, str):
        return _encode(prompt) if prompt else b""
    first, *others = prompt.split(_TGI_IMAGE, MAX_FILES)
    parts = (other.partition(")") for other in others)
    return "".join([first, *(_file_key(image) + rest for image, _, rest in parts)]).encode()


def _write(content: object, role: str, pieces: list[str]) -> None:
    """Content reads the same as a string and as a list of parts. `role` is that of its message."""
    for item in content if isinstance(content, list) else (content,):
        if isinstance(item, str):
            billing = role in _SYSTEM_ROLES and _BILLING_LINE.match(item)
            pieces.append(item[billing.end() :] if billing else item)
        elif not isinstance(item, Item) or item.type == "reasoning" or item.defer_loading:
            continue
        elif item.role:
            pieces.append(f"\0{item.role}\0{item.name or ''}\0")
            if isinstance(item.content, str) and item.role not in _SYSTEM_ROLES:
                pieces.append(item.content)  # most messages, so they are spared a call
            elif item.content:
                _write(item.content, item.role, pieces)
            if calls := item.tool_calls or item.function_call:
                _write(calls, item.role, pieces)
        elif inner := item.text or item.content or item.function or item.output or item.refusal:
            _write(inner, role, pieces)
        elif item.name:
            data = item.parameters or item.input_schema or item.input or item.arguments
            pieces.append(f"\0{item.name}\0{item.description or ''}\0{_as_json(data)}")
        elif file := _file(item):
            pieces.append(_file_key(file))


def _as_json(value: object) -> str:
    """A call's arguments are JSON in a string, which engines parse and write in their own way."""
    if isinstance(value, str):
        try:
            value = _decode(value)
        except (msgspec.DecodeError, UnicodeError):
            return str(value)
    return _encode(value).decode() if value else ""


def _file(item: Item) -> object:
    return (
        item.image_url
        or item.source
        or item.image
        or item.file_id
        or item.file
        or item.file_data
        or item.file_url
        or item.input_audio
        or item.audio_url
        or item.video_url
    )


def _file_key(file: object) -> str:
    """An image is a megabyte here, and a few hundred tokens to a worker. Its hash stands for it."""
    if isinstance(file, dict):
        file = file.get("url") or file.get("data") or file.get("file_data") or file
    if not isinstance(file, str):
        return f"\0{block_keys.of(_encode(file)):x}\0"
    start = file.find(_BASE64, 0, 200)
    return f"\0{block_keys.of_text(file if start < 0 else file[start + len(_BASE64) :]):x}\0"
