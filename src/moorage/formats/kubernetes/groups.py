"""Which gang a pod is in, and what that gang asks for, from what charts already carry. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import field, structs

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.objects import Kind, Object, Resource
from moorage.formats.kubernetes.references import References
from moorage.formats.kubernetes.selectors import requiring
from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.selectors import EVERYTHING, Selector, label_key
from moorage.model.workload import Workload, assemble, spec_of

_LWS, _KUEUE = "leaderworkerset.sigs.k8s.io/", "kueue.x-k8s.io/"
_VOLCANO_NAMES = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
_ROLE = "volcano.sh/task-spec"
_REQUIRED, _PREFERRED = (f"{_KUEUE}podset-{kind}-topology" for kind in ("required", "preferred"))
_NOT_IMPLEMENTED = (
    f"{_KUEUE}podset-slice-required-topology",
    f"{_KUEUE}podset-slice-required-topology-constraints",
)


class NetworkTopology(Object):
    mode: str = "hard"


class GroupSpec(Object):
    min_member: int = 1
    min_task_member: dict[str, int] = field(default_factory=dict)
    network_topology: NetworkTopology | None = None
    sub_group_policy: list[object] = field(default_factory=list)


class PodGroup(Resource):
    KIND = Kind("PodGroup", "scheduling.x-k8s.io/v1alpha1", "podgroups")

    spec: GroupSpec = field(default_factory=GroupSpec)


class VolcanoGroup(PodGroup):
    KIND = Kind("PodGroup", "scheduling.volcano.sh/v1beta1", "podgroups")


class Templates(Object):
    worker_template: kube.Template | None = None


class SetSpec(Object):
    leader_worker_template: Templates = field(default_factory=Templates)


class LeaderWorkerSet(Resource):
    KIND = Kind("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1", "leaderworkersets")

    spec: SetSpec = field(default_factory=SetSpec)


TYPES = (PodGroup, VolcanoGroup, LeaderWorkerSet)
OBJECTS: dict[str, type[PodGroup]] = {"scheduler-plugins": PodGroup, "volcano": VolcanoGroup}


class GroupKey(NamedTuple):
    api: Literal["lws", "kueue", "scheduler-plugins", "volcano"]
    namespace: str
    name: str


class Rule(NamedTuple):
    size: int
    roles: Mapping[str, int]
    within: str | None
    near: tuple[str, ...]

    def domain_of(self, labels: Mapping[str, str]) -> Selector:
        """The nodes where a pod can join a member that is on a node with these labels."""
        value = labels.get(self.within or "")
        return (
            requiring(self.within, "in", value) if self.within and value is not None else EVERYTHING
        )


def group_of(pod: kube.Pod) -> GroupKey | None:
    own = pod.metadata
    if name := own.labels.get(f"{_LWS}group-key"):
        return GroupKey("lws", own.namespace, name)
    if name := own.labels.get("scheduling.x-k8s.io/pod-group"):
        return GroupKey("scheduler-plugins", own.namespace, name)
    if name := own.annotations.get(_VOLCANO_NAMES[0]) or own.annotations.get(_VOLCANO_NAMES[1]):
        return GroupKey("volcano", own.namespace, name)
    if name := own.labels.get(f"{_KUEUE}pod-group-name"):
        return GroupKey("kueue", own.namespace, name)
    return None


def check(pod: kube.Pod) -> None:
    """Refuse what asks for a gang or a topology in a way that we do not implement."""
    if pod.spec.scheduling_group or pod.spec.workload_ref:
        raise InvalidInput("is in a group of scheduling.k8s.io, which this scheduler does not read")
    topology = _topology_annotations(pod)
    if key := next((key for key in _NOT_IMPLEMENTED if key in topology), None):
        raise InvalidInput(f"has the annotation {key}, which this scheduler does not implement")
    if _REQUIRED in topology and group_of(pod) is None:
        raise InvalidInput(f"has the annotation {_REQUIRED}, and is in no pod group; add one")


def _topology_annotations(pod: kube.Pod) -> Mapping[str, str]:
    """None for a pod that Kueue has admitted, which has its topology in its node selector."""
    own = pod.metadata
    is_admitted = f"{_KUEUE}workload" in own.annotations or f"{_KUEUE}tas" in own.labels
    return {} if is_admitted else own.annotations


def rule_of(key: GroupKey, pods: Sequence[kube.Pod], references: References) -> Rule:
    """Raises `InvalidInput` if the group is missing or malformed."""
    spec = GroupSpec()
    if kind := OBJECTS.get(key.api):
        spec = references.require(kind, key.name, key.namespace).spec
        if spec.sub_group_policy or (
            spec.network_topology and spec.network_topology.mode == "hard"
        ):
            unknown = "subGroupPolicy" if spec.sub_group_policy else "a hard networkTopology"
            raise InvalidInput(
                f"its PodGroup has {unknown}, which this scheduler does not implement"
            )
        wanted = max(spec.min_member, sum(spec.min_task_member.values()), 1)
        size = fields.field("minMember", fields.whole, wanted, 1, limits.GANG)
    else:
        name = f"{_LWS}size" if key.api == "lws" else f"{_KUEUE}pod-group-total-count"
        if (given := _agreed(name, [pod.metadata.annotations for pod in pods])) is None:
            raise InvalidInput(f"its group has no size; add the annotation {name}")
        size = fields.field(name, fields.whole, given, 1, limits.GANG)
    topologies = [_topology_annotations(pod) for pod in pods]
    within, near = (
        fields.optional(name, label_key, _agreed(name, topologies))
        for name in (_REQUIRED, _PREFERRED)
    )
    exclusive = f"{_LWS}exclusive-topology"
    within = within or fields.optional(exclusive, label_key, _agreed(exclusive, topologies))
    return Rule(size, spec.min_task_member, within, (near,) if near else ())


def _agreed(name: str, annotations: Sequence[Mapping[str, str]]) -> str | None:
    values = sorted({own[name] for own in annotations if name in own})
    if len(values) > 1:
        both = " and ".join(map(fields.quote, values[:2]))
        raise InvalidInput(f"the pods of its group disagree on {name}: {both}")
    return next(iter(values), None)


def first_members(
    key: GroupKey, rule: Rule, pending: Sequence[kube.Pod], done: Sequence[kube.Pod] = ()
) -> list[kube.Pod]:
    """Those of `pending` that form the gang, beside those that are `done`. Raises if too few do."""
    roles = Counter(rule.roles) - Counter(pod.metadata.annotations.get(_ROLE, "") for pod in done)
    chosen, others = list[kube.Pod](), list[kube.Pod]()
    for pod in sorted(pending, key=lambda pod: not is_leader(pod)):
        role = pod.metadata.annotations.get(_ROLE, "")
        (chosen if roles[role] > 0 else others).append(pod)
        roles[role] -= 1
    size = max(rule.size - len(done), len(chosen), 1)
    chosen += others[: size - len(chosen)]
    waits = f"waits for its group {key.name}, which"
    if key.api == "lws" and not any(map(is_leader, chosen)):
        raise InvalidInput(f"{waits} has no leader")
    if key.api != "lws" and len(chosen) < size:
        raise InvalidInput(f"{waits} has {len(chosen):,} of its {size:,} pods")
    if lacking := next(iter(+roles), None):
        raise InvalidInput(f"{waits} lacks {roles[lacking]:,} of the role {lacking}")
    return chosen


def confined(workload: Workload, domain: Selector) -> Workload:
    spec = spec_of(workload)
    return assemble(workload.name, structs.replace(spec, selector=spec.selector & domain))


def relevant(annotations: Mapping[str, str]) -> dict[str, str]:
    """Those of a pod's annotations that this module reads."""
    prefixes = (_LWS, _KUEUE, _ROLE, *_VOLCANO_NAMES)
    return {key: value for key, value in annotations.items() if key.startswith(prefixes)}


def is_leader(pod: kube.Pod) -> bool:
    return pod.metadata.labels.get(f"{_LWS}worker-index") == "0"


def future_worker(leader: kube.Pod, references: References) -> kube.Pod:
    """One that a LeaderWorkerSet has yet to make. If the set cannot be read, it is like its leader."""
    namespace, labels = leader.metadata.namespace, leader.metadata.labels
    own = references.get(LeaderWorkerSet, labels.get(f"{_LWS}name", ""), namespace)
    template = own and own.spec.leader_worker_template.worker_template
    spec = template.spec if template else leader.spec
    if template:
        labels = template.metadata.labels | {k: v for k, v in labels.items() if k.startswith(_LWS)}
    shared = [volume for volume in spec.volumes if template and volume.persistent_volume_claim]
    metadata = kube.Metadata(
        "worker", namespace=namespace, labels=labels | {f"{_LWS}worker-index": "1"}
    )
    return kube.Pod(metadata, structs.replace(spec, volumes=shared))
