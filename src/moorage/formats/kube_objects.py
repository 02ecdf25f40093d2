"""The parts of Kubernetes' Node and Pod that placement reads. Other fields are passed over."""

from msgspec import Struct, field

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class _Object(Struct, rename="camel"):
    pass


class Metadata(_Object):
    name: str
    namespace: str = "default"
    labels: dict[str, str] = field(default_factory=dict)
    deletion_timestamp: str = ""


class Taint(_Object):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Taint):
    operator: str = "Equal"


class Condition(_Object):
    type: str
    status: str


class NodeSpec(_Object):
    taints: list[Taint] = field(default_factory=list)
    unschedulable: bool = False


class NodeStatus(_Object):
    allocatable: dict[str, str] = field(default_factory=dict)
    capacity: dict[str, str] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)


class Node(_Object):
    metadata: Metadata
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Resources(_Object):
    requests: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)


class Container(_Object):
    """A container, or its status."""

    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""


class Expression(_Object):
    key: str
    operator: str
    values: list[str] = field(default_factory=list)


class LabelSelector(_Object):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: list[Expression] = field(default_factory=list)


class Term(_Object):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = field(default_factory=list)
    namespace_selector: LabelSelector | None = None


class SpreadConstraint(Term):
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"


class NodeSelectorTerm(_Object):
    match_expressions: list[Expression] = field(default_factory=list)
    match_fields: list[Expression] = field(default_factory=list)


class NodeSelector(_Object):
    node_selector_terms: list[NodeSelectorTerm] = field(default_factory=list)


class NodeAffinity(_Object):
    required: NodeSelector = field(default_factory=NodeSelector, name=_REQUIRED)


class PodAffinity(_Object):
    required: list[Term] = field(default_factory=list, name=_REQUIRED)


class Affinity(_Object):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class PodSpec(_Object):
    node_name: str = ""
    containers: list[Container] = field(default_factory=list)
    init_containers: list[Container] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    overhead: dict[str, str] = field(default_factory=dict)
    scheduling_gates: list[object] = field(default_factory=list)
    resource_claims: list[object] = field(default_factory=list)
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Toleration] = field(default_factory=list)
    affinity: Affinity = field(default_factory=Affinity)
    topology_spread_constraints: list[SpreadConstraint] = field(default_factory=list)


class PodStatus(_Object):
    phase: str = ""
    container_statuses: list[Container] = field(default_factory=list)
    init_container_statuses: list[Container] = field(default_factory=list)


class Pod(_Object):
    metadata: Metadata
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)
