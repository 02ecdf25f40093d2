"""The filters, in their order. Placing, explaining, ranking, counting and planning all run these.

A node is reported under the first filter that it fails, so lasting causes, such as labels, come before
temporary ones, such as room. Tenancy is first, so that no later sentence tells of another tenant's node.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from msgspec import Struct

from moorage.model.selectors import EVERYTHING
from moorage.model.tenant import Tenant, priority_of
from moorage.model.workload import WorkloadSpec
from moorage.placement.filters.affinity import (
    Affinity,
    AffinityFilter,
    AntiAffinity,
    ExistingAntiAffinity,
    Spread,
)
from moorage.placement.filters.base import Filter, NodeFilter, RoomFilter, View
from moorage.placement.filters.claims import ClaimFilter, claim_filters
from moorage.placement.filters.nodes import (
    SHARED,
    CanRun,
    Health,
    NodeSelector,
    Pin,
    Taints,
    Tenancy,
    tenancy_of,
)
from moorage.placement.filters.reserved import Maintenance, Reservation, Reserved, TimedFilter
from moorage.placement.filters.room import Cap, Resource

# `max_starting` is last, so that a node which fails it is known to have room.
CAPS = ("max_workloads", "max_starting")


class Pipeline(Struct, frozen=True, gc=False):
    """The filters for one workload. Equal tuples pass the same nodes, so they are keys of caches."""

    node: tuple[NodeFilter, ...] = ()
    affinity: tuple[AffinityFilter, ...] = ()
    room: tuple[RoomFilter, ...] = ()
    claims: tuple[ClaimFilter, ...] = ()
    timed: tuple[TimedFilter, ...] = ()
    tenancy: Tenancy = SHARED  # the first of `node`, which preferences also read

    def __iter__(self) -> Iterator[Filter]:
        return iter(self.node + self.affinity + self.room + self.claims + self.timed)


class Settings(View, Protocol):
    """What decides which filters a workload has."""

    tenants: Mapping[str, Tenant]
    reservations: list[Reservation]
    quota_filters: Callable[[WorkloadSpec], Iterable[NodeFilter]] | None
    clock: Callable[[], float]


def pipeline(spec: WorkloadSpec, view: Settings) -> Pipeline:
    tenant, tenancy = spec.tenant, tenancy_of(spec, view.tenants)
    node: tuple[NodeFilter, ...] = (tenancy, Health(tenancy))
    if spec.node is not None:
        node += (Pin(spec.node, tenant, tenancy),)
    if spec.selector is not EVERYTHING:
        node += (NodeSelector(spec.selector),)
    spread_over = node  # as in Kubernetes, a tainted node still makes its domain count
    node += (Taints(spec.tolerations),)
    life = spec.life
    if life.command or life.image or view.columns.runners:
        node += (CanRun(life.runner, tenant if life.runner == "process" else None),)
    if view.quota_filters is not None:
        node += tuple(view.quota_filters(spec))

    affinity: tuple[AffinityFilter, ...] = ()
    if view.affinity.required_rules or spec.affinity or spec.anti_affinity or spec.spread:
        labels = spec.labels
        affinity = (
            *(Affinity(tenant, term, term.selector.matches(labels)) for term in spec.affinity),
            *(AntiAffinity(tenant, term) for term in spec.anti_affinity),
            *(ExistingAntiAffinity(tenant, term) for term in view.affinity.terms_against(spec)),
            *(Spread(tenant, s, s.selector.matches(labels), spread_over) for s in spec.spread),
        )

    needs = spec.needs
    room: tuple[RoomFilter, ...] = tuple(map(Resource, needs, needs.values()))
    if caps := view.columns.caps:
        room += tuple(Cap(name) for name in CAPS if name in caps)

    claims: tuple[ClaimFilter, ...] = ()
    if spec.claims or spec.attachments or life.port or life.auto_port:
        claims = tuple(claim_filters(spec, view))

    timed: tuple[TimedFilter, ...] = ()
    if view.columns.drain_planned:
        timed += (Maintenance(view.clock() + spec.life.duration),)
    if view.reservations:
        timed += (reserved_filter(spec, view),)

    return Pipeline(node, affinity, room, claims, timed, tenancy)


def reserved_filter(spec: WorkloadSpec, view: Settings) -> Reserved:
    priority = priority_of(spec.tenant, spec.life.priority, view.tenants)
    binding = [reservation for reservation in view.reservations if priority <= reservation.priority]
    return Reserved(view.clock() + spec.life.duration, spec, binding)
