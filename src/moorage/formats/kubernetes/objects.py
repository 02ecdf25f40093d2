"""The parts of nodes, pods and controllers that Moorage reads. Other fields are passed over."""

from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

T = TypeVar("T")
Key = tuple[str, str]  # a namespace and a name; what has no namespace is under "default"

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_LABEL_MAPS = ("labels", "matchLabels", "nodeSelector")
_FLAGS = ("hostNetwork", "suspend", "unschedulable", "globalDefault", "storageCapacity", "allNodes")
_YAML_FLAGS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class Object(Struct, rename="camel"):
    pass


class Owner(Object):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Object):
    name: str = ""
    generate_name: str = ""
    namespace: str = "default"
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    generation: int = 0
    owner_references: list[Owner] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = self.name or self.generate_name.rstrip("-")
        self.namespace = self.namespace or "default"


class Kind(NamedTuple):
    name: str
    version: str  # with its group
    plural: str
    is_namespaced: bool = True

    def path(self, namespace: str = "") -> str:
        root = "/apis" if "/" in self.version else "/api"
        within = f"/namespaces/{namespace}" if namespace and self.is_namespaced else ""
        return f"{root}/{self.version}{within}/{self.plural}"


class Resource(Object):
    KIND: ClassVar[Kind]

    metadata: Metadata

    @property
    def key(self) -> Key:
        return self.metadata.namespace, self.metadata.name

    @property
    def path(self) -> str:
        return f"{self.KIND.path(self.metadata.namespace)}/{self.metadata.name}"

    def __str__(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"


class Namespace(Resource):
    KIND = Kind("Namespace", "v1", "namespaces", is_namespaced=False)


class Taint(Object):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Taint):
    operator: str = "Equal"


class Condition(Object):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str = ""


class NodeSpec(Object):
    taints: list[Taint] = field(default_factory=list)
    unschedulable: bool = False


class NodeStatus(Object):
    allocatable: dict[str, str] = field(default_factory=dict)
    capacity: dict[str, str] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)


class Node(Resource):
    KIND = Kind("Node", "v1", "nodes", is_namespaced=False)

    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def readiness(self) -> str:
        return next(
            (condition.status for condition in self.status.conditions if condition.type == "Ready"),
            "True",
        )


class Resources(Object):
    requests: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)


class Port(Object):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Object):
    """A container, or its status."""

    name: str = ""
    resources: Resources = field(default_factory=Resources)
    allocated_resources: dict[str, str] = field(default_factory=dict)
    restart_policy: str = ""
    ports: list[Port] = field(default_factory=list)


class Expression(Object):
    key: str
    operator: str
    values: list[str] = field(default_factory=list)


class LabelSelector(Object):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: list[Expression] = field(default_factory=list)


class PodAffinityTerm(Object):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = field(default_factory=list)
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = field(default_factory=list)
    mismatch_label_keys: list[str] = field(default_factory=list)


class SpreadConstraint(PodAffinityTerm):
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"

    @property
    def is_soft(self) -> bool:
        return self.when_unsatisfiable == "ScheduleAnyway"


class NodeSelectorTerm(Object):
    match_expressions: list[Expression] = field(default_factory=list)
    match_fields: list[Expression] = field(default_factory=list)


class NodeSelector(Object):
    node_selector_terms: list[NodeSelectorTerm] = field(default_factory=list)


class Preferred(Object):
    weight: int
    preference: NodeSelectorTerm


class NodeAffinity(Object):
    required: NodeSelector = field(default_factory=NodeSelector, name=_REQUIRED)
    preferred: list[Preferred] = field(default_factory=list, name=_PREFERRED)


class WeightedTerm(Object):
    weight: int
    pod_affinity_term: PodAffinityTerm


class PodAffinity(Object):
    required: list[PodAffinityTerm] = field(default_factory=list, name=_REQUIRED)
    preferred: list[WeightedTerm] = field(default_factory=list, name=_PREFERRED)


class Affinity(Object):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class ClaimReference(Object):
    claim_name: str


class Volume(Object):
    name: str = ""
    persistent_volume_claim: ClaimReference | None = None
    ephemeral: Object | None = None
    aws_elastic_block_store: Object | None = None
    gce_persistent_disk: Object | None = None
    iscsi: Object | None = None
    rbd: Object | None = None

    @property
    def is_inline_disk(self) -> bool:
        return any((self.aws_elastic_block_store, self.gce_persistent_disk, self.iscsi, self.rbd))


