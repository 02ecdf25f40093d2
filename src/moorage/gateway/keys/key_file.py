"""The API keys that clients must send, if the gateway has --keys."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from moorage.formats.text import disk
from moorage.formats.text.document import file_error
from moorage.gateway.http.named_key import ALL_ROUTES, NamedKey
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream import targets
from moorage.model import fields
from moorage.model.errors import InvalidInput


class ApiKeys:
    """Only hashes are compared, so the time of a lookup tells nothing of a key."""

    def __init__(self, path: Path) -> None:
        """One key on each line. A # at the start of a line or after a space begins a comment."""
        self._by_hash: dict[bytes, NamedKey | None] = {}
        self._by_name: dict[str, NamedKey] = {}
        for number, line in enumerate(disk.read_text(path).split("\n"), 1):
            if words := " ".join(["", *line.split()]).partition(" #")[0].split():
                try:
                    self._add(*words)
                except InvalidInput as error:
                    raise file_error(str(path), number, str(error)) from None
        if not self._by_hash:
            raise file_error(str(path), None, "has no key, so nobody could be let in")

    def _add(self, secret: str, *settings: str) -> None:
        if _SETTING.search(secret):  # a wrapped line must not become a key that is easy to guess
            raise InvalidInput("must start with the key itself, and a space before each setting")
        named = _named(settings) if settings else None
        if named and _limits(self._by_name.setdefault(named.name, named)) != _limits(named):
            raise InvalidInput(
                "has other limits than an earlier key of its name; make them the same"
            )
        if self._by_hash.setdefault(_hash(targets.key(secret).encode()), named) != named:
            raise InvalidInput("has a key that an earlier line gives other settings; keep one")

    def admit(self, request: Request) -> bool:
        """If its key has a name, this also sets `request.key`."""
        scheme, _, secret = request.consumed.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or (hashed := _hash(secret.strip())) not in self._by_hash:
            hashed = _hash(request.consumed.get(b"x-api-key", b""))
        request.key = self._by_hash.get(hashed)
        return hashed in self._by_hash


def _hash(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _limits(key: NamedKey) -> object:
    return key.requests_per_minute, key.tokens_per_minute, key.at_once


def _named(settings: tuple[str, ...]) -> NamedKey:
    given: dict[str, Any] = {}
    for word in settings:
        name, _, value = word.partition("=")
        if name not in _PARSERS:  # it is not quoted, since it may be part of a key
            known = fields.guess(name, _PARSERS) or f"; they are {', '.join(_PARSERS)}"
            raise InvalidInput(
                f"a key has no spaces, and what follows it is no SETTING=value{known}"
            )
        if name in given:
            raise InvalidInput("is given twice; keep one", (name,))
        given[name] = fields.field(name, _PARSERS[name], value)
    if "name" not in given:
        raise InvalidInput("a key with settings needs a name; add name=NAME")
    return NamedKey(**given)


def _list(read: Callable[[str], str], text: str) -> frozenset[str]:
    return frozenset(map(read, text.split(",")))


def _route(text: str) -> str:
    if text != ALL_ROUTES and not text.startswith("/"):
        raise InvalidInput(f"expected paths such as /metrics, or all, not {fields.quote(text)}")
    return text


_PARSERS: dict[str, Callable[[str], object]] = {
    "name": fields.name,
    "models": partial(_list, fields.name),
    **dict.fromkeys(
        ("requests_per_minute", "tokens_per_minute", "at_once"),
        lambda text: fields.whole(text, 1, 10**12),
    ),
    "routes": partial(_list, _route),
    "pin": fields.flag,
}
_SETTING = re.compile(rf"(^|[,;])({'|'.join(_PARSERS)})=")
