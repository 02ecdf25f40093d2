"""What the engine asks of a strategy. The lowest cost wins, and the first row wins a tie."""

import math
from collections.abc import Callable

from moorage.model.workload import Workload, WorkloadSpec
from moorage.placement.arrays import Floats, Ints, Mask, Rows
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount


class Strategy:
    # A cost that ignores the request. It is worked out once when a node changes, and every spec
    # reads it from `Columns.order`.
    order: Callable[[NodeAccount], float] | None = None

    # The best node by `order` tends to have room, so it pays to try that one before any search.
    roomiest_first = False

    # `pick` must be shown every candidate, since `cost` does not tell which one wins.
    picks_for_itself = False

    # From this many rows on, `search` is quicker than `cost` of every row.
    searches_from = math.inf

    # A user's code is running, in the middle of a decision.
    in_callback = False

    def cost(self, columns: Columns, rows: Rows, spec: WorkloadSpec) -> Floats:
        """A finite cost for each row. It is cached, and worked out again only for changed rows.

        So it may depend on the row's own columns and on what the spec needs, and on nothing else.
        Some of the rows may be blank or lack room, and their costs are ignored.
        """
        return columns.order[rows]

    def search(self, columns: Columns, passing: Mask, spec: WorkloadSpec) -> int:
        """The cheapest of the rows `passing`, which have room. There is at least one."""
        rows = passing.nonzero()[0]
        return int(rows[self.cost(columns, rows, spec).argmin()])

    def pick(self, columns: Columns, rows: Ints, costs: Floats, workload: Workload) -> int:
        return int(rows[costs[rows].argmin()])

    def device(self, free: list[int], share: int) -> int:
        """The device for a share of a GPU, on a node where one has room: the fullest that fits."""
        return free.index(min(left for left in free if left >= share))

    def learn(self, columns: Columns, spec: WorkloadSpec, gpu: int) -> bool:
        """Note a workload that was booked with `gpu` thousandths. True if costs have changed."""
        return False

    def node_described(self, account: NodeAccount) -> None:
        """A node has joined or has a new description, so what is kept for its row is stale."""

    def forget_rows(self) -> None:
        """The nodes have new rows, so all that is kept by row is stale."""
