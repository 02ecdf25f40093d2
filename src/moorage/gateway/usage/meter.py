"""One request's share of its key's limits, and its usage record."""

import secrets
from datetime import UTC, datetime
from itertools import count
from time import monotonic

from moorage.gateway.body import forms, prompts
from moorage.gateway.http import inference_routes, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import Request
from moorage.gateway.keys import rewriting
from moorage.gateway.keys.limits import RecentUse
from moorage.gateway.keys.named import NamedKey
from moorage.gateway.usage.records import End, UsageRecord
from moorage.gateway.usage.reply_usage import ReplyUsage

_IDS = map(f"{secrets.token_hex(6)}-{{}}".format, count(1))


class Meter(ReplyUsage):
    # Defaults on the class cost nothing for each request.
    _use: RecentUse | None = None
    _removes_chunk = False
    _first_byte: float | None = None

    def __init__(self, request: Request, model: str | None) -> None:
        self.id, self._request, self._model = next(_IDS), request, model
        self._time, self._arrived, path = datetime.now(UTC), monotonic(), request.path
        self._is_inference = inference_routes.is_inference(request.method, path)
        self._costs_tokens = self._is_inference and path not in inference_routes.FREE
        self._estimate = prompts.estimate_tokens(request.body) if self._costs_tokens else 0

    def admit(self, key: NamedKey, use: RecentUse) -> LocalReply | None:
        """Check and rewrite a named key's request, and count it against the key's limits."""
        request, model = self._request, self._model
        if (self._is_inference or model) and not key.may_use(model):
            known = ", ".join(sorted(key.models))
            return local_replies.error(404, "model_not_found", f"this key's models are {known}")
        rewriting.ask_for_plain_text(request)
        if self._is_inference and not (b"/audio/" in request.path and forms.boundary(request.body)):
            try:
                self._removes_chunk = rewriting.rewrite(request, key.name)
            except prompts.UNREADABLE as error:
                return local_replies.error(400, "malformed_request", f"the body is wrong: {error}")
        if over := use.begin(key, self._estimate, self._arrived):
            return local_replies.rate_limited(*over)
        self._use = use
        return None

    def relay(self, reply: ReplyReader) -> None:
        """Read the parts of the body that are about to be passed on."""
        if part := b"".join(reply.parts):
            self._first_byte = self._first_byte or monotonic() - self._arrived
            self.read(part)
        if self._removes_chunk and reply.framing != "length":
            reply.parts[:] = [self.without_usage_chunk(part, is_last=reply.is_complete)]

    def finish(self, status: int, worker: str | None, end: End) -> UsageRecord:
        """What a worker has refused or failed costs nothing. What a client has left costs an estimate."""
        tokens_in, cached, out, now = (
            self.tokens_in,
            self.tokens_cached,
            self.tokens_out,
            monotonic(),
        )
        is_estimate = False
        if not (self._costs_tokens and worker) or status >= 300:
            tokens_in = cached = out = 0
        elif is_estimate := end != "whole" or not tokens_in:
            tokens_in = tokens_in or self._estimate
            if self._request.path in inference_routes.GENERATING:
                out = max(out, self.events or self.size // prompts.BYTES_PER_TOKEN)
        key = self._request.key
        if key and self._use:
            self._use.end(key, tokens_in + out - self._estimate, now)
        return UsageRecord(
            self._time,
            self.id,
            key.name if key else None,
            self._model,
            worker,
            status or None,
            end,
            tokens_in,
            cached,
            out,
            is_estimate,
            self._first_byte and round(self._first_byte, 6),
            round(now - self._arrived, 6),
        )
