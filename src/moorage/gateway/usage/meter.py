"""One request's share of its key's limits, and its usage record."""

import secrets
from datetime import UTC, datetime
from itertools import count
from time import monotonic

from moorage.gateway.body import block_keys, prompts
from moorage.gateway.http import inference_routes
from moorage.gateway.http.named_key import NamedKey
from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import Request
from moorage.gateway.usage.limits import OverLimit, RecentUse
from moorage.gateway.usage.records import End, UsageRecord
from moorage.gateway.usage.reply_usage import ReplyUsage, Tokens

_IDS = map(f"{secrets.token_hex(6)}-{{}}".format, count(1))


class Meter:
    # Defaults on the class cost nothing for each request.
    worker: str | None = None  # the last that was tried
    _use: RecentUse | None = None
    _first_byte: float | None = None

    def __init__(self, request: Request, model: str | None) -> None:
        self.id, self.model, self.usage, self._key = next(_IDS), model, ReplyUsage(), request.key
        self._time, self._arrived, self._path = datetime.now(UTC), monotonic(), request.path
        self._costs_tokens = (
            request.method == b"POST" and self._path in inference_routes.RUN_A_MODEL
        )
        self._estimate = prompts.estimate_tokens(request.body) if self._costs_tokens else 0

    def header(self) -> bytes:
        return b"x-moorage-request-id: %b\r\n" % self.id.encode()

    def count_against(self, key: NamedKey, use: RecentUse) -> OverLimit | None:
        over = use.begin(key, self._estimate, self._arrived)
        self._use = None if over else use
        return over

    def relay(self, reply: ReplyReader) -> None:
        """Read the parts of the body that are about to be passed on."""
        parts = reply.parts
        if self._first_byte is None and parts:
            self._first_byte = round(monotonic() - self._arrived, 6)
            self.usage.removes_chunk &= reply.framing != "length"
        parts[:] = (self.usage.relay(b"".join(parts), is_last=reply.is_complete),)

    def finish(self, status: int, end: End) -> UsageRecord:
        """What a worker has refused or failed costs nothing. What a client has left costs an estimate."""
        is_charged = self._costs_tokens and self.worker is not None and status < 300
        tokens, now = self.usage.tokens() if is_charged else Tokens(), monotonic()
        if is_estimate := is_charged and (end != "whole" or not tokens.prompt):
            tokens = self._estimated(tokens)
        if self._key and self._use:
            self._use.end(self._key, tokens.prompt + tokens.output - self._estimate, now)
        return UsageRecord(
            self._time,
            self.id,
            self._key.name if self._key else None,
            self.model,
            self.worker,
            status or None,
            "broken" if end == "refused" and self.worker else end,
            *tokens,
            is_estimate,
            self._first_byte,
            round(now - self._arrived, 6),
        )

    def _estimated(self, known: Tokens) -> Tokens:
        output = self.usage.events or self.usage.size // block_keys.BYTES_PER_TOKEN
        output *= self._path in inference_routes.GENERATING
        return Tokens(known.prompt or self._estimate, known.cached, max(known.output, output))
