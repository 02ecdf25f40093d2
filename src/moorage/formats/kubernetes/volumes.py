"""Volumes as a `Fleet` takes them. No I/O.

a bound claim            a selector of the nodes that can mount its volume
an unbound one           a `Claim`, if its class is WaitForFirstConsumer
a volume that is free    an item. The smallest is taken first
a provisioner            an item that is taken last, and is never used up
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from msgspec import Struct

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import selectors
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.references import References
from moorage.formats.kubernetes.selectors import NameRule
from moorage.model import fields, pod_labels, quantities
from moorage.model.claims import Attachment, Capacity, Claim, Item, Request
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY
from moorage.model.selectors import EVERYTHING, Selector

SourceItems = tuple[Hashable, list[Item]]  # the arguments of `Inventory.stock`


class FreeVolume(Item, frozen=True, eq=False, kw_only=True):
    """Its id is its name."""

    volume: storage.PersistentVolume
    size: Fraction


class Provisioner(Item, frozen=True, eq=False, kw_only=True):
    storage_class: str
    largest: Fraction | float = math.inf


class VolumeRequest(Struct, frozen=True, cache_hash=True):
    storage_class: str
    size: Fraction
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    selector: Selector
    is_provisioned: bool  # its node has been selected already, so no existing volume will do

    def __call__(self, item: Item) -> Capacity | None:
        if isinstance(item, Provisioner):
            fits = item.storage_class == self.storage_class and item.largest >= self.size
            return EMPTY if fits else None
        assert isinstance(item, FreeVolume)
        spec = item.volume.spec
        fits = (
            not self.is_provisioned
            and storage.class_of(item.volume) == self.storage_class
            and item.size >= self.size
            and self.access_modes.issubset(spec.access_modes)
            and (spec.volume_mode, spec.volume_attributes_class_name)
            == (self.volume_mode, self.attributes_class)
            and self.selector.matches(item.volume.metadata.labels)
        )
        return EMPTY if fits else None


class VolumeNeeds(NamedTuple):
    nodes: Selector
    claim: Claim | None = None
    size: Fraction = Fraction()


class Volumes:
    def __init__(self, references: References, by_name: NameRule) -> None:
        self._references, self._by_name = references, by_name
        self._kept_for: dict[kube.Key, set[str]] = {}  # volumes, by the claim that they name
        self._capacities: dict[str, dict[kube.Key, storage.StorageCapacity]] = {}  # by class

    # What there is

    def restock(
        self, old: kube.Resource | None, new: kube.Resource | None
    ) -> Iterator[SourceItems]:
        """After a change of any object."""
        item, references = new or old, self._references
        if isinstance(item, storage.PersistentVolume):
            if isinstance(old, storage.PersistentVolume) and old.claimed_by:
                self._kept_for[old.claimed_by].discard(item.metadata.name)
                if not self._kept_for[old.claimed_by]:
                    del self._kept_for[old.claimed_by]
            if new and item.claimed_by:
                self._kept_for.setdefault(item.claimed_by, set()).add(item.metadata.name)
            yield item.path, self._free_volume(item) if new else []
        elif isinstance(item, storage.StorageCapacity):
            of_class = self._capacities.setdefault(item.storage_class_name, {})
            of_class[item.key] = item
            if new is None:
                del of_class[item.key]
            yield item.path, self._provisioner(item.storage_class_name, item) if new else []
        elif isinstance(item, storage.StorageClass):
            yield from self._provisioners(item.metadata.name)
        elif isinstance(item, storage.CsiDriver):
            for own in references.all(storage.StorageClass):
                if own.provisioner == item.metadata.name:
                    yield from self._provisioners(own.metadata.name)

    def _free_volume(self, volume: storage.PersistentVolume) -> list[Item]:
        is_taken = volume.claimed_by or volume.metadata.deletion_timestamp
        if is_taken or volume.status.phase not in ("Available", ""):
            return []
        reach, size = selectors.of_volume(volume, self._by_name), _size(volume.spec.capacity)
        name = volume.metadata.name
        return [FreeVolume(id=name, reach=reach, rank=float(size), volume=volume, size=size)]

    def _provisioners(self, name: str) -> Iterator[SourceItems]:
        yield (storage.StorageClass, name), self._provisioner(name, None)
        for capacity in self._capacities.get(name, {}).values():
            yield capacity.path, self._provisioner(name, capacity)

    def _provisioner(self, name: str, capacity: storage.StorageCapacity | None) -> list[Item]:
        """A class has one for each report of capacity, or just one if its driver gives no reports."""
        own = self._references.get(storage.StorageClass, name)
        if own is None or own.provisioner in ("", "kubernetes.io/no-provisioner"):
            return []
        driver = self._references.get(storage.CsiDriver, own.provisioner)
        if bool(driver and driver.spec.storage_capacity) != (capacity is not None):
            return []
        reach = self._allowed_nodes(own)
        largest: Fraction | float = math.inf
        if capacity is not None:
            if capacity.node_topology is None:
                return []
            reach &= selectors.of_labels(capacity.node_topology)
            largest = _size({"storage": capacity.maximum_volume_size or capacity.capacity})
        return [
            Provisioner(
                id=(name, capacity and capacity.key),
                reach=reach,
                rank=math.inf,
                capacity=EMPTY,
                pins=True,
                storage_class=name,
                largest=largest,
            )
        ]

    def _allowed_nodes(self, own: storage.StorageClass) -> Selector:
        terms = [
            kube.NodeSelectorTerm(
                [kube.Expression(rule.key, "In", rule.values) for rule in t.match_label_expressions]
            )
            for t in own.allowed_topologies
        ]
        return selectors.of_node_terms(kube.NodeSelector(terms), self._by_name)

    def attach_limits(self, node: str) -> dict[str, str]:
        """As labels of that node."""
        own = self._references.get(storage.CsiNode, node)
        return {
            pod_labels.ATTACH_LIMIT + driver.name: str(driver.allocatable.count)
            for driver in (own.spec.drivers if own else ())
            if driver.allocatable.count is not None
        }

    # What a pod needs

    def needs(self, pod: kube.Pod, name: str, *, is_ephemeral: bool) -> VolumeNeeds:
        """Raises `InvalidInput` if the pod has to wait for something that no node can cure."""
        references, needs = self._references, f"needs the claim {name}, which"
        claim = references.require(storage.VolumeClaim, name, pod.metadata.namespace)
        if claim.metadata.deletion_timestamp:
            raise InvalidInput(f"{needs} is being deleted")
        if is_ephemeral and all(o.uid != pod.metadata.uid for o in claim.metadata.owner_references):
            raise InvalidInput(f"{needs} was made for another pod")
        if claim.status.phase == "Lost":
            raise InvalidInput(f"{needs} has lost its volume {claim.spec.volume_name}")
        if claim.is_bound:
            return self._reach(references.require(storage.PersistentVolume, claim.spec.volume_name))
        kept, class_name = self.kept_for(claim), storage.class_of(claim)
        if not claim.metadata.uid:  # a manifest's, which gets its volume when it is installed
            return self._reach(kept) if kept else VolumeNeeds(EVERYTHING)
        if (
            claim.spec.volume_name
            or not class_name
            or not references.require(storage.StorageClass, class_name).waits_for_first_consumer
        ):
            raise InvalidInput(f"{needs} is unbound, and does not wait for its first consumer")
        if kept:
            return self._reach(kept)
        node = claim.metadata.annotations.get(storage.SELECTED_NODE)
        request = VolumeRequest(
            class_name,
            _size(claim.spec.resources.requests),
            frozenset(claim.spec.access_modes),
            claim.spec.volume_mode,
            claim.spec.volume_attributes_class_name,
            selectors.of_labels(claim.spec.selector),
            bool(node),
        )
        wanted = Claim(kind="volume", name=str(claim), requests=((Request("", request),),))
        nodes = selectors.of_node(node, self._by_name) if node else EVERYTHING
        return VolumeNeeds(nodes, wanted, request.size)

    def _reach(self, volume: storage.PersistentVolume) -> VolumeNeeds:
        return VolumeNeeds(selectors.of_volume(volume, self._by_name))

    def kept_for(self, claim: storage.VolumeClaim) -> storage.PersistentVolume | None:
        names = sorted(self._kept_for.get(claim.key, ()))
        volumes = (self._references.get(storage.PersistentVolume, name) for name in names)
        return next((volume for volume in volumes if volume and volume.is_kept_for(claim)), None)

    def attachments(self, namespace: str, names: Iterable[str]) -> tuple[Attachment, ...]:
        """A claim with no volume yet counts as one of its class's provisioner."""
        found = set()
        for name in names:
            if (claim := self._references.get(storage.VolumeClaim, name, namespace)) is None:
                continue
            if volume := self._references.get(storage.PersistentVolume, claim.spec.volume_name):
                if volume.spec.csi:
                    found.add(Attachment(volume.spec.csi.driver, volume.spec.csi.volume_handle))
            elif own := self._references.get(storage.StorageClass, storage.class_of(claim)):
                found.add(Attachment(own.provisioner, f"claim {claim}"))
        return tuple(sorted(found))


def claim_names(pod: kube.Pod) -> Iterator[tuple[str, bool]]:
    """Each with whether it is ephemeral: made for this pod, and named after it."""
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim:
            yield volume.persistent_volume_claim.claim_name, False
        elif volume.ephemeral:
            yield f"{pod.metadata.name}-{volume.name}", True


def _size(amounts: Mapping[str, str]) -> Fraction:
    return fields.field("storage", quantities.kubernetes, amounts.get("storage") or "0")
