"""What no plan can beat. Each bound looks at one resource at a time, as if workloads could be cut."""

from collections.abc import Collection, Iterable
from itertools import accumulate

from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount


def fewest(amounts: Iterable[int], wanted: int) -> int | None:
    """How many of the largest it takes to make up `wanted`. None if all of them do not."""
    totals = accumulate(sorted(amounts, reverse=True), initial=0)
    return next((count for count, total in enumerate(totals) if total >= wanted), None)


def nodes_in_use(
    columns: Columns, fixed: Collection[NodeAccount], others: Collection[NodeAccount]
) -> int:
    """The `fixed` nodes cannot be emptied. What is on the `others` needs their room, or more nodes."""
    leaving = [placement.request for account in others for placement in account.placements.values()]
    more = int(bool(leaving and not fixed))
    for resource in filter(columns.is_hard, columns.free):
        wanted = sum(workload.resources.get(resource, 0) for workload in leaving)
        wanted -= sum(max(account.free.get(resource, 0), 0) for account in fixed)
        rooms = (max(a.free.get(resource, 0), 0) + _charged(a, resource) for a in others)
        more = max(more, fewest(rooms, wanted) or 0)
    return len(fixed) + more


def _charged(account: NodeAccount, resource: str) -> int:
    return sum(
        account.charge(placement).get(resource, 0) for placement in account.placements.values()
    )


def moves_for(
    columns: Columns, account: NodeAccount, wanted: Workload, movable: list[Placement]
) -> int | None:
    """Off this node, to make room there. None if moving them all would not."""
    least = 0
    for resource, amount in wanted.resources.items():
        if columns.is_hard(resource):
            freed = (account.charge(placement).get(resource, 0) for placement in movable)
            count = fewest(freed, amount - account.free.get(resource, 0))
            if count is None:
                return None
            least = max(least, count)
    return least


def left_out(columns: Columns, workloads: Collection[Workload]) -> tuple[int, str]:
    """How many cannot fit in all that is free on the available nodes, and for want of what."""
    available, worst = columns.available(), (0, "")
    placed = (
        placement for account in columns.accounts for placement in account.placements.values()
    )
    can_shrink = any(spec_in(placement).gpu_memory for placement in placed)  # on a larger device
    for resource in dict.fromkeys(r for workload in workloads for r in workload.resources):
        if columns.is_hard(resource) and not (can_shrink and resource == "gpu"):
            amounts = [workload.resources.get(resource, 0) for workload in workloads]
            free = columns.free.get(resource, columns.zeros)[available].tolist()
            excess = sum(amounts) - sum(max(amount, 0) for amount in free)
            worst = max(worst, (fewest(amounts, excess) or 0, resource))
    return worst
