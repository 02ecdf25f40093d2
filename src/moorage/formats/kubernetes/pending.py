"""The workloads that a file of Kubernetes objects asks for: its pending pods, and its controllers' pods."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from moorage.formats.kubernetes import controllers, groups, helm, selectors, validation
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.footprints import Footprint
from moorage.formats.kubernetes.listing import NO_NAMESPACES, Listing, needs_namespace_labels
from moorage.formats.kubernetes.objects import Key
from moorage.formats.kubernetes.references import Unlisted
from moorage.formats.kubernetes.resource_claims import charged_once
from moorage.formats.text.document import file_error, file_warning
from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY
from moorage.model.node import Node
from moorage.model.workload import Workload, assemble, spec_of

_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}


class Request(NamedTuple):
    workload: Workload
    copies: int
    priority: int
    created: str
    pod: kube.Pod
    line: int | None
    gang: Mapping[str, object] = EMPTY  # its fields, as in a workloads file


class Unreadable(NamedTuple):
    """A pod or a controller that is malformed, or that needs what cannot be judged."""

    line: int | None
    namespace: str
    name: str
    cause: str


class PendingPods:
    """`requests` are by priority, then by age, as the scheduler would take them.

    `cluster` is the listing that the fleet came from, if any. `nodes` are those that are in service.
    """

    def __init__(
        self, file: Listing, cluster: Listing | None, nodes: Sequence[Node] | None
    ) -> None:
        self._file, self._nodes = file, nodes
        self._listings = [file] if cluster is None else [file, cluster]
        self._translator, _ = file.translator(*self._listings[1:])
        self._running = cluster.bound if cluster else {}
        self._running_daemons = cluster.daemon_nodes if cluster else {}
        self._names: set[Key] = set()
        self.requests: list[Request] = []
        self.unreadable: list[Unreadable] = []
        lists_pods = bool(file.bound) or any(kind == "Pod" for kind, _ in file.unbound)
        for (kind, key), (line, content) in file.unbound.items():
            try:
                if isinstance(content, str):
                    raise InvalidInput(content)
                if isinstance(content, kube.Controller):
                    least = file.min_replicas.get((kind, key))
                    if least is not None and 0 < content.spec.replicas < least:
                        content.spec.replicas = least  # at 0 replicas, an autoscaler is off
                if isinstance(content, kube.Pod) or not _has_made_its_pods(content, lists_pods):
                    self.requests += list(self._requests(kind, line, content))
            except InvalidInput as error:
                self.unreadable.append(Unreadable(line, *key, helm.with_hint(str(error))))
        self._form_gangs()
        if not (self.requests or self.unreadable or self._is_a_chart()):
            cause = "lists no pod that waits for a node, so there is nothing to place"
            raise file_error(file.name, None, cause)
        self.requests.sort(key=_order)

    def _is_a_chart(self) -> bool:
        """One that makes no pods does fit: it has only Services, say, or 0 replicas."""
        file = self._file
        return file.has_other_kinds and not (file.nodes or file.has_uncounted_pods)

    def _requests(
        self, kind: str, line: int | None, item: kube.Pod | kube.Controller
    ) -> Iterator[Request]:
        pods = [(item, 1)] if isinstance(item, kube.Pod) else controllers.pods(item)
        warned: set[str] = set()  # a StatefulSet's pods come one by one
        for pod, copies in pods:
            own, spec = pod.metadata, pod.spec
            if spec.scheduling_gates or own.deletion_timestamp:
                continue
            if kind == "Pod" and spec.node_name and self._file.nodes:
                continue
            if kind in ("Pod", "StatefulSet") and (own.namespace, own.name) in self._running:
                file_warning(self._file.name, line, f"{pod} runs already, and is left out")
                continue
            if not (spec.containers or kind == "Pod"):
                raise InvalidInput("has no containers; check the indentation of its template")
            for cause in validation.tiny_sizes(spec):
                if cause not in warned:
                    warned.add(cause)
                    file_warning(self._file.name, line, f"{kind} {item.metadata.name} {cause}")
            validation.check_resources(spec)
            priority = self._priority(line, pod)
            spec = _with_name_as_pin(structs.replace(spec, priority=priority))
            pod = structs.replace(pod, spec=spec)
            self._translator.unchecked_volumes.clear()
            workload = self._translator.pending(own.name, pod, Footprint.of(pod))
            self._warn_of_what_is_not_listed(line, pod)
            is_daemon = kind == "DaemonSet"
            for copy in self._daemons(line, own.namespace, workload) if is_daemon else [workload]:
                named = copy.named(self._free_name(kind, own.namespace, copy.name, copies))
                yield Request(named, copies, priority, own.creation_timestamp, pod, line)

    def _form_gangs(self) -> None:
        by_group: dict[groups.GroupKey | None, list[Request]] = {}
        for request in self.requests:
            by_group.setdefault(groups.group_of(request.pod), []).append(request)
        self.requests = by_group.pop(None, [])
        for key, requests in by_group.items():
            assert key is not None
            try:
                self.requests += self._as_a_gang(key, [one for r in requests for one in _singly(r)])
            except InvalidInput as error:
                if (
                    isinstance(error, Unlisted)
                    and error.kind in self._translator.references.unlisted
                ):
                    cause = f"{requests[0].pod} {error}. Its group's pods are placed one by one"
                    file_warning(self._file.name, requests[0].line, cause)
                    self.requests += requests
                else:
                    self.unreadable += (
                        Unreadable(r.line, key.namespace, r.workload.name, str(error))
                        for r in requests
                    )

    def _as_a_gang(self, key: groups.GroupKey, requests: list[Request]) -> list[Request]:
        """As in the cluster, the pods of a group that has begun join it singly, in its domain."""
        references, cluster = self._translator.references, self._listings[-1]
        rule = groups.rule_of(key, [request.pod for request in requests], references)
        if node := cluster.nodes.get(cluster.group_nodes.get(key, "")):
            domain = rule.domain_of(node.metadata.labels)
            return [r._replace(workload=groups.confined(r.workload, domain)) for r in requests]
        by_pod = {id(request.pod): request for request in requests}
        pods = groups.first_members(
            key, rule, [r.pod for r in requests], cluster.succeeded.get(key, ())
        )
        members = [by_pod.pop(id(pod)) for pod in pods]
        if key.api == "lws":
            worker, leader = groups.future_worker(pods[0], references), members[0]
            for index in range(len(members), rule.size):
                name = self._free_name(
                    "worker", key.namespace, f"{leader.workload.name}-{index}", 1
                )
                workload = self._translator.pending(name, worker, Footprint.of(worker))
                members.append(leader._replace(workload=workload))
        labels = {label for node in self._nodes or () for label in node.labels}
        if rule.within and self._nodes is not None and rule.within not in labels:
            raise InvalidInput(f"needs its group in one {rule.within}, and no node has that label")
        topology = {
            "within": rule.within,
            "near": [label for label in rule.near if label in labels],
        }
        gang = {"gang": key.name} | {name: value for name, value in topology.items() if value}
        first = min(members, key=_order)
        life = spec_of(first.workload).life
        return [
            first._replace(
                workload=assemble(own.name, structs.replace(spec_of(own), life=life)), gang=gang
            )
            for own in charged_once(request.workload for request in members)
        ] + list(by_pod.values())

    def _priority(self, line: int | None, pod: kube.Pod) -> int:
        if pod.spec.priority is not None:
            return pod.spec.priority
        classes = [c for listing in self._listings for c in listing.priority_classes.values()]
        if not (name := pod.spec.priority_class_name):
            return min((c.value for c in classes if c.global_default), default=0)
        values = _BUILT_IN_PRIORITIES | {c.metadata.name: c.value for c in reversed(classes)}
        if name not in values:
            cause = f"the priority class {name} is not listed, and counts as 0"
            file_warning(self._file.name, line, cause)
        return values.get(name, 0)

    def _warn_of_what_is_not_listed(self, line: int | None, pod: kube.Pod) -> None:
        rules = pod.spec.affinity
        terms = (*rules.pod_affinity.required, *rules.pod_anti_affinity.required)
        picks = (selectors.of_labels(t.namespace_selector) for t in terms if t.namespace_selector)
        lists_namespaces = any(listing.lists(kube.Namespace) for listing in self._listings)
        if not lists_namespaces and any(map(needs_namespace_labels, picks)):
            file_warning(self._file.name, line, f"{pod} {NO_NAMESPACES}")
        # A manifest's own claims, which are named after its pod, are sure to be made.
        name, volumes = pod.metadata.name, () if pod.metadata.uid else pod.spec.volumes
        own = {f"{name}-{v.name}" if v.ephemeral else f"{v.name}-{name}" for v in volumes}
        for error in self._translator.unchecked_volumes:
            if isinstance(error, Unlisted) and error.name not in own:
                file_warning(self._file.name, line, f"{pod} {error}. Any node is taken to do")

    def _daemons(self, line: int | None, namespace: str, daemon: Workload) -> list[Workload]:
        if self._nodes is None:
            file_warning(self._file.name, line, f"the DaemonSet {daemon.name} counts as one pod")
            return [daemon]
        if running := self._running_daemons.get((namespace, daemon.name), set()):
            cause = f"runs already on {len(running):,} of the nodes, and is left out there"
            file_warning(self._file.name, line, f"the DaemonSet {daemon.name} {cause}")
        return [
            assemble(
                f"{daemon.name}-{node}"[: limits.NAME], structs.replace(spec_of(daemon), node=node)
            )
            for node in controllers.daemon_nodes(daemon, self._nodes)
            if node not in running
        ]

    def _free_name(self, kind: str, namespace: str, name: str, copies: int) -> str:
        """A Deployment and a Job may have one name. Then the later one's pods have its kind in theirs."""
        while True:
            names = [name] if copies == 1 else [f"{name}-{n}" for n in range(1, copies + 1)]
            keys = {(namespace, name) for name in names}
            fields.field("name", fields.name, names[-1])
            if self._names.isdisjoint(keys) and self._running.keys().isdisjoint(keys):
                break
            name = f"{name}-{kind.lower()}"
        self._names |= keys
        if len(self._names) > limits.WORKLOADS:
            raise file_error(
                self._file.name, None, f"is over the limit of {limits.WORKLOADS:,} pods"
            )
        return name


