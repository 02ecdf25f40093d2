"""What the keys of one name have used lately, and whether one of them may send more. No I/O.

Each limit is a leaky bucket that holds a minute's worth, so that much may come at once.
"""

import math
from typing import NamedTuple

from moorage.gateway.http.named_key import NamedKey


class OverLimit(NamedTuple):
    message: str
    retry_after: int  # seconds


class RateLimiter:
    """A request's tokens are known only at its end, so it is let in while any are left."""

    def __init__(self) -> None:
        self._requests = self._tokens = self._at = 0.0
        self._open = 0

    def begin(self, key: NamedKey, tokens: int, now: float) -> OverLimit | None:
        """Count a request and the estimate of its prompt, unless it is over a limit."""
        self._drain(key, now)
        if key.at_once and self._open >= key.at_once:
            return OverLimit(f"this key is limited to {key.at_once:,} requests at once", 1)
        for what, used, most in (
            ("requests", self._requests, key.requests_per_minute),
            ("tokens", self._tokens, key.tokens_per_minute),
        ):
            if most and (excess := used + 1 - most) > 0:
                wait = math.ceil(60 * excess / most)
                return OverLimit(f"this key is limited to {most:,} {what} a minute", wait)
        self._open += 1
        self._requests += 1
        self._tokens += tokens
        return None

    def end(self, key: NamedKey, more_tokens: int, now: float) -> None:
        """`more_tokens` is what it used beyond the estimate, and may be negative."""
        self._drain(key, now)
        self._open -= 1
        self._tokens = max(self._tokens + more_tokens, 0)

    def _drain(self, key: NamedKey, now: float) -> None:
        minutes, self._at = (now - self._at) / 60, now
        self._requests = _drained(self._requests, key.requests_per_minute, minutes)
        self._tokens = _drained(self._tokens, key.tokens_per_minute, minutes)


def _drained(used: float, rate: int | None, minutes: float) -> float:
    return max(used - rate * minutes, 0) if rate else 0
