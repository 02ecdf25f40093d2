"""What calls on many workloads at once take and give."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from moorage.model import fields
from moorage.model.errors import MoorageError
from moorage.model.records import Placement

T = TypeVar("T")
R = TypeVar("R")


class Named(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A workload, and with `id` only that placement of it."""

    name: str
    tenant: str | None = None
    id: int | None = None


def named(given: Iterable[str | Placement | Named], tenant: str | None) -> list[Named]:
    """`tenant` is that of the bare names."""

    def one(item: object) -> Named:
        if isinstance(item, Placement):
            return Named(item.workload, item.tenant, item.id)
        return item if isinstance(item, Named) else Named(fields.name(item), tenant)

    items = enumerate(fields.listed("workloads", given))
    return [fields.field(f"workloads[{index}]", one, item) for index, item in items]


def each(items: Iterable[T], act: Callable[[T], R]) -> list[R | MoorageError]:
    results: list[R | MoorageError] = []
    for item in items:
        try:
            results.append(act(item))
        except MoorageError as error:
            results.append(error.with_traceback(None))
    return results
