"""Nodes, and what their agents call."""

import ipaddress
import re
import time
from typing import Any

from msgspec import structs

from moorage.fleet.nodes import heartbeats
from moorage.fleet.nodes.membership import changed
from moorage.formats.bodies import (
    ADMINISTRATORS_FIELDS,
    Heartbeat,
    Joining,
    News,
    NodeInfo,
    Page,
    addressable,
)
from moorage.model import fields, quantities, selectors
from moorage.model.errors import Conflict, Denied, InvalidInput
from moorage.model.fields import field, quote
from moorage.model.frozen import FrozenMap
from moorage.model.node import Links, Node, parts_of
from moorage.model.records import Assignments, NodeState
from moorage.server.http.calls import ADMIN, MAX_WAIT, OWNERS, READERS, TENANT, Call, Reply, route
from moorage.server.leadership.feed import NodeKey
from moorage.server.leadership.tokens import CREDENTIAL_SECONDS
from moorage.server.routes import paging

MAX_KINDS = 16


def _node_from_body(call: Call, given: dict[str, Any]) -> Node:
    """The node in the body, under its full name, and within what the caller may claim."""
    name = addressable(call.node_name())
    if given.get("name", name) not in (name, call.path["name"]):
        raise InvalidInput("differs from the name in the path; give one", ("name",))
    known = call.leader.state.engine.accounts.get(name)
    defaults: dict[str, Any] = {} if known else {"heartbeat": True}
    named = fields.optional("tenant", fields.name, given.get("tenant"))
    ours: dict[str, Any] = {"name": name, "tenant": call.tenant_of(named)}
    if known is not None and ours["tenant"] is None and not call.is_tenant_scoped:
        ours["tenant"] = known.machine.tenant  # leaving it out must not open the node to everyone
    node = Node(**defaults | given | ours)
    links = known.machine.links if known else None
    if not call.is_tenant_scoped:
        return _keep_links(node, links)
    if parts_of(node)[0].links is not None:  # a link lets its owner drain that system's node
        raise Denied("only an administrator may give a node slurm, kubernetes or share")
    if known is not None and known.machine.tenant != node.tenant:
        raise Conflict(f"the name {quote(name)} is taken; use another")
    node = _keep_links(node, links)
    address = known.machine.address if known else None
    _check_claims(call, node, address)
    return node if node.address is not None else Node(**node.to_dict(), address=address)


def _check_claims(call: Call, node: Node, known_address: str | None) -> None:
    """The limits on what a tenant or an agent may say of its node."""
    if node.tenant is not None:
        _check_kinds(call, node)
    if node.address not in (None, known_address) and not _is_allowed(call, node.address or ""):
        raise Denied(
            f"the address {node.address} is not in the server's allowed_networks; "
            "have an administrator allow it, or set it on the node"
        )


def _keep_links(node: Node, links: Links | None) -> Node:
    """Keep the links that a body leaves out, or a drain would miss Slurm's jobs and Kubernetes' pods."""
    if links is None:
        return node
    share = {r: min(amount, node.resources.get(r, 0)) for r, amount in links.share.items()}
    kept: dict[str, Any] = {**links.names, "share": quantities.write_all(FrozenMap(share))}
    return Node(**kept | node.to_dict())


def _check_kinds(call: Call, node: Node) -> None:
    """The fleet's kinds of resource are limited, and one tenant must not use them all up."""
    engine = call.leader.state.engine
    if not node.resources.keys() <= engine.columns.free.keys():
        own = (
            account.machine.capacity
            for account in engine.accounts.values()
            if account.machine.tenant == node.tenant
        )
        if len(set(node.resources).union(*own)) > MAX_KINDS:
            raise InvalidInput(
                f"a tenant is limited to {MAX_KINDS} kinds of resource", ("extended",)
            )


