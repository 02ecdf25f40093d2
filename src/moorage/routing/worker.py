"""A worker as it is declared, and as a router sees it at one moment."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from msgspec import Struct

from moorage.model import fields, limits, worker_metadata
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote

MAX_BLOCKS = 10_000_000
MAX_REPORTED = 2**53


@dataclass(frozen=True, slots=True)
class Worker:
    """Something that serves requests.

    With no `models` it serves any. `cap` is the most requests in flight. `cache_blocks` bounds what
    the router remembers of its cache. One that is not `ready` gets nothing until it passes a check.
    One whose `role` is "prefill" only computes prompts, for those whose role is "decode".
    """

    name: str
    _: KW_ONLY
    device: str = "accelerator"
    models: Sequence[str] = ()
    cap: int | None = None
    cache_blocks: int = 4_096
    ready: bool = True
    role: str = "both"

    def __post_init__(self) -> None:
        checked = {
            "name": field("name", fields.name, self.name, limits.TEXT),
            "device": field("device", worker_metadata.device, self.device),
            "models": field("models", fields.items, self.models, fields.name),
            "cap": optional("cap", worker_metadata.cap, self.cap),
            "cache_blocks": field("cache_blocks", fields.whole, self.cache_blocks, 0, MAX_BLOCKS),
            "ready": field("ready", fields.flag, self.ready),
            "role": field("role", worker_metadata.role, self.role),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)


class WorkerState(Struct, frozen=True, kw_only=True):
    """`in_flight` counts every permit. `occupancy` counts those that the policy reads as load.

    `queued_blocks` were sent to it uncached, and await their first byte. `indexed_blocks` are
    thought to be in its cache. An `ejected` worker is `inhibited` because its requests failed, though
    it can be reached. `recent_errors` are among its last 32 requests. `others` and `slowness` come
    from its `LoadReport`s: the requests that it has from elsewhere, and what its load is multiplied by.
    """

    worker: Worker
    in_flight: int
    occupancy: int
    queued_blocks: int
    indexed_blocks: int
    ready: bool
    draining: bool
    inhibited: bool
    overloaded: bool
    ejected: bool = False
    ejections: int = 0
    recent_errors: int = 0
    others: int = 0
    slowness: float = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadReport:
    """A worker's own figures, for all its clients. `cache_used` is from 0 to 1.

    `tokens` and `seconds` are counters: the tokens that it has generated, and the sum of their waits.
    """

    running: int
    waiting: int = 0
    cache_used: float = 0
    tokens: float = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        for key in self.__slots__:
            value = getattr(self, key)
            if not (isinstance(value, (int, float)) and 0 <= value <= MAX_REPORTED):
                raise InvalidInput(f"expected a number from 0 up, not {quote(value)}", (key,))
