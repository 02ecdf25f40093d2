"""What differs from one engine to another."""

from collections.abc import Callable
from typing import NamedTuple


class EventPorts(NamedTuple):
    """On the worker's own host, whatever host the engine names."""

    live: int
    replay: int | None


class NoEvents(Exception):
    """Why a worker's cache events cannot be followed."""


class Gauges(NamedTuple):
    """The names of Prometheus series. `rank` is the label that tells data-parallel ranks apart."""

    running: str
    waiting: str
    cache_used: str
    tokens: str
    seconds: str
    rank: str = ""


class Events(NamedTuple):
    """`ports` reads the reply to a GET of `path`. `stored` names an array's fields after `medium`."""

    path: bytes
    ports: Callable[[bytes], EventPorts]
    stored: tuple[str, ...]
    removed: tuple[str, ...]


class Dialect(NamedTuple):
    name: str
    gauges: Gauges
    events: Events | None = None


SWITCHED_OFF = "it was started without --kv-events-config"
SEVERAL_RANKS = "it has several data-parallel ranks, each with its own cache"
DOES_NOT_BIND = "its events' endpoint is not tcp://*:PORT, so it does not listen"
