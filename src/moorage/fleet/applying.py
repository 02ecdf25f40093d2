"""Makes nodes, tenants and deployments match what is declared. All is checked before anything changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from moorage.fleet.deployments import commands
from moorage.fleet.deployments.controller import Deployments
from moorage.fleet.nodes import membership
from moorage.fleet.state import FleetState
from moorage.fleet.tenants import settings as tenant_settings
from moorage.fleet.tenants.tree import Tree
from moorage.fleet.workloads import placing
from moorage.model import fields, limits
from moorage.model import node as nodes
from moorage.model import tenant as tenants
from moorage.model.deployments import Deployment, Difference, declared, is_same_revision, of_tenant
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import field, quote
from moorage.model.node import Node, Report, parts_of
from moorage.model.tenant import Tenant
from moorage.model.workload import Key
from moorage.placement.node_account import NodeAccount

# Leaving one out must not open a node to everyone, or hide Slurm's jobs from a drain.
_KEPT = ("tenant", "slurm", "kubernetes", "share", "listing")


class Step(NamedTuple):
    difference: Difference
    take: Callable[[], object]


def steps(
    state: FleetState,
    controller: Deployments,
    given_nodes: Iterable[Node] | None,
    given_tenants: Iterable[Tenant] | None,
    given_deployments: Iterable[Deployment] | None,
    prune: bool,
    owner: str | None,
) -> list[Step]:
    """None of them can fail. A kind that is None is left alone."""
    found, resources = list[Step](), set(state.engine.columns.free)
    if given_nodes is not None:
        machines = fields.listed("nodes", given_nodes)
        found += field("nodes", list, _node_steps(state, machines, prune))
        resources.update(resource for node in machines for resource in node.resources)
    if given_tenants is not None:
        listed = fields.listed("tenants", given_tenants)
        found += field("tenants", list, _tenant_steps(state, listed, prune, resources))
    if given_deployments is not None:
        wanted = [
            field("deployments", field, index, of_tenant, deployment, owner)
            for index, deployment in enumerate(fields.listed("deployments", given_deployments))
        ]
        added = _tenants(found, "add")
        own = _deployment_steps(state, controller, wanted, prune, owner, added)
        found += field("deployments", list, own)
    _check_owners_stay(state, found)
    return found


def _tenants(found: list[Step], action: str) -> set[str]:
    return {own.name for own, _ in found if (own.kind, own.action) == ("tenant", action)}


def _check_owners_stay(state: FleetState, found: list[Step]) -> None:
    """A deployment whose tenant is removed would go on with no quota."""
    if removed := _tenants(found, "remove"):
        actions = {(d.tenant, d.name): d.action for d, _ in found if d.kind == "deployment"}
        for (tenant, name), action in (dict.fromkeys(state.deployments, "") | actions).items():
            if tenant in removed and action != "remove":
                cause = f"the tenant {quote(tenant)} would be removed, and has the deployment"
                raise Conflict(f"{cause} {quote(name)}; keep the one, or remove the other first")


def _node_steps(state: FleetState, wanted: Sequence[Node], prune: bool) -> Iterator[Step]:
    accounts = state.engine.accounts
    _check_distinct([parts_of(node) and node.name for node in wanted])
    if len(accounts.keys() | {node.name for node in wanted}) > limits.NODES:
        raise InvalidInput(f"a fleet is limited to {limits.NODES:,} nodes")
    state.engine.check_resource_limit({r for node in wanted for r in node.resources})
    for index, node in enumerate(wanted):
        if (account := accounts.get(node.name)) is None:
            added = Difference(kind="node", name=node.name, action="add")
            yield Step(added, partial(membership.put, state, node))
            continue
        old = nodes.assemble(node.name, account.machine, Report())
        if (new := field(index, _described, account, old, node)) != old:
            membership.check_handover(account, parts_of(new)[0])
            changes = _changes(old.to_dict(), new.to_dict())
            changed = Difference(kind="node", name=node.name, action="change", changes=changes)
            yield Step(changed, partial(membership.put, state, new))
    for name in sorted(accounts.keys() - {node.name for node in wanted}) if prune else ():
        membership.check_empty(accounts[name])
        removed = Difference(kind="node", name=name, action="remove")
        yield Step(removed, partial(membership.remove, state, accounts[name], False))


def _described(account: NodeAccount, old: Node, node: Node) -> Node:
    """Its condition is not declared. What its agent has said of it stays, unless it is given anew."""
    given = nodes.assemble(node.name, parts_of(node)[0], Report()).to_dict()
    if account.agent != "none":
        return membership.changed(account, {k: v for k, v in given.items() if k != "name"})
    return Node(**{key: value for key, value in old.to_dict().items() if key in _KEPT} | given)


def _tenant_steps(
    state: FleetState, given: Sequence[Tenant], prune: bool, resources: set[str]
) -> Iterator[Step]:
    known = state.engine.tenants
    listed = [field(index, _checked, tenant) for index, tenant in enumerate(given)]
    _check_distinct([tenant.name for tenant in listed])
    after = ({} if prune else dict(known)) | {tenant.name: tenant for tenant in listed}
    for parent in [
        tenant.parent for tenant in listed if tenant.parent and tenant.parent not in after
    ]:
        after[parent] = Tenant(parent)
    for index, tenant in enumerate(listed):
        others = {name: other for name, other in after.items() if name != tenant.name}
        in_use = resources.union(known[tenant.name].quota if tenant.name in known else ())
        field(index, tenant_settings.check_among, others, tenant, in_use)
    # Parents go first and are removed last, so that no step leaves a cycle or an orphan.
    (tree := Tree(after)).has_parents = True
    for new in sorted(after.values(), key=lambda tenant: len(tree.chain(tenant.name))):
        if (old := known.get(new.name)) != new:
            changes = _changes(tenants.written(old), tenants.written(new)) if old else ()
            action: Any = "change" if old else "add"
            changed = Difference(kind="tenant", name=new.name, action=action, changes=changes)
            yield Step(changed, partial(state.record, new, "updated"))
    for name in sorted(known.keys() - after.keys(), key=lambda n: (-len(state.tree.chain(n)), n)):
        removed = Difference(kind="tenant", name=name, action="remove")
        yield Step(removed, partial(state.record, Tenant(name), "removed"))


def _checked(tenant: object) -> Tenant:
    if not isinstance(tenant, Tenant):
        raise InvalidInput(f"expected a Tenant, not {quote(tenant)}")
    return tenants.parse(**structs.asdict(tenant))


def _deployment_steps(
    state: FleetState,
    controller: Deployments,
    wanted: Sequence[Deployment],
    prune: bool,
    owner: str | None,
    added_tenants: set[str],
) -> Iterator[Step]:
    keys = [(new.tenant, new.name) for new in wanted]
    _check_distinct(keys)
    if len(state.deployments.keys() | keys) > limits.DEPLOYMENTS:
        raise InvalidInput(f"a fleet is limited to {limits.DEPLOYMENTS:,} deployments")
    commands.check_totals(state, wanted)
    more = 0

    def take(command: Callable[..., None], key: Key, given: object) -> None:
        command(state, given, controller.placements_of(key))  # as the earlier steps have left them

    for index, (key, new) in enumerate(zip(keys, wanted, strict=True)):
        record, own = state.deployments.get(key), declared(new)
        if record is not None and record.deployment == new:
            continue
        if new.tenant not in added_tenants:
            field(index, placing.check_new, state, own.template.members[0])
        more += own.replicas.min * len(own.template.members) - len(controller.placements_of(key))
        placing.check_size(state, more)
        difference = Difference(
            kind="deployment",
            name=new.name,
            tenant=new.tenant,
            action="change" if record else "add",
            changes=_changes(record.deployment.to_dict(), new.to_dict()) if record else (),
            restarts=record is not None and not is_same_revision(record.deployment, new),
        )
        yield Step(difference, partial(take, commands.put, key, new))
    kept, pruned = set(keys), ({tenant for tenant, _ in keys} or {owner}) if prune else ()
    for key in [key for key in state.deployments if key[0] in pruned and key not in kept]:
        removed = Difference(kind="deployment", name=key[1], tenant=key[0], action="remove")
        yield Step(removed, partial(take, commands.remove, key, state.deployments[key]))


def _check_distinct(keys: Sequence[Hashable]) -> None:
    first: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if first.setdefault(key, index) != index:
            raise InvalidInput("is given twice; keep one", (index, "name"))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[str, ...]:
    before, after = dict(_leaves(old, ())), dict(_leaves(new, ()))
    lines = []
    for path in (path for path in before | after if before.get(path) != after.get(path)):
        was, now = (repr(side[path]) if path in side else "none" for side in (before, after))
        hidden = (
            "changed"
            if path in before and path in after
            else "added"
            if path in after
            else "removed"
        )
        is_secret = path[-2:-1] == ("env",)
        lines.append(f"{'.'.join(path)}: {hidden if is_secret else f'{was} -> {now}'}")
    return tuple(lines)


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if path[-1:] == ("members",) and isinstance(value, list):
        value = {member["name"]: member | {"rank": rank} for rank, member in enumerate(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value
