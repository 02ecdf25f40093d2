"""The parts of the objects of `resource.k8s.io/v1` that Moorage reads."""

from typing import Any

from msgspec import field

from moorage.formats.kubernetes.objects import (
    Kind,
    Metadata,
    NodeSelector,
    Object,
    Resource,
    Taint,
    Toleration,
)

FINALIZER = "resource.kubernetes.io/delete-protection"

_GROUP = "resource.k8s.io/v1"


class Attribute(Object):
    whole: int | None = field(default=None, name="int")
    flag: bool | None = field(default=None, name="bool")
    string: str = ""
    version: str | None = None


class ValidRange(Object):
    min: str = "0"
    max: str = ""
    step: str = ""


class RequestPolicy(Object):
    default: str = ""
    valid_values: list[str] = field(default_factory=list)
    valid_range: ValidRange | None = None


class DeviceCapacity(Object):
    value: str
    request_policy: RequestPolicy = field(default_factory=RequestPolicy)


class NodeSelection(Object, kw_only=True):
    """Where a slice's devices can be used, or one device's."""

    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class Device(NodeSelection):
    name: str
    attributes: dict[str, Attribute] = field(default_factory=dict)
    capacity: dict[str, DeviceCapacity] = field(default_factory=dict)
    allow_multiple_allocations: bool = False
    taints: list[Taint] = field(default_factory=list)
    consumes_counters: list[object] = field(default_factory=list)
    binding_conditions: list[str] = field(default_factory=list)
    binds_to_node: bool = False


class Pool(Object):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(NodeSelection):
    driver: str
    pool: Pool
    per_device_node_selection: bool = False
    devices: list[Device] = field(default_factory=list)


class ResourceSlice(Resource):
    KIND = Kind("ResourceSlice", _GROUP, "resourceslices", is_namespaced=False)

    spec: SliceSpec


class Cel(Object):
    expression: str


class DeviceSelector(Object):
    cel: Cel


class Config(Object):
    requests: list[str] = field(default_factory=list)
    opaque: Any = None


class ClassSpec(Object):
    selectors: list[DeviceSelector] = field(default_factory=list)
    config: list[Config] = field(default_factory=list)


class DeviceClass(Resource):
    KIND = Kind("DeviceClass", _GROUP, "deviceclasses", is_namespaced=False)

    spec: ClassSpec = field(default_factory=ClassSpec)


class CapacityRequests(Object):
    requests: dict[str, str] = field(default_factory=dict)


class ExactRequest(Object):
    """A request's `exactly`, or one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: list[DeviceSelector] = field(default_factory=list)
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: list[Toleration] = field(default_factory=list)
    capacity: CapacityRequests = field(default_factory=CapacityRequests)


class DeviceRequest(Object):
    name: str
    exactly: ExactRequest | None = None
    first_available: list[ExactRequest] = field(default_factory=list)

    @property
    def options(self) -> dict[str, ExactRequest]:
        """By the names that an allocation has for them."""
        if self.exactly:
            return {self.name: self.exactly}
        return {f"{self.name}/{option.name}": option for option in self.first_available}


class DeviceConstraint(Object):
    requests: list[str] = field(default_factory=list)
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Object):
    requests: list[DeviceRequest] = field(default_factory=list)
    constraints: list[DeviceConstraint] = field(default_factory=list)
    config: list[Config] = field(default_factory=list)

    @property
    def options(self) -> dict[str, ExactRequest]:
        return {name: own for request in self.requests for name, own in request.options.items()}


class ClaimSpec(Object):
    devices: DeviceClaim = field(default_factory=DeviceClaim)


class Result(Object):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, str] = field(default_factory=dict)


class Results(Object):
    results: list[Result] = field(default_factory=list)


class AllocationResult(Object):
    devices: Results = field(default_factory=Results)
    node_selector: NodeSelector | None = None


class Consumer(Object, omit_defaults=True):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class ClaimStatus(Object):
    allocation: AllocationResult | None = None
    reserved_for: list[Consumer] = field(default_factory=list)


class ClaimMetadata(Metadata):
    finalizers: list[str] = field(default_factory=list)


class ResourceClaim(Resource):
    KIND = Kind("ResourceClaim", _GROUP, "resourceclaims")

    metadata: ClaimMetadata
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)

    @property
    def consumers(self) -> list[str]:
        return [consumer.uid for consumer in self.status.reserved_for]


class TemplateSpec(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)


class ClaimTemplate(Resource):
    KIND = Kind("ResourceClaimTemplate", _GROUP, "resourceclaimtemplates")

    spec: TemplateSpec = field(default_factory=TemplateSpec)


TYPES = (ResourceSlice, DeviceClass, ResourceClaim, ClaimTemplate)
