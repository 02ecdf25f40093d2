"""Mistakes in a hand-written manifest that the API server would catch, and that change what fits."""

import re
from collections.abc import Iterator
from typing import Any

from moorage.formats.kubernetes import objects as kube
from moorage.model import fields, quantities
from moorage.model.errors import InvalidInput

_NATIVE_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_SIZES = ("memory", "ephemeral-storage")
_WITHOUT_SIZE_UNIT = re.compile(r"([\d.]+)m?")
_RESOURCES_FIELDS = ("requests", "limits", "claims")
_MEANT_AS_RESOURCES = ("resource", "Resources", "requests", "limits")


def check_resources(spec: kube.PodSpec) -> None:
    for container in (*spec.init_containers, *spec.containers):
        requests, limits = container.resources.requests, container.resources.limits
        for name, text in (limits | requests).items():
            amount = fields.field(name, quantities.kubernetes, text)
            if "/" not in name and name not in _NATIVE_RESOURCES and "hugepages-" not in name:
                raise InvalidInput(
                    f"{fields.quote(name)} is not a Kubernetes resource; use cpu, memory,"
                    " ephemeral-storage or a full name such as nvidia.com/gpu"
                )
            if "/" in name and "kubernetes.io/" not in name and amount.denominator != 1:
                raise InvalidInput(f"{name}: Kubernetes takes only a whole number, not {text}")
            if name in limits and amount > fields.field(name, quantities.kubernetes, limits[name]):
                raise InvalidInput(f"{name}: the request {text} is over the limit {limits[name]}")


def tiny_sizes(spec: kube.PodSpec) -> Iterator[str]:
    """A warning for each size such as `512m` or `512`, which Kubernetes takes as under a MiB."""
    containers = (*spec.init_containers, *spec.containers)
    for given in (spec.resources, *(container.resources for container in containers)):
        for name, text in (*given.requests.items(), *given.limits.items()):
            if name in _SIZES and (number := _WITHOUT_SIZE_UNIT.fullmatch(text)):
                amount = fields.field(name, quantities.kubernetes, text)
                if 0 < amount < 2**20:
                    size = f"{float(amount):,g} bytes"
                    yield f"has {name}: {text}, which is {size}; did you mean {number[1]}Mi?"


def misplaced_resources(item: dict[str, Any]) -> Iterator[str]:
    """The fields of a pod or a controller that look like a request, and are not read as one."""
    spec = _mapping(item, "spec")
    for template in ("jobTemplate", "template"):
        spec = _mapping(_mapping(spec, template), "spec") or spec
    for holder in (spec, *(spec.get("initContainers") or ()), *(spec.get("containers") or ())):
        if isinstance(holder, dict):
            yield from (key for key in _MEANT_AS_RESOURCES if holder.get(key))
            inner = _mapping(holder, "resources")
            yield from (f"resources.{key}" for key in inner if key not in _RESOURCES_FIELDS)


def makes_pods(item: dict[str, Any]) -> bool:
    """It has containers, in its own spec or in that of a pod template."""
    spec = _mapping(item, "spec")
    return "containers" in spec or "containers" in _mapping(_mapping(spec, "template"), "spec")


def _mapping(outer: dict[str, Any], key: str) -> dict[str, Any]:
    value = outer.get(key)
    return value if isinstance(value, dict) else {}
