"""What a store is: the last value of each thing, a stretch of recent events, and one writer.

A store knows nothing of fleets. Loading it takes as long as the state is large, whatever its history.
Its methods block, and are called from one thread at a time. Any failure is `Unavailable`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from msgspec import Struct

from moorage.model.errors import MoorageError, Unavailable

FORMAT = 1


class Row(Struct, array_like=True, gc=False):
    """`value` is JSON, or in a batch None to delete. `position` orders rows, and only ever rises.

    A row may be dropped once the time `expires` has passed.
    """

    kind: str
    key: str
    position: int
    expires: float | None
    value: str | None


class StoredEvent(Struct, array_like=True, gc=False):
    number: int
    tenant: str | None  # who may see it, besides administrators
    body: str


class Batch(NamedTuple):
    """Stored whole or not at all, and only if the last change stored is still `after`."""

    after: int
    last: int
    rows: list[Row]  # each key at most once
    events: list[StoredEvent]


class Snapshot(NamedTuple):
    last: int
    rows: list[Row]  # by position
    events: list[StoredEvent]


class StoreRefused(MoorageError):
    """This store cannot be used, and trying again will not help."""

    code = "store_refused"


class Deposed(Unavailable):
    """Another server leads now."""


def check_format(name: str, version: int) -> None:
    if version > FORMAT:
        raise StoreRefused(
            f"{name} has format {version}, and this Moorage knows up to {FORMAT}; "
            "it was left untouched: run a newer Moorage"
        )


class Store(ABC):
    name: str  # for messages, so without a password
    identity: str  # the same wherever the server is started from

    @abstractmethod
    def lead(self, address: str) -> str | None:
        """Try to become the one writer, and migrate. None on success, else the leader's address."""

    @abstractmethod
    def load(self) -> Snapshot:
        """Everything, as of one moment. This needs no leadership."""

    @abstractmethod
    def commit(self, batch: Batch) -> None:
        """Return once it is on disk. An empty batch proves that we still lead, and extends that."""

    @abstractmethod
    def prune(self, now: float, oldest_event: int) -> None:
        """Drop the rows that have expired, and the events before `oldest_event`."""

    @abstractmethod
    def close(self) -> None:
        """Give up leadership at once, if we have it."""
