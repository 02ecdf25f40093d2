"""The commands that put a workload on a node."""

import re

from msgspec import structs

from moorage.fleet import admission
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import usage_of
from moorage.fleet.transaction import Transaction, best_placement, book
from moorage.model import fields, limits, worker_metadata
from moorage.model.deployments import REPLICA
from moorage.model.errors import Conflict, InvalidInput, Refusal, Unplaceable
from moorage.model.fields import quote
from moorage.model.records import Placement
from moorage.model.workload import Workload, key_of, spec_of
from moorage.placement.filters.claims import AttachLimit
from moorage.placement.filters.nodes import NodeQuota
from moorage.placement.filters.trace import could_pass


def place(state: FleetState, workload: Workload) -> Placement:
    life = (spec := spec_of(workload)).life
    if placement := repeat_of(state, workload):
        if placement.state == "queued" and not life.wait:
            why = refusal(state, placement.request)  # this caller counts on getting a node
            raise Unplaceable(structs.replace(why, message=f"{why.message}; it stays queued"))
        return placement
    check_size(state, 1)
    if life.service is not None or state.sharing.declared_tenants_only or REPLICA in spec.labels:
        check_new(state, workload)
    if placement := best_placement(state, workload):
        return book(state, placement, "placed")
    if not life.wait:
        raise Unplaceable(refusal(state, workload))
    check_queue_length(state, workload.tenant, 1)
    return enqueue(state, workload, state.timing.clock(), "queued")


def place_or_enqueue(state: FleetState, workload: Workload, since: float) -> Placement:
    """For a workload that was asked for at the time `since`, before this fleet knew of it."""
    check_size(state, 1)
    if placement := best_placement(state, workload):
        return book(state, placement, "placed")
    return enqueue(state, workload, since, "queued")


def still_fits(state: FleetState, old: Placement, workload: Workload) -> bool:
    """Whether `workload` could take over that room. No quota or reservation has a say in it.

    Nor has an attach limit: the volumes are bound by now, and can go nowhere else.
    """
    engine, row = state.engine, state.engine.account_of(old).row
    with Transaction(state) as what_if:
        what_if.remove(old)
        filters = structs.replace(engine.filters(spec_of(workload)), timed=())
        judged = (f for f in filters if not isinstance(f, NodeQuota | AttachLimit))
        return all(f.mask(engine)[row] for f in judged)


def check_new(state: FleetState, workload: Workload) -> None:
    """These checks are not in `Workload`, so that a stored one always loads."""
    if spec_of(workload).life.service is not None:
        worker_metadata.check(workload.metadata)
    if REPLICA in workload.labels:
        raise InvalidInput("is set only by a deployment; remove it", ("labels", REPLICA))
    tenant = workload.tenant
    if state.sharing.declared_tenants_only and tenant and tenant not in state.engine.tenants:
        cause = f"there is no tenant {quote(tenant)}{fields.guess(tenant, state.engine.tenants)}"
        raise InvalidInput(f"{cause}; an administrator must add it first", ("tenant",))


def check_queue_length(state: FleetState, tenant: str | None, more: int) -> None:
    if state.queued_by_tenant[tenant] + more > limits.QUEUED:
        raise InvalidInput(f"a tenant is limited to {limits.QUEUED:,} queued workloads", ("wait",))


def enqueue(
    state: FleetState, workload: Workload, since: float, cause: str, gang: str | None = None
) -> Placement:
    id, name, tenant = state.next_change(), workload.name, workload.tenant
    queued = Placement(id, name, tenant, workload, None, (), 0, "queued", since=since, gang=gang)
    return state.record(queued, cause)


def refusal(state: FleetState, workload: Workload, *, check_quota: bool = True) -> Refusal:
    """Why `best_placement` gave nothing."""
    engine, spec = state.engine, spec_of(workload)
    if check_quota and (spec.tenant is not None or state.guarantees.is_counting):
        unchecked = best_placement(state, workload, check_quota=False) if spec.gpu_memory else None
        over = admission.refusal(state, workload.name, spec, usage_of(spec, unchecked))
        # "Never" comes before "not now".
        if over and (not over.retryable or could_pass(engine, engine.filters(spec)).any()):
            return over
    return engine.trace(spec).refusal(workload.name)


def stem_of(name: str) -> str:
    return re.sub(r"~\d+$", "", name)[: limits.NAME - 20]


def renamed(state: FleetState, workload: Workload) -> Workload:
    """As `NAME~NUMBER`, for one that takes over from a workload that still has the name."""
    stem, number = stem_of(workload.name), state.next_change()
    while (workload.tenant, f"{stem}~{number}") in state.placements:
        number += 1
    return workload.named(f"{stem}~{number}")


def repeat_of(state: FleetState, workload: Workload) -> Placement | None:
    """The placement that this very request already has. Whether it would wait makes no difference."""
    first = state.placements.get(key_of(workload))
    if first is None:
        return None
    if first.state == "stopping":
        raise Conflict(f"{quote(workload.name)} is still stopping; wait, or use another name")
    if first.request != workload:
        old, new = first.request.to_dict(), workload.to_dict()
        if differing := [k for k in old | new if k != "wait" and old.get(k) != new.get(k)]:
            raise Conflict(
                f"{name_in_use(first)}, with another request (in {', '.join(differing)}); "
                "release it first, or use another name"
            )
    return first


def name_in_use(first: Placement) -> str:
    return f"{quote(first.workload)} is already {'placed' if first.node else 'queued'}"


def check_size(state: FleetState, more: int) -> None:
    if len(state.placements) + more > limits.WORKLOADS:
        raise InvalidInput(f"a fleet is limited to {limits.WORKLOADS:,} workloads")
