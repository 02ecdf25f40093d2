"""Usage and history. Both are read from the store, in threads of their own."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache
from typing import TypeVar

import msgspec

from moorage.fleet.usage import DailyTotals, UsageQuery
from moorage.fleet.workloads.placing import stem_of
from moorage.formats import wire
from moorage.formats.bodies import Page
from moorage.model import fields
from moorage.model.errors import Unavailable
from moorage.model.frozen import FrozenMap
from moorage.model.records import NodeState, Placement
from moorage.model.selectors import Labels
from moorage.model.usage import HistoryEntry, Usage
from moorage.server.http.calls import READERS, TENANT, Call, route
from moorage.server.routes import paging
from moorage.store.base import HistoryQuery, Store, StoreRefused

T = TypeVar("T")

# One each, so that a long report delays no history, and no number of callers adds connections.
_USAGE_THREAD, _HISTORY_THREAD = ThreadPoolExecutor(1, "usage"), ThreadPoolExecutor(1, "history")


@route("GET /v1/usage", READERS, Usage, query=TENANT | {"by": str, "since": str, "until": str})
async def usage(call: Call) -> Usage:
    """Resource-hours `by` tenant, day or labels, between two days in UTC, with what still runs."""
    get, upgraded_at = call.query.get, call.leader.history.upgraded_at
    query = UsageQuery.parse(
        time.time(), get("by", "tenant"), get("since"), get("until"), call.tenant
    )

    def read(store: Store) -> Usage:
        rows, totals = store.usage(query.first_day or 0, query.last_day, query.tenant)
        nodes = (wire.decode(row.value or "", NodeState) for row in rows if row.kind == "node")
        live = (wire.decode(row.value or "", Placement) for row in rows if row.kind == "workload")
        ended = (((t.day, t.tenant, _labels(t.labels), t.resource), int(t.amount)) for t in totals)
        return DailyTotals(nodes, upgraded_at).report(query._replace(now=time.time()), ended, live)

    is_parent = query.tenant is not None and any(
        tenant.parent == query.tenant for tenant in call.fleet.tenants()
    )
    return msgspec.structs.replace(await _read(call, _USAGE_THREAD, read), omits_children=is_parent)


@route(
    "GET /v1/history",
    READERS,
    Page[HistoryEntry],
    query=TENANT | paging.PAGED | {"name": str, "node": str},
)
async def history(call: Call) -> Page[HistoryEntry]:
    """What happened to workloads, newest first. `name` is a workload's or a gang's."""
    name, before = call.query.get("name"), call.query.get("after", 2**53)
    query = HistoryQuery(
        tenant=call.tenant,
        name=name and stem_of(name),
        gang=name,
        node=call.query.get("node"),
        before=fields.field("after", fields.whole, before, 0, 2**53),
        limit=paging.limit(call) + 1,
    )

    def read(store: Store) -> list[HistoryEntry]:
        return [wire.decode(entry.body, HistoryEntry) for entry in store.history(query)]

    found = await _read(call, _HISTORY_THREAD, read)
    return paging.cut(call, found, lambda entry: str(entry.number), lambda entry: entry)


async def _read(call: Call, thread: ThreadPoolExecutor, read: Callable[[Store], T]) -> T:
    store = call.leader.store
    assert store is not None

    def run() -> T:
        try:
            with closing(store.reader()) as reader:
                return read(reader)
        except (StoreRefused, msgspec.DecodeError) as error:
            raise Unavailable(f"the stored history or usage cannot be read: {error}") from None

    await call.leader.wait_committed()
    async with call.ticket.in_a_thread():
        return await asyncio.get_running_loop().run_in_executor(thread, run)


@lru_cache(maxsize=16_384)
def _labels(text: str) -> Labels:
    return FrozenMap(msgspec.json.decode(text, type=dict[str, str]))
