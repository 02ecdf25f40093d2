"""Placing workloads, and their lives."""

import time
from itertools import dropwhile, islice
from typing import Any, get_args

from msgspec import structs

from moorage.fleet.workloads import questions
from moorage.formats import wire
from moorage.formats.bodies import (
    MAX_BATCH,
    Adoption,
    Extension,
    Items,
    Move,
    Page,
    Priority,
    Renewal,
    Workloads,
    addressable,
)
from moorage.model import fields, selectors
from moorage.model.errors import Conflict, InvalidInput, Superseded
from moorage.model.frozen import shared
from moorage.model.records import Placement, State, Until, is_waiting_until
from moorage.model.workload import Workload, assemble, key_of, spec_of
from moorage.server.http.calls import ADMIN, MAX_WAIT, OWNERS, READERS, TENANT, Call, Reply, route
from moorage.server.routes import paging

ONE: dict[str, Any] = {"query": TENANT, "if_match": True}


def workload_from_body(call: Call, name: str) -> Workload:
    """The workload in the body, as the caller's own."""
    tenant = call.tenant_of(fields.optional("tenant", fields.name, call.body.get("tenant")))
    return with_caller_tenant(
        call, wire.workload_from({"name": name} | call.body | {"tenant": tenant})
    )


def with_caller_tenant(call: Call, workload: Workload) -> Workload:
    tenant = fields.optional("tenant", fields.name, call.tenant_of(workload.tenant))
    addressable(workload.name)
    if tenant == workload.tenant:
        return workload
    return assemble(workload.name, shared(structs.replace(spec_of(workload), tenant=tenant)))


def workloads_from_body(call: Call) -> list[Workload]:
    return all_with_caller_tenant(call, call.body.workloads, "workloads")


def all_with_caller_tenant(call: Call, workloads: list[Workload], field: str) -> list[Workload]:
    check_count(workloads, field)
    return [with_caller_tenant(call, workload) for workload in workloads]


def check_count(items: list[Any], field: str) -> None:
    if len(items) > MAX_BATCH:
        raise InvalidInput(f"are over the limit of {MAX_BATCH:,} in one call", (field,))


@route(
    "PUT /v1/workloads/{name}", OWNERS, Placement, body=Workload, statuses=(200, 201, 202), **ONE
)
def place(call: Call) -> Reply:
    """Place a workload: 201, or 200 on a repeat, or 202 if it is queued."""
    workload = workload_from_body(call, call.path["name"])
    if workload.name != call.path["name"]:
        raise InvalidInput("differs from the name in the path; give one", ("name",))
    if (
        call.id is not None
        and call.leader.state.find(workload.name, workload.tenant, call.id) is None
    ):
        raise Superseded(f"there is no placement {call.id}")
    before = call.leader.state.placements.get(key_of(workload))
    placement = call.fleet.place(workload)
    repeat = before is not None and before.id == placement.id
    return Reply(placement, 202 if placement.state == "queued" else 200 if repeat else 201)


@route(
    "POST /v1/gangs", OWNERS, Items[Placement], body=Workloads, query=TENANT, statuses=(200, 201)
)
def place_all(call: Call) -> Reply:
    """Place all of these workloads, or none. They never wait, and are not a gang afterwards."""
    before = call.fleet.last_change()
    placements = call.fleet.place_all(workloads_from_body(call))
    return Reply(
        Items(placements), 201 if any(placement.id > before for placement in placements) else 200
    )


@route(
    "POST /v1/nodes/{name}/workloads",
    ADMIN,
    Placement,
    body=Adoption,
    query=TENANT,
    statuses=(200, 201),
)
def adopt(call: Call) -> Reply:
    """Enter a workload that is on the node already, even if that overbooks it."""
    given = structs.asdict(call.body)
    workload, node = with_caller_tenant(call, given.pop("workload")), call.node()
    if call.fleet.node(node).node.tenant not in (None, workload.tenant):
        raise Conflict("a tenant sees and manages all that is on its node, so this must be its own")
    is_repeat = key_of(workload) in call.leader.state.placements
    return Reply(call.fleet.adopt(workload, node, **given), 200 if is_repeat else 201)