def _is_allowed(call: Call, address: str) -> bool:
    """A host name could be made to point anywhere, so only an administrator may give one."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    return any(ip in network for network in call.leader.settings.allowed_networks)


@route("PUT /v1/nodes/{name}", OWNERS, NodeInfo, body=Node, query=TENANT, statuses=(200, 201))
def put_node(call: Call) -> Reply:
    """Add a node, or describe one anew. `"heartbeat": false` is for a node that has no agent."""
    node = _node_from_body(call, call.body)
    known = node.name in call.leader.state.engine.accounts
    return Reply(_after_change(call, call.fleet.put_node(node)), 200 if known else 201)


@route("PATCH /v1/nodes/{name}", OWNERS, NodeInfo, body=dict[str, Any])
def update_node(call: Call) -> NodeInfo:
    """Change some fields of a node. The body is a JSON merge patch of `Node`: null removes."""
    account = call.leader.state.node(call.node())
    if call.is_tenant_scoped:
        if reserved := call.body.keys() & ADMINISTRATORS_FIELDS:
            raise Denied(f"only an administrator may change a node's {min(reserved)}")
        _check_claims(call, changed(account, call.body), account.machine.address)
    return _after_change(call, call.fleet.update_node(account.name, **call.body))


def _after_change(call: Call, state: NodeState) -> NodeInfo:
    credential = call.leader.tokens.credential(state.name)
    if credential is not None and credential.tenant != state.node.tenant:  # it has a new owner
        call.leader.tokens.revoke_credential(state.name)
    return call.node_info(state)


@route(
    "POST /v1/nodes/{name}/join", ("join", "node"), NodeInfo, body=Joining, idempotency_key=False
)
def join(call: Call) -> NodeInfo:
    """Add a node and give it a credential. With that credential, describe the node anew."""
    hashed, tokens = call.body.credential_sha256, call.leader.tokens
    if not re.fullmatch(r"[0-9a-f]{64}", hashed):
        raise InvalidInput("expected 64 hexadecimal digits", ("credential_sha256",))
    if call.caller.role == "node":
        call.node()
    node = _node_from_body(call, call.body.node.to_dict() | {"heartbeat": True})
    if parts_of(node)[1].status is not None:
        raise InvalidInput("follows from heartbeats; leave it out", ("node", "status"))
    current = tokens.credential(node.name)
    is_own = call.caller.role == "node" or (current is not None and current.id == hashed[:16])
    if (
        node.name in call.leader.state.engine.accounts
        and not is_own
        and call.caller.name != node.name
    ):
        raise Conflict(
            f"there is a node {quote(node.name)} already; to take it over, use a join token "
            "that has the node's full name as its own name"
        )
    tokens.check_unused(hashed, node.name)
    joined = call.fleet.put_node(node)
    expires_at = time.time() + CREDENTIAL_SECONDS
    tokens.add(
        hashed,
        name=node.name,
        role="node",
        tenant=node.tenant,
        node=node.name,
        expires_at=expires_at,
    )
    return call.node_info(joined)


@route("GET /v1/nodes", READERS, Page[NodeInfo], query=TENANT | paging.PAGED | {"selector": str})
def nodes(call: Call) -> Page[NodeInfo]:
    """List nodes, by name."""
    tenant, among = call.tenant, field("selector", selectors.selector, call.query.get("selector"))
    accounts = call.leader.state.engine.accounts.values()
    wanted = (
        account
        for account in accounts
        if tenant in (None, account.machine.tenant) and among.matches(account.machine.labels)
    )
    return paging.page(
        call, wanted, lambda account: account.name, lambda account: call.node_info(account.state())
    )


@route("GET /v1/nodes/{name}", READERS, NodeInfo)
def node(call: Call) -> NodeInfo:
    """Show a node and its accounts."""
    return call.node_info(call.fleet.node(call.node()))


@route("DELETE /v1/nodes/{name}", OWNERS, None, query={"force": bool}, statuses=(204,))
def remove_node(call: Call) -> None:
    """Remove a node that holds nothing. With `force`, its workloads end as failed."""
    name = call.node()
    if call.is_tenant_scoped and any(
        not owner.startswith(f"{call.tenant}.") for owner in call.hold_owners(name)
    ):
        raise Denied("an administrator has a hold on this node, which removing it would lift")
    if call.is_tenant_scoped and call.leader.state.node(name).machine.links:
        raise Denied("only an administrator may remove a node that Slurm or Kubernetes uses")
    call.fleet.remove_node(name, force=call.query.get("force", False))
    call.leader.tokens.revoke_credential(name)


@route("POST /v1/nodes/{name}/report", OWNERS, NodeInfo, body=News)
def report(call: Call) -> NodeInfo:
    """Give news of a node that has no agent."""
    return call.node_info(call.fleet.report(call.node(), **structs.asdict(call.body)))


@route(
    "POST /v1/nodes/{name}/heartbeat",
    (*OWNERS, "node"),
    Assignments,
    body=Heartbeat,
    idempotency_key=False,
    is_essential=True,
)
def heartbeat(call: Call) -> Assignments:
    """Say that a node is alive, and get its assignments. This also renews its credential."""
    answer = call.fleet.heartbeat(call.node(), **structs.asdict(call.body))
    if call.caller.role == "node":
        call.leader.tokens.renew(call.caller)
    return answer


@route(
    "GET /v1/nodes/{name}/assignments",
    (*READERS, "node"),
    Assignments,
    query={"after": int, "wait": int},
)
async def assignments(call: Call) -> Assignments:
    """What belongs on a node. With `wait`, hold the answer until it changes after change `after`."""
    name, state = call.node(), call.leader.state
    if not call.leader.has_changed(name, call.query.get("after", state.journal.last)):
        await call.leader.feed.wait(NodeKey(name), min(call.query.get("wait", 0), MAX_WAIT))
    return heartbeats.assignments(state, state.node(call.node()))


@route("POST /v1/nodes/{name}/fence", ADMIN, NodeInfo)
def fence(call: Call) -> NodeInfo:
    """Confirm that a machine is really off. It is recorded with your token's name."""
    return call.node_info(call.fleet.fence(call.node(), by=call.caller_label))


@route("DELETE /v1/brake", ADMIN, None, query=TENANT, statuses=(204,))
def release_brake(call: Call) -> None:
    """Say that a pool's mass silence is real."""
    call.fleet.release_brake(tenant=call.tenant)
