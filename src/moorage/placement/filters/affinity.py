"""The filters on other workloads of the same tenant: affinity, anti-affinity and topology spread."""

from collections.abc import Sequence
from typing import ClassVar

from moorage.model import pod_labels, rules
from moorage.model.rules import AffinityTerm
from moorage.model.selectors import CrossTenantSelector, Selector
from moorage.placement.affinity.counts import CountByDomain
from moorage.placement.arrays import Mask
from moorage.placement.filters.base import Filter, NodeFilter, Stage, View
from moorage.placement.filters.nodes import NodeSelector, Taints, visible_to


class AffinityFilter(Filter, frozen=True):
    """A filter on the workloads of `tenant` that `term` picks."""

    # Whether a node that joins, leaves or is held can change which other nodes pass.
    counts_domains: ClassVar[bool] = False

    tenant: str | None
    term: AffinityTerm

    def _members(self, view: View) -> CountByDomain:
        group = view.affinity.group(self.tenant, self.term.selector)
        return CountByDomain(view.columns, self.term.topology, [group.members])

    def _in_a_domain(self, view: View) -> Mask:
        topology, columns = self.term.topology, view.columns
        return columns.present if topology is None else columns.labels[topology].codes > 0

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        selector, domain = self.term.selector, self.term.topology or "node"
        if not (stage.entering & self._in_a_domain(view)).any():
            return f"its {self.reason} rule needs the label {domain}, which no eligible node has"
        return _pod_sentence(selector) or self._rule_sentence(_others(selector), domain)

    def _rule_sentence(self, others: str, domain: str) -> str:
        raise NotImplementedError


class Affinity(AffinityFilter, frozen=True):
    reason = "affinity"

    picks_itself: bool  # then the first of its kind may go anywhere

    def mask(self, view: View) -> Mask:
        members = self._members(view)
        is_first = self.picks_itself and not members.counts.any()
        return members.nodes_where((members.counts > 0) | is_first, outside=False)

    def could_pass(self, view: View) -> Mask:
        return self._in_a_domain(view)

    def _rule_sentence(self, others: str, domain: str) -> str:
        return f"must share a {domain} with {others}, and no eligible node does"


class AntiAffinity(AffinityFilter, frozen=True):
    reason = "anti_affinity"
    is_curable = True

    def mask(self, view: View) -> Mask:
        return self._members(view).vacant()

    def _rule_sentence(self, others: str, domain: str) -> str:
        return f"must not share a {domain} with {others}, and every eligible node does"


class ExistingAntiAffinity(AffinityFilter, frozen=True):
    """`term` is an anti-affinity of workloads that are placed, and it picks the new one."""

    reason = "anti_affinity"
    is_curable = True

    def mask(self, view: View) -> Mask:
        topology, group = self.term.topology, view.affinity.group(self.tenant, self.term.selector)
        return CountByDomain(view.columns, topology, [group.avoided_by[topology]]).vacant()

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        return _pod_sentence(self.term.selector) or (
            "every eligible node is ruled out by the anti-affinity of a workload already placed"
        )


class Spread(AffinityFilter, frozen=True):
    """The skew is measured from the emptiest domain that has a node which passes `eligible`."""

    reason = "spread"
    counts_domains = True
    is_curable = True

    term: rules.Spread
    picks_itself: bool
    eligible: tuple[NodeFilter, ...]

    def mask(self, view: View) -> Mask:
        rule, columns = self.term, view.columns
        staying = view.affinity.group(self.tenant, rule.selector).staying()
        if isinstance(rule, rules.ScopedSpread):
            taints = () if rule.tolerations is None else (Taints(rule.tolerations),)
            scope = view.passing((NodeSelector(rule.nodes), *taints))
            members = CountByDomain(columns, rule.topology, staying, scope)
            lowest = members.lowest(scope, rule.min_domains)
        else:
            scope = view.passing((visible_to(self.tenant),) if rule.strict else self.eligible)
            members = CountByDomain(columns, rule.topology, staying)
            lowest = members.lowest(scope)
        most = lowest + rule.max_skew - self.picks_itself
        return members.nodes_where(members.counts <= most, outside=False)

    def could_pass(self, view: View) -> Mask:
        return self._in_a_domain(view)

    def _rule_sentence(self, others: str, domain: str) -> str:
        skew = f"within {self.term.max_skew} of each other in every {domain}"
        return f"must keep {others} {skew}, and no eligible node would"


def _pod_sentence(selector: Selector) -> str | None:
    """For a rule that stands for a Kubernetes pod's host port, claim or empty affinity term."""
    for key in (requirement.key for requirement in selector.requirements):
        if key == pod_labels.NO_MATCH:
            return (
                "its pod affinity can match no pod: it has no labelSelector, or picks no namespace"
            )
        if key.startswith(pod_labels.CLAIM):
            claim = key.removeprefix(pod_labels.CLAIM)
            return f"needs the claim {claim}, which is ReadWriteOncePod and in use by another pod"
        if key.startswith(pod_labels.HOST_PORT) and key.count("/") >= 2:
            _, protocol, number, *address = key.split("/")
            port = " on ".join([f"{number}/{protocol}", *address])
            return f"needs host port {port}, which is in use on every eligible node"
    return None


def _others(selector: Selector) -> str:
    """The workloads that `selector` picks. A Kubernetes pod's rule also says in which namespaces."""
    labels = Selector(tuple(r for r in selector.requirements if r.key != pod_labels.NAMESPACE))
    namespaces = next(
        (r.values for r in selector.requirements if r.key == pod_labels.NAMESPACE), ()
    )
    others = f"workloads with {labels}" if labels.requirements else "other workloads"
    if isinstance(selector, CrossTenantSelector):
        if selector.tenants is None:
            return f"{others} in any namespace"
        namespaces = selector.tenants
    return f"{others} in the namespace {' or '.join(namespaces)}" if namespaces else others
