"""What the dashboard's pages ask for, searched and paged here. None of it is a part of the API."""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec

from moorage.fleet.drain import status
from moorage.fleet.fleet import cycle_of
from moorage.formats import wire
from moorage.model.records import Placement, spec_in
from moorage.model.sharing import Waiting
from moorage.placement.filters.trace import could_pass
from moorage.placement.node_account import NodeAccount
from moorage.server.http import privacy
from moorage.server.http.calls import READERS, TENANT, Call, route

T = TypeVar("T")

ROWS = 50  # on a page
FOUND = 20  # of each kind, in a search
NAMED = 8  # nodes, of a reservation

LIST = TENANT | {"q": str, "page": int}


def _first_row(call: Call) -> int:
    page: int = call.query.get("page", 0)
    return ROWS * page


def _page(call: Call, items: Iterable[T]) -> tuple[list[T], int]:
    """Those on the page that is asked for, and the number of all."""
    every, start = list(items), _first_row(call)
    return every[start : start + ROWS], len(every)


def _seen(call: Call, value: T) -> T:
    shown: T = privacy.as_seen_by(call.caller.tenant, value) if call.caller.tenant else value
    return shown


def _placements(call: Call) -> Iterator[Placement]:
    """The newest first, and then those that ended lately."""
    state, tenant, text = call.leader.state, call.tenant, call.query.get("q", "").casefold()
    found: Iterator[Placement] = chain(
        reversed(state.placements.values()), reversed(state.ended.values())
    )
    if "node" in call.query:
        account = state.engine.accounts.get(call.query["node"])
        found = reversed([*account.oldest_first()] if account else [])
    if tenant is not None:
        found = (p for p in found if p.tenant == tenant)
    shown = call.leader.shown_names.get
    if "/" in text:
        return (
            p for p in found if text in f"{p.tenant}/{shown(p.workload, p.workload)}".casefold()
        )
    return (p for p in found if text in shown(p.workload, p.workload).casefold()) if text else found


def _nodes(call: Call) -> Iterator[NodeAccount]:
    tenant = call.tenant
    return (
        a for a in call.leader.state.engine.accounts.values() if tenant in (None, a.machine.tenant)
    )


@route("GET /dashboard/search", READERS, Any, query={"q": str})
def search(call: Call) -> dict[str, Any]:
    """For each kind, the first few whose names have the text, whatever its case."""
    state, tenant, text = call.leader.state, call.tenant, call.query.get("q", "").casefold()
    teams = [share.name for share in call.fleet.shares(tenant=tenant)]
    shown = call.leader.shown_names.get
    keys: dict[str, Iterable[tuple[str | None, str]]] = {
        "node": ((None, account.name) for account in _nodes(call)),
        "team": ((None, name) for name in teams if name and tenant in (None, name)),
        "deployment": (key for key in state.deployments if tenant in (None, key[0])),
        "service": (key for key in state.services.workers if tenant in (None, key[0])),
        "gang": ((own, shown(name, name)) for own, name in state.gangs if tenant in (None, own)),
    }
    matches = {
        kind: (key for key in every if text in f"{key[0] or ''}/{key[1]}".casefold())
        for kind, every in keys.items()
    }
    matches["workload"] = ((p.tenant, shown(p.workload, p.workload)) for p in _placements(call))
    found = {
        kind: heapq.nsmallest(FOUND + 1, every, key=lambda key: len(key[1]))
        for kind, every in matches.items()
    }
    return {"found": found, "most": FOUND}


@route("GET /dashboard/workloads", READERS, Any, query=LIST | {"state": str, "node": str})
def workload_list(call: Call) -> dict[str, Any]:
    """With no `state`, all that have not ended."""
    state, found = call.query.get("state"), _placements(call)
    items, total = _page(
        call, (p for p in found if (p.state == state if state else p.state != "ended"))
    )
    return {"items": [_seen(call, own) for own in items], "total": total, "rows": ROWS}


@route("GET /dashboard/queue", READERS, Any, query=LIST)
def line(call: Call) -> dict[str, Any]:
    """With each one's request, the room that is set aside for it, and the held nodes that it could use."""
    state, start, reserved = call.leader.state, _first_row(call), _reserved(call)
    engine = state.engine

    def entry(waiting: Waiting) -> dict[str, Any]:
        key = waiting.tenant, waiting.name
        first = state.members_of(state.gangs[key])[0] if waiting.is_gang else state.placements[key]
        held = engine.columns.held & could_pass(engine, engine.filters(spec_in(first)))
        shown = {
            "request": first.request,
            "held": int(held.sum()),
            "reserved": reserved.get(first.id),
        }
        return msgspec.structs.asdict(_seen(call, waiting)) | shown

    waiting = call.fleet.waiting(tenant=call.tenant, limit=min(start + ROWS + 1, 10_000))
    return {
        "items": [*map(entry, waiting[start : start + ROWS])],
        "more": len(waiting) > start + ROWS,
    }


