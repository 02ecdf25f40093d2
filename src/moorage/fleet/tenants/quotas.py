"""What each tenant holds, against its quota. A parent's quota bounds the sum of all below it.

A workload counts in full for as long as it is on a node, paused or not, so resuming never fails on
a quota. A queued one does not count.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import cast

from moorage.fleet.tenants.tree import Name, Totals, Tree
from moorage.model import quantities, selectors
from moorage.model.errors import Refusal
from moorage.model.frozen import EMPTY
from moorage.model.quantities import Amounts, describe
from moorage.model.records import Placement, spec_in
from moorage.model.selectors import Selector
from moorage.model.tenant import QUOTA_EXCEEDED, WORKLOADS
from moorage.model.workload import Workload, WorkloadSpec, spec_of
from moorage.placement.filters.nodes import NodeQuota


def usage_of(spec: WorkloadSpec, placement: Placement | None = None) -> dict[str, int]:
    """What counts against a quota. A share asked for by `gpu_memory` is 0.001 until it is placed."""
    amounts = {**spec.request, WORKLOADS: 1}
    if spec.gpu_memory:
        amounts["gpu"] = 1 if placement is None else placement.gpu_share
    return amounts


def total_usage(workloads: Iterable[Workload]) -> Counter[str]:
    total = Counter[str]()
    for spec, copies in Counter(map(spec_of, workloads)).items():
        total.update({resource: copies * amount for resource, amount in usage_of(spec).items()})
    return total


def most_usage(workloads: Sequence[Workload]) -> Counter[str]:
    """As `total_usage`, but a share by `gpu_memory` is a whole device, since it depends on the node."""
    total = total_usage(workloads)
    total["gpu"] += sum(quantities.DEVICE - 1 for each in workloads if spec_of(each).gpu_memory)
    return +total


@lru_cache(maxsize=16_384)
def _parsed(written: Hashable) -> Amounts:
    return quantities.amounts(written)


def parsed(written: Mapping[str, str | int]) -> Amounts:
    """A quota or a guarantee of a `Tenant`, as amounts."""
    return _parsed(cast(Hashable, written))


_selector = lru_cache(maxsize=1_024)(selectors.selector)


class Quotas:
    def __init__(self, tree: Tree, default: Amounts) -> None:
        self._tree, self._default = tree, default
        self.held = Totals(tree)
        self.has_node_quotas = False  # whether any tenant ever had one
        self._held_on: dict[tuple[Name, Selector], Counter[str]] = {}

    def limits(self, name: Name) -> Amounts:
        if name is None:
            return EMPTY
        tenant = self._tree.tenants.get(name)
        return self._default if tenant is None else parsed(tenant.quota)

    def node_limits(self, name: Name) -> Iterator[tuple[Name, Selector, Amounts]]:
        """The quotas for classes of nodes that bind a tenant, each with whose it is."""
        for member in self._tree.chain(name):
            if tenant := self._tree.tenants.get(member or ""):
                for text, quota in tenant.node_quotas.items():
                    yield member, _selector(text), parsed(quota)

    def count(self, placement: Placement, labels: Mapping[str, str], sign: int) -> None:
        """`labels` are those of its node."""
        amounts = usage_of(spec_in(placement), placement)
        self.held.add(placement.tenant, amounts, sign)
        if self.has_node_quotas:
            for owner, selector, _ in self.node_limits(placement.tenant):
                if selector.matches(labels):
                    held = self._held_on.setdefault((owner, selector), Counter())
                    (held.update if sign > 0 else held.subtract)(amounts)

    def clear(self) -> None:
        self.held, self._held_on = Totals(self._tree), {}

    def left(self, name: Name) -> dict[str, int]:
        """For each resource that has a quota, its own or a parent's, how much of it is unused."""
        left: dict[str, int] = {}
        for member in self._tree.chain(name):
            held = self.held[member]
            for resource, most in self.limits(member).items():
                left[resource] = max(min(most - held.get(resource, 0), left.get(resource, most)), 0)
        return left

    def allows(self, name: Name, amounts: Mapping[str, int]) -> bool:
        return all(amounts.get(resource, 0) <= left for resource, left in self.left(name).items())

    def node_filters(self, spec: WorkloadSpec) -> Iterator[NodeQuota]:
        """One for each class of nodes of which it needs more than is left."""
        needs = usage_of(spec)
        if spec.gpu_memory:  # its share depends on the node, so be sure of a whole device
            needs["gpu"] = quantities.DEVICE
        for owner, selector, quota in self.node_limits(spec.tenant):
            held = self._held_on.get((owner, selector), EMPTY)
            for resource, most in quota.items():
                if resource in needs and held.get(resource, 0) + needs[resource] > most:
                    yield NodeQuota(selector, f"{describe(resource, most)} {resource}", owner or "")
                    break

    def depends_on_node(self, workload: Workload) -> bool:
        """Whether what it takes of a quota is known only once it has a node."""
        if spec_of(workload).gpu_memory and "gpu" in self.left(workload.tenant):
            return True
        return self.has_node_quotas and any(self.node_limits(workload.tenant))

    def could_ever_allow(self, name: Name, amounts: Mapping[str, int]) -> bool:
        limits = map(self.limits, self._tree.chain(name))
        return all(amounts.get(r, 0) <= most for quota in limits for r, most in quota.items())

    def refusal(self, workload: str, name: Name, needs: Mapping[str, int]) -> Refusal | None:
        exceeded = [
            (needs[resource] <= most, member, resource, most, left)
            for member in self._tree.chain(name)
            for resource, most in self.limits(member).items()
            if needs.get(resource, 0) > (left := max(most - self.held[member].get(resource, 0), 0))
        ]
        if not exceeded:
            return None
        retryable, owner, resource, most, left = min(exceeded, key=lambda item: item[0])
        message = (
            f"needs {describe(resource, needs[resource], math.ceil)} {resource}; {owner} has "
            f"{describe(resource, left)} left of its quota of {describe(resource, most)}"
        )
        return Refusal(
            workload=workload,
            code=QUOTA_EXCEEDED,
            message=message,
            checked=0,
            reasons=EMPTY,
            retryable=retryable,
        )
