"""A node's allocatable resources and a pod's request, by Kubernetes' own arithmetic."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache

from moorage.formats.kubernetes import objects as kube
from moorage.model import fields, quantities
from moorage.model.frozen import FrozenMap
from moorage.model.quantities import Amounts

Exact = dict[str, Fraction]

GPU_VENDORS = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd"}  # by resource

_RESIZABLE = ("cpu", "memory")
_NONE = kube.Resources()
_quantity = lru_cache(maxsize=4_096)(quantities.kubernetes)


def allocatable(node: kube.Node) -> Exact:
    room = _exact(node.status.allocatable or node.status.capacity)
    return {name: n for name, n in room.items() if n or name in (*quantities.STANDARD, "pods")}


def request_of(pod: kube.Pod) -> Amounts:
    """`pod_request` in our units. Replicas ask alike, and the exact arithmetic is slow."""
    spec, status = pod.spec, pod.status
    is_plain = not (spec.init_containers or spec.overhead or status.container_statuses)
    if is_plain and spec.resources == status.resources == _NONE and not status.allocated_resources:
        asked = (own.resources.limits | own.resources.requests for own in spec.containers)
        return _sum_of(tuple(map(FrozenMap, asked)))
    return amounts(pod_request(pod))


@lru_cache(maxsize=4_096)
def _sum_of(requests: tuple[Mapping[str, str], ...]) -> Amounts:
    return amounts(_total(map(_exact, requests)))


def pod_request(pod: kube.Pod) -> Exact:
    """The most that a pod needs at any one time, by Kubernetes' rule."""
    status = pod.status
    granted = {
        container.name: _granted(container)
        for container in (*status.container_statuses, *status.init_container_statuses)
    }

    def request(container: kube.Container) -> Exact:
        # A limit stands in for a missing request.
        asked = _exact(container.resources.limits | container.resources.requests)
        return _during_resize(asked, granted.get(container.name, {}), status)

    sidecars: Exact = {}
    starting: Exact = {}
    for container in pod.spec.init_containers:
        with_sidecars = _total([sidecars, request(container)])
        starting = _larger(starting, with_sidecars)
        if container.restart_policy == "Always":
            sidecars = with_sidecars
    running = _total([sidecars, *map(request, pod.spec.containers)])
    # The pod's status counts the overhead in, and its spec does not.
    overhead = _exact(pod.spec.overhead)
    pod_granted = {name: n - overhead.get(name, 0) for name, n in _granted(status).items()}
    # A pod-level limit stands in for a request only if no container asks for that resource.
    limits = {
        name: n for name, n in _exact(pod.spec.resources.limits).items() if name not in running
    }
    pod_level = _during_resize(limits | _exact(pod.spec.resources.requests), pod_granted, status)
    return _total([_larger(_larger(running, starting), pod_level), overhead])


def _granted(status: kube.Container | kube.PodStatus) -> Exact:
    """What the kubelet has set aside, or has applied to the cgroup, whichever is more."""
    return _larger(_exact(status.resources.requests), _exact(status.allocated_resources))


def _during_resize(asked: Exact, granted: Exact, status: kube.PodStatus) -> Exact:
    """The larger of old and new holds, unless the kubelet has said that it will never give the new."""
    if granted and status.is_resize_infeasible:
        asked = {name: amount for name, amount in asked.items() if name not in _RESIZABLE}
    return _larger(asked, granted)


def amounts(exact: Exact) -> Amounts:
    """In our units. A GPU counts twice: as `gpu`, and under its vendor's name for it."""
    if gpus := [exact[name] for name in GPU_VENDORS if name in exact]:
        exact = exact | {"gpu": sum(gpus, Fraction())}
    return FrozenMap({r: fields.field(r, quantities.held, r, n) for r, n in exact.items()})


def without_vendors(given: Amounts) -> Amounts:
    return FrozenMap({name: n for name, n in given.items() if name not in GPU_VENDORS})


def _exact(given: Mapping[str, str]) -> Exact:
    return {
        "disk" if name == "ephemeral-storage" else name: fields.field(name, _quantity, value)
        for name, value in given.items()
    }


def _total(parts: Iterable[Exact]) -> Exact:
    total: Exact = {}
    for part in parts:
        total |= {name: total.get(name, 0) + amount for name, amount in part.items()}
    return total


def _larger(a: Exact, b: Exact) -> Exact:
    return {name: max(a.get(name, amount), amount) for name, amount in (a | b).items()}
