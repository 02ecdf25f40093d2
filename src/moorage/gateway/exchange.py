"""One client's request, from its arrival to the end of its reply.

    lookup -> routing -> queued -> prefill -> attempt -> done
                 ^----------- a retry -----------+

A lookup is for the prompt's tokens, or for the worker that has a stored response. Only a split
request has a prefill. What concerns one try at one worker is in `upstream/attempt.py`, and
`upstream/retries.py` has the table of which failures are retried.
"""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from moorage.gateway.engines.prefill import Prefill
from moorage.gateway.http import headers, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.replies import ReplyReader
from moorage.gateway.http.requests import SESSION, Request
from moorage.gateway.proxy import Proxy
from moorage.gateway.route import Route
from moorage.gateway.settings import TICK
from moorage.gateway.upstream import retries, stored_responses
from moorage.gateway.upstream.attempt import Attempt, Sink
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.retries import Failure, RetryState
from moorage.gateway.usage.meter import Meter
from moorage.gateway.usage.records import End
from moorage.routing import Permit, Unroutable
from moorage.routing.permit import RequestOutcome


class Client(Protocol):
    """What an exchange needs of the client's connection."""

    peer: bytes
    is_write_paused: bool

    def write(self, data: bytes, /) -> None: ...
    def free_body(self) -> None: ...
    def connection_header(self, request: Request) -> bytes: ...
    def send_local_reply(self, request: Request, reply: LocalReply) -> None: ...
    def finish_reply(self, request: Request) -> None: ...
    def abort_reply(self, request: Request) -> None: ...


