"""The workers that a gateway is given: by flags, in a file, or by a server."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moorage import listening
from moorage.formats import entries
from moorage.gateway.body.block_keys import BYTES_PER_TOKEN
from moorage.gateway.settings import Settings
from moorage.model import fields, worker_metadata
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.services import Endpoint
from moorage.routing import Worker
from moorage.routing.worker import MAX_BLOCKS

MAX_WORKERS = 10_000
_PORTS = ("events_port", "replay_port")
FIELDS = (
    *("url", "name", "device", "models", "role", "cap", "cache_tokens", "key"),
    *_PORTS,
)

_URL = re.compile(r"https?://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?/?", re.I | re.A)


@dataclasses.dataclass(frozen=True)
class Target:
    """`key` is the worker's API key. Only a service's worker has a `node` and a `service`."""

    worker: Worker
    url: str
    key: str | None = dataclasses.field(default=None, repr=False)
    node: str | None = None
    service: str | None = None
    events_port: int | None = None  # for an engine that does not say where its events are
    replay_port: int | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """A worker that differs in this is another one, even with the same name."""
        return self.url, self.node, self.service, self.events_port, self.replay_port


def from_flags(settings: Settings) -> list[Target]:
    with_urls = [{"url": field("--worker", _url, url)} for url in settings.worker]
    return field("--worker", _distinct, [_target(worker, settings) for worker in with_urls])


def from_file(path: Path, settings: Settings) -> list[Target]:
    document = entries.sections(entries.open_tree(path), "workers", ["workers"])
    with document.blame("workers"):
        given = document.data["workers"]
        if not isinstance(given, list):
            raise InvalidInput(f"expected a list, each item like - url: ..., not {quote(given)}")
        return _distinct(list(fields.items(given, lambda e: _target(e, settings), MAX_WORKERS)))


def from_service(endpoint: Endpoint, service: str, settings: Settings) -> Target:
    """A workload describes itself in its metadata, with keys such as `gateway/cap`."""
    if endpoint.address is None:
        raise InvalidInput(f"its node {quote(endpoint.node)} has no address; give the node one")
    given = worker_metadata.check(endpoint.metadata)
    scheme = given.pop("scheme", "http")
    known = {
        "url": listening.url_of(scheme, endpoint.address, endpoint.port),
        "name": endpoint.workload,
        "device": "accelerator" if endpoint.has_gpu else "cpu",
    }
    return dataclasses.replace(
        _target(known | given, settings), node=endpoint.node, service=service
    )


def _target(entry: object, settings: Settings) -> Target:
    given: Mapping[str, Any] = fields.record(
        {"url": entry} if isinstance(entry, str) else entry, FIELDS, required=["url"]
    )
    url = field("url", _url, given["url"])
    tokens = given.get("cache_tokens", settings.cache_tokens)
    blocks = field("cache_tokens", worker_metadata.cache_tokens, tokens) * BYTES_PER_TOKEN
    worker = Worker(
        given.get("name", url),
        device=given.get("device", "accelerator"),
        models=field("models", worker_metadata.models, given.get("models")),
        cap=given.get("cap", settings.cap),
        cache_blocks=min(blocks // settings.block_bytes, MAX_BLOCKS),
        ready=settings.health_path is None,
        role=given.get("role", "both"),
    )
    events_port, replay_port = (
        optional(name, fields.whole, given.get(name), 1, 65_535) for name in _PORTS
    )
    if replay_port and not events_port:
        raise InvalidInput("goes with an events_port", ("replay_port",))
    worker_key = optional("key", key, given.get("key"))
    return Target(worker, url, worker_key, events_port=events_port, replay_port=replay_port)


def _url(value: object) -> str:
    url = fields.text(value).strip()
    if "@" in url:
        raise InvalidInput("a URL cannot hold a password; give the worker a key in a file")
    try:
        if _URL.fullmatch(url) and (parts := urlsplit(url)).port != 0:
            (parts.hostname or "").encode("idna")
            return url.rstrip("/")
    except ValueError:
        pass
    raise InvalidInput(f"expected a URL with no path, like http://10.0.0.5:8000, not {quote(url)}")


def key(value: object) -> str:
    """Check an API key, without quoting it in the error."""
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]{1,4096}", value)):
        raise InvalidInput("a key is ASCII with no spaces, of at most 4,096 characters")
    return value


def _distinct(targets: list[Target]) -> list[Target]:
    names: set[str] = set()
    for index, target in enumerate(targets):
        if target.worker.name in names:
            raise InvalidInput(f"{quote(target.worker.name)} is given twice; keep one", (index,))
        names.add(target.worker.name)
    return targets
