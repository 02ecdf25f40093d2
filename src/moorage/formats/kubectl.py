"""Nodes and pods as `kubectl get nodes,pods -A -o json` prints them, turned into our own fields.

A pod's namespace is its tenant: names are unique within one, and affinity stays within one.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import msgspec

from moorage.formats import kube_objects as kube
from moorage.formats.document import Document
from moorage.model import fields, quantities
from moorage.model.errors import InvalidInput
from moorage.model.frozen import FrozenMap
from moorage.model.selectors import Operator, Requirement, Selector

T = TypeVar("T")
Exact = dict[str, Fraction]

_RESOURCES = {"ephemeral-storage": "disk", "nvidia.com/gpu": "gpu", "amd.com/gpu": "gpu"}
_STATUS = {"True": "ready", "False": "down"}
_OPERATORS: dict[str, Operator] = {
    "In": "in",
    "NotIn": "notin",
    "Exists": "exists",
    "DoesNotExist": "absent",
    "Gt": ">",
    "Lt": "<",
}


def is_listing(data: object) -> bool:
    return isinstance(data, dict) and ("kind" in data or "apiVersion" in data or "items" in data)


def as_fleet(document: Document) -> Document:
    """The nodes, and the pods that take room on them."""
    nodes = _convert(document, "Node", kube.Node, node_fields)
    if not nodes:
        with document.blame():
            raise InvalidInput("lists no nodes; save it with kubectl get nodes,pods -A -o json")
    names = {node["name"] for node in nodes.values()}
    pods = _convert(document, "Pod", kube.Pod, _bound_pod_fields)
    return _derive(
        document, nodes=nodes, workloads={k: v for k, v in pods.items() if v.get("node") in names}
    )


def as_workloads(document: Document) -> Document:
    """The pods that wait for a node."""
    pods = _convert(document, "Pod", kube.Pod, _waiting_pod_fields)
    if not any(pods.values()):
        with document.blame():
            raise InvalidInput("lists no pod that waits for a node, so there is nothing to place")
    return _derive(document, workloads={path: pod for path, pod in pods.items() if pod})


def _derive(document: Document, **sections: dict[Any, Any]) -> Document:
    origins = {section: list(entries) for section, entries in sections.items()}
    return document.derive(
        {section: list(entries.values()) for section, entries in sections.items()},
        lambda path: origins[str(path[0])][int(path[1])] if len(path) > 1 else (),
    )


def _convert(document: Document, kind: str, schema: type[T], convert: Any) -> dict[Any, Any]:
    """The fields of each object of this kind, by its path in the file."""
    top = document.data
    with document.blame("items"):
        if not isinstance(top.get("items", []), list):
            raise InvalidInput("expected a list of nodes and pods")
    listed = (
        {("items", i): item for i, item in enumerate(top["items"])} if "items" in top else {(): top}
    )
    implied = str(top.get("kind")).removesuffix("List")  # the API's own lists give it only once
    found = {}
    for path, item in listed.items():
        with document.blame(*path):
            if not isinstance(item, dict) or not item.get("kind", implied):
                raise InvalidInput("expected a Kubernetes object, with a kind")
            if item.get("kind", implied) == kind:
                try:
                    found[path] = convert(msgspec.convert(_no_nulls(item), schema, strict=False))
                except msgspec.ValidationError as error:
                    raise InvalidInput(f"not a {kind}: {error}") from None
    return found


def _no_nulls(value: Any) -> Any:
    """To Kubernetes a null is a field left out."""
    if isinstance(value, dict):
        return {k: _no_nulls(v) for k, v in value.items() if v is not None and k != "managedFields"}
    return [_no_nulls(item) for item in value] if isinstance(value, list) else value


def node_fields(node: kube.Node) -> dict[str, Any]:
    room = _exact(node.status.allocatable or node.status.capacity)
    pods = room.pop("pods", None)
    labels = dict(node.metadata.labels)
    if "nvidia.com/gpu.product" in labels:
        labels.setdefault("gpu_model", labels["nvidia.com/gpu.product"])
    gpu_memory = labels.get("nvidia.com/gpu.memory", "")
    ready = next((each.status for each in node.status.conditions if each.type == "Ready"), "True")
    return {
        "name": node.metadata.name,
        **_written({r: n for r, n in room.items() if n or r in quantities.STANDARD}),
        "gpu_memory": f"{gpu_memory}Mi" if gpu_memory.isdecimal() else None,
        "max_workloads": None if pods is None else int(pods),
        "labels": labels,
        "taints": msgspec.to_builtins(node.spec.taints),
        "status": _STATUS.get(ready, "unresponsive"),
        "holds": [{"owner": "kubernetes", "reason": "cordoned"}] if node.spec.unschedulable else [],
    }


def pod_request(pod: kube.Pod) -> Exact:
    """The most that a pod needs at any one time, by Kubernetes' rule."""
    resized = {
        each.name: _exact(each.resources.requests)
        for each in (*pod.status.container_statuses, *pod.status.init_container_statuses)
    }

    def request(container: kube.Container) -> Exact:
        # A limit stands in for a missing request. During a resize, the larger of old and new holds.
        asked = _exact(container.resources.limits | container.resources.requests)
        return _larger(asked, resized.get(container.name, {}))

    sidecars: Exact = {}
    starting: Exact = {}
    for container in pod.spec.init_containers:
        with_sidecars = _total([sidecars, request(container)])
        starting = _larger(starting, with_sidecars)
        if container.restart_policy == "Always":
            sidecars = with_sidecars
    running = _total([sidecars, *map(request, pod.spec.containers)])
    own = _larger(running, starting) | _exact(pod.spec.resources.requests)
    return _total([own, _exact(pod.spec.overhead)])


