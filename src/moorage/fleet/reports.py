"""What agents, gateways, Slurm and Kubernetes last reported. None of it is stored.

Times are by the monotonic clock. After a restart each source counts as silent until it reports again.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.model.drains import Blocker
from moorage.model.frozen import EMPTY
from moorage.model.node import DeviceShares
from moorage.model.services import Traffic


@dataclass
class AgentReports:
    last_heartbeat: OrderedDict[str, float] = field(default_factory=OrderedDict)  # oldest first
    # By node, the change that its agent had acted on when it last listed what runs there.
    listed_as_of: dict[str, int] = field(default_factory=dict)
    # The pools in mass silence: a tenant's name, or None for the shared nodes.
    braked: set[str | None] = field(default_factory=set)
    # By node: each GPU's use that nobody booked at the last reading, and what was charged for it.
    foreign_gpu_use: dict[str, tuple[dict[int, int], DeviceShares | None]] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class GatewayReport:
    """A gateway's last report, and the `workers` that it had then or was given in answer.

    A report that was made before the change `told_change` may lack a worker that it has now.
    `queued` counts its waiting requests by model, with "" for any. An older gateway does not say.
    """

    at: float
    traffic: tuple[Traffic, ...]
    queued: Mapping[str, int] | None = None
    workers: frozenset[str] = frozenset()
    told_change: int = 0


@dataclass(frozen=True)
class ExternalDrainReport:
    """What was left on another system's node `name`, when it was asked `at` that time and `change`."""

    name: str
    at: float
    change: int
    blockers: tuple[Blocker, ...]


@dataclass(frozen=True)
class ExternalNodeReport:
    """What another system's node `name` held when it was asked `at` that time, or else a `problem`."""

    name: str
    at: float = 0
    in_service: bool | None = None
    used: Mapping[str, int] = EMPTY
    jobs: tuple[Blocker, ...] = ()
    fault: str | None = None
    problem: str | None = None


@dataclass
class ExternalReports:
    """By system, then by our name for the node."""

    drains: dict[str, dict[str, ExternalDrainReport]] = field(default_factory=dict)
    nodes: dict[str, dict[str, ExternalNodeReport]] = field(default_factory=dict)
    link_changes: int = 0  # counts the times that a linked node was described
