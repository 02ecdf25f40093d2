"""The translation for the scheduler's own fleet, which no user sees."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from moorage.formats.kubernetes import budgets, groups
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.footprints import Footprint
from moorage.formats.kubernetes.selectors import requiring
from moorage.formats.kubernetes.translation import (
    CLUSTER,
    NAME,
    Namespaces,
    Translator,
    allocatable,
    status_of,
)
from moorage.model import fields, limits, pod_labels
from moorage.model.errors import InvalidInput
from moorage.model.frozen import shared
from moorage.model.life import Life
from moorage.model.node import Node
from moorage.model.selectors import (
    CrossTenantSelector,
    Selector,
)
from moorage.model.workload import Workload, WorkloadSpec, assemble, spec_of

TENANT = "moorage/tenant"  # a label of a namespace
PREEMPTIBLE = "moorage/preemptible"  # an annotation of a pod
CRITICAL = 2_000_000_000  # the priority of system-cluster-critical

_NOT_READY_TAINTS = {"down": "not-ready", "unresponsive": "unreachable"}


class LiveTranslator(Translator):
    """Only the pods of `scheduler` are preemptible, and only with `preempt`."""

    def __init__(self, scheduler: str = "moorage", *, preempt: bool = False) -> None:
        super().__init__()
        self.scheduler, self.preempt = scheduler, preempt

    def node(self, node: kube.Node) -> Node:
        """A cordon and ill health are taints, as in Kubernetes, so that a pod can tolerate them."""
        described, labels = self._node_fields(node, allocatable(node))
        marks = _NOT_READY_TAINTS.get(status_of(node)), node.spec.unschedulable and "unschedulable"
        described["taints"] += [f"node.kubernetes.io/{mark}" for mark in marks if mark]
        if any(marks):
            labels[pod_labels.OUT_OF_SERVICE] = "true"
        return Node(**described, labels=labels | {NAME: node.metadata.name, CLUSTER: "one"})

    def tenant(self, namespace: str) -> str:
        own = self.references.get(kube.Namespace, namespace)
        return (own and own.metadata.labels.get(TENANT)) or namespace

    def life(self, pods: Sequence[kube.Pod]) -> Life:
        """Of one pod, or of a group's pods, which must agree: it is preempted whole or not at all."""
        longest = max(pod.spec.termination_grace_period_seconds or 0 for pod in pods)
        limit = pods[0].spec.active_deadline_seconds
        return Life(
            priority=max(pod.spec.priority or 0 for pod in pods),
            preemptible=self.preempt and self._are_preemptible(pods),
            grace=min(longest, limits.SECONDS) or None,
            time_limit=None if groups.group_of(pods[0]) else limit and min(limit, limits.SECONDS),
        )

    def _are_preemptible(self, pods: Sequence[kube.Pod]) -> bool:
        under: Counter[str] = Counter()
        for pod in pods:
            own = budgets.budgets_of(pod, self.references)
            under.update(map(str, own))
            if (
                pod.spec.scheduler_name != self.scheduler
                or pod.metadata.annotations.get(PREEMPTIBLE, "true") != "true"
                or pod.is_per_node
                or (pod.spec.priority or 0) >= CRITICAL
                or len(own) > 1  # the Eviction API refuses such a pod
                or any(under[str(budget)] > budget.allowed_at_most for budget in own)
            ):
                return False
        return True

    def with_life(self, workload: Workload, pod: kube.Pod, life: Life) -> Workload:
        """With `life`, and with all else that preemption asks about."""
        own = budgets.budgets_of(pod, self.references) if life.preemptible else []
        spec = structs.replace(
            spec_of(workload),
            life=life,
            disruption_budget=str(own[0]) if own else None,
            may_preempt=pod.spec.preemption_policy != "Never" or bool(pod.spec.node_name),
        )
        return assemble(workload.name, shared(spec))

    def _footprint_fields(self, footprint: Footprint, gpu: int) -> dict[str, Any]:
        given = super()._footprint_fields(footprint, gpu)
        given["labels"][pod_labels.NAMESPACE] = footprint.namespace
        return given | {"tenant": self.tenant(footprint.namespace)}

    def _in_namespaces(self, pods: Selector, own: str, namespaces: Namespaces) -> Selector:
        if namespaces is not None:
            pods &= requiring(pod_labels.NAMESPACE, "in", *namespaces)
        return pods if namespaces == (own,) else CrossTenantSelector(pods.requirements)

    def _by_name(self, rule: kube.Expression) -> kube.Expression:
        return structs.replace(rule, key=NAME)

    def _unusable_volume(self, pod: kube.Pod, error: InvalidInput) -> None:
        raise error

    def _finish(self, spec: WorkloadSpec, pod: kube.Pod, footprint: Footprint) -> WorkloadSpec:
        if (given := pod.metadata.annotations.get(PREEMPTIBLE, "true")) not in ("true", "false"):
            cause = f'expected "true" or "false", not {fields.quote(given)}'
            raise InvalidInput(cause, (PREEMPTIBLE,))
        return spec
