"""Gangs, the line of what waits, tenants' shares, and whom a request would preempt."""

from msgspec import structs

from moorage.formats.bodies import Items, NewGang, Page, WorkloadOrGang, addressable
from moorage.model.errors import InvalidInput
from moorage.model.gangs import Gang, GangState
from moorage.model.records import Placement
from moorage.model.sharing import TenantShare, Waiting
from moorage.server.http import privacy
from moorage.server.http.calls import OWNERS, READERS, TENANT, Call, Reply, route
from moorage.server.routes import paging
from moorage.server.routes.workloads import all_with_caller_tenant, with_caller_tenant


def _callers_gang(call: Call, given: NewGang, name: str) -> Gang:
    members = all_with_caller_tenant(call, given.members, "members")
    return Gang(**structs.asdict(structs.replace(given, name=addressable(name), members=members)))


@route(
    "PUT /v1/gangs/{name}", OWNERS, GangState, body=NewGang, query=TENANT, statuses=(200, 201, 202)
)
def place_gang(call: Call) -> Reply:
    """Place a gang: 201, or 200 on a repeat, or 202 if it is queued."""
    if call.body.name not in (None, call.path["name"]):
        raise InvalidInput("differs from the name in the path; give one", ("name",))
    asked = _callers_gang(call, call.body, call.path["name"])
    is_repeat = (asked.tenant, asked.name) in call.leader.state.gangs
    placed = call.fleet.place_gang(asked)
    return Reply(placed, 202 if placed.state == "queued" else 200 if is_repeat else 201)


# Essential, since the command line asks this before it renews or releases.
@route("GET /v1/gangs/{name}", READERS, GangState, query=TENANT, is_essential=True)
def gang(call: Call) -> GangState:
    """Show a gang, and if it is queued, when it should start."""
    return call.fleet.gang(call.path["name"], tenant=call.tenant)


@route(
    "DELETE /v1/gangs/{name}",
    OWNERS,
    GangState,
    query=TENANT | {"cause": str},
    statuses=(200, 204),
    is_essential=True,
)
def release_gang(call: Call) -> GangState | None:
    """Say that every member of a gang is gone. 204 if it was gone already."""
    cause = call.query.get("cause", "released")
    return call.fleet.release_gang(call.path["name"], tenant=call.tenant, cause=cause)


@route("GET /v1/gangs", READERS, Page[GangState], query=TENANT | paging.PAGED)
def gangs(call: Call) -> Page[GangState]:
    """List the gangs that have not ended, by tenant and name."""
    found = call.fleet.gangs(tenant=call.tenant)
    return paging.page(call, found, lambda item: f"{item.tenant or ''}/{item.name}")


@route("POST /v1/peek-gang", READERS, Items[Placement], body=NewGang, query=TENANT, writes=False)
def peek_gang(call: Call) -> Items[Placement]:
    """Where the members of one more gang like this would go now."""
    return Items(call.fleet.peek_gang(_callers_gang(call, call.body, call.body.name or "gang")))


@route("GET /v1/waiting", READERS, Items[Waiting], query=TENANT | {"name": str, "limit": int})
def waiting(call: Call) -> Items[Waiting]:
    """The first workloads and gangs in line, or the one named, with why each waits."""
    return Items(call.fleet.waiting(**{**call.query, "tenant": call.tenant}))


@route("GET /v1/shares", READERS, Items[TenantShare], query=TENANT)
def shares(call: Call) -> Items[TenantShare]:
    """What each tenant uses, is guaranteed, borrows and has queued."""
    return Items(call.fleet.shares(tenant=call.tenant))


@route(
    "POST /v1/victims", READERS, Items[Placement], body=WorkloadOrGang, query=TENANT, writes=False
)
def victims(call: Call) -> Items[Placement]:
    """Whom a workload or a gang would preempt if it were queued now."""
    workload, given = call.body.workload, call.body.gang
    if (workload is None) == (given is None):
        raise InvalidInput("give either a workload or a gang")
    found = call.fleet.victims(
        with_caller_tenant(call, workload)
        if given is None
        else _callers_gang(call, given, given.name or "gang")
    )
    return Items([privacy.victim_as_seen_by(call.caller.tenant, victim) for victim in found])