class PodResourceClaim(Object):
    """As the pod asks for it, or in its status, as it was made from a template."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Object):
    node_name: str = ""
    scheduler_name: str = ""
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int | None = None
    scheduling_group: Object | None = None
    workload_ref: Object | None = None
    hostname: str = ""
    host_network: bool = False
    volumes: list[Volume] = field(default_factory=list)
    containers: list[Container] = field(default_factory=list)
    init_containers: list[Container] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    overhead: dict[str, str] = field(default_factory=dict)
    scheduling_gates: list[object] = field(default_factory=list)
    resource_claims: list[PodResourceClaim] = field(default_factory=list)
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Toleration] = field(default_factory=list)
    affinity: Affinity = field(default_factory=Affinity)
    topology_spread_constraints: list[SpreadConstraint] = field(default_factory=list)


class PodStatus(Object):
    phase: str = ""
    start_time: str = ""
    nominated_node_name: str = ""
    resource_claim_statuses: list[PodResourceClaim] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    container_statuses: list[Container] = field(default_factory=list)
    init_container_statuses: list[Container] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    allocated_resources: dict[str, str] = field(default_factory=dict)
    resize: str = ""  # before Kubernetes 1.33, in place of the condition PodResizePending

    @property
    def is_resize_infeasible(self) -> bool:
        pending = (c.reason for c in self.conditions if c.type == "PodResizePending")
        return next(pending, self.resize) == "Infeasible"


class Pod(Resource):
    KIND = Kind("Pod", "v1", "pods")

    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_per_node(self) -> bool:
        """A DaemonSet's pod, or a kubelet's static pod: it is never replaced on another node."""
        own = self.metadata
        is_daemon = any(o.controller and o.kind == "DaemonSet" for o in own.owner_references)
        return is_daemon or "kubernetes.io/config.mirror" in own.annotations

    def condition(self, type: str) -> Condition | None:
        return next((c for c in self.status.conditions if c.type == type), None)


class PriorityClass(Resource):
    KIND = Kind("PriorityClass", "scheduling.k8s.io/v1", "priorityclasses", is_namespaced=False)

    value: int = 0
    global_default: bool = False


class Template(Object):
    metadata: Metadata = field(default_factory=Metadata)
    spec: PodSpec = field(default_factory=PodSpec)


class Ordinals(Object):
    start: int = 0


class JobTemplate(Object):
    spec: "ControllerSpec"


class ControllerSpec(Object):
    """The fields of all the kinds that make pods from a template."""

    template: Template | None = None
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False
    ordinals: Ordinals = field(default_factory=Ordinals)
    volume_claim_templates: list[Resource] = field(default_factory=list)
    job_template: JobTemplate | None = None


class Controller(Resource):
    kind: str = ""
    spec: ControllerSpec = field(default_factory=ControllerSpec)


class AutoscalerSpec(Object):
    scale_target_ref: Owner
    min_replicas: int = 1


class Autoscaler(Resource):
    spec: AutoscalerSpec


def seconds(timestamp: str) -> float | None:
    """Since the epoch."""
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return None


def convert(plain: object, kind: type[T], empty: tuple[str | None, ...] = (None, "")) -> T:
    """Raises `msgspec.ValidationError`. What the API server wrote needs no tidying, which is slow."""
    try:
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError:
        return msgspec.convert(_tidied(plain, "", empty), kind, strict=False)


def _tidied(value: Any, key: str, empty: tuple[str | None, ...]) -> Any:
    """An `empty` field is left out, a number may stand for text, and YAML's `yes` is true."""
    if isinstance(value, dict):
        if key in _LABEL_MAPS:
            return {k: "" if v is None else _tidied(v, "", empty) for k, v in value.items()}
        return {k: _tidied(v, k, empty) for k, v in value.items() if v not in empty}
    if isinstance(value, list):
        return [_tidied(item, "", empty) for item in value if item is not None]
    if isinstance(value, str):
        return _YAML_FLAGS.get(value.lower(), value) if key in _FLAGS else value
    return str(value).lower()