def _reserved(call: Call) -> dict[int, dict[str, Any]]:
    """By the id of the waiter."""
    queue, state = cycle_of(call.fleet).queue, call.leader.state
    heads = {id: head.reservation for id, head in queue.reservations.heads.items()}
    found = {}
    for id, room in (heads | queue.reservations.promises).items():
        waiter = queue.waiting.find(id)[1].placement
        if room is not None and call.tenant in (None, waiter.tenant):
            life = spec_in(waiter).life
            found[id] = {
                "name": waiter.gang or waiter.workload,
                "tenant": waiter.tenant,
                "is_gang": waiter.gang is not None,
                "nodes": [account.name for account in islice(room.specs, NAMED)],
                "count": len(room.specs),
                "start": room.start,
                "end": life.time_limit and (room.start or state.timing.clock()) + life.time_limit,
            }
    return found


@route("GET /dashboard/timeline", READERS, Any, query=LIST)
def timeline(call: Call) -> dict[str, Any]:
    """What is reserved, and what runs, the first to end first. A gang is its first member."""
    running: dict[object, Placement] = {}
    for own in _placements(call):
        if own.node is not None and own.state != "ended":
            running[(own.tenant, own.gang) if own.gang else own.id] = own
    start = _first_row(call)
    soonest = heapq.nsmallest(
        start + ROWS,
        running.values(),
        lambda p: p.stop_by or min(p.deadline or math.inf, p.drain_at or math.inf),
    )
    return {
        "reserved": list(_reserved(call).values())[:ROWS],
        "items": [_seen(call, own) for own in soonest[start:]],
        "total": len(running),
        "rows": ROWS,
    }


@route("GET /dashboard/drains", READERS, Any, query=LIST)
def drain_list(call: Call) -> dict[str, Any]:
    """A row for each node with a hold, begun or planned, and one for each node's held GPUs."""
    state = call.leader.state
    rows = [
        (account, gpus)
        for account in _nodes(call)
        for gpus, holds in ((False, account.holds or account.planned), (True, account.gpu_holds))
        if holds
    ]

    def shown(account: NodeAccount, is_of_gpus: bool) -> dict[str, Any]:
        gpus = tuple(sorted(account.held_gpus))
        found = (
            status.of_gpus(state, account, gpus) if is_of_gpus else status.status(state, account)
        )
        return msgspec.structs.asdict(call.verify_if_drained(found)) | {
            "blockers": len(found.blockers)
        }

    items, total = _page(call, rows)
    return {"items": [shown(*row) for row in items], "total": total, "rows": ROWS}


@route("GET /dashboard/leaving", READERS, Any, query=LIST)
def leaving(call: Call) -> dict[str, Any]:
    """The workloads that are on a held node or GPU, or that a planned drain will stop."""
    accounts, tenant = call.leader.state.engine.accounts.values(), call.tenant
    found = (
        p
        for account in accounts
        if account.holds or account.planned or account.gpu_holds
        for p in account.oldest_first()
        if tenant in (None, p.tenant) and (p.drain_at or account.is_held(p))
    )
    items, total = _page(call, found)
    return {"items": [_seen(call, p) for p in items], "total": total, "rows": ROWS}


@route("GET /dashboard/events", READERS, Any, query=LIST | {"kind": str, "before": int})
def event_list(call: Call) -> dict[str, Any]:
    """The newest that are kept and have the text anywhere, from below the number `before`."""
    feed, tenant, text = call.leader.feed, call.tenant, call.query.get("q", "").casefold()
    kind = f'"kind":"{call.query["kind"]}"' if "kind" in call.query else ""
    skipped = max(feed.last - call.query.get("before", math.inf) + 1, 0)
    events = islice(feed.newest(feed.kept), int(skipped), None)
    bodies = (own.body for own in events if tenant in (None, own.tenant) and kind in own.body[:100])
    if reader := call.caller.tenant:
        bodies = (privacy.event_as_seen_by(reader, body) for body in bodies)
    # Secrets are taken out first, or a search could spell one out.
    likely = (wire.without_secrets(body.encode()) for body in bodies if text in body.casefold())
    found = [*islice((body for body in likely if text in body.decode().casefold()), ROWS + 1)]
    return {"items": [*map(msgspec.Raw, found[:ROWS])], "more": len(found) > ROWS}
