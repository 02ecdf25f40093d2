"""Nodes and pods as a `Fleet` takes them, for files and for the live scheduler alike. No I/O.

What our model has no field for becomes a label that no real one can equal. A host port, for one, is a
label and an anti-affinity to that label.

Every scheduling rule is in `Translator`. Its two subclasses only say how things are named, and what
to do about a volume that cannot be used.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from moorage.formats.kubernetes import (
    budgets,
    groups,
    resources,
    selectors,
    volumes,
)
from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.devices import Devices
from moorage.formats.kubernetes.footprints import Footprint, PodTerm, pod_term
from moorage.formats.kubernetes.references import References
from moorage.formats.kubernetes.resource_claims import ResourceClaims
from moorage.formats.kubernetes.selectors import NOTHING, requiring
from moorage.formats.kubernetes.volumes import VolumeNeeds, Volumes
from moorage.model import fields, limits, pod_labels, quantities
from moorage.model.claims import Item, Kind
from moorage.model.errors import InvalidInput
from moorage.model.frozen import FrozenMap
from moorage.model.node import Status
from moorage.model.quantities import DEVICE, Amounts
from moorage.model.rules import ScopedSpread
from moorage.model.selectors import (
    EVERYTHING,
    Requirement,
    Selector,
    label_key,
)
from moorage.model.taints import Toleration
from moorage.model.workload import Workload, WorkloadSpec, assemble, spec_of

Namespaces = tuple[str, ...] | None  # None is all of them

NAME, CLUSTER = "@name", "@cluster"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REFERENCED = (kube.Namespace, *storage.TYPES, *dra.TYPES, *groups.TYPES, budgets.Budget)

_STATUS: dict[str, Status] = {"True": "ready", "False": "down"}
_SPREAD_BY_DEFAULT = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
_LABELS_OF_ONE_POD = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "controller-revision-hash",
)


class Stock(NamedTuple):
    kind: Kind
    source: Hashable
    items: Sequence[Item]


class Translator:
    """Its methods raise `InvalidInput` for an object that is malformed or cannot be judged."""

    def __init__(self) -> None:
        self.references = references = References()
        self.volumes, self.devices = Volumes(references, self._by_name), Devices(self._by_name)
        self.resource_claims = ResourceClaims(references, self.devices, self._by_name)

    def put(self, old: kube.Resource | None, new: kube.Resource | None) -> list[Stock]:
        """Take a change of an object of the `REFERENCED` types. Returns what that changes of the items."""
        if new is not None:
            self.references.put(new)
        elif old is not None:
            self.references.remove(old)
        if isinstance(old, dra.ResourceSlice | None) and isinstance(new, dra.ResourceSlice | None):
            return [Stock("device", *own) for own in self.devices.restock(old, new)]
        return [Stock("volume", *own) for own in self.volumes.restock(old, new)]

    def bound(self, name: str, footprint: Footprint, uid: str) -> Workload:
        namespace = footprint.namespace
        devices = self.resource_claims.of_bound(namespace, footprint.resource_claims, uid)
        workload = self.references.cached(
            (footprint, devices.gpu),
            lambda: Workload(name, **self._footprint_fields(footprint, devices.gpu)),
        ).named(name)
        if not (devices.claims or footprint.volume_claims):
            return workload
        attachments = self.volumes.attachments(namespace, footprint.volume_claims)
        spec = structs.replace(spec_of(workload), claims=devices.claims, attachments=attachments)
        return assemble(name, spec)

    def pending(self, name: str, pod: kube.Pod, footprint: Footprint) -> Workload:
        spec, namespace = pod.spec, pod.metadata.namespace
        groups.check(pod)
        devices = self.resource_claims.of_pending(pod)
        volumes = sorted(self._volume_needs(pod), key=lambda needs: needs.size)
        given = self._footprint_fields(footprint, devices.gpu)
        nodes = selectors.of_labels(kube.LabelSelector(spec.node_selector))
        nodes &= selectors.of_node_terms(spec.affinity.node_affinity.required, self._by_name)
        given["anti_affinity"] += [
            {
                "selector": self._within(
                    requiring(_claim_label(claim), "exists"), namespace, (namespace,)
                ),
                "topology": CLUSTER,
            }
            for claim in footprint.volume_claims
            if self._is_for_one_pod(namespace, claim)
        ]
        given["selector"] = reduce(and_, (needs.nodes for needs in volumes), nodes)
        soft = [rule for rule in spec.topology_spread_constraints if rule.is_soft]
        workload = Workload(
            name,
            **given,
            tolerations=msgspec.to_builtins(spec.tolerations),
            affinity=self._affinity(pod),
            prefer=[
                {
                    "selector": selectors.of_node_term(term.preference, self._by_name),
                    "weight": term.weight,
                }
                for term in spec.affinity.node_affinity.preferred
            ]
            + [{"selector": requiring(label_key(rule.topology_key), "exists")} for rule in soft],
            soft_spread=self._soft_spreads(pod, soft)
            or self._default_spreads(pod, has_gpus=bool(devices.gpu or "gpu" in footprint.request)),
        )
        plain = spec_of(workload)
        whole = structs.replace(
            plain,
            spread=tuple(self._spreads(pod, nodes, plain.tolerations)),
            claims=(*(needs.claim for needs in volumes if needs.claim), *devices.claims),
            attachments=self.volumes.attachments(namespace, footprint.volume_claims),
        )
        return assemble(name, self._finish(whole, pod, footprint))

    def _footprint_fields(self, footprint: Footprint, gpu: int) -> dict[str, Any]:
        """`gpu` is what its resource claims add."""
        namespace, labels = footprint.namespace, dict(footprint.labels)
        terms: list[tuple[Selector, str | None]] = [
            (self._within(term.pods, namespace, self._namespaces_of(term)), term.topology)
            for term in footprint.anti_affinity
            if term.pods != NOTHING
        ]
        for port, address in footprint.host_ports:
            # A pod that listens on all addresses repels every user of the port, and is repelled by them.
            any_address = pod_labels.HOST_PORT + port
            own = f"{any_address}/{address}" if address else any_address
            labels |= {any_address: "used", own: "used"}
            terms.append((self._within(requiring(own, "exists"), namespace, None), None))
        labels |= {_claim_label(claim): "used" for claim in footprint.volume_claims}
        anti_affinity = [
            {"selector": pods, "topology": topology} for pods, topology in terms if pods != NOTHING
        ]
        request = footprint.request
        if gpu >= DEVICE or (gpu and "gpu" not in request):
            request = FrozenMap(request, gpu=request.get("gpu", 0) + gpu)
        given: dict[str, Any] = {"labels": labels, "anti_affinity": anti_affinity}
        for term, weight in footprint.preferred:
            pods = self._within(term.pods, namespace, self._namespaces_of(term))
            rule = {"selector": pods, "topology": term.topology, "weight": abs(weight)}
            if NOTHING not in (term.pods, pods):
                given.setdefault(
                    "soft_affinity" if weight > 0 else "soft_anti_affinity", []
                ).append(rule)
        return quantities.write_fields(request) | given

    def _affinity(self, pod: kube.Pod) -> list[dict[str, Any]]:
        """Another pod counts only if it matches every one of the terms."""
        terms = [pod_term(pod, term) for term in pod.spec.affinity.pod_affinity.required]
        if not terms:
            return []
        named = [set(names) for names in map(self._namespaces_of, terms) if names is not None]
        peers = self._within(
            reduce(and_, (term.pods for term in terms)),
            pod.metadata.namespace,
            tuple(sorted(set.intersection(*named))) if named else None,
        )
        return [{"selector": peers, "topology": term.topology} for term in terms]

    def _spreads(
        self, pod: kube.Pod, nodes: Selector, tolerations: tuple[Toleration, ...]
    ) -> Iterator[ScopedSpread]:
        constraints, namespace = pod.spec.topology_spread_constraints, pod.metadata.namespace
        hard = [rule for rule in constraints if not rule.is_soft]
        labelled = Selector.of(Requirement(rule.topology_key, "exists") for rule in hard)
        for rule in hard:
            pods = selectors.of_pods(rule, pod.metadata.labels)
            yield ScopedSpread(
                selector=self._within(
                    NOTHING if pods == EVERYTHING else pods, namespace, (namespace,)
                ),
                topology=fields.field("topologyKey", label_key, rule.topology_key),
                max_skew=fields.field("maxSkew", fields.whole, rule.max_skew, 1, 2**31),
                strict=False,
                nodes=labelled if rule.node_affinity_policy == "Ignore" else labelled & nodes,
                tolerations=tolerations if rule.node_taints_policy == "Honor" else None,
                min_domains=fields.field("minDomains", fields.whole, rule.min_domains, 1, 2**31),
            )

    def _soft_spreads(
        self, pod: kube.Pod, rules: Sequence[kube.SpreadConstraint]
    ) -> list[dict[str, Any]]:
        namespace = pod.metadata.namespace
        return [
            {
                "selector": self._within(pods, namespace, (namespace,)),
                "topology": rule.topology_key,
                "max_skew": min(rule.max_skew, limits.WORKLOADS),
            }
            for rule in rules
            if (pods := selectors.of_pods(rule, pod.metadata.labels)) not in (NOTHING, EVERYTHING)
        ]

    def _default_spreads(self, pod: kube.Pod, *, has_gpus: bool) -> list[dict[str, Any]] | None:
        """A controller's replicas keep apart, unless they ask for GPUs, which that would strand."""
        own = pod.metadata
        is_replica = any(
            o.controller and o.kind in _SPREAD_BY_DEFAULT for o in own.owner_references
        )
        if not is_replica or has_gpus or pod.spec.topology_spread_constraints:
            return None
        common = {key: value for key, value in own.labels.items() if key not in _LABELS_OF_ONE_POD}
        peers = selectors.of_labels(kube.LabelSelector(common))
        within = self._within(peers, own.namespace, (own.namespace,))
        return [{"selector": within}, {"selector": within, "topology": ZONE}] if common else None

    def _namespaces_of(self, term: PodTerm) -> Namespaces:
        if term.namespace_selector is None:
            return term.namespaces
        if term.namespace_selector == EVERYTHING:
            return None
        known = (namespace.metadata for namespace in self.references.all(kube.Namespace))
        picked = (own.name for own in known if term.namespace_selector.matches(own.labels))
        return tuple(sorted({*term.namespaces, *picked}))

    def _within(self, pods: Selector, own: str, namespaces: Namespaces) -> Selector:
        """The `pods` of those namespaces, for a rule of a pod in the namespace `own`."""
        return NOTHING if namespaces == () else self._in_namespaces(pods, own, namespaces)

    def _is_for_one_pod(self, namespace: str, name: str) -> bool:
        claim = self.references.get(storage.VolumeClaim, name, namespace)
        return claim is not None and claim.is_for_one_pod

    def _volume_needs(self, pod: kube.Pod) -> Iterator[VolumeNeeds]:
        if any(volume.is_inline_disk for volume in pod.spec.volumes):
            cause = "has an inline cloud, iSCSI or RBD disk; use a claim"
            self._unusable_volume(pod, InvalidInput(cause))
        for name, is_ephemeral in dict(volumes.claim_names(pod)).items():
            try:
                yield self.volumes.needs(pod, name, is_ephemeral=is_ephemeral)
            except InvalidInput as error:
                self._unusable_volume(pod, error)

    def _node_fields(self, node: kube.Node, room: Amounts) -> tuple[dict[str, Any], dict[str, str]]:
        """With its labels apart."""
        name, amounts = node.metadata.name, {r: n for r, n in room.items() if r != "pods"}
        if claimed := self.devices.gpus[name]:
            amounts["gpu"] = amounts.get("gpu", 0) + claimed * DEVICE
        described = {
            "name": name,
            **quantities.write_fields(FrozenMap(amounts)),
            "gpu_memory": _gpu_memory(node.metadata.labels),
            "max_workloads": room.get("pods"),
            "taints": msgspec.to_builtins(node.spec.taints),
        }
        return described, node.metadata.labels | self.volumes.attach_limits(name)

    def _in_namespaces(self, pods: Selector, own: str, namespaces: Namespaces) -> Selector:
        raise NotImplementedError

    def _by_name(self, rule: kube.Expression) -> kube.Expression:
        raise NotImplementedError

    def _unusable_volume(self, pod: kube.Pod, error: InvalidInput) -> None:
        raise NotImplementedError

    def _finish(self, spec: WorkloadSpec, pod: kube.Pod, footprint: Footprint) -> WorkloadSpec:
        raise NotImplementedError


def allocatable(node: kube.Node) -> Amounts:
    return resources.amounts(resources.allocatable(node))


def status_of(node: kube.Node) -> Status:
    return _STATUS.get(node.readiness, "unresponsive")


def _gpu_memory(labels: Mapping[str, str]) -> str | None:
    """A time-sliced card counts as several GPUs, which share the memory that its label gives."""
    mib, replicas = (labels.get(f"nvidia.com/gpu.{key}", "") for key in ("memory", "replicas"))
    if not mib.isdecimal():
        return None
    slices = fields.whole(replicas, 0, 10**6) if replicas.isdecimal() else 1
    return f"{fields.whole(mib, 0, 10**9) // max(slices, 1)}Mi"


def _claim_label(name: str) -> str:
    return pod_labels.CLAIM + name
