"""Finds the usage in a reply as it passes, in OpenAI's, Anthropic's or llama.cpp's form. No I/O."""

import re
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from moorage.gateway.body import prompts

MAX_HELD = 4 * 2**20  # bytes of a whole reply, or of one line of a stream, that can be read
MAX_CHOICES = 1_024

_EVENT = re.compile(rb"(?m)^data:(.*)(?:\n(?:\r?\n)?|\Z)")

Count = Annotated[int, Meta(ge=0, le=10**9)] | None


class Tokens(NamedTuple):
    """`prompt` includes `cached`."""

    prompt: int = 0
    cached: int = 0
    output: int = 0


class _Details(Struct):
    cached_tokens: Count = None


class _Usage(Struct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count = None  # Anthropic leaves these two out of `input_tokens`
    cache_creation_input_tokens: Count = None

    def tokens(self) -> Tokens:
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        output = self.completion_tokens or self.output_tokens or 0
        prompt = self.prompt_tokens or (self.input_tokens or 0) + read + written
        prompt = prompt or max((self.total_tokens or 0) - output, 0)
        details = self.prompt_tokens_details or self.input_tokens_details
        return Tokens(prompt, min((details and details.cached_tokens) or read, prompt), output)


class _Inner(Struct):
    usage: _Usage | None = None


class _Choice(Struct):
    index: int | None = None


class _Reply(Struct):
    """A whole reply, or one event. A `usage` anywhere else may be the client's or the model's text."""

    usage: _Usage | None = None
    choices: list[_Choice] | None = None
    response: _Inner | str | None = None
    message: _Inner | str | None = None
    tokens_evaluated: Count = None
    tokens_predicted: Count = None

    def tokens(self) -> Tokens:
        inner = self.response or self.message
        if usage := self.usage or (isinstance(inner, _Inner) and inner.usage):
            return usage.tokens()
        return Tokens(self.tokens_evaluated or 0, 0, self.tokens_predicted or 0)


_decode = msgspec.json.Decoder(_Reply).decode


def of_whole(reply: bytes) -> Tokens:
    try:
        return _decode(reply).tokens()
    except prompts.UNREADABLE:
        return Tokens()


class ReplyUsage:
    """`events` and `size` are for an estimate. `removes_chunk` leaves out an event of usage alone."""

    __slots__ = ("_by_choice", "_held", "_is_stream", "events", "removes_chunk", "size")

    def __init__(self, *, removes_chunk: bool = False) -> None:
        self.events = self.size = 0
        self.removes_chunk, self._is_stream = removes_chunk, False
        self._held = bytearray()
        self._by_choice: dict[int | None, Tokens] = {}

    def tokens(self) -> Tokens:
        """The usage of the whole request, or else the sum of its choices'."""
        by_choice = self._by_choice
        return by_choice.get(None) or Tokens(*map(sum, zip(*by_choice.values(), strict=True)))

    def may_pass(self, chunk: bytes) -> bool:
        """Whether a chunk, with its HTTP framing, is whole events with no usage. It is then counted."""
        if self._held or not (self._is_stream and chunk.endswith(b"\n\r\n")) or b"tokens" in chunk:
            return False
        events = chunk.count(b"data:")
        self.events += events
        return events > 0

    def relay(self, part: bytes, *, is_last: bool) -> bytes:
        """Returns what to pass on. A line that may be removed is kept back until it is whole."""
        if not self.size:
            self._is_stream = not part.lstrip().startswith((b"{", b"["))
        self.size += len(part)
        if not self._is_stream:
            self._read_whole(part, is_last)
            return part
        lines = part
        if self._held or not part.endswith(b"\n"):
            held, newline = self._held, part.rfind(b"\n") + 1
            is_all = is_last or len(held) > MAX_HELD
            if is_all or newline:
                end = len(part) if is_all else newline
                lines, self._held = bytes(held) + part[:end], bytearray(part[end:])
            else:
                lines = b""
                held += part
        self.events += lines.count(b"data:")
        kept = _EVENT.sub(self._read_event, lines) if b"tokens" in lines else lines
        return kept if self.removes_chunk else part

    def _read_whole(self, part: bytes, is_last: bool) -> None:
        if self.size > MAX_HELD:
            self._held.clear()
        elif is_last:
            self._read(self._held + part if self._held else part)
        else:
            self._held += part

    def _read_event(self, event: re.Match[bytes]) -> bytes:
        reply = self._read(event[1])
        return b"" if reply and reply.usage and reply.choices == [] else event[0]

    def _read(self, text: bytes | bytearray) -> _Reply | None:
        """A stream may give its counts in several parts, or anew in each event."""
        with suppress(*prompts.UNREADABLE):
            reply, known = _decode(text), self._by_choice
            if any(new := reply.tokens()) and len(known) < MAX_CHOICES:
                choice = reply.choices[0].index if reply.choices else None
                if old := known.get(choice):
                    new = (new if new.prompt else old)._replace(output=new.output or old.output)
                known[choice] = new
            return reply
        return None
