"""The pods that a Deployment, StatefulSet, DaemonSet, Job or the like would make."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from moorage.formats.kubernetes import groups
from moorage.formats.kubernetes import objects as kube
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.node import Node, parts_of
from moorage.model.taints import untolerated
from moorage.model.workload import Workload, spec_of

MOST_REPLICAS = 150_000  # the most pods that Kubernetes supports in one cluster

# Each kind with its API groups. Other groups have kinds of the same names, such as Volcano's Job.
GROUPS = {
    "Deployment": ("apps", "extensions"),
    "ReplicaSet": ("apps", "extensions"),
    "DaemonSet": ("apps", "extensions"),
    "StatefulSet": ("apps",),
    "ReplicationController": ("",),
    "Job": ("batch",),
    "CronJob": ("batch",),
}
_REVISION_LABELS = {
    "Deployment": "pod-template-hash",
    "StatefulSet": "controller-revision-hash",
    "DaemonSet": "controller-revision-hash",
}
_DAEMON_TOLERATIONS = [
    kube.Toleration(f"node.kubernetes.io/{name}-pressure", operator="Exists", effect="NoSchedule")
    for name in ("disk", "memory", "pid")
]


def pods(controller: kube.Controller) -> Iterator[tuple[kube.Pod, int]]:
    """Each pod with its number of copies. A DaemonSet gives one, for `daemon_nodes` to place."""
    kind, spec, name = controller.kind, controller.spec, controller.metadata.name
    if spec.suspend:
        return
    if kind == "CronJob" and spec.job_template:
        spec = spec.job_template.spec
    if spec.template is None:
        raise InvalidInput("has no pod template; check the indentation of template")
    labels, pod_spec = dict(spec.template.metadata.labels), spec.template.spec
    if kind in _REVISION_LABELS:  # so that `matchLabelKeys` tells these pods from older ones
        labels[_REVISION_LABELS[kind]] = "new"
    if kind in ("Job", "CronJob"):
        labels = {"job-name": name, "batch.kubernetes.io/job-name": name} | labels
        count = min(
            spec.parallelism, spec.parallelism if spec.completions is None else spec.completions
        )
    else:
        count = spec.replicas
    fields.field("replicas", fields.whole, count, 0, MOST_REPLICAS)
    metadata = kube.Metadata(name, namespace=controller.metadata.namespace, labels=labels)
    metadata.owner_references = [kube.Owner(kind, name, controller=True)]
    metadata.annotations = groups.relevant(spec.template.metadata.annotations)
    if kind == "StatefulSet":
        for ordinal in range(spec.ordinals.start, spec.ordinals.start + count):
            yield _stateful_pod(kube.Pod(metadata, pod_spec), spec, ordinal), 1
    elif kind == "DaemonSet":
        tolerations = [*pod_spec.tolerations, *_DAEMON_TOLERATIONS]
        yield kube.Pod(metadata, structs.replace(pod_spec, tolerations=tolerations)), 1
    elif count:
        yield kube.Pod(metadata, pod_spec), count


def _stateful_pod(template: kube.Pod, spec: kube.ControllerSpec, ordinal: int) -> kube.Pod:
    name = f"{template.metadata.name}-{ordinal}"
    claims = [
        kube.Volume(claim.metadata.name, kube.ClaimReference(f"{claim.metadata.name}-{name}"))
        for claim in spec.volume_claim_templates
    ]
    return kube.Pod(
        structs.replace(template.metadata, name=name),
        structs.replace(template.spec, volumes=[*template.spec.volumes, *claims]),
    )


def daemon_nodes(daemon: Workload, nodes: Iterable[Node]) -> list[str]:
    """Those that it selects and tolerates, whether or not they have room."""
    spec = spec_of(daemon)
    return [
        node.name
        for node in nodes
        if spec.node in (None, node.name)
        and spec.selector.matches(node.labels)
        and all(taint.soft for taint in untolerated(parts_of(node)[0].taints, spec.tolerations))
    ]
