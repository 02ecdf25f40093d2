"""The parts of a fleet file beside nodes and requests: tenants, holds, gangs, and why work is stopping."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from moorage.fleet.fleet import Fleet, cycle_of, state_of
from moorage.fleet.state import FleetState, key_from
from moorage.fleet.tenants import settings as tenant_settings
from moorage.fleet.workloads import lifecycle
from moorage.formats import wire
from moorage.formats.entries import Entry
from moorage.formats.text.document import Document
from moorage.model import drains, fields, life, limits
from moorage.model import tenant as tenants
from moorage.model.drains import Hold
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.gangs import Gang, GangRecord
from moorage.model.quantities import DEVICE
from moorage.model.records import Placement
from moorage.model.tenant import Tenant
from moorage.model.workload import Key, Workload, key_of
from moorage.placement.node_account import NodeAccount

_HOLD = (*Hold.__struct_fields__, "gpus")
_GANG = ("name", "tenant", "within", "near", "wait", "stop_together")
STOP_FIELDS = ("cause", "preempted_by", "stop_by")
_STOP_CAUSES = (
    "asked", "released", "failed", "expired", "time_limit", "deadline", "replaced", "cancelled",
    "preempted", "gang", "lost", "updated", "scaled_down", "removed",
)  # fmt: skip


def add_tenants(fleet: Fleet, document: Document) -> None:
    """A child may come before its parent, so each is checked as if it were the last to be put."""
    state, by_name = state_of(fleet), dict[str, Tenant]()

    def read(item: object) -> Tenant:
        tenant = wire.tenant_from(item)
        if by_name.setdefault(tenant.name, tenant) is not tenant:
            raise InvalidInput(f"{quote(tenant.name)} is given twice; keep one", ("name",))
        return tenant

    with document.blame("tenants"):
        listed = fields.items(document.data.get("tenants"), read, limits.WORKLOADS)
    resources = state.engine.columns.free
    parents = []
    for index, tenant in enumerate(listed):
        for parent in tenant_settings.new_parents(by_name, tenant):
            warning = tenant_settings.new_parent_warning(parent.name, by_name)
            document.warn(warning, "tenants", index, "parent")
            parents.append(by_name.setdefault(parent.name, parent))
    for index, tenant in enumerate(listed):
        del by_name[tenant.name]
        with document.blame("tenants", index):
            tenant_settings.check(by_name, tenant, {*resources, *tenant.quota})
        by_name[tenant.name] = tenant
    for parent in parents:
        state.record(parent, "updated")
    for index, tenant in enumerate(listed):
        try:
            tenants.check_quota(tenant.quota, resources)
        except InvalidInput as slip:  # only a warning, so that a fleet that was saved still opens
            document.warn(slip.cause, "tenants", index, "quota", *slip.path)
        state.record(tenant, "updated")


def add_holds(fleet: Fleet, node: str, given: object) -> None:
    now, seen = state_of(fleet).timing.clock(), set[tuple[str, object]]()

    def add(item: object) -> None:
        hold = fields.record(item, _HOLD)
        status = fleet.drain(node, **hold)
        owner = fields.name(hold.get("owner", "admin"))
        if status.gpus:
            keys: set[tuple[str, object]] = {(owner, gpu) for gpu in status.gpus}
        elif "at" not in hold:
            keys = {(owner, "now")}
        else:  # one whose time has come replaces its owner's hold, as it would have done since
            keys = {(owner, "planned")} if drains.deadline(hold["at"], now) > now else set()
        if keys & seen:
            raise InvalidInput("has the owner of an earlier hold; give each its own")
        seen.update(keys)

    fields.items(given, add, limits.DEVICES + 2 * limits.ITEMS)


def holds_the_node(given: object) -> bool:
    """Whether a node's `holds` have one that is neither planned nor only on GPUs."""
    holds = fields.items(given or None, lambda hold: hold, limits.AMOUNT)
    return any(not (isinstance(h, Mapping) and (h.get("gpus") or h.get("at"))) for h in holds)


def hold_fields(account: NodeAccount) -> list[dict[str, Any]]:
    """A hold on a device that the node no longer has is left out, since no drain could name it."""
    count = (account.machine.links or account.machine).capacity.get("gpu", 0) // DEVICE
    holds = [structs.asdict(hold) for hold in (*account.holds, *account.planned)] + [
        {"gpus": [hold.gpu], "owner": hold.owner, "reason": hold.reason, "deadline": hold.deadline}
        for hold in account.gpu_holds
        if hold.gpu < count
    ]
    return [{key: value for key, value in hold.items() if value is not None} for hold in holds]


