"""What is kept of a bound pod: all of it that bears on other pods, with nothing looked up yet."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import resource_claims, resources, selectors, volumes
from moorage.model.frozen import FrozenMap
from moorage.model.quantities import Amounts
from moorage.model.records import State
from moorage.model.selectors import (
    Labels,
    Selector,
)


class PodTerm(Struct, frozen=True, gc=False):
    """An affinity or anti-affinity term, with its namespaces not yet looked up."""

    pods: Selector
    topology: str
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None


class Footprint(Struct, frozen=True, gc=False, cache_hash=True):
    """All of a pod that bears on other pods. Replicas have equal ones, so one copy can serve them all."""

    namespace: str
    request: Amounts
    labels: Labels
    anti_affinity: tuple[PodTerm, ...]
    preferred: tuple[tuple[PodTerm, int], ...]  # with weights, which are negative for anti-affinity
    host_ports: tuple[tuple[str, str], ...]  # "TCP/80", and the address or "" for all
    volume_claims: tuple[str, ...]
    resource_claims: tuple[str, ...]
    is_per_node: bool

    @classmethod
    def of(cls, pod: kube.Pod) -> "Footprint":
        near, apart = pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity
        return cls(
            pod.metadata.namespace,
            resources.request_of(pod),
            FrozenMap(pod.metadata.labels),
            tuple(pod_term(pod, term) for term in apart.required),
            tuple(
                (pod_term(pod, term.pod_affinity_term), sign * term.weight)
                for sign, rules in ((1, near), (-1, apart))
                for term in rules.preferred
            ),
            tuple(_host_ports(pod.spec)),
            tuple(name for name, _ in volumes.claim_names(pod)),
            tuple(resource_claims.claim_names(pod)),
            pod.is_per_node,
        )


def constraints_of(pod: kube.Pod) -> bytes:
    """What limits the nodes that could take over a bound pod, beside its footprint.

    It is an encoded `PodSpec`, which is small and hashable, so that replicas can share one copy.
    """
    spec, rules = pod.spec, pod.spec.affinity
    if pod.is_per_node:  # each names its own node, so no two would share
        return msgspec.json.encode(kube.PodSpec())
    return msgspec.json.encode(
        kube.PodSpec(
            node_selector=spec.node_selector,
            tolerations=spec.tolerations,
            affinity=kube.Affinity(
                kube.NodeAffinity(rules.node_affinity.required),
                kube.PodAffinity(rules.pod_affinity.required),
            ),
            topology_spread_constraints=spec.topology_spread_constraints,
            resource_claims=spec.resource_claims,
        )
    )


def state_of_bound(pod: kube.Pod) -> State:
    """A terminating pod keeps its room, but no spread counts it."""
    if pod.metadata.deletion_timestamp:
        return "stopping"
    return "reserved" if pod.status.phase == "Pending" else "running"


def pod_term(pod: kube.Pod, term: kube.PodAffinityTerm) -> PodTerm:
    among = selectors.of_labels(term.namespace_selector) if term.namespace_selector else None
    names = term.namespaces or ([] if among else [pod.metadata.namespace])
    pods = selectors.of_pods(term, pod.metadata.labels)
    return PodTerm(pods, term.topology_key, tuple(sorted(set(names))), among)


def _host_ports(spec: kube.PodSpec) -> Iterator[tuple[str, str]]:
    sidecars = (init for init in spec.init_containers if init.restart_policy == "Always")
    for container in (*sidecars, *spec.containers):
        for port in container.ports:
            if number := port.host_port or (spec.host_network and port.container_port):
                address = "" if port.host_ip == "0.0.0.0" else port.host_ip
                yield f"{port.protocol or 'TCP'}/{number}", address
