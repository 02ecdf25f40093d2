"""Kubernetes' label selectors and node selector terms, as our selectors."""

from collections.abc import Callable, Mapping

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.storage_objects import PersistentVolume
from moorage.model import fields, pod_labels
from moorage.model.errors import InvalidInput
from moorage.model.selectors import (
    EVERYTHING,
    Operator,
    Requirement,
    Selector,
    SelectorLike,
    label_key,
)

_OPERATORS: dict[str, Operator] = {
    "In": "in",
    "NotIn": "notin",
    "Exists": "exists",
    "DoesNotExist": "absent",
    "Gt": ">",
    "Lt": "<",
}
# Each zone or region label of a volume, and the label that stands in for it on a node that lacks it.
_ZONE_LABELS = {
    f"{prefix}.kubernetes.io/{part}": f"topology.kubernetes.io/{part}"
    for prefix in ("topology", "failure-domain.beta")
    for part in ("zone", "region")
}

NameRule = Callable[
    [kube.Expression], kube.Expression
]  # a rule on a node's name, as one on a label


class BoundSelector(Selector, frozen=True, cache_hash=True):
    """A bound pod's selector with `choices`, which have no written form.

    It is written as the terms that the pod's node matches, so that a server can still adopt the pod.
    """

    matched: Selector = EVERYTHING

    def written(self) -> SelectorLike:
        return self.matched.written()


def requiring(key: str, operator: Operator, *values: str) -> Selector:
    return Selector.of([Requirement(key, operator, values)])


NOTHING = requiring(pod_labels.NO_MATCH, "exists")
_NO_ZONE = Selector.of(Requirement(key, "absent") for key in _ZONE_LABELS)


def of_labels(given: kube.LabelSelector) -> Selector:
    equalities = [kube.Expression(key, "In", [value]) for key, value in given.match_labels.items()]
    requirements = []
    for requirement in (*equalities, *given.match_expressions):
        operator = _OPERATORS[fields.choice(requirement.operator, _OPERATORS, "operator")]
        if operator in ("in", "notin") and not requirement.values:
            raise InvalidInput(
                f"{requirement.operator} needs values, and {fields.quote(requirement.key)} has none"
            )
        if operator in "<>":
            fields.whole("".join(requirement.values[:1]), -(10**15), 10**15)
        requirements.append(
            Requirement(label_key(requirement.key), operator, tuple(requirement.values))
        )
    return Selector.of(requirements)


def of_pods(term: kube.PodAffinityTerm, own_labels: Mapping[str, str]) -> Selector:
    """The labels that an affinity term or a spread constraint asks of other pods."""
    if term.label_selector is None:
        return NOTHING
    picked = of_labels(term.label_selector)
    # The API server merges these keys into the selector when it creates a pod.
    merged = {expression.key for expression in term.label_selector.match_expressions}
    for key in own_labels.keys() - merged:
        if key in term.match_label_keys:
            picked &= requiring(key, "in", own_labels[key])
        if key in term.mismatch_label_keys:
            picked &= requiring(key, "notin", own_labels[key])
    return picked


def of_node_terms(given: kube.NodeSelector | None, by_name: NameRule) -> Selector:
    """A node must match any one of the terms."""
    choice = (
        tuple(of_node_term(term, by_name) for term in given.node_selector_terms) if given else ()
    )
    return Selector(choices=(choice,)) if len(choice) > 1 else next(iter(choice), EVERYTHING)


def of_node_term(term: kube.NodeSelectorTerm, by_name: NameRule) -> Selector:
    """The only field that may be matched is the name. An empty term matches nothing."""
    expressions = [*term.match_expressions, *map(by_name, term.match_fields)]
    return of_labels(kube.LabelSelector({}, expressions)) if expressions else NOTHING


def named(node: str) -> kube.NodeSelectorTerm:
    return kube.NodeSelectorTerm([], [kube.Expression("metadata.name", "In", [node])])


def of_node(node: str, by_name: NameRule) -> Selector:
    return of_node_term(named(node), by_name)


def of_volume(volume: PersistentVolume, by_name: NameRule) -> Selector:
    """The nodes that can mount it, as kube-scheduler's VolumeBinding and VolumeZone have it."""
    labels = volume.metadata.labels
    zones = tuple(_in_zone(key, labels[key].split("__")) for key in _ZONE_LABELS if key in labels)
    return of_node_terms(volume.spec.node_affinity.required, by_name) & Selector(choices=zones)


def _in_zone(key: str, values: list[str]) -> tuple[Selector, ...]:
    by_newer_label = requiring(key, "absent") & requiring(_ZONE_LABELS[key], "in", *values)
    return requiring(key, "in", *values), by_newer_label, _NO_ZONE
