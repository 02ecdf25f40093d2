"""When a request may be sent again. Never once a byte of a reply has gone to the client.

| what happened                           | the worker is         | sent again                     |
|-----------------------------------------|-----------------------|--------------------------------|
| no connection                           | inhibited             | always                         |
| it hung up or sent invalid HTTP         | ejected               | if safe, within the budget     |
| it said 500, 502, 504...                | ejected if an outlier | likewise, if another is free   |
| it said 429 or 503                      | passed over           | if safe, and another is free   |
| it froze                                | down                  | if safe, and another is free   |
| it is alive, and an answer takes long   | ejected if an outlier | only if it was to be streamed  |
| a reused connection closed unanswered   | not at fault          | if safe or unread              |

A request may be what kills a worker, so no more than `MAX_SENDS` workers get to read it. OpenAI's and
Anthropic's clients would send it twice more after a 5xx, unless the answer has `DO_NOT_RETRY`.
"""

import msgspec
from msgspec import Struct, structs

from moorage.gateway.body import prompts
from moorage.gateway.http import inference_routes, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream.backend import Backend
from moorage.routing.permit import Permit, RequestOutcome

MAX_SENDS = 2
DO_NOT_RETRY = b"x-should-retry: false\r\n"

# The outcome of each status. Any other counts as served: 501 is how some refuse an unknown method.
OUTCOMES: dict[int, RequestOutcome] = {
    **dict.fromkeys([500, 502, *range(504, 600)], "error"),
    **dict.fromkeys([429, 503], "overloaded"),
}

# A worker that drops a request later than this has had the time to act on it.
JUST_CLOSED_SECONDS = 0.5

_IDEMPOTENT = {b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE", b"TRACE"}


class Failure(Struct, frozen=True):
    """Why an attempt failed."""

    outcome: RequestOutcome  # for the router
    kind: str  # for the metrics and the error's code
    status: int  # for the client
    cause: str  # completes "the worker ..."
    is_final: bool = False  # no other worker would do better

    def reply(self, backend: Backend, *, forbids_retry: bool = False) -> LocalReply:
        """What the client gets if no other worker takes the request."""
        lines = backend.worker_header + (DO_NOT_RETRY if forbids_retry else b"")
        message = f"the worker {self.cause}"
        return local_replies.error(self.status, f"worker_{self.kind}", message, lines)


def status_failure(status: int) -> Failure:
    """For a reply whose status is in `OUTCOMES`."""
    if OUTCOMES[status] == "overloaded":
        return Failure("overloaded", "overloaded", status, f"answered {status}")
    return Failure("error", "status_5xx", 502, f"answered {status}")


class RetryState(Struct, frozen=True):
    """What a request's failed attempts leave for the next one."""

    tried: tuple[str, ...] = ()  # workers' names
    sends: int = 0  # copies of the request that a worker may have read
    last_permit: Permit | None = None
    last_error: LocalReply | None = None
    was_dropped: bool = False  # a worker closed a reused connection without a reply
    may_do_harm: bool = False  # it may be the cause, so the client is told not to repeat it

    def after(self, failure: Failure, backend: Backend, permit: Permit, sends: int) -> "RetryState":
        return structs.replace(
            self,
            tried=(*self.tried, backend.name),
            sends=self.sends + sends,
            last_permit=permit,
            last_error=failure.reply(backend),
            may_do_harm=self.may_do_harm or failure.outcome in ("error", "failed"),
        )


class _Options(Struct):
    stream: bool | None = None


_decode_options = msgspec.json.Decoder(_Options).decode


def is_retry_safe(request: Request) -> bool:
    return request.method in _IDEMPOTENT or inference_routes.is_inference(
        request.method, request.path
    )


def is_non_streaming(request: Request) -> bool:
    """Whether a worker may rightly send nothing until it has generated the whole answer."""
    try:
        return not prompts.read_json(_decode_options, request.body).stream
    except prompts.UNREADABLE:
        return bool(request.body)
