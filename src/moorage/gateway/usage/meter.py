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
from moorage.gateway.usage import reply_usage
from moorage.gateway.usage.limits import OverLimit, RateLimiter
from moorage.gateway.usage.records import End, UsageRecord
from moorage.gateway.usage.reply_usage import ReplyUsage, Tokens

MAX_KEPT = 8 * 2**10  # bytes of a reply that is read only when its record is written

_PROCESS = secrets.token_hex(6)
_HEADER = b"x-moorage-request-id: %b-%%d\r\n" % _PROCESS.encode()
_NUMBERS = count(1)
_NO_TOKENS = Tokens()


class Meter:
    """While a request is served it notes as little as it can. `record` does the rest, later."""

    # Defaults on the class cost nothing for each request.
    worker: str | None = None  # the last that was tried
    removes_chunk = False  # the client has not asked for the chunk of usage
    _limiter: RateLimiter | None = None
    _estimate: int | None = None  # of the prompt's tokens
    _first_byte: float | None = None
    _whole: bytes | None = None  # the reply, if it was short and came at once
    _usage: ReplyUsage | None = None  # of any other

    def __init__(self, request: Request, model: str | None, arrived: float) -> None:
        self._request, self.model, self._arrived = request, model, arrived
        self._number = next(_NUMBERS)

    def header(self) -> bytes:
        return _HEADER % self._number

    def count_against(self, key: NamedKey, limiter: RateLimiter) -> OverLimit | None:
        over = limiter.begin(key, self.prompt_estimate(), self._arrived)
        self._limiter = None if over else limiter
        return over

    def _costs_tokens(self) -> bool:
        request = self._request
        return request.method == b"POST" and request.path in inference_routes.RUN_A_MODEL

    def prompt_estimate(self) -> int:
        if self._estimate is None:
            self._estimate = self._costs_tokens() and prompts.estimate_tokens(self._request.body)
        return int(self._estimate)

    def begin_reply(self, reply: ReplyReader) -> ReplyUsage | None:
        """Call it while the request has its body. None if the reply need not go through `relay`."""
        if reply.is_complete and len(reply.parts) == 1 and not self.removes_chunk:
            (whole,) = reply.parts
            if len(whole) <= MAX_KEPT and whole.startswith(b"{") and b'"prompt_tokens"' in whole:
                self._whole, self._first_byte = whole, monotonic()
                if self._estimate is None:
                    self._estimate = len(self._request.body) // block_keys.BYTES_PER_TOKEN
                return None
        self.prompt_estimate()
        self._usage = ReplyUsage(removes_chunk=self.removes_chunk and reply.framing != "length")
        return self._usage

    def relay(self, reply: ReplyReader) -> None:
        """Read the parts of the body that are about to be passed on."""
        assert self._usage is not None
        parts = reply.parts
        if self._first_byte is None and parts:
            self._first_byte = monotonic()
        parts[:] = (self._usage.relay(b"".join(parts), is_last=reply.is_complete),)

    def finish(self, status: int, end: End) -> None:
        self._status, self._end, self._ended = status, end, monotonic()
        if self._estimate is None and self.worker is not None:
            self.prompt_estimate()
        self._request.body = b""
        if self._limiter is not None and self._request.key:
            tokens, _ = self._tokens()
            more = tokens.prompt + tokens.output - self.prompt_estimate()
            self._limiter.end(self._request.key, more, self._ended)

    def _tokens(self) -> tuple[Tokens, bool]:
        """What a worker has refused or failed costs nothing. What a client has left costs an estimate."""
        if self.worker is None or self._status >= 300 or not self._costs_tokens():
            return _NO_TOKENS, False
        usage, whole = self._usage, self._whole
        known = reply_usage.of_whole(whole) if whole else usage.tokens() if usage else _NO_TOKENS
        if known.prompt and self._end == "whole":
            return known, False
        size = usage.size if usage else len(whole or b"")
        output = (usage.events if usage else 0) or size // block_keys.BYTES_PER_TOKEN
        output *= self._request.path in inference_routes.GENERATING
        prompt = known.prompt or self.prompt_estimate()
        return Tokens(prompt, known.cached, max(known.output, output)), True

    def record(self, clock_offset: float) -> UsageRecord:
        """`clock_offset` is the time of day less the monotonic time."""
        (prompt, cached, output), is_estimate = self._tokens()
        key, end = self._request.key, self._end
        arrived, first_byte = self._arrived, self._first_byte
        return UsageRecord(
            datetime.fromtimestamp(arrived + clock_offset, UTC),
            f"{_PROCESS}-{self._number}",
            key.name if key else None,
            self.model,
            self.worker,
            self._status or None,
            "broken" if end == "refused" and self.worker else end,
            prompt,
            cached,
            output,
            is_estimate,
            first_byte and round(first_byte - arrived, 6),
            round(self._ended - arrived, 6),
        )
