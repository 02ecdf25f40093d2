"""The engine: it finds the best node for a workload, and keeps the accounts and the columns in step.

Few nodes change between two requests, and real fleets see few specs. So results are cached, and
worked out again only for the rows that changed since they were last read. There are two levels, and
either gives the answer of a full scan:

- For each tuple of node filters, the eligible nodes. Where the strategy's cost ignores the request,
  their costs too: if the best of them has room, it is the answer.
- For each such tuple and request, the costs with the nodes that lack room left out.

A request that was not seen lately may never come again. If the strategy can find its best node
without costing them all, it does so, and the costs are cached only when the request returns.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
from msgspec import structs

from moorage.model import limits
from moorage.model.claims import KINDS, claimed_gpus
from moorage.model.drains import GpuHold, Hold
from moorage.model.errors import InvalidInput
from moorage.model.node import Machine, Report
from moorage.model.profiles import Profile
from moorage.model.quantities import DEVICE, STANDARD
from moorage.model.records import NodeState, Placement, spec_in
from moorage.model.tenant import Tenant
from moorage.model.workload import Workload, WorkloadSpec, spec_of
from moorage.placement import gpu_groups, preferences
from moorage.placement.affinity.index import AffinityIndex
from moorage.placement.arrays import ALL, Floats, Mask, Rows
from moorage.placement.cache import Cache
from moorage.placement.claims.attachments import Attachments
from moorage.placement.claims.inventory import Inventory
from moorage.placement.columns import Columns
from moorage.placement.filters.base import NodeFilter
from moorage.placement.filters.pipeline import Pipeline, pipeline, reserved_filter
from moorage.placement.filters.reserved import Reservation, Reserved
from moorage.placement.filters.trace import FilterTrace
from moorage.placement.node_account import NodeAccount
from moorage.placement.ports import Ports
from moorage.placement.row_caches import CostCache, EligibleNodes
from moorage.placement.strategies.base import Strategy

ELIGIBLE_CACHE_BYTES = 96 * 2**20
COST_CACHE_BYTES = 96 * 2**20
WORTH_PICKING = 256  # rows; among fewer, it is quicker to cost all than to pick out those with room


class Engine:
    def __init__(self, profile: Profile, strategy: Strategy, clock: Callable[[], float]) -> None:
        self.profile = profile
        self.strategy = strategy
        self.accounts: dict[str, NodeAccount] = {}  # in the order of joining
        self.tenants: Mapping[str, Tenant] = {}
        self.reservations: list[Reservation] = []  # that bind the workload which is being tried
        self.quota_filters: Callable[[WorkloadSpec], Iterable[NodeFilter]] | None = None
        self.clock = clock
        self._layouts = 0
        self.affinity = AffinityIndex(self.accounts)
        self.inventories = {kind: Inventory() for kind in KINDS}
        self.attachments = Attachments()
        self.ports = Ports()
        self._eligible: Cache[EligibleNodes] = Cache(ELIGIBLE_CACHE_BYTES)
        self._costs: Cache[CostCache] = Cache(COST_CACHE_BYTES)
        self._new_columns(0)

    # Deciding

    def choose(self, workload: Workload, within: Mask | None = None) -> NodeAccount | None:
        """The best node for `workload`, or None if it fits nowhere. This books nothing."""
        columns, strategy, spec = self.columns, self.strategy, spec_of(workload)
        filters = pipeline(spec, self)
        eligible = self._eligible_nodes(filters.node)
        for uncached in filters.affinity + filters.claims + filters.timed:
            within = uncached.mask(self) if within is None else within & uncached.mask(self)
        tenancy = filters.tenancy
        needs_all_rows = strategy.picks_for_itself or preferences.apply_to(
            columns, self.affinity, spec, tenancy
        )

        if strategy.roomiest_first and within is None and not needs_all_rows:
            row = eligible.first_by_order()
            for filter in filters.room:
                if not filter.passes_row(columns, row):
                    break
            else:
                return columns.accounts[row] if eligible.mask[row] else None

        key = filters.node, filters.room
        cache = self._costs.get(key) or self._costs.put(key, CostCache(), 8 * columns.width)
        may_search = columns.width >= strategy.searches_from and not needs_all_rows
        if may_search and not cache.is_worth_keeping(columns):
            passing = eligible.mask.copy() if within is None else eligible.mask & within
            for filter in filters.room:
                passing &= filter.passes(columns, ALL)
            return (
                columns.accounts[strategy.search(columns, passing, spec)] if passing.any() else None
            )

        costs = self._read_costs(cache, spec, filters, eligible.mask)
        if within is not None:
            costs = np.where(within, costs, np.inf)
        if not needs_all_rows:
            row = int(costs.argmin())
            return columns.accounts[row] if costs[row] < np.inf else None
        rows = np.flatnonzero(costs < np.inf)
        if not len(rows):
            return None
        rows = preferences.narrow(columns, self.affinity, spec, tenancy, rows)
        return columns.accounts[strategy.pick(columns, rows, costs, workload)]

    def choose_devices(
        self, account: NodeAccount, spec: WorkloadSpec
    ) -> tuple[tuple[int, ...], int]:
        """On a node that has room for it, its GPUs and the thousandths that it holds of each."""
        gpu = account.gpu_share(spec.gpu_memory) if spec.gpu_memory else spec.request.get("gpu", 0)
        if not gpu:
            return (), 0
        if spec.claims and (claimed := claimed_gpus(spec.claims, gpu)):
            return claimed, min(gpu, DEVICE)
        devices, groups = account.devices, account.machine.gpu_groups
        if gpu < DEVICE:
            index = self.strategy.device(devices, gpu)
            if groups and devices[index] == DEVICE:  # it could as well be any that is wholly free
                return gpu_groups.choose(devices, groups, 1), gpu
            return (index,), gpu
        if groups:
            return gpu_groups.choose(devices, groups, gpu // DEVICE), DEVICE
        whole = [index for index, free in enumerate(devices) if free == DEVICE]
        return tuple(whole[: gpu // DEVICE]), DEVICE

    def allocate(self, account: NodeAccount, spec: WorkloadSpec) -> WorkloadSpec:
        """On a node that passes the filters, `spec` with an allocation in each claim."""
        found = {claim: self.inventories[claim.kind].allocation_of(claim) for claim in spec.claims}
        for kind, inventory in self.inventories.items():
            if claims := [c for c in spec.claims if c.kind == kind and found[c] is None]:
                found |= zip(
                    claims, inventory.allocate(self.columns, account, claims) or (), strict=True
                )
        allocated = (structs.replace(claim, allocation=found[claim]) for claim in spec.claims)
        return structs.replace(spec, claims=tuple(allocated))

    def filters(self, spec: WorkloadSpec) -> Pipeline:
        return pipeline(spec, self)

    def reserved(self, spec: WorkloadSpec) -> Reserved:
        return reserved_filter(spec, self)

    def nodes_version(self) -> object:
        """Changes whenever a node filter could have a new answer."""
        return self._layouts, self.columns.descriptions.version

    def trace(self, spec: WorkloadSpec) -> FilterTrace:
        return FilterTrace(self, self.filters(spec))

    def passing(self, filters: tuple[NodeFilter, ...]) -> Mask:
        return self._eligible_nodes(filters).mask

    def _eligible_nodes(self, filters: tuple[NodeFilter, ...]) -> EligibleNodes:
        eligible = self._eligible.get(filters)
        if eligible is None:
            return self._eligible.put(filters, EligibleNodes(self, filters), 9 * self.columns.width)
        if eligible.version != self.columns.descriptions.version:
            eligible.refresh(self)
        return eligible

    def _read_costs(
        self, cache: CostCache, spec: WorkloadSpec, filters: Pipeline, eligible: Mask
    ) -> Floats:
        columns, strategy = self.columns, self.strategy

        def compute(rows: Rows) -> Floats:
            passing = eligible.copy() if rows is ALL else eligible[rows]
            for filter in filters.room:
                passing &= filter.passes(columns, rows)
            if (
                strategy.order is not None  # so cheap that it is not worth picking the rows out
                or len(passing) <= WORTH_PICKING
                or 3 * np.count_nonzero(passing) > 2 * len(passing)
            ):
                return np.where(passing, strategy.cost(columns, rows, spec), np.inf)
            costs = np.full(len(passing), np.inf)
            if len(fitting := passing.nonzero()[0]):
                chosen = fitting if isinstance(rows, slice) else rows[fitting]
                costs[fitting] = strategy.cost(columns, chosen, spec)
            return costs

        return cache.read(columns, compute)

    # Booking

    def account_of(self, placement: Placement) -> NodeAccount:
        return self.accounts[placement.node or ""]

    def charge(self, placement: Placement) -> None:
        account = self.accounts[placement.node or ""]
        self.affinity.add(placement)
        account.add(placement)
        self.columns.write_balance(account)
        if (spec := spec_in(placement)).claims or spec.attachments:
            self._count_claims(spec, account, 1)
        if placement.port or placement.rank:
            self.ports.count(placement, account, 1)

    def refund(self, placement: Placement) -> None:
        account = self.accounts[placement.node or ""]
        account.remove(placement)
        self.affinity.remove(placement)
        self.columns.write_balance(account)
        if (spec := spec_in(placement)).claims or spec.attachments:
            self._count_claims(spec, account, -1)
        if placement.port or placement.rank:
            self.ports.count(placement, account, -1)

    def _count_claims(self, spec: WorkloadSpec, account: NodeAccount, sign: int) -> None:
        for claim in spec.claims:
            self.inventories[claim.kind].count(claim, sign)
        for volume in spec.attachments:
            self.attachments.count(volume, account, sign)

    def update(self, old: Placement, new: Placement) -> None:
        """Replace a placement with a later value of it, on the same node."""
        account = self.accounts[old.node or ""]
        self.affinity.update(old, new)
        account.remove(old)
        account.add(new)
        self.columns.write_balance(account)

    def learn(self, placement: Placement) -> None:
        """Tell the strategy of a booking that is there to stay."""
        if self.strategy.order is not None:  # such a cost has nothing to learn
            return
        gpu = placement.gpu_share * len(placement.gpus)
        if self.strategy.learn(self.columns, spec_in(placement), gpu):
            self._costs.clear()

    # Nodes

    def check_resource_limit(self, resources: Collection[str]) -> None:
        """Each kind of resource has its columns, so their number is limited."""
        if len(self.columns.free.keys() | resources) > limits.RESOURCES:
            for account in self.accounts.values():  # forget those that only past workloads had
                account.free = {
                    r: n for r, n in account.free.items() if n or r in account.allocatable
                }
            of_nodes = (account.free for account in self.accounts.values())
            if len(set(STANDARD).union(resources, *of_nodes)) > limits.RESOURCES:
                cause = f"a fleet is limited to {limits.RESOURCES} kinds of resource"
                raise InvalidInput(cause, ("extended",))
            self._new_columns(self.columns.width)

    def expect(self, more: int) -> None:
        """Make room at once for many nodes that are about to join."""
        self._new_columns(len(self.accounts) + more)

    def add_node(self, name: str, machine: Machine) -> NodeAccount:
        if len(self.columns.accounts) == self.columns.width:
            self._new_columns(len(self.accounts) * 5 // 4)
        account = self.accounts[name] = NodeAccount(name, machine, self.profile)
        self.columns.append(account)
        self.ports.join(account)
        self.strategy.node_described(account)
        return account

    def update_node(self, account: NodeAccount, machine: Machine) -> None:
        self.columns.blank(account)
        self.ports.leave(account, is_for_good=machine.address != account.machine.address)
        account.declare(machine)
        self.columns.write(account)
        self.ports.join(account)
        self.strategy.node_described(account)

    def remove_node(self, account: NodeAccount) -> None:
        del self.accounts[account.name]
        self.ports.leave(account, is_for_good=True)
        self.reservations = [other for other in self.reservations if account not in other.specs]
        self.columns.remove(account)
        if len(self.accounts) < len(self.columns.accounts) // 2:
            self._new_columns(len(self.accounts) * 5 // 4)

    def report(self, account: NodeAccount, report: Report) -> None:
        cached = account.cached
        account.report(report)
        self.columns.write_condition(account, cached)

    def load_condition(self, account: NodeAccount, node: NodeState) -> None:
        cached = account.cached
        account.load_condition(node)
        self.columns.write_condition(account, cached)

    def set_holds(
        self, account: NodeAccount, holds: tuple[Hold, ...], planned: tuple[Hold, ...]
    ) -> None:
        account.holds, account.planned = holds, planned
        self.columns.write_condition(account, account.cached)

    def set_gpu_holds(self, account: NodeAccount, gpu_holds: tuple[GpuHold, ...]) -> None:
        account.set_gpu_holds(gpu_holds)
        self.columns.write_condition(account, account.cached)

    def _new_columns(self, rows: int) -> None:
        """Start new columns, without the rows of the nodes that have left."""
        self.columns = Columns(rows + 8, self.profile, self.strategy.order)
        for account in self.accounts.values():
            self.columns.append(account)
        self._layouts += 1
        self.affinity.renumber()
        self.attachments.renumber()
        self.ports.renumber()
        self.strategy.forget_rows()
        self._eligible.clear()
        self._costs.clear()
