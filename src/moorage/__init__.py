"""Moorage: a scheduler for compute fleets. Start with `Fleet`."""

from moorage.fleet.changes import Change, HistoryGone
from moorage.fleet.fleet import Fleet
from moorage.fleet.usage import UsageMeter
from moorage.model.deployments import (
    Deployment,
    DeploymentRecord,
    DeploymentState,
    Difference,
    Replica,
    ReplicaFailure,
)
from moorage.model.drains import UNBOUNDED, Blocker, DrainStatus, GpuHold, Hold, Link, Rollout
from moorage.model.errors import (
    Conflict,
    Denied,
    InvalidInput,
    MoorageError,
    NotFound,
    Refusal,
    Unavailable,
    Unplaceable,
)
from moorage.model.gangs import Gang, GangRecord, GangState
from moorage.model.node import GpuUse, Node
from moorage.model.programs import Exit, Log
from moorage.model.records import (
    Assignments,
    Demand,
    Explanation,
    NodeState,
    Placement,
    Ranked,
    Summary,
)
from moorage.model.services import Endpoint, Gateway, GatewayState, Service, Traffic
from moorage.model.sharing import Promise, RecentUse, TenantShare, Waiting
from moorage.model.tenant import Tenant
from moorage.model.usage import HistoryEntry, Usage, UsageRow
from moorage.model.workload import Workload
from moorage.placement.strategies.custom import Candidates

__all__ = [
    "UNBOUNDED",
    "Assignments",
    "Blocker",
    "Candidates",
    "Change",
    "Conflict",
    "Demand",
    "Denied",
    "Deployment",
    "DeploymentRecord",
    "DeploymentState",
    "Difference",
    "DrainStatus",
    "Endpoint",
    "Exit",
    "Explanation",
    "Fleet",
    "Gang",
    "GangRecord",
    "GangState",
    "Gateway",
    "GatewayState",
    "GpuHold",
    "GpuUse",
    "HistoryEntry",
    "HistoryGone",
    "Hold",
    "InvalidInput",
    "Link",
    "Log",
    "MoorageError",
    "Node",
    "NodeState",
    "NotFound",
    "Placement",
    "Promise",
    "Ranked",
    "RecentUse",
    "Refusal",
    "Replica",
    "ReplicaFailure",
    "Rollout",
    "Service",
    "Summary",
    "Tenant",
    "TenantShare",
    "Traffic",
    "Unavailable",
    "Unplaceable",
    "Usage",
    "UsageMeter",
    "UsageRow",
    "Waiting",
    "Workload",
]
