"""What the two clients share, with no I/O: a request, when to try it again, and what an answer means."""

import math
import os
import random
import secrets
import ssl
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, urlencode

import msgspec
from urllib3.util import make_headers, parse_url

from moorage.backoff import Backoff
from moorage.client import saved_tokens
from moorage.fleet import kinds
from moorage.fleet.changes import HistoryGone
from moorage.formats import wire
from moorage.formats.bodies import Problem
from moorage.model import fields, life
from moorage.model.errors import (
    Conflict,
    Denied,
    InvalidInput,
    MoorageError,
    NotFound,
    Overloaded,
    Refusal,
    Superseded,
    Unavailable,
    Unplaceable,
)
from moorage.model.fields import quote

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:7447"
MOST_CALLS = 100  # that one client has under way, apart from long polls; the rest queue
CLOSED = "the client has been closed"
_ERRORS = {
    401: Denied,
    403: Denied,
    404: NotFound,
    409: Conflict,
    410: HistoryGone,
    412: Superseded,
}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: object = None
    query: Mapping[str, object] = field(default_factory=dict)  # a None is left out
    id: int | None = None
    holds_for: float = 0  # seconds for which the server may keep the answer back
    repeatable: bool = True

    @property
    def is_long_poll(self) -> bool:
        """Or an event stream: it keeps a connection for as long as nothing happens."""
        return self.holds_for > 0

    def at_once(self) -> "Request":
        """The same question, for the server to answer without waiting for a change."""
        unheld = {"follow": False} if "follow" in self.query else {"wait": 0}
        return replace(self, query={**self.query, **unheld}, holds_for=0)


Steps = Generator[Request, bytes, T]  # a verb: it yields requests, and is sent their answers


class Message(NamedTuple):
    """One try of a request, as HTTP. `target` is percent-encoded already."""

    method: str
    origin: str
    target: str
    headers: dict[str, str]
    body: bytes | None
    connect_seconds: float
    read_seconds: float


class NoAnswer(Exception):
    """A try failed on the network. Unless it was `sent`, the server cannot have seen it."""

    def __init__(self, cause: BaseException, *, connected: bool) -> None:
        timed_out = isinstance(cause, TimeoutError)
        super().__init__("timed out" if timed_out else str(cause) or type(cause).__name__)
        self.untrusted = isinstance(cause, ssl.SSLCertVerificationError)
        self.sent = connected and not self.untrusted


class Address(NamedTuple):
    """A server's URL in parts. `login` is the header for a user and password in it."""

    origin: str
    prefix: str
    login: dict[str, str]


class Servers:
    """The servers of one fleet. Calls go to the one that last answered."""

    def __init__(
        self,
        url: str | Sequence[str] | None,
        token: str | None,
        timeout: float,
        retry_for: float,
        ca: str | None,
    ) -> None:
        given = url or _variable("MOORAGE_URL") or DEFAULT_URL
        urls = given.split(",") if isinstance(given, str) else given
        self.addresses = [_address(url) for url in urls]
        self.token = token or _variable("MOORAGE_TOKEN")
        if self.token is not None and not (
            self.token.isascii() and self.token.strip().isprintable()
        ):
            raise InvalidInput("has characters that no token has", ("token",))
        self.timeout = fields.field("timeout", life.duration, timeout)
        self.retry_for = fields.field("retry_for", life.patience, retry_for)
        self.current = 0
        self.tls = self._tls_context(ca or _variable("MOORAGE_CA"))
        self.answered_at = self.failed_at = 0.0
        self.last_failure = ""

    def _tls_context(self, ca: str | None) -> ssl.SSLContext:
        if not any(address.origin.startswith("https") for address in self.addresses):
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's roots is slow
        try:
            return ssl.create_default_context(cafile=ca)
        except OSError as error:
            raise InvalidInput(f"{ca} is not a readable PEM file: {error}", ("ca",)) from None


def _variable(name: str) -> str | None:
    """One that is empty or blank counts as not set."""
    return os.environ.get(name, "").strip() or None


def _address(given: str) -> Address:
    with suppress(ValueError):
        url = parse_url(given.strip().rstrip("/"))
        if url.scheme in ("http", "https") and url.host and url.port != 0:
            login = make_headers(basic_auth=url.auth and unquote(url.auth))
            return Address(f"{url.scheme}://{url.netloc}", url.path or "", login)
    raise InvalidInput(f"expected a URL such as {DEFAULT_URL}, not {quote(given)}", ("url",))