def add_stop(fleet: Fleet, adopted: Placement, extras: Mapping[str, Any]) -> None:
    """Why a workload is stopping decides how it ends, and whether it is queued again."""
    if not (given := [key for key in STOP_FIELDS if key in extras]):
        return
    if adopted.state != "stopping":
        raise InvalidInput("goes only with state: stopping; add that, or remove it", (given[0],))
    cause = field("cause", _stop_cause, extras.get("cause", "asked"))
    if "preempted_by" in given and cause != "preempted":
        raise InvalidInput("goes only with cause: preempted", ("preempted_by",))
    by = optional("preempted_by", fields.text, extras.get("preempted_by"))
    stop_by = optional("stop_by", life.moment, extras.get("stop_by"))
    with cycle_of(fleet) as state:
        if stop_by is None and cause == "preempted":
            stop_by = state.timing.clock()
        lifecycle.change(state, adopted, "adopted", cause=cause, preempted_by=by, stop_by=stop_by)


def _stop_cause(given: object) -> str:
    return fields.choice(given, _STOP_CAUSES, "cause")


def stop_fields(placement: Placement) -> dict[str, Any]:
    if placement.state != "stopping" or placement.cause == "asked":
        return {}
    by = placement.preempted_by if placement.cause == "preempted" else None
    return {"cause": placement.cause, "preempted_by": by, "stop_by": placement.stop_by}


def add_gangs(fleet: Fleet, document: Document, workloads: Sequence[Entry[Workload]]) -> None:
    """Make gangs of workloads that have been adopted already."""
    declared: dict[Key, tuple[int, dict[str, Any]]] = {}

    def read(item: object) -> None:
        given = fields.record(item, (*_GANG, "cause", "requeue"), ["name"])
        key = key_from(field("name", fields.name, given["name"]), given.pop("tenant", None))
        if key in declared:
            raise InvalidInput(f"{quote(key[1])} is given twice; keep one", ("name",))
        declared[key] = len(declared), {k: value for k, value in given.items() if value != ""}

    with document.blame("gangs"):
        fields.items(document.data.get("gangs"), read, limits.WORKLOADS)
    with cycle_of(fleet) as state:
        members: dict[Key, list[Placement]] = {key: [] for key in declared}
        for entry in (entry for entry in workloads if "gang" in entry.extras):
            with document.blame("workloads", entry.index, "gang"):
                key = entry.value.tenant, fields.name(entry.extras["gang"])
                if key not in declared:
                    raise InvalidInput(f"its tenant has no gang {quote(key[1])}; add it to gangs")
                members[key] += (state.placements[key_of(copy)] for copy in entry.copies())
        for key, (index, given) in declared.items():
            with document.blame("gangs", index):
                _add_gang(state, members[key], given)


def _add_gang(state: FleetState, members: Sequence[Placement], given: dict[str, Any]) -> None:
    if not members:
        raise InvalidInput("has no members; give its workloads the field gang, or remove it")
    cause = optional("cause", _stop_cause, given.pop("cause", None))
    requeue = field("requeue", fields.flag, given.pop("requeue", False))
    if requeue and cause is None:
        raise InvalidInput("is for a gang that is stopping; add its cause", ("requeue",))
    gang = Gang(members=[member.request for member in members], **given)
    record = GangRecord(gang=gang, state="placed", since=state.timing.clock())
    if cause or all(member.state == "stopping" for member in members):
        record = structs.replace(
            record, state="stopping", cause=cause or "released", requeue=requeue
        )
    state.record(record, "adopted")
    for member in members:
        joined = lifecycle.change(state, member, "adopted", gang=gang.name)
        if cause:
            lifecycle.ask_to_stop(state, joined, "gang")


def gang_fields(state: FleetState) -> list[dict[str, Any]]:
    """Of the gangs that have a member on a node.

    Members that have ended are not saved, so only a gang that is still whole keeps its `requeue`.
    """
    on_nodes = Counter((p.tenant, p.gang) for p in state.placements.values() if p.gang and p.node)
    usual: dict[str, Any] = {"near": [], "wait": False, "stop_together": True, "requeue": False}
    written = []
    for key, record in state.gangs.items():
        if key in on_nodes:
            gang = record.gang
            own = {name: getattr(gang, name) for name in _GANG} | {"near": list(gang.near)}
            if record.state == "stopping":
                is_whole = on_nodes[key] == len(gang.members)
                own |= {"cause": record.cause, "requeue": record.requeue and is_whole}
            written.append({name: value for name, value in own.items() if value != usual.get(name)})
    return written
