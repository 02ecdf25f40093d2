"""Pod disruption budgets, as far as preemption needs them. No I/O."""

import math
from contextlib import suppress

from msgspec import field

from moorage.formats.kubernetes import selectors
from moorage.formats.kubernetes.objects import Kind, LabelSelector, Object, Pod, Resource
from moorage.formats.kubernetes.references import References
from moorage.model.errors import InvalidInput


class BudgetSpec(Object):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None


class BudgetStatus(Object):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    expected_pods: int = 0
    disrupted_pods: dict[str, str] = field(default_factory=dict)


class Budget(Resource):
    KIND = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")

    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)

    @property
    def allowed_now(self) -> int:
        is_current = self.status.observed_generation >= self.metadata.generation
        return self.status.disruptions_allowed if is_current else 0

    @property
    def allowed_at_most(self) -> int:
        """With all of its pods healthy. The controller may not have counted the first of them yet."""
        spec, pods = self.spec, max(self.status.expected_pods, 1)
        if spec.max_unavailable is not None:
            return _of(pods, spec.max_unavailable)
        return 0 if spec.min_available is None else pods - _of(pods, spec.min_available)


def _of(pods: int, amount: int | str) -> int:
    if isinstance(amount, str) and amount.endswith("%"):
        return math.ceil(pods * int(amount[:-1]) / 100)
    return int(amount)


def budgets_of(pod: Pod, references: References) -> list[Budget]:
    found = []
    for budget in references.all(Budget, pod.metadata.namespace):
        with suppress(InvalidInput):  # the Eviction API passes over such a selector too
            selector = budget.spec.selector
            if selector is not None and selectors.of_labels(selector).matches(pod.metadata.labels):
                found.append(budget)
    return found
