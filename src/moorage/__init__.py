"""Moorage: a scheduler for compute fleets. Start with `Fleet`."""

from typing import TYPE_CHECKING

from moorage.fleet.changes import Change, HistoryGone
from moorage.model import lazy as _lazy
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
from moorage.model.sharing import TenantShare, Waiting
from moorage.model.tenant import Tenant
from moorage.model.usage import HistoryEntry, Usage, UsageRow
from moorage.model.workload import Workload

if TYPE_CHECKING:
    from moorage.fleet.fleet import Fleet
    from moorage.fleet.usage import UsageMeter
    from moorage.placement.strategies.custom import Candidates
else:  # these need NumPy, which a client, an agent or a gateway does not
    __getattr__ = _lazy.exports(
        __name__,
        Fleet="fleet.fleet",
        UsageMeter="fleet.usage",
        Candidates="placement.strategies.custom",
    )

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
    "Ranked",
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
