"""What must be written about a pod's volumes and resource claims before its bind. No I/O.

Each function gives the next write from the objects as they are now. So a write that may or may not have
landed needs no undoing, and a new leader goes on where the last one stopped.
"""

from typing import Any, NamedTuple

from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import resource_claims, volumes
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.translation import Translator
from moorage.model.claims import Allocation
from moorage.model.errors import InvalidInput
from moorage.model.records import Placement, spec_in


class Write(NamedTuple):
    """A merge patch of that very version of `item`."""

    item: kube.Resource
    body: dict[str, Any]
    part: str = ""


def has_claims(pod: kube.Pod) -> bool:
    return bool(pod.spec.resource_claims) or any(volumes.claim_names(pod))


def next_write(translator: Translator, pod: kube.Pod, placement: Placement) -> Write | None:
    """None once all are done. Raises `InvalidInput` if what was chosen can no longer be had."""
    claims, namespace, node = (
        spec_in(placement).claims,
        pod.metadata.namespace,
        placement.node or "",
    )
    chosen = {(claim.kind, claim.name): claim.allocation for claim in claims}
    for name, _ in volumes.claim_names(pod):
        if allocation := chosen.get(("volume", f"{namespace}/{name}")):
            claim = translator.references.require(storage.VolumeClaim, name, namespace)
            if write := _volume_write(translator, claim, allocation, node):
                return write
    for own in pod.spec.resource_claims:
        if name := resource_claims.claim_name(pod, own) or "":
            allocation = chosen.get(("device", f"{namespace}/{name}")) or chosen["device", own.name]
            assert allocation is not None
            wanted = translator.references.require(dra.ResourceClaim, name, namespace)
            if write := _device_write(translator, wanted, allocation, pod, node):
                return write
    return None


def _volume_write(
    translator: Translator, claim: storage.VolumeClaim, allocation: Allocation, node: str
) -> Write | None:
    if claim.is_bound or _is_under_way(translator, claim):
        return None
    if allocation.node is not None:
        return Write(claim, {"metadata": {"annotations": {storage.SELECTED_NODE: node}}})
    name, own = str(allocation.takes[0].item), claim.metadata
    volume = translator.references.require(storage.PersistentVolume, name)
    if volume.claimed_by or volume.metadata.deletion_timestamp:
        raise InvalidInput(f"the volume {name} has been taken")
    reference = {
        "kind": claim.KIND.name,
        "apiVersion": claim.KIND.version,
        "namespace": own.namespace,
        "name": own.name,
        "uid": own.uid,
        "resourceVersion": own.resource_version,
    }
    metadata = {"annotations": {storage.BOUND_BY_CONTROLLER: "yes"}}
    return Write(volume, {"metadata": metadata, "spec": {"claimRef": reference}})


def _is_under_way(translator: Translator, claim: storage.VolumeClaim) -> bool:
    is_selected = storage.SELECTED_NODE in claim.metadata.annotations
    return is_selected or translator.volumes.kept_for(claim) is not None


def are_volumes_bound(translator: Translator, pod: kube.Pod) -> bool:
    """After the writes. Raises `InvalidInput` if a provisioner or the volume controller has given up."""
    are_bound = True
    for name, _ in volumes.claim_names(pod):
        claim = translator.references.require(storage.VolumeClaim, name, pod.metadata.namespace)
        if not (claim.is_bound or claim.spec.volume_name or _is_under_way(translator, claim)):
            raise InvalidInput(f"the claim {name} could not be given a volume there")
        volume = translator.references.get(storage.PersistentVolume, claim.spec.volume_name)
        are_bound &= claim.is_bound and volume is not None
    return are_bound


def _device_write(
    translator: Translator,
    claim: dra.ResourceClaim,
    allocation: Allocation,
    pod: kube.Pod,
    node: str,
) -> Write | None:
    own, status = claim.metadata, dict[str, Any]()
    if own.deletion_timestamp:
        raise InvalidInput(f"the claim {own.name} is being deleted")
    if (given := translator.resource_claims.allocation(claim)) is None:
        if dra.FINALIZER not in own.finalizers:
            return Write(claim, {"metadata": {"finalizers": [*own.finalizers, dra.FINALIZER]}})
        status["allocation"] = translator.resource_claims.written(claim, allocation.takes, node)
    elif [take.item for take in given.takes] != [take.item for take in allocation.takes]:
        raise InvalidInput(f"the claim {own.name} has been given other devices")
    if pod.metadata.uid not in claim.consumers:
        consumer = dra.Consumer("pods", pod.metadata.name, pod.metadata.uid)
        status["reservedFor"] = [*claim.status.reserved_for, consumer]
    return Write(claim, {"status": status}, "/status") if status else None


def next_undoing(translator: Translator, pod: kube.Pod) -> Write | None:
    """For a pod that has no room: give up its claims' devices, unless another pod has them too."""
    for name in resource_claims.claim_names(pod):
        claim = translator.references.get(dra.ResourceClaim, name, pod.metadata.namespace)
        if claim is None or claim.status.allocation is None:
            continue
        others = [own for own in claim.status.reserved_for if own.uid != pod.metadata.uid]
        if not others:
            freed = {"reservedFor": None, "allocation": None, "devices": None}
            return Write(claim, {"status": freed}, "/status")
        if others != claim.status.reserved_for:
            return Write(claim, {"status": {"reservedFor": others}}, "/status")
    return None
