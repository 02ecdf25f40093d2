"""Moorage: a scheduler for compute fleets. Start with `Fleet`."""

from moorage.fleet.changes import Change, HistoryGone
from moorage.fleet.fleet import Fleet
from moorage.model.errors import (
    Conflict,
    InvalidInput,
    MoorageError,
    NotFound,
    Refusal,
    Unplaceable,
)
from moorage.model.node import Node
from moorage.model.records import Explanation, Hold, NodeState, Placement, Ranked
from moorage.model.tenant import Tenant
from moorage.model.workload import Workload
from moorage.placement.strategies.custom import Candidates

__all__ = [
    "Candidates",
    "Change",
    "Conflict",
    "Explanation",
    "Fleet",
    "HistoryGone",
    "Hold",
    "InvalidInput",
    "MoorageError",
    "Node",
    "NodeState",
    "NotFound",
    "Placement",
    "Ranked",
    "Refusal",
    "Tenant",
    "Unplaceable",
    "Workload",
]
