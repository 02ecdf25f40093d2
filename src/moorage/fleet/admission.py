"""Whether a tenant may take more: its quota, and the guarantees of the others."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from moorage.fleet.state import FleetState
from moorage.model.errors import Refusal
from moorage.model.frozen import EMPTY
from moorage.model.quantities import describe
from moorage.model.tenant import QUOTA_EXCEEDED
from moorage.model.workload import WorkloadSpec
from moorage.placement.filters.nodes import tenancy_of

GUARANTEE_CODE = "guarantees_at_risk"

Limit = Literal["quota", "guarantee", "reservation"]


def limit_reached(state: FleetState, spec: WorkloadSpec, needs: Mapping[str, int]) -> Limit | None:
    """`needs` is of one workload of this spec, or of the gang that it is in."""
    if not state.quotas.allows(spec.tenant, needs):
        return "quota"
    return "guarantee" if _short_of(state, spec, needs, []) else None


def limit_reached_later(
    state: FleetState, spec: WorkloadSpec, needs: Mapping[str, int]
) -> Limit | None:
    """As `limit_reached`, but it must leave enough for an aged waiter and the reservations it outlasts."""
    limit, engine = limit_reached(state, spec, needs), state.engine
    if not limit and _passes_aged(state, spec, needs):
        return "reservation"
    if limit or not engine.reservations:
        return limit
    outlasted = [
        (reservation.distinct_specs[0], reservation.total)
        for reservation in engine.reserved(spec).outlasted()
        if reservation.start is not None or reservation.victims
    ]
    for owner in filter(state.quotas.limits, state.tree.chain(spec.tenant)):
        held = state.quotas.held[owner]
        kept = [total for holder, total in outlasted if owner in state.tree.chain(holder.tenant)]
        for resource, most in state.quotas.limits(owner).items():
            others_need = sum(amounts.get(resource, 0) for amounts in (held, *kept))
            if resource in needs and others_need + needs[resource] > most:
                return "reservation"
    others = [(holder.tenant, total) for holder, total in outlasted if _is_bound(state, holder)]
    is_borrowing = others and not state.guarantees.claims(spec.tenant, needs)
    return "reservation" if is_borrowing and _short_of(state, spec, needs, others) else None


def refusal(
    state: FleetState, name: str, spec: WorkloadSpec, needs: Mapping[str, int]
) -> Refusal | None:
    limit = limit_reached_later(state, spec, needs)
    if limit is None or limit == "quota":
        return state.quotas.refusal(name, spec.tenant, needs)
    code, message = (
        QUOTA_EXCEEDED,
        "what its tenant may still take is set aside for the head of the queue",
    )
    if _passes_aged(state, spec, needs):
        message = "what its tenant may still take is set aside for an older workload of its own"
    if resource := _short_of(state, spec, needs, []):
        code, amount = GUARANTEE_CODE, describe(resource, needs[resource], math.ceil)
        message = (
            f"needs {amount} {resource} that is guaranteed to other tenants; "
            "to borrow it, make the workload preemptible"
        ) + shrunk_guarantee(state, spec.tenant, [resource])
    return Refusal(
        workload=name, code=code, message=message, checked=0, reasons=EMPTY, retryable=True
    )


def _passes_aged(state: FleetState, spec: WorkloadSpec, needs: Mapping[str, int]) -> bool:
    aged = state.aged.get(spec.tenant)
    if aged is None or state.tried_id <= aged.id or spec.life.priority > aged.spec.life.priority:
        return False
    both = {resource: amount + aged.total.get(resource, 0) for resource, amount in needs.items()}
    if not state.quotas.allows(spec.tenant, both):
        return True
    return _is_bound(state, aged.spec) and _short_of(state, spec, both, []) is not None


def _is_bound(state: FleetState, spec: WorkloadSpec) -> bool:
    """Whether the guarantees of others limit it."""
    if spec.life.preemptible or not state.guarantees.is_counting:
        return False
    return tenancy_of(spec, state.engine.tenants).mode != "dedicated"


def shrunk_guarantee(state: FleetState, tenant: str | None, resources: Iterable[str]) -> str:
    """A sentence to add, if the tenant has less of one of these than was declared."""
    own, declared = state.guarantees.of(tenant), state.guarantees.declared().get(tenant, EMPTY)
    for resource in resources:
        if own.get(resource) != declared.get(resource):
            shrunk = f"{describe(resource, own[resource])} {resource}"
            return f". Its own guarantee has shrunk to {shrunk}, since the fleet has too little"
    return ""


def _short_of(
    state: FleetState,
    spec: WorkloadSpec,
    needs: Mapping[str, int],
    others: list[tuple[str | None, Mapping[str, int]]],
) -> str | None:
    if not _is_bound(state, spec) or needs.keys().isdisjoint(state.guarantees.resources):
        return None
    return state.guarantees.short_of([(spec.tenant, needs), *others])
