"""The calls that verbs are made of: each yields its requests, and returns the decoded answer."""

from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from moorage.client.exchange import Request, Steps
from moorage.formats import wire
from moorage.formats.bodies import Items, Page, addressable
from moorage.model import fields
from moorage.model.errors import Unavailable

T = TypeVar("T")


def api_path(pattern: str, *names: str) -> str:
    return "/v1/" + pattern.format(
        *(quote(addressable(fields.name(name)), safe="") for name in names)
    )


def fetch(kind: type[T], method: str, path: str, body: object = None, **query: Any) -> Steps[T]:
    options = {key: query.pop(key) for key in ("id", "holds_for", "repeatable") if key in query}
    answer = yield Request(method, path, body, query, **options)
    try:
        return wire.decode(answer or b"null", kind)
    except msgspec.DecodeError as error:
        raise Unavailable(f"the answer is not a Moorage server's: {error}") from None


def fetch_optional(kind: type[T], method: str, path: str, **query: Any) -> Steps[T | None]:
    """None for an answer with no body."""
    optional: Any = kind | None
    return fetch(optional, method, path, **query)


def send(method: str, path: str, **query: Any) -> Steps[None]:
    yield Request(method, path, None, query)


def fetch_items(
    kind: type[Items[T]], method: str, path: str, body: object = None, **query: Any
) -> Steps[list[T]]:
    return (yield from fetch(kind, method, path, body, **query)).items


def fetch_pages(page: type[Page[T]], path: str, **query: Any) -> Steps[list[T]]:
    items: list[T] = []
    while True:
        got = yield from fetch(page, "GET", path, **query)
        items += got.items
        if got.next is None:
            return items
        query["after"] = got.next
