"""What a store is: the last value of each thing, recent events, history and usage, and one writer.

Loading it takes as long as the state is large: history and usage stay on disk until they are asked for.
Its methods block, and are called from one thread at a time. Any failure is `Unavailable`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from moorage.model.errors import MoorageError, Unavailable

T = TypeVar("T")

FORMAT = 2
MOST_PRUNED = 2_000  # rows of history, or of usage, in one step, so that no commit waits for long
MOST_INSERTED = 20_000  # of those in one statement, whose size both databases limit


class Row(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """`value` is JSON, or in a batch None to delete. `position` orders rows, and only ever rises.

    A row may be dropped once the time `expires` has passed.
    """

    kind: str
    key: str
    position: int
    expires: float | None
    value: str | None


class StoredEvent(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    number: int
    tenant: str | None  # who may see it, besides administrators
    body: str


class StoredEntry(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A step of a workload's life, with the columns that it is found by."""

    number: int
    at: float
    tenant: str | None
    name: str
    gang: str | None
    node: str | None
    body: str


class StoredTotal(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """Usage on one day. In a batch, `amount` is added to that of the same `day` and `key`.

    It is a float because bytes times milliseconds outgrow 64 bits.
    """

    day: int
    key: str
    tenant: str | None
    labels: str
    resource: str
    amount: float


class HistoryQuery(NamedTuple):
    """The newest entries with a number below `before`. One may match either `name` or `gang`."""

    before: int
    limit: int
    tenant: str | None = None
    name: str | None = None
    gang: str | None = None
    node: str | None = None


class Batch(NamedTuple):
    """Stored whole or not at all, and only if the last change stored is still `after`."""

    after: int
    last: int
    rows: list[Row]  # each key at most once
    events: list[StoredEvent]
    history: Sequence[StoredEntry] = ()
    usage: Sequence[StoredTotal] = ()  # each day and key at most once


class Snapshot(NamedTuple):
    last: int
    rows: list[Row]  # by position
    events: list[StoredEvent]
    format: int = FORMAT
    history: Sequence[StoredEntry] = ()
    usage: Sequence[StoredTotal] = ()


class StoreRefused(MoorageError):
    """This store cannot be used, and trying again will not help."""

    code = "store_refused"


class Outdated(StoreRefused):
    """No server leads this store, and to lead it is to migrate it from an older format."""


class Deposed(Unavailable):
    """Another server leads now."""


def check_format(name: str, version: int) -> None:
    if version > FORMAT:
        raise StoreRefused(
            f"{name} has format {version}, and this Moorage knows up to {FORMAT}; "
            "it was left untouched: run a newer Moorage"
        )


def damaged(name: str, cause: str) -> StoreRefused:
    return StoreRefused(f"{name}: {cause}; it was left untouched: restore it from a backup")


def only_head(name: str, heads: Sequence[T]) -> T:
    if len(heads) != 1:
        raise damaged(name, f"its head table has {len(heads)} rows, and must have one")
    return heads[0]


def typed(name: str, records: Iterable[Sequence[Any]], kind: type[T]) -> list[T]:
    """A table's records, each with exactly the columns and types of `kind`."""
    result = []
    for record in records:
        try:
            result.append(msgspec.convert(record, kind))
        except msgspec.ValidationError as error:
            raise damaged(name, f"the row {record[:2]!r} cannot be read: {error}") from None
    return result


def in_parts(records: Sequence[T]) -> list[Sequence[T]]:
    return [records[at : at + MOST_INSERTED] for at in range(0, len(records), MOST_INSERTED)]


class Store(ABC):
    name: str  # for messages, so without a password
    identity: str  # the same wherever the server is started from

    @abstractmethod
    def lead(self, address: str, *, migrate: bool = True) -> str | None:
        """Try to become the one writer. None on success, else the leader's address.

        A store of an older format is migrated, or without `migrate` raises `Outdated`.
        """

    @abstractmethod
    def load(self, *, with_history: bool = False) -> Snapshot:
        """As of one moment. `with_history` adds history and usage. This needs no leadership."""

    @abstractmethod
    def reader(self) -> "Store":
        """The same store on a connection of its own, for another thread. Any thread may call this."""

    @abstractmethod
    def history(self, query: HistoryQuery) -> list[StoredEntry]:
        """Newest first."""

    @abstractmethod
    def usage(
        self, first_day: int, last_day: int, tenant: str | None
    ) -> tuple[list[Row], list[StoredTotal]]:
        """The nodes and the live workloads, and the totals of those that have ended, as of one moment."""

    @abstractmethod
    def commit(self, batch: Batch) -> None:
        """Return once it is on disk. An empty batch proves that we still lead, and extends that."""

    @abstractmethod
    def prune(self, now: float, oldest_event: int) -> None:
        """Drop the rows that have expired, and the events before `oldest_event`."""

    @abstractmethod
    def prune_history(self, oldest_time: float, oldest_day: int) -> bool:
        """Drop some of the history and usage from before those. True if more may be left."""

    @abstractmethod
    def close(self) -> None:
        """Give up leadership at once, if we have it."""


class SharedStore(Store):
    """One that several servers use. Those that do not lead follow it."""

    @abstractmethod
    def reader(self) -> "SharedStore": ...

    @abstractmethod
    def leader(self) -> str | None:
        """The address of the server whose lease has not run out."""

    @abstractmethod
    def events(self, first: int, limit: int) -> tuple[int, list[StoredEvent]]:
        """The last change, and the events from `first` on, as of one moment."""

    @abstractmethod
    def rows_except(self, kinds: Collection[str], after: int) -> list[Row]:
        """Those of any other kind whose position is 0 or above `after`, by position."""
