"""Finds the usage in a reply as it passes, streamed or not, in OpenAI's or Anthropic's form. No I/O.

The reply is not parsed. Inside a JSON string each quote is escaped, so no generated text looks like usage.
"""

import re
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

MAX_USAGE = 2_048  # bytes of one `usage` object
MAX_HELD = 64 * 2**10  # bytes of a line that are kept back, in case it is to be removed

_USAGE = re.compile(rb'"usage"\s{0,8}:\s{0,8}(\{(?:[^{}]{1,999}+|\{[^{}]{0,999}+\}){0,64}+\})')
_ONLY_USAGE = re.compile(rb'(?m)^data:(?=.*"choices": ?\[\])(?=.*"usage": ?\{).*\n(?:\r?\n)?')

Count = Annotated[int, Meta(ge=0, le=10**9)] | None


class _Details(Struct):
    cached_tokens: Count = None


class _Usage(Struct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count = None  # Anthropic leaves these two out of `input_tokens`
    cache_creation_input_tokens: Count = None


_decode = msgspec.json.Decoder(_Usage).decode


class ReplyUsage:
    """`tokens_in` includes `tokens_cached`. `events` counts a stream's, for an estimate."""

    # Defaults on the class cost nothing for each request.
    tokens_in = tokens_cached = tokens_out = events = size = 0
    _tail = _held = b""

    def read(self, part: bytes) -> None:
        self.size += len(part)
        self.events += part.count(b"\n\n") or part.count(b"\n\r\n")
        text = self._tail + part
        if b'_tokens"' in text:
            for found in _USAGE.findall(text):
                with suppress(msgspec.DecodeError, UnicodeError):
                    self._note(_decode(found))
        self._tail = b"" if part.endswith(b"}\n\n") else text[-MAX_USAGE:]

    def _note(self, usage: _Usage) -> None:
        """A stream may give its counts in several parts. None lowers an earlier one."""
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        details = usage.prompt_tokens_details or usage.input_tokens_details
        if prompt := usage.prompt_tokens or (usage.input_tokens or 0) + read + written:
            self.tokens_in = max(self.tokens_in, prompt)
            self.tokens_cached = min((details and details.cached_tokens) or read, prompt)
        self.tokens_out = max(self.tokens_out, usage.completion_tokens or usage.output_tokens or 0)

    def without_usage_chunk(self, part: bytes, *, is_last: bool) -> bytes:
        """A line is passed on once it is whole, which is no later than a client could use it."""
        text = self._held + part
        end = len(text) if is_last or len(text) > MAX_HELD else text.rfind(b"\n") + 1
        lines, self._held = text[:end], text[end:]
        return _ONLY_USAGE.sub(b"", lines) if b'_tokens"' in lines else lines