@route(
    "GET /v1/workloads",
    READERS,
    Page[Placement],
    query=TENANT | paging.PAGED | {"state": str, "node": str, "labels": str, "ended": bool},
)
def placements(call: Call) -> Page[Placement]:
    """List workloads, oldest first. Those that ended lately are listed only by `state=ended` or `ended`."""
    tenant, node = call.tenant, call.query.get("node")
    state = fields.optional(
        "state", fields.choice, call.query.get("state"), get_args(State), "state"
    )
    after = fields.field("after", fields.whole, call.query.get("after", 0), 0, 2**53)
    labels = fields.field("labels", selectors.selector, call.query.get("labels"))
    by_id = questions.listed(call.leader.state, labels, call.query.get("ended", state == "ended"))
    later = dropwhile(lambda placement: placement.id <= after, by_id)
    wanted = (
        p
        for p in later
        if tenant in (None, p.tenant) and node in (None, p.node) and state in (None, p.state)
    )
    found = list(islice(wanted, paging.limit(call) + 1))
    return paging.cut(call, found, lambda placement: str(placement.id), lambda placement: placement)


@route("GET /v1/workloads/{name}", READERS, Placement, query=TENANT | {"wait": int, "until": str})
async def placement(call: Call) -> Placement:
    """Show a workload. With `wait`, hold the answer for up to that many seconds `until` it is placed."""
    until = fields.field(
        "until", fields.choice, call.query.get("until", "placed"), get_args(Until), "state"
    )
    name, tenant, feed = call.path["name"], call.tenant, call.leader.feed
    end = time.monotonic() + min(call.query.get("wait", 0), MAX_WAIT)
    while True:
        found, left = call.fleet.placement(name, tenant=tenant), end - time.monotonic()
        if not is_waiting_until(found, until) or left <= 0 or feed.closed:
            return found
        await feed.wait((tenant, name), left)


@route(
    "DELETE /v1/workloads/{name}",
    OWNERS,
    Placement,
    query=TENANT | {"cause": str},
    if_match=True,
    statuses=(200, 204),
    is_essential=True,
)
def release(call: Call) -> Placement | None:
    """Say that a workload is gone. 204 if it was gone already."""
    cause = call.query.get("cause", "released")
    return call.fleet.release(call.path["name"], tenant=call.tenant, id=call.id, cause=cause)


@route("POST /v1/workloads/{name}/confirm", OWNERS, Placement, is_essential=True, **ONE)
def confirm(call: Call) -> Placement:
    """Say that a reserved workload is running."""
    return call.fleet.confirm(call.path["name"], tenant=call.tenant, id=call.id)


@route("POST /v1/workloads/{name}/renew", OWNERS, Placement, body=Renewal, is_essential=True, **ONE)
def renew(call: Call) -> Placement:
    """Restart a workload's lease, for its own ttl or for this one."""
    return call.fleet.renew(call.path["name"], tenant=call.tenant, id=call.id, ttl=call.body.ttl)


@route("POST /v1/workloads/{name}/pause", OWNERS, Placement, **ONE)
def pause(call: Call) -> Placement:
    """Charge a running workload at the paused weights."""
    return call.fleet.pause(call.path["name"], tenant=call.tenant, id=call.id)


@route(
    "POST /v1/workloads/{name}/resume",
    OWNERS,
    Placement,
    query=TENANT | {"elsewhere": bool},
    if_match=True,
)
def resume(call: Call) -> Placement:
    """Charge a paused workload in full again, or with `elsewhere` move it if need be."""
    elsewhere = call.query.get("elsewhere", False)
    return call.fleet.resume(call.path["name"], tenant=call.tenant, id=call.id, elsewhere=elsewhere)


@route("POST /v1/workloads/{name}/move", ADMIN, Placement, body=Move, **ONE)
def move(call: Call) -> Placement:
    """Book a movable workload's replacement on a given node."""
    body = structs.asdict(call.body)
    return call.fleet.move(call.path["name"], tenant=call.tenant, id=call.id, **body)


@route("POST /v1/workloads/{name}/priority", OWNERS, Placement, body=Priority, **ONE)
def set_priority(call: Call) -> Placement:
    """Change the priority of a queued workload or gang."""
    name, priority = call.path["name"], call.body.priority
    return call.fleet.set_priority(name, priority, tenant=call.tenant, id=call.id)


@route("POST /v1/workloads/{name}/extend", ADMIN, Placement, body=Extension, **ONE)
def extend(call: Call) -> Placement:
    """Move the deadline of a running workload or gang by a duration."""
    return call.fleet.extend(call.path["name"], call.body.by, tenant=call.tenant, id=call.id)


@route("POST /v1/workloads/{name}/stop", OWNERS, Placement, **ONE)
def stop(call: Call) -> Placement:
    """Ask for a workload to be stopped. It stays charged until it is gone."""
    return call.fleet.stop(call.path["name"], tenant=call.tenant, id=call.id)
