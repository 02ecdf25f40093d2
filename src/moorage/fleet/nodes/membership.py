"""The commands that add, describe and remove nodes."""

import inspect
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from moorage.fleet.nodes import gpu_use, health
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model import fields, limits
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import quote
from moorage.model.node import Machine, Node, Report, assemble, check_report, parts_of
from moorage.model.quantities import MOST_OVERBOOKED
from moorage.model.records import NodeState, spec_in
from moorage.placement.node_account import NodeAccount

_CHANGEABLE = [name for name in inspect.signature(Node).parameters if name != "name"]


def describe(state: FleetState, node: Node) -> NodeState:
    """A copy from a listing stays one until it is linked to that system, or is `changed` not to be."""
    machine, news = parts_of(node)
    known = state.engine.accounts.get(node.name)
    system = known and known.machine.listing
    if (
        system
        and not machine.listing
        and system not in (machine.links.names if machine.links else ())
    ):
        node = assemble(node.name, structs.replace(machine, listing=system), news)
    return put(state, node)


def put(state: FleetState, node: Node) -> NodeState:
    machine, news = parts_of(node)
    engine = state.engine
    engine.check_resource_limit(machine.capacity)
    account = engine.accounts.get(node.name)
    if account is None:
        if len(engine.accounts) >= limits.NODES:
            raise InvalidInput(f"a fleet is limited to {limits.NODES:,} nodes")
        before, account = None, engine.add_node(node.name, machine)
    else:
        before = account.state()
        if machine != account.machine:
            check_handover(account, machine)
            state.describe_node(account, machine)
            _recharge_gpu_memory(state, account)
            _follow_address(state, account)
    state.external.link_changes += machine.links is not None
    if news.used_gpus is not None:
        gpu_use.forget(state, account)
    if news != Report():
        health.take_report(state, account, news)
    return _record(state, account, before, "joined" if before is None else "updated")


def changed(account: NodeAccount, changes: Mapping[str, Any]) -> Node:
    """The node with new values for some fields. A mapping is merged key by key, and None removes."""
    fields.record(changes, _CHANGEABLE)
    described = assemble(account.name, account.machine, Report()).to_dict()
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(before := described.get(key, {}), Mapping):
            value = {k: item for k, item in {**before, **value}.items() if item is not None}
        described[key] = value
    if described.get("slurm") is described.get("kubernetes") is None and "share" not in changes:
        described.pop("share", None)
    return Node(**described)


def check_handover(account: NodeAccount, machine: Machine) -> None:
    before, after = (set(m.links.names if m.links else ()) for m in (account.machine, machine))
    if account.holds and before - after:
        raise Conflict(
            f"the drain of {quote(account.name)} waits for {min(before - after)}; keep its name"
        )
    if machine.tenant not in (None, account.machine.tenant):
        others = [
            placement
            for placement in account.placements.values()
            if placement.tenant != machine.tenant
        ]
        if others:
            raise Conflict(
                f"{quote(account.name)} cannot be dedicated to {quote(machine.tenant)} while it holds "
                "workloads of others; drain it first"
            )


def _recharge_gpu_memory(state: FleetState, account: NodeAccount) -> None:
    """On devices with less memory than was thought, the same bytes are a larger share."""
    for old in account.oldest_first():
        wanted = spec_in(old).gpu_memory
        if wanted and account.machine.gpu_memory and account.gpu_share(wanted) > old.gpu_share:
            new = structs.replace(old, gpu_share=min(account.gpu_share(wanted), MOST_OVERBOOKED))
            state.record(new, "recharged")


def _follow_address(state: FleetState, account: NodeAccount) -> None:
    for placement in account.oldest_first():
        if placement.port is not None:
            lifecycle.change(state, placement, "readdressed", address=account.machine.address)


def check_empty(account: NodeAccount) -> None:
    if account.placements:
        raise Conflict(f"{quote(account.name)} holds {_names(account)}; release them, or force it")


def remove(state: FleetState, account: NodeAccount, force: bool) -> None:
    if not force:
        check_empty(account)
    for placement in account.oldest_first():
        lifecycle.end(state, placement, "failed")
    state.engine.remove_node(account)
    state.record_node(account, "removed")


def report(state: FleetState, account: NodeAccount, news: Report) -> NodeState:
    check_report(account.machine, news)
    before = account.state()
    health.take_report(state, account, news)
    return _record(state, account, before, "reported")


def _record(
    state: FleetState, account: NodeAccount, before: NodeState | None, cause: str
) -> NodeState:
    after = account.state()
    return after if after == before else state.record_node(account, cause, after)


def _names(account: NodeAccount, most: int = 20) -> str:
    held = list(account.oldest_first())
    more = f" and {len(held) - most:,} more" if len(held) > most else ""
    return ", ".join(placement.workload for placement in held[:most]) + more