class Exchange:
    # Defaults on the class cost nothing for each request.
    attempt: Attempt | None = None  # None while the request is being routed, or is queued
    _retries = RetryState()
    _is_stored_response = False
    _lookup: asyncio.Task[None] | None = None
    _prefill: Prefill | None = None  # of the present try, if that is split
    _meter: Meter | None = None  # with a named key, or a usage log
    _queued_for = 0.0
    _hold = 0.0  # for how long it may wait for a deployment's worker to start

    def __init__(self, proxy: Proxy, client: Client, request: Request) -> None:
        self._proxy, self._client, self._request = proxy, client, request
        self.arrived = monotonic()
        self._route = Route(proxy, request)

    def backends_in_use(self) -> Iterator[Backend]:
        """A prefiller is needed until its decoder has fetched the blocks, which a first byte shows."""
        attempt = self.attempt
        if attempt is not None:
            yield attempt.backend
        if self._prefill is not None and not (attempt and attempt.has_body):
            yield self._prefill.attempt.backend

    # Routing

    def start(self) -> None:
        proxy, request, route = self._proxy, self._request, self._route
        if (key := request.key) or proxy.usage_log:
            self._meter = Meter(request, route.model, self.arrived)
        if refusal := route.check(self._meter):
            return self._reply_locally(refusal)
        response_id = None
        if request.target.startswith(stored_responses.PATH):
            self._is_stored_response = True
            response_id = stored_responses.needed_id(request) if route.pin is None or key else None
        if response_id or route.untokenized:
            self._lookup = asyncio.create_task(self._look_up_and_route(response_id))
        elif not self.try_dispatch():
            self._enqueue()
        return None

    async def _look_up_and_route(self, response_id: str | None) -> None:
        """If no owner serves the model, any worker will do: it gives the engine's own error."""
        proxy, route = self._proxy, self._route
        if route.untokenized and proxy.caches:
            await route.tokenize(proxy.caches)
        owner = response_id and await proxy.stored_responses.owner(response_id, self._request)
        self._lookup = None
        if response_id and not owner and self._request.key:
            return self._reject(404, "response_not_found", "this key has no response with that id")
        if owner and route.pin is None:
            models = owner.target.worker.models
            if route.model is None or not models or route.model in models:
                route.pin = owner.name
        return None if self.try_dispatch() else self._enqueue()

    def try_dispatch(self) -> bool:
        """Start an attempt, or answer with an error. False if the request must wait for room."""
        proxy, request, route, state = self._proxy, self._request, self._route, self._retries
        try:
            permit = route.acquire(state)
        except Unroutable as why:
            # A worker that has just joined may pass its first health check in a moment.
            if why.code == "at_capacity" or (why.code == "no_worker" and proxy.backends.unchecked):
                return False
            if why.code in ("no_worker", "unknown_model") and self._hold_for_a_worker():
                return False
            if why.code == "unknown_model" and self._route.model in proxy.backends.known_models:
                why = Unroutable("no_worker", "no worker for that model is in service")
            self._reply_locally(state.last_error or local_replies.unroutable(why))
            return True
        if proxy.queue.lane_of:
            proxy.queue.remove(self)
        backend = route.backend(permit)
        if self._meter is not None:
            self._meter.worker = backend.name
        if state.tried:
            proxy.retries += 1
        attempt = self.attempt = Attempt(self, backend, permit, request, self._client.peer)
        if permit.prefill is None:
            attempt.start(not state.sends)  # the last send must not be lost to a stale connection
        else:
            self._start_prefill(permit.prefill)
        return True

    def _start_prefill(self, permit: Permit) -> None:
        self._proxy.splits += 1
        backend, peer = self._route.backend(permit), self._client.peer
        fields = self._route.splittable or {}
        self._prefill = Prefill(backend, permit, self._request, fields, peer, self._on_prefilled)
        self._prefill.attempt.start(may_reuse=True)

    def _on_prefilled(self, result: Request | Failure) -> None:
        attempt, prefill = self.attempt, self._prefill
        assert attempt is not None
        assert prefill is not None
        if isinstance(result, Request):
            attempt.request = result
        else:
            self._prefill = None
            self._route.prefill_failed(attempt.permit)
            self._proxy.splits_failed += 1
            if result.kind:
                self._proxy.record_failure(prefill.attempt.backend, result)
        attempt.start(not self._retries.sends)

    def _hold_for_a_worker(self) -> bool:
        """Not a retry, whose failure would have to wait with it."""
        is_held = self._route.pin is None and not self._retries.tried
        self._hold = is_held and self._proxy.backends.hold_for(self._route.model)
        return bool(self._hold)

    def _enqueue(self) -> None:
        proxy = self._proxy
        if len(proxy.queue.lane_of) >= proxy.settings.queue:
            self._reject(429, "at_capacity", "the workers and the queue are full")
        else:
            self._queued_for = 0
            proxy.queue.add(self, (self._route.routed_model, self._route.pin, self._retries.tried))
            if self._hold:
                proxy.note_held()

    def tick(self) -> None:
        if self._prefill is not None and self._prefill.is_under_way:
            self._prefill.tick(self._proxy.settings)
        elif self.attempt is not None:
            self.attempt.tick(self._proxy.settings, is_sink_full=self._client.is_write_paused)
        elif self._queued_for < self._proxy.settings.queue_timeout + self._hold:
            self._queued_for += TICK
        elif self._hold:
            self._reject(503, "no_worker", "no worker was ready in time")
        else:
            self._reject(429, "at_capacity", "no worker had room in time")

    # What an attempt reports: see `AttemptListener`

    def on_head(self, attempt: Attempt, reply: ReplyReader) -> Sink | None:
        client, request, outcome = self._client, self._request, retries.OUTCOMES.get(reply.status)
        if self._prefill is not None:
            if outcome == "error" and self._proxy.settings.retries:
                self._retry_unsplit(self._prefill, attempt)
                return None
            self._prefill.attempt.backend.failed_splits = 0
        if (
            outcome
            and self._can_fail_over(attempt)
            and (outcome == "overloaded" or self._claim_retry(attempt))
        ):
            self._retry(attempt, retries.status_failure(reply.status))
            return None
        usage = self._meter and self._meter.begin_reply(reply)
        request.body = attempt.request.body = b""  # no retry can follow, so free the memory
        self._route.forget_prompt()
        client.free_body()
        is_chunked, lines = False, attempt.backend.worker_header
        if reply.framing != "length":
            is_chunked = not (request.is_http10 or reply.status == 101)
            request.keep_alive &= is_chunked
        lines += headers.TO_WEBSOCKET if reply.status == 101 else client.connection_header(request)
        if outcome == "error" and self._retries.may_do_harm:
            lines += retries.DO_NOT_RETRY
        if self._meter is not None:
            lines += self._meter.header()
        sink = Sink(client.write, reply.head(lines, is_chunked), is_chunked)
        if self._is_stored_response and reply.status == 200:
            sink.inspect = self._proxy.stored_responses.id_scanner(attempt.backend.name, request)
        if usage and self._meter:
            sink.relay, sink.may_pass = self._meter.relay, usage.may_pass
        return sink

    def on_complete(self, attempt: Attempt, outcome: RequestOutcome) -> None:
        attempt.permit.release(outcome)
        self.attempt = self._prefill = None
        if outcome != "served":
            self._proxy.record_failure(attempt.backend, retries.status_failure(attempt.status))
        self._finish(attempt.status, attempt.backend, "whole")
        self._client.finish_reply(self._request)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        if failure.is_final:
            self._retries, may_retry = replace(self._retries, may_do_harm=True), False
        elif failure.outcome == "unreachable":
            may_retry = len(self._retries.tried) < self._proxy.settings.retries
        else:
            may_retry = self._may_resend(attempt) and self._claim_retry(attempt)
        if failure.outcome == "failed" and self._retries.was_dropped and not attempt.status:
            # Two workers have dropped the request, so the fault is its own.
            failure = replace(failure, outcome="cancelled")
        (self._retry if may_retry else self._give_up)(attempt, failure)

    def on_out_of_sockets(self, attempt: Attempt) -> None:
        self._reject(503, "overloaded", "the gateway is out of sockets")

    def on_dropped(self, attempt: Attempt) -> bool:
        self._retries = replace(self._retries, may_do_harm=True)
        if not self._can_fail_over(attempt) or SESSION in self._request.consumed:
            return False
        self._retries = replace(self._retries, was_dropped=True)
        self._retry(attempt, Failure("cancelled", "broken", 502, "hung up"), is_recorded=False)
        return True

    def on_frozen(self, attempt: Attempt) -> bool:
        if not self._can_fail_over(attempt):
            return False
        self._retry(attempt, Failure("cancelled", "timeout", 504, "has frozen"))
        return True

    # Retries

    def _may_resend(self, attempt: Attempt) -> bool:
        return (
            not attempt.status
            and self._route.pin is None
            and self._retries.sends + attempt.sends < retries.MAX_SENDS
            and len(self._retries.tried) < self._proxy.settings.retries
            and retries.is_retry_safe(self._request)
        )

    def _can_fail_over(self, attempt: Attempt) -> bool:
        """Whether the request may be sent again, and another healthy worker has room for it now."""
        return self._may_resend(attempt) and self._proxy.router.available(
            model=self._route.routed_model,
            avoid=(*self._retries.tried, attempt.backend.name),
        )

    def _claim_retry(self, attempt: Attempt) -> bool:
        is_allowed = attempt.permit.claim_retry()
        self._proxy.retries_denied += not is_allowed
        return is_allowed

    def _retry(self, attempt: Attempt, failure: Failure, *, is_recorded: bool = True) -> None:
        """A retry that finds every other worker full waits in the queue."""
        self._close_upstream(failure.outcome)
        if is_recorded:
            self._proxy.record_failure(attempt.backend, failure)
        self._retries = self._retries.after(failure, attempt.backend, attempt.permit, attempt.sends)
        if not self.try_dispatch():
            self._enqueue()
        self._proxy.queue.dispatch()

    def _retry_unsplit(self, prefill: Prefill, attempt: Attempt) -> None:
        """A decoder that cannot fetch the blocks fails the request, though it may be sound itself."""
        failure = Failure("cancelled", "broken", 502, "offered blocks that its decoder failed on")
        prefill.blame(failure)
        self._close_upstream("cancelled")
        self._proxy.record_failure(prefill.attempt.backend, failure)
        self._proxy.splits_failed += 1
        self._proxy.retries += not self._retries.tried
        self._retries = replace(self._retries, sends=self._retries.sends + attempt.sends)
        self._route.splittable = None
        if not self.try_dispatch():
            self._enqueue()

    # Endings

    def _give_up(self, attempt: Attempt, failure: Failure) -> None:
        self._close_upstream(failure.outcome)
        self._proxy.record_failure(attempt.backend, failure)
        if attempt.status:
            self._finish(attempt.status, attempt.backend, "broken")
            self._client.abort_reply(self._request)
        else:
            forbids_retry = self._retries.may_do_harm and failure.kind != "unreachable"
            self._reply_locally(failure.reply(attempt.backend, forbids_retry=forbids_retry))

    def _reject(self, status: int, code: str, message: str) -> None:
        self._reply_locally(local_replies.error(status, code, message))

    def _reply_locally(self, reply: LocalReply) -> None:
        self._close_upstream("cancelled")
        self._finish(reply.status, None, "refused")
        if self._meter is not None:
            reply = reply._replace(lines=reply.lines + self._meter.header())
        self._client.send_local_reply(self._request, reply)

    def cancel(self) -> None:
        """The client has disconnected."""
        attempt = self.attempt
        self._close_upstream("cancelled")
        status, backend = (attempt.status, attempt.backend) if attempt else (0, None)
        self._finish(status, backend, "cancelled")

    def _close_upstream(self, outcome: RequestOutcome) -> None:
        if self._lookup is not None:
            self._lookup.cancel()
        if self._prefill is not None:
            self._prefill.attempt.close("cancelled")
        if self.attempt is not None:
            self.attempt.close(outcome)
        self._lookup = self._prefill = self.attempt = None

    def _finish(self, status: int, backend: Backend | None, end: End) -> None:
        """Every ending passes here."""
        proxy = self._proxy
        if self._meter is not None:
            self._meter.finish(status, end)
            if proxy.usage_log:
                proxy.usage_log.add(self._meter)
        if proxy.queue.lane_of:
            proxy.queue.remove(self)
            proxy.queue.dispatch()
        if proxy.settings.access_log:
            proxy.log_access(self._client.peer, self._request, status, backend, end, self.arrived)
