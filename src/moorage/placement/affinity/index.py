"""Counts, for each selector that a placed workload's rules use, the workloads that it picks.

The counts are kept up to date as workloads come and go. So judging a request never walks the
workloads, and a fleet that uses no such rule pays nothing.
Only a `CrossTenantSelector` picks another tenant's workload.
"""

from collections.abc import Iterator, Mapping

from moorage.model.records import Placement, spec_in
from moorage.model.rules import AffinityTerm
from moorage.model.selectors import Selector
from moorage.model.workload import WorkloadSpec
from moorage.placement.affinity.counts import CountByNode
from moorage.placement.affinity.labels import LabelIndex, SelectorMap, scoped
from moorage.placement.node_account import NodeAccount


class Group:
    """The workloads that one selector picks."""

    __slots__ = ("avoided_by", "leaving", "members", "selector", "users", "weighed_by")

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.members = CountByNode()
        self.leaving = CountByNode()  # negative: the members that are on their way out
        # By topology, the workloads that have an anti-affinity to the members.
        self.avoided_by: dict[str | None, CountByNode] = {}
        # By topology, the weights of soft rules about the members. Anti-affinity is negative.
        self.weighed_by: dict[str | None, CountByNode] = {}
        self.users = 0  # rules of placed workloads that have this selector

    def count(self, member: Placement, account: NodeAccount, by: int) -> None:
        self.members.change(account, by)
        if is_leaving(member):
            self.leaving.change(account, -by)

    def staying(self) -> list[CountByNode]:
        """Counts that sum to the members which are not leaving."""
        return [self.members, self.leaving] if self.leaving.rows else [self.members]


def is_leaving(placement: Placement) -> bool:
    """A spread is about how things will stand, so it does not count such a workload."""
    return placement.state == "stopping" or placement.replaced_by is not None


def signed_weights(spec: WorkloadSpec) -> Iterator[tuple[AffinityTerm, int]]:
    """Its soft affinities with their weights, and its soft anti-affinities with minus theirs."""
    for term in spec.soft_affinity:
        yield term, term.weight
    for term in spec.soft_anti_affinity:
        yield term, -term.weight


class AffinityIndex:
    def __init__(self, accounts: Mapping[str, NodeAccount]) -> None:
        self._accounts = accounts
        self._labels = LabelIndex(accounts)
        self._by_member: SelectorMap[Group] = SelectorMap()
        self.groups = self._by_member.entries
        self.required_rules = 0  # of placed workloads
        self.weighted_rules = 0  # their soft affinities and anti-affinities

    def group(self, tenant: str | None, selector: Selector) -> Group:
        """The selector's group if a placed workload uses it, or else one counted afresh."""
        group = self.groups.get(scoped(tenant, selector))
        if group is None:
            group = Group(selector)
            for placement in self._labels.picked(tenant, selector):
                group.count(placement, self._accounts[placement.node or ""], 1)
        return group

    def terms_against(self, spec: WorkloadSpec) -> list[AffinityTerm]:
        """The anti-affinity terms of placed workloads that pick a workload of this spec."""
        groups = self._by_member.picking(spec)
        return [AffinityTerm(g.selector, topology) for g in groups for topology in g.avoided_by]

    def weights_for(self, spec: WorkloadSpec) -> list[tuple[str | None, CountByNode]]:
        """With their topologies, the weights that placed workloads give a workload of this spec."""
        if not self.weighted_rules:
            return []
        groups = self._by_member.picking(spec)
        return [weights for group in groups for weights in group.weighed_by.items()]

    def add(self, placement: Placement) -> None:
        """Call this before the node's account has the placement."""
        spec = spec_in(placement)
        if not (
            self.groups or spec.labels or spec.affinity or spec.anti_affinity or spec.spread
            or spec.soft_affinity or spec.soft_anti_affinity or spec.soft_spread
        ):  # fmt: skip
            return
        for term in spec.terms + spec.soft_terms:
            group = self.group(spec.tenant, term.selector)
            if not group.users:
                self._by_member.put(spec.tenant, term.selector, group)
            group.users += 1
        if spec.labels:
            self._labels.add(placement)
        if self.groups:
            self._count(placement, 1)

    def remove(self, placement: Placement) -> None:
        spec = spec_in(placement)
        if spec.labels:
            self._labels.remove(placement)
        if not self.groups:
            return
        self._count(placement, -1)
        for term in spec.terms + spec.soft_terms:
            group = self.groups[scoped(spec.tenant, term.selector)]
            group.users -= 1
            if not group.users:
                self._by_member.remove(spec.tenant, term.selector)

    def update(self, old: Placement, new: Placement) -> None:
        if is_leaving(old) != is_leaving(new):
            self._count(old, -1)
            self._count(new, 1)
            if spec_in(new).labels:
                self._labels.add(new)

    def renumber(self) -> None:
        """Follow the nodes to their new rows."""
        for group in self.groups.values():
            of_rules = (*group.avoided_by.values(), *group.weighed_by.values())
            for counts in (group.members, group.leaving, *of_rules):
                counts.renumber()

    def _count(self, placement: Placement, by: int) -> None:
        spec, account = spec_in(placement), self._accounts[placement.node or ""]
        for group in self._by_member.picking(spec):
            group.count(placement, account, by)
        self.required_rules += by * len(spec.terms)
        for term in spec.anti_affinity:
            group = self.groups[scoped(spec.tenant, term.selector)]
            _change(group.avoided_by, term.topology, account, by)
        if spec.soft_affinity or spec.soft_anti_affinity:
            for term, weight in signed_weights(spec):
                group = self.groups[scoped(spec.tenant, term.selector)]
                _change(group.weighed_by, term.topology, account, by * weight)
                self.weighted_rules += by


def _change(
    by_topology: dict[str | None, CountByNode], topology: str | None, account: NodeAccount, by: int
) -> None:
    if topology not in by_topology:
        by_topology[topology] = CountByNode()
    by_topology[topology].change(account, by)
    if not by_topology[topology].rows:
        del by_topology[topology]
