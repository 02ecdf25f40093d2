"""What a fleet answers with: frozen pictures of its state at one moment."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from moorage.model.errors import Refusal
from moorage.model.node import Node, Status
from moorage.model.workload import Workload

State = Literal["reserved", "running", "paused", "stopping", "lost", "ended"]


class Placement(Struct, frozen=True, gc=False):
    """A workload's room on a node.

    `gpus` are device indexes, and `gpu_share` is the thousandths that it holds of each. No `id` is
    used twice; one that `peek` returns has booked nothing, and has the id 0.
    """

    id: int
    request: Workload
    node: str
    gpus: tuple[int, ...]
    gpu_share: int
    state: State

    @property
    def workload(self) -> str:
        return self.request.name

    @property
    def tenant(self) -> str | None:
        return self.request.tenant


class Hold(Struct, frozen=True):
    """One owner's drain on a node."""

    owner: str
    reason: str


class NodeState(Struct, frozen=True, kw_only=True):
    """A node with its books. For each resource, free = allocatable - charged.

    `charged` includes `untracked`. `devices` has the thousandths that are free of each GPU.
    """

    node: Node
    status: Status
    missed_beats: int
    cached: tuple[str, ...]
    holds: tuple[Hold, ...]
    allocatable: Mapping[str, int]
    charged: Mapping[str, int]
    untracked: Mapping[str, int]
    free: Mapping[str, int]
    devices: tuple[int, ...]
    workloads: int
    overbooked: bool

    @property
    def name(self) -> str:
        return self.node.name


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
