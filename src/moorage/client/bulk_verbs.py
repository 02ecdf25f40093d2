"""The verbs on many workloads at once. Each 1,000 are one call and one commit."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from moorage.client.calls import fetch_items
from moorage.client.exchange import Steps, error_of
from moorage.client.methods import verb
from moorage.formats import wire
from moorage.formats.bodies import MAX_BATCH, Items, Result
from moorage.model import bulk, fields
from moorage.model.errors import MoorageError
from moorage.model.records import Placement
from moorage.model.workload import Workload

MAX_BYTES = 900_000  # of one call's body


def _in_calls(action: str, items: Sequence[object], **query: Any) -> Steps[list[Any]]:
    """If the first call fails as a whole, it raises. A later one's error is the result of all the rest."""
    if len(items) > 1 and (len(items) > MAX_BATCH or len(wire.encode(items)) > MAX_BYTES):
        cut, results = (len(items) + 1) // 2 if len(items) <= MAX_BATCH else MAX_BATCH, []
        for start in range(0, len(items), cut):
            try:
                results += yield from _in_calls(action, items[start : start + cut], **query)
            except MoorageError as error:
                if not results:
                    raise
                return results + [error] * (len(items) - start)
        return results
    body = {"workloads": items}
    found = yield from fetch_items(Items[Result], "POST", f"/v1/bulk/{action}", body, **query)
    return [error_of(own.problem) if own.problem else own.placement for own in found]


class BulkVerbs:
    @verb
    def place_each(self, workloads: Iterable[Workload]) -> Steps[list[Placement | MoorageError]]:
        return _in_calls("place", fields.listed("workloads", workloads))

    @verb
    def confirm_each(
        self, workloads: Iterable[str | Placement], *, tenant: str | None = None
    ) -> Steps[list[Placement | MoorageError]]:
        return _in_calls("confirm", bulk.named(workloads, tenant))

    @verb
    def release_each(
        self,
        workloads: Iterable[str | Placement],
        *,
        tenant: str | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> Steps[list[Placement | MoorageError | None]]:
        return _in_calls("release", bulk.named(workloads, tenant), cause=cause)
