"""Gets a prompt's tokens from an engine's `/tokenize`, since only the engine knows its chat template."""

import asyncio
import re
from collections import deque
from contextlib import suppress
from time import monotonic

import msgspec
from msgspec import Struct

from moorage.gateway.body import block_keys, json_fields, prompts
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream.backend import Backend

TIMEOUT_SECONDS = 1  # and as long again for each MiB
COOLDOWN_SECONDS = 10  # for a worker that has not answered, and for all after FAILURES_IN_A_ROW
FAILURES_IN_A_ROW = 3
MAX_REPLY = 16 * 2**20

_PASSED_ON = {
    *("model", "prompt", "messages", "tools", "tool_choice", "documents", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message"),
}
# With these, equal tokens are not equal blocks. An engine would also fetch each file twice.
_NOT_BY_TOKENS = ("cache_salt", "extra_key", "lora_path", "truncate_prompt_tokens", "prompt_embeds")
_FILE = re.compile(rb'"(?:image_url|image_embeds|audio_url|video_url|input_audio|file)"\s*:')


class _Tokenized(Struct):
    tokens: list[int]


_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_reply = msgspec.json.Decoder(_Tokenized).decode


class Tokenizer:
    """It asks, in turn, the workers that have been added."""

    def __init__(self) -> None:
        self.failures = 0
        self._workers: deque[Backend] = deque()
        self._engines: dict[Backend, str] = {}
        self._cooldowns: dict[Backend | None, float] = {}  # until when. None is all of them
        self._failures_in_a_row = 0

    def add(self, backend: Backend, engine: str) -> None:
        self._workers.append(backend)
        self._engines[backend] = engine

    def remove(self, backend: Backend) -> None:
        self._cooldowns.pop(backend, None)
        if self._engines.pop(backend, None):
            self._workers.remove(backend)

    async def tokens(self, request: Request, fields: Fields, model: str | None) -> bytes | None:
        """Packed. None if the request has no tokens that say what is cached, or no worker gave them."""
        with suppress(*prompts.UNREADABLE, OverflowError):
            if any(json_fields.text(fields, name) != b"null" for name in _NOT_BY_TOKENS):
                return None
            if (prompt := json_fields.text(fields, "prompt")).startswith(b"["):
                return block_keys.pack(_decode_ids(prompt))
            if not _FILE.search(fields.get("messages", b"")) and (backend := self._next(model)):
                return await self._ask(backend, request, fields)
        return None

    def _next(self, model: str | None) -> Backend | None:
        now = monotonic()
        for _ in range(len(self._workers) if self._cooldowns.get(None, 0) <= now else 0):
            self._workers.rotate()
            backend = self._workers[0]
            models = backend.target.worker.models or backend.listed
            if (not (model and models) or model in models) and self._cooldowns.get(
                backend, 0
            ) <= now:
                return backend
        return None

    async def _ask(self, backend: Backend, request: Request, fields: Fields) -> bytes | None:
        """Only a worker that is slow or away cools down. An error may be the request's fault."""
        body = msgspec.json.encode({k: value for k, value in fields.items() if k in _PASSED_ON})
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS * (1 + len(body) / 2**20)):
                status, reply = await backend.ask(b"/tokenize", body, MAX_REPLY, request)
        except OSError as error:
            self._start_cooldown(backend)
            return self._fail(backend, str(error) or "/tokenize did not answer in time")
        self._failures_in_a_row = 0
        with suppress(OverflowError, *prompts.UNREADABLE):
            tokens = block_keys.pack(_decode_reply(reply).tokens)
            backend.sources.mark_reported("tokens", self._engines.get(backend, ""))
            return tokens
        is_refused = status in (400, 401, 403, 413, 422) or (status == 404 and b"model" in reply)
        return self._fail(
            backend, None if is_refused else f"/tokenize answered {status}, with no tokens"
        )

    def _fail(self, backend: Backend, why: str | None) -> bytes | None:
        self.failures += 1
        if why:
            backend.sources.mark_estimated("tokens", why)
        return None

    def _start_cooldown(self, backend: Backend) -> None:
        now = monotonic()
        if backend in self._engines and self._cooldowns.get(backend, 0) <= now:
            self._cooldowns[backend] = now + COOLDOWN_SECONDS
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= FAILURES_IN_A_ROW:
                self._cooldowns[None] = now + COOLDOWN_SECONDS