def _singly(request: Request) -> list[Request]:
    if request.copies == 1:
        return [request]
    workload, numbers = request.workload, range(1, request.copies + 1)
    return [
        request._replace(
            workload=workload.named(f"{workload.name}-{n}"),
            copies=1,
            pod=structs.replace(request.pod),
        )
        for n in numbers
    ]


def _order(request: Request) -> tuple[int, str, bool, bool]:
    """A chart's pods are all of one age, and each is tried only once.

    So one with an affinity goes after those that it may need, and one that names its node goes before
    those that can go elsewhere.
    """
    spec = spec_of(request.workload)
    return -request.priority, request.created, bool(spec.affinity), spec.node is None


def _has_made_its_pods(controller: kube.Controller, lists_pods: bool) -> bool:
    """One that is in a cluster already is counted by its pods."""
    own = controller.metadata
    return any(owner.controller for owner in own.owner_references) or (lists_pods and bool(own.uid))


def _with_name_as_pin(spec: kube.PodSpec) -> kube.PodSpec:
    """A DaemonSet's pod names its node in its node affinity. A pin says the same more plainly."""
    if spec.topology_spread_constraints:  # which count only the nodes that the affinity allows
        return spec
    affinity = spec.affinity.node_affinity
    match affinity.required.node_selector_terms:
        case [kube.NodeSelectorTerm(rest, [kube.Expression("metadata.name", "In", [node])])]:
            required = kube.NodeSelector([kube.NodeSelectorTerm(rest)] if rest else [])
            rules = structs.replace(
                spec.affinity, node_affinity=structs.replace(affinity, required=required)
            )
            return structs.replace(spec, node_name=node, affinity=rules)
    return spec
