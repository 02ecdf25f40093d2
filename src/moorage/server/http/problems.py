"""Errors as RFC 9457 problem documents."""

from http import HTTPStatus

from msgspec import structs

from moorage.fleet.changes import HistoryGone
from moorage.formats.bodies import Problem
from moorage.model.errors import (
    Conflict,
    Denied,
    InvalidInput,
    MoorageError,
    NotFound,
    Overloaded,
    Superseded,
    Unavailable,
    Unplaceable,
)
from moorage.server.http.limits import TooManyCalls

CONTENT_TYPE = "application/problem+json"


class Unauthenticated(Denied):
    """No valid token: 401. A plain `Denied`, for a role that may not make the call, is 403."""


class TooLarge(InvalidInput):
    pass


_STATUSES: dict[type[MoorageError], int] = {  # a subclass comes before its base
    TooLarge: 413,
    InvalidInput: 400,
    Unauthenticated: 401,
    Denied: 403,
    NotFound: 404,
    Superseded: 412,
    Conflict: 409,
    Unplaceable: 409,
    HistoryGone: 410,
    TooManyCalls: 429,
    Unavailable: 503,
}


def plain(status: int, code: str, detail: str) -> Problem:
    return Problem("about:blank", HTTPStatus(status).phrase, status, detail, code)


def of(error: MoorageError) -> Problem:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    problem = plain(status, error.code, str(error))
    if isinstance(error, Unplaceable):
        return structs.replace(problem, **structs.asdict(error.refusal))
    if isinstance(error, InvalidInput) and error.path:
        return structs.replace(problem, path=list(error.path), message=error.cause)
    return problem


def headers(error: MoorageError) -> dict[str, str]:
    if isinstance(error, Unavailable):
        return {"retry-after": f"{error.retry_after:g}" if isinstance(error, Overloaded) else "1"}
    return {"www-authenticate": "Bearer"} if isinstance(error, Unauthenticated) else {}