def _pod_fields(pod: kube.Pod) -> dict[str, Any]:
    return {
        "name": pod.metadata.name,
        "tenant": pod.metadata.namespace,
        **_written(pod_request(pod)),
        "labels": pod.metadata.labels,
        "anti_affinity": _terms(pod, pod.spec.affinity.pod_anti_affinity.required),
    }


def _bound_pod_fields(pod: kube.Pod) -> dict[str, Any]:
    if not pod.spec.node_name or pod.status.phase in ("Succeeded", "Failed"):
        return {}
    starting = "reserved" if pod.status.phase == "Pending" else "running"
    state = "stopping" if pod.metadata.deletion_timestamp else starting
    return _pod_fields(pod) | {"node": pod.spec.node_name, "state": state}


def _waiting_pod_fields(pod: kube.Pod) -> dict[str, Any]:
    spec = pod.spec
    if spec.node_name or spec.scheduling_gates or pod.status.phase in ("Succeeded", "Failed"):
        return {}
    alternatives = spec.affinity.node_affinity.required.node_selector_terms
    pins = [each for term in alternatives for each in term.match_fields]
    pinned = [(each.key, each.operator, len(each.values)) for each in pins] == [
        ("metadata.name", "In", 1)
    ]
    if len(alternatives) > 1 or (pins and not pinned) or spec.resource_claims:
        raise InvalidInput(
            f"the pod {fields.quote(pod.metadata.name)} has resource claims, or node affinity with "
            "several terms, which cannot be judged; leave it out of the listing"
        )
    expressions = alternatives[0].match_expressions if alternatives else []
    return _pod_fields(pod) | {
        "selector": _selector(kube.LabelSelector(spec.node_selector, expressions)),
        "node": pins[0].values[0] if pins else None,
        "tolerations": msgspec.to_builtins(spec.tolerations),
        "affinity": _terms(pod, spec.affinity.pod_affinity.required),
        "spread": [
            term | {"max_skew": rule.max_skew}
            for rule in spec.topology_spread_constraints
            if rule.when_unsatisfiable == "DoNotSchedule"
            for term in _terms(pod, [rule])
        ],
    }


def _terms(pod: kube.Pod, terms: Iterable[kube.Term]) -> list[dict[str, Any]]:
    """Terms that can pick no pod of this one's namespace are left out."""
    return [
        {"selector": _selector(term.label_selector), "topology": term.topology_key}
        for term in terms
        if term.label_selector is not None
        and (
            pod.metadata.namespace in term.namespaces
            or not term.namespaces
            or term.namespace_selector
        )
    ]


def _selector(given: kube.LabelSelector) -> Selector:
    equalities = [kube.Expression(key, "In", [value]) for key, value in given.match_labels.items()]
    requirements = []
    for each in (*equalities, *given.match_expressions):
        operator = _OPERATORS[fields.choice(each.operator, _OPERATORS, "operator")]
        if operator in ("in", "notin") and not each.values:
            raise InvalidInput(
                f"{each.operator} needs values, and {fields.quote(each.key)} has none"
            )
        if operator in "<>":
            fields.whole("".join(each.values[:1]), -(10**15), 10**15)
        requirements.append(Requirement(each.key, operator, tuple(each.values)))
    return Selector.of(requirements)


def _exact(given: Mapping[str, str]) -> Exact:
    return _total(
        {_RESOURCES.get(name, name): fields.field(name, quantities.kubernetes, value)}
        for name, value in given.items()
    )


def _total(parts: Iterable[Exact]) -> Exact:
    total: Exact = {}
    for part in parts:
        total |= {name: total.get(name, 0) + amount for name, amount in part.items()}
    return total


def _larger(a: Exact, b: Exact) -> Exact:
    return {name: max(a.get(name, amount), amount) for name, amount in (a | b).items()}


def _written(exact: Exact) -> dict[str, object]:
    held = {r: fields.field(r, quantities.held, r, amount) for r, amount in exact.items()}
    return quantities.write_fields(FrozenMap(held))
