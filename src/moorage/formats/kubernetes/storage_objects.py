"""The parts of Kubernetes' storage objects that Moorage reads."""

from msgspec import field

from moorage.formats.kubernetes.objects import (
    Key,
    Kind,
    LabelSelector,
    NodeSelector,
    Object,
    Resource,
    Resources,
)

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"

_STORAGE = "storage.k8s.io/v1"
_OLD_CLASS = "volume.beta.kubernetes.io/storage-class"


class Phase(Object):
    phase: str = ""


class StorageSpec(Object):
    """What a claim and its volume must agree on."""

    storage_class_name: str | None = None
    access_modes: list[str] = field(default_factory=list)
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class ClaimSpec(StorageSpec):
    volume_name: str = ""
    resources: Resources = field(default_factory=Resources)
    selector: LabelSelector = field(default_factory=LabelSelector)


class VolumeClaim(Resource):
    KIND = Kind("PersistentVolumeClaim", "v1", "persistentvolumeclaims")

    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def is_for_one_pod(self) -> bool:
        return "ReadWriteOncePod" in self.spec.access_modes

    @property
    def is_bound(self) -> bool:
        is_complete = "pv.kubernetes.io/bind-completed" in self.metadata.annotations
        return bool(self.spec.volume_name) and (is_complete or self.status.phase == "Bound")


class VolumeAffinity(Object):
    required: NodeSelector | None = None


class Reference(Object):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class CsiSource(Object):
    driver: str = ""
    volume_handle: str = ""


class VolumeSpec(StorageSpec):
    capacity: dict[str, str] = field(default_factory=dict)
    claim_ref: Reference | None = None
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)
    csi: CsiSource | None = None


class PersistentVolume(Resource):
    KIND = Kind("PersistentVolume", "v1", "persistentvolumes", is_namespaced=False)

    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def claimed_by(self) -> Key | None:
        claim = self.spec.claim_ref
        return (claim.namespace, claim.name) if claim else None

    def is_kept_for(self, claim: VolumeClaim) -> bool:
        uid = self.spec.claim_ref and self.spec.claim_ref.uid
        return self.claimed_by == claim.key and uid in ("", claim.metadata.uid)


def class_of(item: VolumeClaim | PersistentVolume) -> str:
    return item.metadata.annotations.get(_OLD_CLASS, item.spec.storage_class_name or "")


class TopologyRequirement(Object):
    key: str
    values: list[str] = field(default_factory=list)


class TopologyTerm(Object):
    match_label_expressions: list[TopologyRequirement] = field(default_factory=list)


class StorageClass(Resource):
    KIND = Kind("StorageClass", _STORAGE, "storageclasses", is_namespaced=False)

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: list[TopologyTerm] = field(default_factory=list)

    @property
    def waits_for_first_consumer(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"


class DriverSpec(Object):
    storage_capacity: bool = False


class CsiDriver(Resource):
    KIND = Kind("CSIDriver", _STORAGE, "csidrivers", is_namespaced=False)

    spec: DriverSpec = field(default_factory=DriverSpec)


class StorageCapacity(Resource):
    KIND = Kind("CSIStorageCapacity", _STORAGE, "csistoragecapacities")

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: str = ""
    maximum_volume_size: str = ""


class VolumeCount(Object):
    count: int | None = None


class NodeDriver(Object):
    name: str
    allocatable: VolumeCount = field(default_factory=VolumeCount)


class CsiNodeSpec(Object):
    drivers: list[NodeDriver] = field(default_factory=list)


class CsiNode(Resource):
    KIND = Kind("CSINode", _STORAGE, "csinodes", is_namespaced=False)

    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


TYPES = (VolumeClaim, PersistentVolume, StorageClass, CsiDriver, StorageCapacity, CsiNode)
