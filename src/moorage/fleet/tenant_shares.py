"""What each tenant uses, is guaranteed, borrows and has queued."""

from collections import Counter

from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import usage_of
from moorage.fleet.tenants.tree import Name
from moorage.model.records import spec_in
from moorage.model.sharing import TenantShare


def shares(state: FleetState, only: str | None) -> list[TenantShare]:
    """Of every tenant that has settings or workloads, or of one."""
    queued = Counter[Name]()
    for name, count in state.queued_by_tenant.items():
        queued.update(dict.fromkeys(state.tree.chain(name), count))
    names: dict[Name, object] = {only: None}
    if only is None:
        names = {**dict.fromkeys(state.tree.tenants), **state.quotas.held.by_tenant, **queued}
        names |= dict.fromkeys({None} & state.guarantees.use.by_tenant.keys())
    return [_share(state, name, queued[name]) for name in names]


def _share(state: FleetState, name: Name, queued: int) -> TenantShare:
    guarantees, tenant = state.guarantees, state.tree.tenants.get(name or "")
    guarantee, use, used = (
        guarantees.of(name),
        guarantees.use[name],
        Counter(state.quotas.held[name]),
    )
    for placement in state.placements.values() if name is None else ():  # quotas do not count those
        if placement.tenant is None and placement.node is not None:
            used.update(usage_of(spec_in(placement), placement))
    bounds = guarantees.bounds(name) or dict.fromkeys(guarantees.resources, 0)
    borrowed = Counter({resource: use.get(resource, 0) - n for resource, n in bounds.items()})
    return TenantShare(
        name=name,
        parent=tenant.parent if tenant else None,
        used=dict(+used),
        guaranteed=dict(guarantee),
        is_shrunk=guarantee != guarantees.declared().get(name, {}),
        borrowed=dict(+borrowed),
        quota=dict(state.quotas.limits(name)),
        queued=queued,
    )
