"""The first leg of a split request: its prompt is computed on a prefiller.

However that fails, the decoder is still sent the request, and computes the prompt itself.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from moorage.gateway.body import json_fields, prompts
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.engines import vllm
from moorage.gateway.http import headers, inference_routes
from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import Request
from moorage.gateway.settings import TICK, Settings
from moorage.gateway.upstream import retries
from moorage.gateway.upstream.attempt import Attempt, Sink
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.retries import Failure
from moorage.routing.permit import Permit, RequestOutcome

FAILURES_IN_A_ROW = 3
MAX_REPLY = 4 * 2**20

_REQUEST_ID = re.compile(rb"(?im)^x-request-id:")


def prepare(request: Request, given: Fields) -> Fields | None:
    """Remove a client's own transfer fields. Returns the others, if the request can be split."""
    if (fields := json_fields.without_transfer(given)) != given:
        request.body = msgspec.json.encode(fields)
    is_completion = inference_routes.is_completion(request.method, request.path)
    return fields if is_completion and vllm.can_hand_off(fields) else None


class Prefill:
    """An `AttemptListener`. Unless it is closed, it calls `done` once.

    That is given the request for the decoder, or the failure. After a handoff, the prefiller's permit
    is still held: the decoder's gives it back.
    """

    def __init__(
        self,
        backend: Backend,
        permit: Permit,
        request: Request,
        fields: Fields,
        peer: bytes,
        done: Callable[[Request | Failure], None],
    ) -> None:
        if not _REQUEST_ID.search(request.lines):  # so that both engines' logs have the same
            request.lines += b"x-request-id: %b\r\n" % secrets.token_hex(16).encode()
        self._request, self._done, self._reply = request, done, bytearray()
        self.is_under_way, self._fields, self._waited = True, fields, 0.0
        lines = headers.without_accept_encoding(request.lines)
        first_leg = replace(request, body=vllm.prefill_body(fields), lines=lines)
        self.attempt = Attempt(self, backend, permit, first_leg, peer)

    def tick(self, settings: Settings) -> None:
        self._waited += TICK
        if len(self._reply) > MAX_REPLY:
            self.on_failure(self.attempt, Failure("failed", "broken", 502, "sent too long a reply"))
        elif self._waited >= settings.stream_timeout:
            self.on_failure(
                self.attempt, Failure("failed", "timeout", 504, "took too long to prefill")
            )
        else:
            self.attempt.tick(settings, is_sink_full=False)

    def _keep(self, part: bytes) -> None:
        if len(self._reply) <= MAX_REPLY:
            self._reply += part

    def on_head(self, attempt: Attempt, reply: ReplyReader) -> Sink | None:
        if reply.status == 200:
            return Sink(self._keep, b"", is_chunked=False)
        if reply.status in retries.OUTCOMES:
            self.on_failure(attempt, retries.status_failure(reply.status))
        else:
            self.on_failure(attempt, Failure("served", "", 502, f"answered {reply.status}"))
        return None

    def on_complete(self, attempt: Attempt, outcome: RequestOutcome) -> None:
        body = None
        with suppress(*prompts.UNREADABLE):
            body = vllm.decode_body(self._fields, bytes(self._reply))
        if body is None:
            self.on_failure(attempt, Failure("error", "broken", 502, "offered no blocks to fetch"))
        else:
            self.is_under_way, self._fields, attempt.request.body = False, {}, b""
            self._done(replace(self._request, body=body))

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        self.blame(failure)
        self._done(failure)

    def blame(self, failure: Failure) -> None:
        """Splits that fail cost the prompt twice and may never show as errors, so a few in a row eject."""
        backend, outcome = self.attempt.backend, failure.outcome
        backend.failed_splits += bool(failure.kind) and outcome != "overloaded"
        is_broken = failure.kind == "timeout" or backend.failed_splits >= FAILURES_IN_A_ROW
        self.attempt.close("failed" if is_broken and outcome != "unreachable" else outcome)

    def on_out_of_sockets(self, attempt: Attempt) -> None:
        self.on_failure(attempt, Failure("cancelled", "", 503, "could not be given a socket"))

    def on_dropped(self, attempt: Attempt) -> bool:
        return False

    def on_frozen(self, attempt: Attempt) -> bool:
        self.on_failure(attempt, Failure("cancelled", "timeout", 504, "has frozen"))
        return True
