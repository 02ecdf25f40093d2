"""The kinds of value that a fleet stores. Change records, the store and `FleetState.apply` read this.

A value of a new kind needs only its entry here. It is then kept in `FleetState.table(ITS_TYPE)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moorage.model.deployments import DeploymentRecord
from moorage.model.drains import Rollout
from moorage.model.gangs import GangRecord
from moorage.model.records import NodeState, Placement
from moorage.model.services import Gateway
from moorage.model.sharing import Promise, RecentUse
from moorage.model.tenant import Tenant
from moorage.model.workload import Key

Value = (
    Placement
    | NodeState
    | Tenant
    | Rollout
    | Gateway
    | GangRecord
    | Promise
    | RecentUse
    | DeploymentRecord
)

V = TypeVar("V")


@dataclass(frozen=True)
class Kind(Generic[V]):
    name: str  # in events and in the store
    type: type[V]
    key: Callable[[V], Key | str]  # a later value with the same key replaces it
    tenant: Callable[[V], str | None]  # who may see its changes, beside the administrators
    is_gone: Callable[[V, str], bool]  # given the cause of its change too


# In the order of loading: a value may refer to those of the kinds before it.
KINDS: tuple[Kind[Any], ...] = (
    Kind(
        "tenant",
        Tenant,
        key=lambda tenant: tenant.name,
        tenant=lambda tenant: tenant.name,
        is_gone=lambda _, cause: cause == "removed",
    ),
    Kind(
        "node",
        NodeState,
        key=lambda node: node.name,
        tenant=lambda node: node.node.tenant,
        is_gone=lambda _, cause: cause == "removed",
    ),
    Kind(
        "workload",
        Placement,
        key=lambda placement: (placement.tenant, placement.workload),
        tenant=lambda placement: placement.tenant,
        is_gone=lambda placement, _: placement.state == "ended",
    ),
    Kind(
        "gang",
        GangRecord,
        key=lambda record: (record.gang.tenant, record.gang.name),
        tenant=lambda record: record.gang.tenant,
        is_gone=lambda record, _: record.state == "ended",
    ),
    Kind(
        "deployment",
        DeploymentRecord,
        key=lambda record: (record.deployment.tenant, record.deployment.name),
        tenant=lambda record: record.deployment.tenant,
        is_gone=lambda _, cause: cause == "removed",
    ),
    Kind(
        "promise",
        Promise,
        key=lambda promise: str(promise.waiter),
        tenant=lambda _: None,
        is_gone=lambda promise, _: not promise.nodes,
    ),
    Kind(
        "recent_use",
        RecentUse,
        key=lambda use: (use.tenant, ""),
        tenant=lambda use: use.tenant,
        is_gone=lambda use, _: not use.share,
    ),
    Kind(
        "rollout",
        Rollout,
        key=lambda rollout: rollout.owner,
        tenant=lambda _: None,
        is_gone=lambda rollout, _: rollout.finished,
    ),
    Kind(
        "gateway",
        Gateway,
        key=lambda gateway: (gateway.tenant, gateway.name),
        tenant=lambda gateway: gateway.tenant,
        is_gone=lambda _, cause: cause in ("signed_off", "fenced"),
    ),
)
BY_NAME = {kind.name: kind for kind in KINDS}
BY_TYPE = {kind.type: kind for kind in KINDS}
