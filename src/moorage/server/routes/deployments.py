"""Deployments, and applying what is declared."""

from typing import Any

from msgspec import structs

from moorage.formats import wire
from moorage.formats.bodies import Applied, Declared, Page, Scale, addressable
from moorage.model import fields, limits
from moorage.model.deployments import Deployment, DeploymentState
from moorage.model.errors import Denied
from moorage.model.node import Node
from moorage.server.http.calls import OWNERS, READERS, TENANT, Call, route
from moorage.server.routes import paging


def _callers(call: Call, given: dict[str, Any]) -> Deployment:
    deployment: Deployment = wire.from_plain(Deployment, given)
    call.own_tenant(deployment.tenant)
    return deployment


def _node(given: dict[str, Any]) -> Node:
    """As with `PUT`, heartbeats are expected of a new one unless it says otherwise."""
    node: Node = wire.from_plain(Node, {"heartbeat": True} | given)
    addressable(node.name)
    return node


@route("POST /v1/apply", OWNERS, Applied, body=Declared, query=TENANT)
def apply(call: Call) -> Applied:
    """Make nodes, tenants and deployments match these, all or nothing. A tenant gives only the last."""
    given = structs.asdict(call.body)
    if call.is_tenant_scoped and (given["nodes"], given["tenants"]) != (None, None):
        raise Denied("only an administrator may apply nodes or tenants")
    readers: dict[str, Any] = {
        "nodes": _node,
        "tenants": wire.tenant_from,
        "deployments": lambda own: _callers(call, own),
    }
    for kind, read in readers.items():
        given[kind] = fields.optional(kind, fields.items, given[kind], read, limits.NODES)
    differences = call.fleet.apply(**given, tenant=call.tenant)
    for name in (own.name for own in differences if own.kind == "node" and not given["dry_run"]):
        credential, account = (
            call.leader.tokens.credential(name),
            call.leader.state.engine.accounts.get(name),
        )
        if credential and (account is None or credential.tenant != account.machine.tenant):
            call.leader.tokens.revoke_credential(name)
    return Applied(differences)


@route("GET /v1/deployments", READERS, Page[DeploymentState], query=TENANT | paging.PAGED)
def deployments(call: Call) -> Page[DeploymentState]:
    """List deployments, by tenant and name."""
    tenant = call.tenant
    keys = (key for key in call.leader.state.deployments if tenant in (None, key[0]))
    return paging.page(
        call,
        keys,
        lambda key: f"{key[0] or ''}/{key[1]}",
        lambda key: call.fleet.deployment(key[1], tenant=key[0]),
    )


@route("GET /v1/deployments/{name}", READERS, DeploymentState, query=TENANT)
def deployment(call: Call) -> DeploymentState:
    """Show a deployment with its replicas, and what it waits for."""
    return call.fleet.deployment(call.path["name"], tenant=call.tenant)


@route("POST /v1/deployments/{name}/scale", OWNERS, DeploymentState, body=Scale, query=TENANT)
def scale(call: Call) -> DeploymentState:
    """Give a deployment a number of replicas, or a range."""
    return call.fleet.scale(call.path["name"], call.body.replicas, tenant=call.tenant)


@route("POST /v1/deployments/{name}/restart", OWNERS, DeploymentState, query=TENANT)
def restart(call: Call) -> DeploymentState:
    """Replace a deployment's replicas as an update would."""
    return call.fleet.restart(call.path["name"], tenant=call.tenant)


@route("POST /v1/deployments/{name}/rollback", OWNERS, DeploymentState, query=TENANT)
def rollback(call: Call) -> DeploymentState:
    """Return to the revision that the last update started from."""
    return call.fleet.rollback(call.path["name"], tenant=call.tenant)


@route("DELETE /v1/deployments/{name}", OWNERS, None, query=TENANT, statuses=(204,))
def remove_deployment(call: Call) -> None:
    """Forget a deployment, and ask its replicas to stop."""
    call.fleet.remove_deployment(call.path["name"], tenant=call.tenant)
