"""Services, and the gateways that follow them."""

import time

from msgspec import structs

from moorage.formats.bodies import GatewayHeartbeat, Page
from moorage.model.services import Gateway, GatewayState, Service
from moorage.server.http.calls import ADMIN, MAX_WAIT, READERS, TENANT, Call, route
from moorage.server.leadership.feed import ServiceKey
from moorage.server.routes import paging

GATEWAYS = (*ADMIN, "gateway")


def _shown(call: Call, service: Service) -> Service:
    """A tenant is not told the addresses of shared nodes."""
    if call.caller.role != "tenant":
        return service
    accounts = call.leader.state.engine.accounts
    workers = (
        worker if accounts[worker.node].machine.tenant else structs.replace(worker, address=None)
        for worker in service.workers
    )
    return structs.replace(service, workers=tuple(workers))


def _key(item: Service | Gateway) -> str:
    return f"{item.tenant or ''}/{item.name}"


@route("GET /v1/services", READERS, Page[Service], query=TENANT | paging.PAGED)
def services(call: Call) -> Page[Service]:
    """List the services that have a workload on a node."""
    found = call.fleet.services(tenant=call.tenant)
    return paging.page(call, found, _key, lambda service: _shown(call, service))


@route(
    "GET /v1/services/{name}",
    (*READERS, "gateway"),
    Service,
    query=TENANT | {"after": int, "wait": int},
)
async def service(call: Call) -> Service:
    """A service's workers. With `wait`, hold the answer until they change after change `after`."""
    leader, name, tenant = call.leader, call.path["name"], call.tenant
    after = call.query.get("after", leader.state.journal.last)
    end = time.monotonic() + min(call.query.get("wait", 0), MAX_WAIT)
    while not (leader.feed.closed or leader.state.services.may_have_changed((tenant, name), after)):
        if (left := end - time.monotonic()) <= 0:
            break
        await leader.feed.wait(ServiceKey((tenant, name)), left)
    return _shown(call, call.fleet.service(name, tenant=tenant))


@route(
    "PUT /v1/gateways/{name}",
    GATEWAYS,
    Service,
    body=GatewayHeartbeat,
    query=TENANT,
    idempotency_key=False,
    is_essential=True,
)
def gateway_heartbeat(call: Call) -> Service:
    """Report a gateway's traffic, and get the workers that it may use."""
    body = structs.asdict(call.body)
    return call.fleet.gateway_heartbeat(call.path["name"], tenant=call.tenant, **body)


@route(
    "DELETE /v1/gateways/{name}",
    GATEWAYS,
    None,
    query=TENANT | {"instance": str},
    statuses=(204,),
    is_essential=True,
)
def sign_off_gateway(call: Call) -> None:
    """A gateway says that it has stopped, with nothing in flight."""
    call.fleet.sign_off_gateway(
        call.path["name"], tenant=call.tenant, instance=call.query.get("instance", "")
    )


@route("POST /v1/gateways/{name}/fence", ADMIN, Gateway, query=TENANT)
def fence_gateway(call: Call) -> Gateway:
    """Confirm that a gateway is really off. It is recorded with your token's name."""
    return call.fleet.fence_gateway(call.path["name"], tenant=call.tenant, by=call.caller_label)


@route("GET /v1/gateways", READERS, Page[GatewayState], query=TENANT | paging.PAGED)
def gateways(call: Call) -> Page[GatewayState]:
    """List gateways, with their last reports."""
    return paging.page(call, call.fleet.gateways(tenant=call.tenant), _key)
