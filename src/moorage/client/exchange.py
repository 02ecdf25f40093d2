"""What the two clients share, with no I/O: a request, when to try it again, and what an answer means."""

import os
import random
import secrets
import ssl
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from moorage.client import saved_tokens
from moorage.fleet.changes import Change, HistoryGone
from moorage.formats import wire
from moorage.formats.bodies import Problem
from moorage.model import fields, life
from moorage.model.errors import (
    Conflict,
    Denied,
    InvalidInput,
    MoorageError,
    NotFound,
    Refusal,
    Superseded,
    Unavailable,
    Unplaceable,
)
from moorage.model.fields import quote

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:7447"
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


Steps = Generator[Request, bytes, T]  # a verb: it yields requests, and is sent their answers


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
        given = url or os.environ.get("MOORAGE_URL") or DEFAULT_URL
        self.urls = [
            _checked(each) for each in (given.split(",") if isinstance(given, str) else given)
        ]
        self.token = token or os.environ.get("MOORAGE_TOKEN")
        if self.token is not None and not (
            self.token.isascii() and self.token.strip().isprintable()
        ):
            raise InvalidInput("has characters that no token has", ("token",))
        self.timeout = fields.field("timeout", life.duration, timeout)
        self.retry_for = fields.field("retry_for", life.patience, retry_for)
        self.current = 0
        self.options: dict[str, Any] = {
            "verify": self._trust(ca or os.environ.get("MOORAGE_CA")),
            "trust_env": False,
        }

    def _trust(self, ca: str | None) -> ssl.SSLContext:
        if not any(url.startswith("https") for url in self.urls):
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's roots is slow
        try:
            return ssl.create_default_context(cafile=ca)
        except OSError as error:
            raise InvalidInput(f"{ca} is not a readable PEM file: {error}", ("ca",)) from None


def _checked(given: str) -> str:
    url = given.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and httpx.URL(url)
        ):
            return url
    except (ValueError, httpx.InvalidURL):
        pass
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
        if request.body is not None:
            self._headers["content-type"] = "application/json"
        self._content = None if request.body is None else wire.encode(request.body)
        self._index = servers.current
        self._failures = 0
        self._first_failure = 0.0

    def next(self) -> dict[str, Any]:
        """The arguments for httpx."""
        servers, request = self._servers, self._request
        url = servers.urls[self._index]
        token = servers.token or saved_tokens.find(url)
        return {
            "method": request.method,
            "url": url + request.path,
            "params": {key: value for key, value in request.query.items() if value is not None},
            "headers": self._headers
            | ({"authorization": f"Bearer {token.strip()}"} if token else {}),
            "content": self._content,
            "timeout": httpx.Timeout(
                servers.timeout + request.holds_for, connect=min(servers.timeout, 2)
            ),
        }

    def checked(self, response: httpx.Response) -> httpx.Response:
        """A success, or else its error. `Unavailable` means that it may be worth trying again."""
        if response.is_success:
            self._servers.current = self._index
            return response
        raise _error(response)

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next try, on the next server. Raises when there is to be none."""
        servers, now = self._servers, time.monotonic()
        self._first_failure = self._first_failure or now
        self._failures += 1
        unsent = isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout))
        rounds, within = divmod(self._failures, len(servers.urls))
        out_of_time = rounds > 0 and now - self._first_failure >= servers.retry_for
        hopeless = rounds > 0 and "CERTIFICATE_VERIFY_FAILED" in str(error)
        if out_of_time or hopeless or not (unsent or self._request.repeatable):
            hint = "; is the server running, and is MOORAGE_URL right?" if unsent else ""
            raise Unavailable(
                f"{servers.urls[self._index]}: {str(error) or type(error).__name__}{hint}"
            ) from error
        self._index = (self._index + 1) % len(servers.urls)
        return 0 if within else min(0.05 * 2 ** min(rounds, 5), 0.5) * random.uniform(0.5, 1.5)


def _error(response: httpx.Response) -> MoorageError:
    status = response.status_code
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
    except msgspec.DecodeError:
        return Unavailable(f"answered {status}, and not as a Moorage server does")
    if problem.reasons is not None:
        return Unplaceable(msgspec.json.decode(response.content, type=Refusal))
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

    def request(self) -> Request:
        self._frame = {}  # half of one, from a stream that broke
        return Request(
            "GET", "/v1/events", query={**self._query, "after": self._after}, holds_for=5
        )

    def feed(self, line: str) -> Change | None:
        if line:
            key, _, value = line.partition(": ")
            self._frame[key] = value
            return None
        frame, self._frame = self._frame, {}
        self._after = int(frame["id"]) if "id" in frame else self._after
        event = wire.decode(frame["data"], wire.Event) if "data" in frame else None
        return event.change() if event and event.kind in wire.KINDS else None  # or a newer server's
