"""The Kubernetes objects of one file, and the fleet that they describe.

A malformed object gets a warning, and never rejects the file. Of a bound pod only its footprint and
its constraints are kept, one copy for all replicas, so that the largest clusters fit in memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import structs

from moorage.formats.kubernetes import controllers, groups, helm, validation
from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.file_translation import FileTranslator
from moorage.formats.kubernetes.footprints import Footprint, constraints_of, state_of_bound
from moorage.formats.kubernetes.objects import Key
from moorage.formats.kubernetes.reading import Item
from moorage.formats.kubernetes.references import key_of
from moorage.formats.kubernetes.selectors import BoundSelector
from moorage.formats.kubernetes.translation import HOSTNAME, REFERENCED, Stock
from moorage.formats.text.document import file_error, file_warning
from moorage.model import fields, limits
from moorage.model.claims import claimed_gpus
from moorage.model.errors import InvalidInput
from moorage.model.frozen import shared
from moorage.model.node import Node
from moorage.model.records import State
from moorage.model.selectors import Selector
from moorage.model.workload import Workload, assemble, spec_of

if TYPE_CHECKING:
    from moorage.placement.engine import Engine

NO_NAMESPACES = "picks namespaces by their labels, and none is listed; list namespaces too"

_NAMESPACE_NAME = "kubernetes.io/metadata.name"  # a label of every namespace
# By kind and API group.
_TYPES: dict[str, dict[str, type[kube.Resource]]] = {
    "HorizontalPodAutoscaler": {"autoscaling": kube.Autoscaler},
    **{kind: dict.fromkeys(own, kube.Controller) for kind, own in controllers.GROUPS.items()},
}
for _type in (kube.Node, kube.Pod, kube.PriorityClass, *REFERENCED):
    _TYPES.setdefault(_type.KIND.name, {})[_type.KIND.version.rpartition("/")[0]] = _type


class BoundPod(NamedTuple):
    node: str
    state: State
    footprint: Footprint
    constraints: bytes
    uid: str  # only of one with resource claims


class Unbound(NamedTuple):
    """A pod that has no node yet, or a controller. `content` is text if it is malformed: the cause."""

    line: int | None
    content: kube.Pod | kube.Controller | str


class Listing:
    def __init__(self, name: str, items: Iterable[Item]) -> None:
        self.name = name
        self.nodes: dict[str, kube.Node] = {}
        self.bound: dict[Key, BoundPod] = {}
        self.unbound: dict[tuple[str, Key], Unbound] = {}  # by kind and key
        self.referenced: dict[tuple[type, Key], kube.Resource] = {}
        self.group_nodes: dict[groups.GroupKey, str] = {}  # where each has a pod
        self.succeeded: dict[groups.GroupKey, list[kube.Pod]] = {}
        self.priority_classes: dict[str, kube.PriorityClass] = {}
        self.min_replicas: dict[tuple[str, Key], int] = {}  # by the controller's kind and key
        self.daemon_nodes: dict[Key, set[str]] = {}  # where each DaemonSet has a bound pod
        self.has_other_kinds = False  # than nodes, and pods that count
        self.has_uncounted_pods = False
        self._held_nodes: set[str] = set()  # nodes with a pod that cannot be read
        self._footprints: dict[Footprint, Footprint] = {}
        self._constraints: dict[bytes, bytes] = {}
        for line, item in items:
            self._add(line, item)
            if (
                len(self.nodes) > limits.NODES
                or len(self.bound) + len(self.unbound) > limits.WORKLOADS
            ):
                cause = f"is over the limit of {limits.NODES:,} nodes or {limits.WORKLOADS:,} pods"
                raise file_error(name, None, cause)

    def _add(self, line: int | None, item: Any) -> None:
        if not isinstance(item, dict) or not item.get("kind"):
            file_warning(self.name, line, f"{fields.quote(item)} has no kind, and is left out")
            return
        kind, version = str(item["kind"]), item.get("apiVersion")
        group = str(version).rpartition("/")[0]
        is_manifest = not _text_at(item, "metadata", "uid")
        if is_manifest and helm.is_skipped_at_install(item):
            self.has_other_kinds = True
            return
        self.has_other_kinds |= kind not in ("Node", "Pod") and "metadata" in item
        types = _TYPES.get(kind, {})
        if (own_type := types.get(group) if version else next(iter(types.values()), None)) is None:
            if validation.makes_pods(item):
                self.has_uncounted_pods = True
                cause = "is of an unknown kind or apiVersion, so its pods are not counted"
                self._warn_of_manifest(line, item, cause)
            return
        try:
            with _as_invalid_input():
                self._keep(line, kind, kube.convert(item, own_type))
        except InvalidInput as error:
            self._leave_out(line, kind, item, str(error))
            return
        if (kind == "Pod" or kind in controllers.GROUPS) and is_manifest:
            for key in validation.misplaced_resources(item):
                cause = "is not counted; write it under resources.requests or resources.limits"
                self._warn_of_manifest(line, item, f"has {fields.quote(key)}, which {cause}")

    def _warn_of_manifest(self, line: int | None, item: dict[str, Any], cause: str) -> None:
        name = _text_at(item, "metadata", "name") or "unnamed"
        file_warning(self.name, line, f"{fields.quote(item['kind'])} {name} {cause}")

    def _keep(self, line: int | None, kind: str, item: kube.Resource) -> None:
        namespace = fields.field("namespace", fields.name, item.metadata.namespace)
        key = namespace, fields.field("name", fields.name, item.metadata.name)
        group = groups.group_of(item) if isinstance(item, kube.Pod) else None
        if isinstance(item, kube.Pod) and item.has_ended:
            if group and item.status.phase == "Succeeded":
                self.succeeded.setdefault(group, []).append(item)
            return
        if isinstance(item, kube.Pod) and item.spec.node_name:
            footprint, constraints = Footprint.of(item), constraints_of(item)
            self.bound[key] = BoundPod(
                item.spec.node_name,
                state_of_bound(item),
                self._footprints.setdefault(footprint, footprint),
                self._constraints.setdefault(constraints, constraints),
                item.metadata.uid if footprint.resource_claims else "",
            )
            if group and not item.metadata.deletion_timestamp:
                self.group_nodes[group] = item.spec.node_name
            for owner in item.metadata.owner_references:
                if owner.kind == "DaemonSet":
                    nodes = self.daemon_nodes.setdefault((namespace, owner.name), set())
                    nodes.add(item.spec.node_name)
            if item.metadata.uid or item.status.phase:
                return  # else it is a manifest that names its node, and may be asked about too
        if not isinstance(item, storage.VolumeClaim | storage.PersistentVolume):
            # They can be larger than all the rest.
            item.metadata.annotations = groups.relevant(item.metadata.annotations)
        match item:
            case kube.Pod() | kube.Controller():
                if item.metadata.generate_name and (kind, key) in self.unbound:
                    key = key[0], f"{key[1]}-{len(self.unbound)}"
                    item.metadata.name = key[1]
                self._put(self.unbound, (kind, key), Unbound(line, item), line, kind, key[1])
            case kube.Node():
                self._put(self.nodes, key[1], item, line, kind, key[1])
            case kube.Autoscaler():
                target = item.spec.scale_target_ref
                self.min_replicas[target.kind, (namespace, target.name)] = item.spec.min_replicas
            case kube.PriorityClass():
                self.priority_classes[key[1]] = item
            case _:
                if isinstance(item, kube.Namespace):
                    item.metadata.labels[_NAMESPACE_NAME] = key[1]
                self.referenced[type(item), key_of(item)] = item

    def lists(self, kind: type[kube.Resource]) -> bool:
        return any(own is kind for own, _ in self.referenced)

    def _put(
        self,
        table: dict[Any, Any],
        key: object,
        value: object,
        line: int | None,
        kind: str,
        name: str,
    ) -> None:
        if key in table:
            file_warning(self.name, line, f"{kind} {name} is given twice; the last one counts")
        table[key] = value

    def _leave_out(self, line: int | None, kind: str, item: dict[str, Any], cause: str) -> None:
        namespace = _text_at(item, "metadata", "namespace") or "default"
        name = _text_at(item, "metadata", "name") or "unnamed"
        if kind == "Pod" and _text_at(item, "status", "phase") in ("Succeeded", "Failed"):
            return
        if kind == "Pod" and (node := _text_at(item, "spec", "nodeName")):
            self._hold_node(node, (namespace, name), cause)
        elif kind == "Pod" or kind in controllers.GROUPS:
            self.unbound[kind, (namespace, name)] = Unbound(line, cause)
        else:
            file_warning(self.name, line, f"{kind} {name} is left out: {cause}")

    def _hold_node(self, node: str, pod: Key, cause: str) -> None:
        """What is free beside a pod that cannot be read is unknown."""
        self._held_nodes.add(node)
        file_warning(self.name, None, f"Pod {'/'.join(pod)}: {cause}; {node} takes no more work")

    def translator(self, *others: "Listing") -> tuple[FileTranslator, list[Stock]]:
        """It also knows the objects of `others`, whose versions come first."""
        referenced: dict[tuple[type, Key], kube.Resource] = {}
        hostnames, stock = {}, []
        for listing in (self, *others):
            referenced |= listing.referenced
            for name, node in listing.nodes.items():
                hostnames[name] = node.metadata.labels.get(HOSTNAME, name)
            used = {key[0] for key in listing.bound} | {key[0] for _, key in listing.unbound}
            for name in used:
                unlisted = kube.Namespace(kube.Metadata(name, labels={_NAMESPACE_NAME: name}))
                referenced.setdefault((kube.Namespace, key_of(unlisted)), unlisted)
        translator = FileTranslator(hostnames)
        for item in referenced.values():
            try:
                stock += translator.put(None, item)
            except InvalidInput as error:
                cause = f"{item.KIND.name} {item.metadata.name} is left out: {error}"
                file_warning(self.name, None, cause)
        for kind in REFERENCED:
            if not translator.references.has_any(kind):
                translator.references.unlisted[kind] = f"add {kind.KIND.plural} to the kubectl get"
        return translator, stock

    @cached_property
    def _own_translator(self) -> tuple[FileTranslator, list[Stock]]:
        return self.translator()

    def stock(self, engine: "Engine") -> None:
        """Give a fleet the volumes and devices, with those that are allocated kept for good."""
        translator, stock = self._own_translator
        for kind, source, items in stock:
            engine.inventories[kind].stock(source, items)
        for claim in self.referenced.values():
            if isinstance(claim, dra.ResourceClaim):
                try:
                    allocation = translator.resource_claims.allocation(claim)
                    engine.inventories["device"].hold(str(claim), allocation)
                except InvalidInput as error:
                    file_warning(self.name, None, f"ResourceClaim {claim} is left out: {error}")

    def fleet(
        self,
    ) -> tuple[list[tuple[Node, dict[str, Any]]], list[tuple[Workload, dict[str, Any]]]]:
        """The nodes and the bound pods, each with the fields that a fleet file would add to it."""
        translator, nodes, workloads = self._own_translator[0], {}, []
        has_exclusive_claims = any(
            isinstance(claim, storage.VolumeClaim) and claim.is_for_one_pod
            for claim in self.referenced.values()
        )
        for name, node in self.nodes.items():
            try:
                nodes[name] = translator.node(node, needs_cluster_label=has_exclusive_claims)
            except InvalidInput as error:
                file_warning(self.name, None, f"Node {name} is left out: {error}")
        if not nodes:
            cause = "lists no nodes; save it with kubectl get nodes,pods -A -o json"
            raise file_error(self.name, None, cause)
        translated: dict[tuple[Footprint, bytes, str], tuple[Workload, bool]] = {}
        for key, pod in self.bound.items():
            try:
                if pod.node in nodes:
                    if (replica := (pod.footprint, pod.constraints, pod.uid)) not in translated:
                        translated[replica] = self._translate(translator, key, pod)
                    workload, is_pinned = translated[replica]
                    on_node = _on_node(workload.named(key[1]), nodes[pod.node], is_pinned=is_pinned)
                    where = {"node": pod.node, "state": pod.state, "pinned": is_pinned}
                    workloads.append((on_node, where | _devices_of(workload)))
            except InvalidInput as error:
                self._hold_node(pod.node, key, str(error))
        terms = (term for footprint, *_ in translated for term in footprint.anti_affinity)
        picks_namespaces = any(needs_namespace_labels(term.namespace_selector) for term in terms)
        if picks_namespaces and not self.lists(kube.Namespace):
            file_warning(self.name, None, f"a bound pod {NO_NAMESPACES}")
        return [(node, {"holds": self._holds(name)}) for name, node in nodes.items()], workloads

    def _translate(
        self, translator: FileTranslator, key: Key, pod: BoundPod
    ) -> tuple[Workload, bool]:
        """With whether to pin it: one whose constraints cannot be judged still takes its room."""
        try:
            workload = translator.constrained(key[1], pod.footprint, pod.constraints)
        except InvalidInput as error:
            plain = translator.bound(key[1], pod.footprint, pod.uid)
            cause = f"Pod {'/'.join(key)}: {error}; it counts as pinned to its node"
            file_warning(self.name, None, cause)
            return plain, True
        return workload or translator.bound(key[1], pod.footprint, pod.uid), workload is None

    def _holds(self, node: str) -> list[dict[str, str]]:
        if self.nodes[node].spec.unschedulable:
            return [{"owner": "kubernetes", "reason": "cordoned"}]
        if node in self._held_nodes:
            return [{"owner": "kubernetes", "reason": "has a pod that cannot be read"}]
        return []


def _devices_of(workload: Workload) -> dict[str, object]:
    spec = spec_of(workload)
    claimed = claimed_gpus(spec.claims, spec.request.get("gpu", 0)) if spec.claims else ()
    return {"gpus": claimed} if claimed else {}


def _on_node(workload: Workload, node: Node, *, is_pinned: bool) -> Workload:
    spec = spec_of(workload)
    if is_pinned:
        spec = structs.replace(spec, node=node.name)
    elif (own := spec.selector).choices:
        selector = BoundSelector(own.requirements, own.choices, own.narrowed_to(node.labels))
        spec = shared(structs.replace(spec, selector=selector))
    return assemble(workload.name, spec)


def needs_namespace_labels(selector: Selector | None) -> bool:
    """A pod says which namespace it is in, but only the namespace itself has its labels."""
    return selector is not None and any(r.key != _NAMESPACE_NAME for r in selector.requirements)


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
    except RecursionError:
        raise InvalidInput("is nested too deeply") from None


def _text_at(item: dict[str, Any], outer: str, key: str) -> str:
    value = item[outer].get(key) if isinstance(item.get(outer), dict) else None
    return value[: limits.NAME] if isinstance(value, str) and value.isprintable() else ""
