"""What a fleet answers with: frozen pictures of its state at one moment."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from moorage.model.drains import GpuHold, Hold
from moorage.model.errors import Refusal
from moorage.model.frozen import EMPTY
from moorage.model.node import Agent, DeviceShares, GpuUse, Node, Status
from moorage.model.programs import Exit
from moorage.model.workload import Workload, WorkloadSpec

State = Literal["queued", "reserved", "running", "paused", "stopping", "lost", "ended"]
Until = Literal["placed", "running", "ended"]


class Rank(Struct, frozen=True, gc=False):
    """A member's place in its gang of `size`. Member 0 is at `address`, where `port` is booked for it."""

    index: int
    size: int
    address: str | None
    port: int | None


class Placement(Struct, frozen=True, gc=False):
    """A workload's room on a node, or while it is `queued` its place in the queue.

    `gpus` are device indexes, and `gpu_share` is the thousandths that it holds of each. No `id` is
    used twice; one that `peek` returns has booked nothing, and has the id 0. Times are seconds since
    the epoch, by the fleet's clock. `==` leaves out `booked_at`.
    """

    id: int
    workload: str
    tenant: str | None
    request: Workload
    node: str | None
    gpus: tuple[int, ...]
    gpu_share: int
    state: State
    # Why it is stopping or ended. A paused one has `asked` until its agent has paused it, and
    # `resuming` until its agent has resumed it.
    cause: str | None = None
    since: float | None = None  # when it was queued, or when it ended
    expires_at: float | None = None  # of its `ttl`
    deadline: float | None = None  # of its `time_limit`
    was: State | None = None  # before it was lost; or `reserved`, for one stopped before it ran
    booked_change: int = 0  # the change that last put it on its node, or said that it runs there
    replaces: str | None = None
    replaced_by: str | None = None
    fault: str | None = None  # why its agent could not start, stop, pause or resume it
    stop_cause: str | None = None  # of one that has ended, the `cause` that it was stopping for
    gang: str | None = None
    booked_at: float | None = None  # when it got its node
    queued_at: float | None = None  # of one that has left the queue, when it was first queued
    stop_by: float | None = None  # the end of its grace
    preempted_by: str | None = None  # `TENANT/NAME`, or the name of one with no tenant
    port: int | None = None
    address: str | None = None  # its node's, if it has a port
    rank: Rank | None = None  # in a gang that agents run
    ready_by: float | None = None  # it fails then, unless it has passed its `ready` check
    # A worker that is stopping, and that gateways may still have requests open on. Do not stop it yet.
    finishing: bool = False
    drain_at: float | None = None  # when a drain will ask it to stop
    exit: Exit | None = None

    # Two fleets that are given the same calls answer with equal placements, whatever their clocks say.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and _compared(self) == _compared(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_compared(self))


_compared = attrgetter(*(name for name in Placement.__struct_fields__ if name != "booked_at"))


# `spec_of(placement.request)`, with no Python call: each booking needs it several times.
spec_in: Callable[[Placement], WorkloadSpec] = attrgetter("request._spec")


def is_waiting_until(placement: Placement, until: Until) -> bool:
    """Whether it has yet to come that far, and still can."""
    if until == "running":
        return placement.state in ("queued", "reserved") or is_resuming(placement)
    return placement.state == "queued" if until == "placed" else placement.state != "ended"


def is_pausing(placement: Placement) -> bool:
    """Asked to pause, and still running for all that its agent has said."""
    return placement.state == "paused" and placement.cause == "asked"


def is_resuming(placement: Placement) -> bool:
    """Asked to resume, and still paused for all that its agent has said."""
    return placement.state == "paused" and placement.cause == "resuming"


def is_asleep(placement: Placement) -> bool:
    """Paused for certain, and not about to resume. Only then is it charged less."""
    return placement.state == "paused" and placement.cause is None


class NodeState(Struct, frozen=True, kw_only=True):
    """A node with its accounts. For each resource, free = allocatable - charged.

    `charged` includes `untracked`, and all of each device that has one of the `gpu_holds`. `devices` has
    the thousandths that are free of each GPU. `orphans`
    run there, and are not known to Moorage. `used_gpus` has the index and the thousandths of each device
    that `untracked` is known to use. `external_use` is the last `used` that was reported of a node that is
    linked to Slurm or Kubernetes. It is that system's load, so it is not charged.
    """

    name: str
    node: Node
    status: Status
    heartbeat: bool | None
    agent: Agent
    missed_beats: int
    cached: tuple[str, ...]
    holds: tuple[Hold, ...]
    orphans: tuple[str, ...]
    fenced_by: str | None
    allocatable: Mapping[str, int]
    charged: Mapping[str, int]
    untracked: Mapping[str, int]
    free: Mapping[str, int]
    devices: tuple[int, ...]
    workloads: int
    overbooked: bool
    used_gpus: DeviceShares = ()
    external_use: Mapping[str, int] = EMPTY
    planned_holds: tuple[Hold, ...] = ()
    gpu_holds: tuple[GpuHold, ...] = ()
    gpu_use: tuple[GpuUse, ...] = ()  # as its agent last read it
    port_clashes: tuple[int, ...] = ()  # its ports that are booked twice at its address


class Assignments(Struct, frozen=True):
    """What belongs on a node as of change `last_change`, and how often it should send heartbeats.

    `placements` is filled only for a node whose agent runs them.
    """

    last_change: int
    interval: float
    placements: tuple[Placement, ...]


class Demand(Struct, frozen=True, kw_only=True):
    """`count` queued workloads like `example`, the first of which has waited `since` then."""

    example: Workload
    count: int
    since: float
    refusal: Refusal


class Summary(Struct, frozen=True, kw_only=True):
    """Counts by state, and totals. `braked` has the pools where mass silence keeps any node from
    being declared down: a tenant's name, or None for the shared nodes. `planned_drains` counts the
    nodes with a hold that has yet to begin."""

    nodes: Mapping[str, int]
    drains: Mapping[str, int]
    workloads: Mapping[str, int]
    allocatable: Mapping[str, int]
    charged: Mapping[str, int]
    braked: tuple[str | None, ...]
    set_aside: tuple[str, ...]
    planned_drains: int = 0


class Explanation(Struct, frozen=True, kw_only=True):
    """What `place` would do, and why. It has either a `placement` or a `refusal`.

    `reasons` counts the `checked` nodes that fail, each under its first filter, in the filters'
    order. `verdicts` gives that filter, or "fits", for each node that the tenant may know of.
    """

    placement: Placement | None
    refusal: Refusal | None
    checked: int
    reasons: Mapping[str, int]
    verdicts: Mapping[str, str]


class Ranked(Struct, frozen=True):
    """A ready node's score for a request, and whether the request passes every filter there."""

    node: str
    score: float
    fits: bool


def handle(placement: Placement) -> str:
    """The name by which an agent knows a placement: safe in any command, and never used twice."""
    return f"moorage-{placement.id}"


def ports_of(placement: Placement) -> Iterator[int]:
    if placement.port is not None:
        yield placement.port
    if (rank := placement.rank) and rank.index == 0 and rank.port is not None:
        yield rank.port
