"""One request's way to a worker, and its reply's way back.

    routing -> queued -> connecting -> sent -> relaying -> done
       ^------ a retry ------+-----------+

Whatever ends an attempt goes through `_let_go`, which gives back its connection and its permit.
"""

import asyncio
import errno
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import unquote

from moorage.gateway import answers, headers, prompts, retries
from moorage.gateway.answers import Answer
from moorage.gateway.backends import Backend
from moorage.gateway.pool import Link
from moorage.gateway.replies import ReplyReader
from moorage.gateway.requests import SESSION, Request
from moorage.gateway.settings import TICK
from moorage.routing import Permit, Unroutable
from moorage.routing.router import Outcome

if TYPE_CHECKING:
    from moorage.gateway.connection import Connection
    from moorage.gateway.proxy import Proxy

_ONE_MODEL = b"/v1/models/"
_OUR_OWN_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Exchange:
    # Most requests never change these, so they are set here and not for each.
    backend: Backend | None = None  # while there is a permit
    link: Link | None = None
    status = 0  # once the client has been sent one
    _permit: Permit | None = None
    _connecting: asyncio.Task[None] | None = None
    _tried: tuple[str, ...] = ()
    _failure: Answer | None = None
    _model: str | None = None
    _hashes: list[int] | tuple[()] = ()
    _pin: str | None = None
    _session: int | None = None
    _is_chunked = _has_body = False
    _quiet = _sent_at = 0.0

    def __init__(self, proxy: "Proxy", client: "Connection", request: Request) -> None:
        self._proxy, self._client, self._request = proxy, client, request
        self.arrived = monotonic()

    def start(self) -> None:
        proxy, body, own = self._proxy, self._request.body, self._request.own
        policy = proxy.settings.policy
        if policy == "prefix-aware":
            self._model, self._hashes = prompts.model_and_blocks(body, proxy.settings.block_bytes)
        elif policy == "device-aware":
            self._model, self._hashes = prompts.model_and_images(body)
        elif proxy.backends.have_models:
            self._model = prompts.model(body)
        if not body and self._request.target.startswith(_ONE_MODEL):
            self._model = unquote(self._request.path.removeprefix(_ONE_MODEL))
        if SESSION in own:
            self._session = hash(own[SESSION])
        if headers.WORKER in own:
            self._pin = unquote(own[headers.WORKER].decode(errors="replace"))
            # A service's workers come and go, so there it may be worth asking again.
            if self._pin not in proxy.backends.by_name and not proxy.settings.service:
                return self._refuse(
                    answers.error(404, "worker_not_found", "no worker has that name")
                )
        return self._route()

    # Finding a worker

    def _route(self) -> None:
        if self.try_again():
            return
        proxy = self._proxy
        if len(proxy.waiting.lane_of) >= proxy.settings.queue:
            self._refuse(answers.error(429, "at_capacity", "the workers and the queue are full"))
        else:
            self._quiet = 0
            model = self._model if proxy.backends.have_models else None
            proxy.waiting.add(self, (model, self._pin, self._tried))

    def try_again(self) -> bool:
        proxy = self._proxy
        try:
            permit = self._permit = proxy.router.acquire(
                model=self._model if proxy.backends.have_models else None,
                prefix=self._hashes,
                items=self._hashes,
                pin=self._pin,
                key=self._session,
                avoid=self._tried,
            )
        except Unroutable as why:
            # A worker that has just joined is worth the moment that its first check takes.
            if why.code == "at_capacity" or (why.code == "no_worker" and proxy.backends.unchecked):
                return False
            if why.code == "unknown_model" and self._model in proxy.backends.once_served:
                why = Unroutable("no_worker", "no worker for that model is in service")
            self._refuse(self._failure or answers.unroutable(why))
            return True
        if proxy.waiting.lane_of:
            proxy.waiting.remove(self)
        backend = self.backend = proxy.backends.by_name[permit.worker.name]
        tally = backend.tally
        tally.requests += 1
        tally.blocks += len(self._hashes)
        tally.hits += permit.cache_hits
        may_reuse = not backend.pool.is_fickle or retries.is_safe_twice(self._request)
        if may_reuse and (link := backend.pool.take()):
            self._send(backend, link)
        else:
            self._connect(backend)
        return True

    def _connect(self, backend: Backend) -> None:
        async def connect() -> None:
            try:
                link = await backend.pool.open()
            except OSError as error:
                self._connecting = None
                if error.errno in _OUR_OWN_FAULT:
                    self._refuse(answers.error(503, "overloaded", "the gateway is out of sockets"))
                else:
                    self._fail("unreachable", 502, f"cannot be reached: {error.strerror or error}")
            else:
                self._connecting = None
                self._send(backend, link)

        self._quiet = 0
        self._connecting = asyncio.create_task(connect())

    def _send(self, backend: Backend, link: Link) -> None:
        request = self._request
        self.link, link.user, self._quiet, self._sent_at = link, self, 0, monotonic()
        link.reply.expect(bodyless=request.method == b"HEAD")
        link.transport.write(request.framed(backend.host, self._client.peer, backend.credentials))

    # The reply

    def heard(self, reply: ReplyReader) -> None:
        head = b""
        if not self.status:
            if reply.fault:
                return self._fail("failed", 502, reply.fault)
            if not reply.status:
                return None
            if reply.status in retries.OVERLOADED and self._is_better_off_elsewhere():
                return self._fail("overloaded", reply.status, "is overloaded")
            head = self._head(reply)
        self._quiet = 0
        if not self._has_body and (reply.parts or reply.is_whole):
            self._first_byte()
        self._client.write(head + reply.take(chunked=self._is_chunked))
        if reply.is_whole:
            self._end()
        elif reply.fault:
            self._fail("failed", 502, reply.fault)
        return None

    def _is_better_off_elsewhere(self) -> bool:
        assert self.backend is not None
        return (
            self._pin is None
            and self._may_retry(was_sent=True)
            and self._proxy.router.available(
                model=self._model if self._proxy.backends.have_models else None,
                avoid=(*self._tried, self.backend.name),
            )
        )

    def _head(self, reply: ReplyReader) -> bytes:
        """From here on there is no retry, so what was kept for one is let go."""
        assert self.backend is not None
        request = self._request
        self.status, request.body, self._hashes = reply.status, b"", ()
        if reply.framing != "length":
            self._is_chunked = not request.is_old
            request.keep_alive &= self._is_chunked
        lines = self.backend.line + self._client.ending(request)
        return reply.head(lines, chunked=self._is_chunked)

    def _first_byte(self) -> None:
        """Of the body: a streaming server sends its head before it has even read the prompt."""
        assert self._permit is not None
        assert self.backend is not None
        self._has_body = True
        self._permit.responding()
        self.backend.tally.first_byte(monotonic() - self._sent_at)

    def _end(self) -> None:
        backend, link = self.backend, self.link
        assert backend is not None
        assert link is not None
        self.link = None
        if self._client.is_behind:
            link.tcp.resume_reading()
        backend.pool.give_back(link)
        is_overloaded = self.status in retries.OVERLOADED
        if is_overloaded or self.status >= 500:
            backend.tally.errors["overloaded" if is_overloaded else "status_5xx"] += 1
        self._let_go("overloaded" if is_overloaded else "served")
        self._leave(self.status, backend)
        self._client.finished(self._request)

    # What can go wrong

    def hung_up(self, *, unread: bool) -> None:
        backend, link = self.backend, self.link
        assert backend is not None
        assert link is not None
        if link.reply.has_begun or not link.is_reused:
            return self._fail("failed", 502, "hung up")
        seconds = monotonic() - self._sent_at
        if not retries.after_a_stale_link(self._request, unread=unread, seconds=seconds):
            return self._fail("cancelled", 502, "hung up, and may have acted on the request")
        link.drop()
        self.link = None
        return self._connect(backend)

    def tick(self) -> None:
        settings = self._proxy.settings
        self._quiet += TICK
        quiet = self._quiet - TICK  # the first tick may have come at once
        if self.backend is None:
            if quiet >= settings.queue_timeout:
                self._refuse(answers.error(429, "at_capacity", "no worker had room in time"))
        elif self.link is None:
            if quiet >= settings.connect_timeout:
                self._fail("unreachable", 504, "took no connection in time")
        elif self._client.is_behind:
            self._quiet = 0  # we are not listening
        elif quiet >= (settings.stream_timeout if self._has_body else settings.first_byte_timeout):
            self._fail("failed", 504, "was silent for too long")

    def _fail(self, outcome: Outcome, status: int, what: str) -> None:
        backend = self.backend
        assert backend is not None
        kind = "timeout" if status == 504 else "broken" if status == 502 else outcome
        self._proxy.failed(backend, outcome if outcome == "unreachable" else kind, what)
        may_retry = outcome != "cancelled" and self._may_retry(was_sent=self.link is not None)
        self._let_go(outcome)
        if self.status:
            self._leave(self.status, backend, "broken")
            self._client.break_off(self._request)
            return
        self._tried += (backend.name,)
        self._failure = answers.error(status, f"worker_{kind}", f"the worker {what}", backend.line)
        if may_retry:
            self._route()
            self._proxy.waiting.serve()
        else:
            self._refuse(self._failure)

    def _may_retry(self, *, was_sent: bool) -> bool:
        return len(self._tried) < self._proxy.settings.retries and (
            not was_sent or retries.is_safe_twice(self._request)
        )

    def _refuse(self, answer: Answer) -> None:
        self._let_go("cancelled")
        self._leave(answer.status, None, "refused")
        self._client.answer(self._request, answer)

    def cancel(self) -> None:
        """The client has left."""
        backend = self.backend
        self._let_go("cancelled")
        self._leave(self.status, backend, "cancelled")

    # Every way out

    def _let_go(self, outcome: Outcome) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self.link is not None:
            self.link.drop()
        if self._permit is not None:
            self._permit.release(outcome)
        self._connecting = self.link = self._permit = self.backend = None

    def _leave(self, status: int, backend: Backend | None, end: str = "whole") -> None:
        proxy = self._proxy
        if proxy.waiting.lane_of:
            proxy.waiting.remove(self)
            proxy.waiting.serve()
        if proxy.settings.access_log:
            proxy.log_access(self._client, self._request, status, backend, end, self.arrived)
