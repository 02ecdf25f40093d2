"""The bodies of the HTTP API that are not a fleet's own values. Server and client share them."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from moorage.model.access import Role, Token
from moorage.model.bulk import Named
from moorage.model.deployments import Difference
from moorage.model.drains import DrainStatus, Eviction, Link
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote
from moorage.model.node import GpuUse, Node, Status
from moorage.model.programs import Exit, Log
from moorage.model.records import NodeState, Placement, State
from moorage.model.services import Traffic
from moorage.model.tenant import Tenancy, Tenant
from moorage.model.workload import Workload

T = TypeVar("T")
Quantities = dict[str, str | int | float]

MAX_BATCH = 1_000  # workloads in one call
HIDDEN = "another tenant's workload"  # what a tenant is shown in place of such a name
# Of a node. Its agent cannot set them, and a new description that leaves them out keeps them.
ADMINISTRATORS_FIELDS = {"tenant", "slurm", "kubernetes", "share", "listing"}


class Body(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    pass


class Workloads(Body):
    workloads: list[Workload]


class NamedWorkloads(Body):
    workloads: list[Named]


class FleetSettings(Struct, forbid_unknown_fields=True):
    """The arguments of `Fleet` that a server takes, as they are written in its file."""

    settings: dict[str, Any]


class NewGang(Body):
    """The fields of `Gang`. Its members are compared only once they have the caller's tenant."""

    members: list[Workload]
    name: str | None = None
    within: str | None = None
    near: tuple[str, ...] = ()
    wait: bool = False
    stop_together: bool = True


class WorkloadOrGang(Body):
    workload: Workload | None = None
    gang: NewGang | None = None


class Priority(Body):
    priority: int


class Extension(Body):
    by: float | str


class Adoption(Body):
    workload: Workload
    state: State = "running"
    gpus: list[int] | None = None
    gpu_share: int | None = None
    booked_port: int | None = None


class Move(Body):
    to: str
    gpus: tuple[int, ...] = ()


class News(Body):
    status: Status | None = None
    missed_beats: int | None = None
    used: Quantities | None = None
    cached: list[str] | None = None
    used_gpus: list[int] | Quantities | None = None


class Heartbeat(Body):
    used: Quantities | None = None
    cached: list[str] | None = None
    workloads: list[str] | None = None
    starting: list[str] | None = None
    paused: list[str] | None = None
    faults: dict[str, str] | None = None
    seen: int = 0
    used_gpus: list[int] | Quantities | None = None
    unready: dict[str, str] | None = None
    exits: dict[str, Exit] | None = None
    gpus: list[GpuUse] | None = None


class GatewayHeartbeat(Body):
    service: str
    traffic: tuple[Traffic, ...] = ()
    seen: int = 0
    instance: str = ""
    queued: dict[str, int] | None = None


class Renewal(Body):
    ttl: float | str | None = None


class Declared(Body):
    """Each item has the fields of a `Node`, a `Tenant` or a `Deployment`. A kind that is left out stays."""

    nodes: list[dict[str, Any]] | None = None
    tenants: list[dict[str, Any]] | None = None
    deployments: list[dict[str, Any]] | None = None
    prune: bool = False
    dry_run: bool = False


class Applied(Struct):
    differences: list[Difference]


class Scale(Body):
    replicas: int | dict[str, float | str]


class LogRequest(Struct):
    id: str
    placement: int
    booked_at: float | None
    after: int | None


class LogAnswer(Struct):
    id: str
    log: Log


class LogAnswers(Body):
    answer: LogAnswer | None = None


class Joining(Body):
    """A node makes its own secret and sends only its SHA-256, so asking twice is safe."""

    node: Node
    credential_sha256: str


class NewHold(Body):
    reason: str = ""
    deadline: float | str | None = None
    evict: Eviction | None = None
    at: float | str | None = None
    gpus: list[int] | None = None


class NewRollout(Body):
    nodes: list[str]
    reason: str = ""
    max_unavailable: int = 1
    max_per: dict[str, int] | None = None
    idle_first: bool = False
    deadline: float | str | None = None
    evict: Eviction | None = None


class TenantSettings(Body):
    """A body with any field from `guarantee` on changes only what it names. Any other replaces all of
    `tenancy`, `locked` and `quota`, and keeps the rest. Null clears a field."""

    tenancy: Tenancy | UnsetType = UNSET
    locked: bool | UnsetType = UNSET
    quota: Quantities | UnsetType | None = UNSET
    guarantee: Quantities | UnsetType | None = UNSET
    weight: float | UnsetType | None = UNSET
    parent: str | UnsetType | None = UNSET
    max_priority: int | UnsetType | None = UNSET
    min_run_time: float | str | UnsetType | None = UNSET
    node_quotas: dict[str, Quantities] | UnsetType | None = UNSET


class NewToken(Body):
    role: Role
    name: str = ""
    tenant: str | None = None
    ttl: float | str | None = None


class NodeInfo(NodeState, frozen=True, kw_only=True):
    """A node as a server shows it: with its agent's credential, its links, and its drain if it is held.

    A held node also has `heard_at`, from which its agent's silence is counted.
    """

    credential: Token | None = None
    drain: DrainStatus | None = None
    links: tuple[Link, ...] = ()
    heard_at: float | None = None


class Items(Struct, Generic[T]):
    """A list that comes whole. Unlike a bare array, it can gain fields."""

    items: list[T]


class Page(Struct, Generic[T]):
    """Pass `next` as `after` for the page that follows. Follow events from the first `last_change`."""

    items: list[T]
    next: str | None
    last_change: int


class Snapshot(Struct):
    """A whole fleet as of one change. `settings` are the arguments of `Fleet` that decide what fits."""

    last_change: int
    settings: dict[str, Any]
    tenants: list[Tenant]
    nodes: list[NodeState]
    workloads: list[Placement]


class Count(Struct):
    """None is without end."""

    count: int | None


class Health(Struct):
    status: Literal["alive", "leading", "standing by"]


class Problem(Struct, omit_defaults=True):
    """An RFC 9457 problem document. A refusal also has the fields from `workload` on."""

    type: str
    title: str
    status: int
    detail: str
    code: str
    path: list[Any] | None = None
    workload: str | None = None
    message: str | None = None
    checked: int | None = None
    reasons: dict[str, int] | None = None
    retryable: bool | None = None
    proven: bool | None = None


class Result(Struct, omit_defaults=True, gc=False):
    """Of one workload in a call on many."""

    placement: Placement | None = None
    problem: Problem | None = None


def addressable(name: str) -> str:
    """A server's names must fit in one segment of a path, or they would lead to another route."""
    if "/" in name or name in (".", ".."):
        raise InvalidInput(f"{quote(name)} cannot be part of a URL; leave out /", ("name",))
    return name
