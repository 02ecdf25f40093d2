"""How a full fleet is shared: the settings of its queue, and what it answers about shares and waits."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from msgspec import Struct

from moorage.model import fields, life, quantities
from moorage.model.fields import field
from moorage.model.frozen import EMPTY
from moorage.model.quantities import Amounts
from moorage.model.tenant import check_quota

QueueOrder = Literal["arrival", "fair"]
VictimOrder = Literal["newest", "longest", "fewest"]
WaitReason = Literal["room", "quota", "guarantee", "reservation", "victims"]

DEFAULT_GRACE = 30  # seconds, for a victim that asked for none


class SharingSettings(Struct, frozen=True, kw_only=True):
    """The arguments of `Fleet` that `docs/sharing.md` describes."""

    queue_order: QueueOrder
    queue_aging: float
    victim_order: VictimOrder
    max_grace: float
    usage_half_life: float
    default_quota: Amounts
    declared_tenants_only: bool

    @classmethod
    def parse(cls, **given: Any) -> "SharingSettings":
        def read(name: str, parse: Any, *arguments: object) -> Any:
            return field(name, parse, given[name], *arguments)

        default_quota = read("default_quota", quantities.amounts)
        field("default_quota", check_quota, default_quota)
        return cls(
            queue_order=read("queue_order", fields.choice, get_args(QueueOrder), "order"),
            queue_aging=read("queue_aging", life.duration),
            victim_order=read("victim_order", fields.choice, get_args(VictimOrder), "order"),
            max_grace=read("max_grace", life.duration),
            usage_half_life=read("usage_half_life", life.duration),
            default_quota=default_quota,
            declared_tenants_only=read("declared_tenants_only", fields.flag),
        )


class Waiting(Struct, frozen=True, kw_only=True):
    """A queued workload or gang, and why it waits. The first in line has the `position` 1.

    `expected_start` is None where nothing can be said. `waits_for` has the tenant and the name of its
    victims that are still stopping, or else of the workload whose end should let it start.
    """

    name: str
    tenant: str | None
    is_gang: bool
    members: int
    priority: int
    since: float
    position: int
    reason: WaitReason
    message: str
    expected_start: float | None = None
    waits_for: tuple[tuple[str | None, str], ...] = ()


class TenantShare(Struct, frozen=True, kw_only=True):
    """What a tenant has now, with its children. Amounts are as in `Workload.resources`.

    `guaranteed` is less than its guarantee while the fleet cannot meet all guarantees. `borrowed` is
    its use of shared nodes above that, of each resource that any tenant has a guarantee of.
    """

    name: str | None
    parent: str | None = None
    used: Mapping[str, int] = EMPTY
    guaranteed: Mapping[str, int] = EMPTY
    is_shrunk: bool = False
    borrowed: Mapping[str, int] = EMPTY
    quota: Mapping[str, int] = EMPTY
    queued: int = 0  # workloads


class RecentUse(Struct, frozen=True):
    """A tenant's dominant share of the fleet, averaged with a half-life up to the time `at`."""

    tenant: str | None
    share: float
    at: float


class Promise(Struct, frozen=True):
    """Room that is kept for a preemptor until the placements with the ids `victims` are gone.

    `waiter` is the id of its queued placement, or of its gang's first. `nodes` has one for each member,
    and none once the promise has ended.
    """

    waiter: int
    nodes: tuple[str, ...] = ()
    victims: tuple[int, ...] = ()