class Attempts:
    """The tries of one request. All carry one Idempotency-Key, so its effect happens at most once."""

    def __init__(self, servers: Servers, request: Request) -> None:
        self._servers, self._request = servers, request
        self._headers = (
            {} if request.method == "GET" else {"idempotency-key": secrets.token_hex(16)}
        )
        if request.id is not None:
            self._headers["if-match"] = f'"{int(request.id)}"'
        for key, value in request.body.items() if isinstance(request.body, dict) else ():
            if isinstance(value, float) and math.isnan(value):  # JSON would carry it as null
                raise InvalidInput("expected a number, not nan", (key,))
        if request.body is not None:
            self._headers["content-type"] = "application/json"
        self._body = None if request.body is None else wire.encode(request.body)
        query = [
            (key, str(value).lower() if isinstance(value, bool) else value)
            for key, value in request.query.items()
            if value is not None
        ]
        self._target = f"{request.path}?{urlencode(query)}" if query else request.path
        self._index = 0
        self._failures = 0
        self._first_failure = 0.0
        self._may_have_acted = False
        self._backoff = Backoff(0.1, 0.5)  # between rounds of all the servers
        self._queued_at = time.monotonic()

    def next(self) -> Message:
        """The next attempt. Call it after waiting for a connection, so that it uses the live server.

        If the servers were down for longer than `retry_for` during that wait, raise `Unavailable`.
        """
        servers, request = self._servers, self._request
        outage = servers.failed_at - max(servers.answered_at, self._queued_at)
        if outage > servers.retry_for + servers.timeout * len(servers.addresses):
            raise Unavailable(servers.last_failure)
        if not self._failures:
            self._index = servers.current
        origin, prefix, login = servers.addresses[self._index]
        token = servers.token or saved_tokens.find(origin)
        bearer = {"authorization": f"Bearer {token.strip()}"} if token else {}
        return Message(
            request.method,
            origin,
            prefix + self._target,
            self._headers | bearer | login,
            self._body,
            min(servers.timeout, 2),
            servers.timeout + request.holds_for,
        )

    def check(self, status: int, body: bytes, retry_after: str | None = None) -> None:
        """Raises the error of an answer. `Unavailable` means that it may be worth trying again."""
        error = None if 200 <= status < 300 else _error(status, body)
        if isinstance(error, Overloaded) and retry_after and retry_after.isdecimal():
            error.retry_after = max(int(retry_after[:6]), 0.1)
        if isinstance(error, Overloaded) or not isinstance(error, Unavailable):
            self._servers.current, self._servers.answered_at = self._index, time.monotonic()
        if error is not None:
            raise error

    def pause_after(self, error: NoAnswer | Unavailable) -> float:
        """Seconds to wait before the next try, on the next server. Raises when there is to be none."""
        servers, now = self._servers, time.monotonic()
        self._first_failure = self._first_failure or now
        if isinstance(error, Overloaded):  # every server would say the same, and nothing was done
            if now + error.retry_after - self._first_failure > servers.retry_for:
                if self._may_have_acted:
                    raise Unavailable(f"{servers.last_failure}; since then it is overloaded")
                raise error
            return error.retry_after * random.uniform(1, 1.5)
        self._failures += 1
        unsent = isinstance(error, NoAnswer) and not error.sent
        self._may_have_acted |= not unsent
        hint = "; is the server running, and is MOORAGE_URL right?" if unsent else ""
        origin, prefix, _ = servers.addresses[self._index]
        servers.last_failure = failure = f"{origin}{prefix}: {error}{hint}"
        servers.failed_at = self._queued_at = now
        failed, self._index = self._index, (self._index + 1) % len(servers.addresses)
        if servers.current == failed:
            servers.current = self._index
        rounds, within = divmod(self._failures, len(servers.addresses))
        out_of_time = rounds > 0 and now - self._first_failure >= servers.retry_for
        hopeless = rounds > 0 and isinstance(error, NoAnswer) and error.untrusted
        if out_of_time or hopeless or not (unsent or self._request.repeatable):
            raise Unavailable(failure) from error
        return 0 if within else self._backoff.next_delay() * random.uniform(0.5, 1.5)


def _error(status: int, body: bytes) -> MoorageError:
    try:
        problem = msgspec.json.decode(body, type=Problem)
    except msgspec.DecodeError:
        kind = Overloaded if status == 429 else Unavailable
        return kind(f"answered {status}, and not as a Moorage server does")
    return error_of(problem)


def error_of(problem: Problem) -> MoorageError:
    status = problem.status
    if problem.reasons is not None:
        return Unplaceable(msgspec.convert(msgspec.to_builtins(problem), Refusal))
    if problem.code == Overloaded.code:
        return Overloaded(problem.detail)
    if status >= 500:
        return Unavailable(problem.detail)
    if status in _ERRORS:
        return _ERRORS[status](problem.detail)
    return InvalidInput(problem.message or problem.detail, tuple(problem.path or ()))


class EventReader:
    """Reads server-sent events line by line, and knows where to resume."""

    def __init__(self, after: int | None, tenant: str | None, *, follow: bool) -> None:
        self._after, self._query = after, {"tenant": tenant, "follow": follow}
        self._frame: dict[str, str] = {}
        self._partial = b""

    def request(self) -> Request:
        self._frame, self._partial = {}, b""  # what is left of a stream that broke
        query = {**self._query, "after": self._after}
        return Request("GET", "/v1/events", query=query, holds_for=5 if query["follow"] else 0)

    def events(self, chunk: bytes) -> Iterator[wire.Event]:
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return filter(None, (self._feed(line.decode()) for line in lines))

    def _feed(self, line: str) -> wire.Event | None:
        if line:
            key, _, value = line.partition(": ")
            self._frame[key] = value
            return None
        frame, self._frame = self._frame, {}
        self._after = int(frame["id"]) if "id" in frame else self._after
        event = wire.decode(frame["data"], wire.Event) if "data" in frame else None
        # A newer server may send kinds that this client does not know.
        return event if event and event.kind in kinds.BY_NAME else None
