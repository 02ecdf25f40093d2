"""The translation for a file, whose fleet users also ask about in our own terms, save, and import."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import structs

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import resources
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.footprints import Footprint
from moorage.formats.kubernetes.references import Unlisted
from moorage.formats.kubernetes.selectors import NOTHING, requiring
from moorage.formats.kubernetes.translation import (
    CLUSTER,
    HOSTNAME,
    Namespaces,
    Translator,
    allocatable,
    status_of,
)
from moorage.model import fields, limits, pod_labels
from moorage.model.errors import InvalidInput
from moorage.model.life import Life
from moorage.model.node import Node
from moorage.model.quantities import Amounts
from moorage.model.selectors import (
    CrossTenantSelector,
    Selector,
)
from moorage.model.workload import Workload, WorkloadSpec

GPU_VENDOR = "gpu_vendor"


class FileTranslator(Translator):
    """A namespace is a tenant, and a GPU is plain `gpu` on a node with the label `gpu_vendor`."""

    def __init__(self, hostnames: Mapping[str, str]) -> None:
        super().__init__()
        self._hostnames = hostnames  # by node name
        self.unchecked_volumes: list[InvalidInput] = []  # taken to allow any node

    def node(self, node: kube.Node, *, needs_cluster_label: bool) -> Node:
        room = allocatable(node)
        described, labels = self._node_fields(node, self._without_vendors(room))
        if product := labels.get("nvidia.com/gpu.product"):
            labels.setdefault("gpu_model", product)
        if len(vendors := _gpu_vendors(room)) == 1:
            labels.setdefault(GPU_VENDOR, vendors.pop())
        if needs_cluster_label:
            labels[CLUSTER] = "one"
        return Node(**described, labels=labels, status=status_of(node), listing="kubernetes")

    def _without_vendors(self, amounts: Amounts) -> Amounts:
        """Where slices list GPUs too, only the vendor's resource tells a device plugin's from those."""
        return amounts if self.devices.gpus else resources.without_vendors(amounts)

    def constrained(self, name: str, footprint: Footprint, constraints: bytes) -> Workload | None:
        """A bound pod with the rules that its replacement would have, for plans.

        None if it has resource claims, since no other node can be said to have its devices.
        """
        spec = msgspec.json.decode(constraints, type=kube.PodSpec)
        if spec.resource_claims:
            return None
        spec.volumes = [
            kube.Volume("", kube.ClaimReference(claim)) for claim in footprint.volume_claims
        ]
        own = kube.Metadata(name, namespace=footprint.namespace, labels=dict(footprint.labels))
        return self.pending(name, kube.Pod(own, spec), footprint)

    def _footprint_fields(self, footprint: Footprint, gpu: int) -> dict[str, Any]:
        namespace = footprint.namespace
        # Unlike the scheduler, a file has all its claims at the start, so the others need no label.
        claims = tuple(
            name for name in footprint.volume_claims if self._is_for_one_pod(namespace, name)
        )
        request = self._without_vendors(footprint.request)
        given = super()._footprint_fields(
            structs.replace(footprint, request=request, volume_claims=claims), gpu
        )
        if footprint.is_per_node:
            given["labels"][pod_labels.PER_NODE] = "true"
        return given | {"tenant": namespace}

    def _in_namespaces(self, pods: Selector, own: str, namespaces: Namespaces) -> Selector:
        if namespaces == (own,):
            return pods
        includes_own = namespaces is None or own in namespaces
        return CrossTenantSelector(pods.requirements, tenants=namespaces, includes_own=includes_own)

    def _by_name(self, rule: kube.Expression) -> kube.Expression:
        hostnames = [self._hostnames.get(name, name) for name in rule.values]
        return kube.Expression(HOSTNAME, rule.operator, hostnames)

    def _unusable_volume(self, pod: kube.Pod, error: InvalidInput) -> None:
        """A chart's volumes are made when it is installed, and a listing may lack a whole kind."""
        is_unlisted = isinstance(error, Unlisted)
        if isinstance(error, Unlisted) and self.references.has_any(
            error.kind, storage.StorageClass
        ):
            is_unlisted = False
        if pod.metadata.uid and not is_unlisted:
            raise error
        self.unchecked_volumes.append(error)

    def _finish(self, spec: WorkloadSpec, pod: kube.Pod, footprint: Footprint) -> WorkloadSpec:
        selector = spec.selector
        if vendors := _gpu_vendors(footprint.request):
            # Ruling the others out lets a pod use the GPUs of a fleet file that names no vendor.
            others = set(resources.GPU_VENDORS.values()) - vendors
            selector &= requiring(GPU_VENDOR, "notin", *others) if others else NOTHING
        priority = max(-limits.PRIORITY, min(pod.spec.priority or 0, limits.PRIORITY))
        return structs.replace(
            spec,
            selector=selector,
            node=fields.optional("nodeName", fields.name, pod.spec.node_name or None),
            life=Life(priority=priority),
        )


def _gpu_vendors(amounts: Amounts) -> set[str]:
    return {vendor for resource, vendor in resources.GPU_VENDORS.items() if amounts.get(resource)}
