"""A pod's resource claims as a `Fleet` takes them, and an allocation as the API server takes it. No I/O.

The claims alone decide which devices a pod gets. The `gpu` that they add to its request is never more
than the truth, so it refuses nothing that would fit: the least that they could take, until they are
allocated. Of the pods that share a claim, the first is charged.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from moorage.formats.kubernetes import cel, selectors
from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.devices import DeviceRequest, Devices, thousandths
from moorage.formats.kubernetes.references import References
from moorage.formats.kubernetes.resources import GPU_VENDORS
from moorage.formats.kubernetes.selectors import NameRule
from moorage.model import fields, taints
from moorage.model.claims import Allocation, Claim, Constraint, Request, Take
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY, FrozenMap
from moorage.model.quantities import DEVICE
from moorage.model.workload import Workload, assemble, spec_of
from moorage.placement.claims.allocator import MOST_TAKES

MOST_CONSUMERS = 256  # of one claim

_MODES = ("ExactCount", "All")


class DeviceNeeds(NamedTuple):
    claims: tuple[Claim, ...] = ()
    gpu: int = 0  # thousandths


class ResourceClaims:
    def __init__(self, references: References, devices: Devices, by_name: NameRule) -> None:
        self._references, self._devices, self._by_name = references, devices, by_name

    def of_bound(self, namespace: str, names: Iterable[str], uid: str) -> DeviceNeeds:
        found = (self._references.get(dra.ResourceClaim, name, namespace) for name in names)
        allocated = [self._allocated(c, uid) for c in found if c and c.status.allocation]
        return _combined(allocated)

    def of_pending(self, pod: kube.Pod) -> DeviceNeeds:
        """Raises `InvalidInput` if the pod has to wait for something that no node can cure."""
        needs = (self._needs(pod, own) for own in pod.spec.resource_claims)
        return _combined(list({need[0].name: need for need in needs if need}.values()))

    def _needs(self, pod: kube.Pod, own: kube.PodResourceClaim) -> tuple[Claim, list[int]] | None:
        namespace, uid, references = pod.metadata.namespace, pod.metadata.uid, self._references
        template_name = own.resource_claim_template_name
        if not (template_name or own.resource_claim_name):
            raise InvalidInput("has resource claims that name neither a claim nor a template")
        if template_name and not uid:  # the pod does not exist yet
            template = references.require(dra.ClaimTemplate, template_name, namespace)
            return self._unallocated(own.name, template.spec.spec.devices, is_shared=False)
        if (name := claim_name(pod, own)) is None:
            references.require(dra.ClaimTemplate, template_name or "", namespace)
            raise InvalidInput(f"waits for its claim {own.name} to be made from its template")
        if not name:
            return None
        claim = references.require(dra.ResourceClaim, name, namespace)
        if claim.metadata.deletion_timestamp:
            raise InvalidInput(f"needs the ResourceClaim {name}, which is being deleted")
        if template_name and all(owner.uid != uid for owner in claim.metadata.owner_references):
            raise InvalidInput(f"needs the ResourceClaim {name}, which was made for another pod")
        if len(claim.consumers) >= MOST_CONSUMERS and uid not in claim.consumers:
            raise InvalidInput(f"needs the ResourceClaim {name}, which {MOST_CONSUMERS} pods use")
        if claim.status.allocation:
            return self._allocated(claim, uid)
        # By the pod's name for it, so that replicas have equal specs.
        name = own.name if template_name else str(claim)
        return self._unallocated(name, claim.spec.devices, is_shared=not template_name)

    def _allocated(self, claim: dra.ResourceClaim, uid: str) -> tuple[Claim, list[int]]:
        allocation, shares = self.allocation(claim), []
        assert allocation is not None
        for take in allocation.takes if claim.consumers[:1] in ([], [uid]) else ():
            if take.gpu is not None:
                shares.append(self._devices.by_id[take.item].gpu_share(take.amounts))
        return Claim(kind="device", name=str(claim), allocation=allocation), shares

    def allocation(self, claim: dra.ResourceClaim) -> Allocation | None:
        if (given := claim.status.allocation) is None:
            return None
        takes = tuple(map(self._take, given.devices.results))
        return Allocation(takes, selectors.of_node_terms(given.node_selector, self._by_name))

    def _take(self, result: dra.Result) -> Take:
        id = result.driver, result.pool, result.device
        if result.admin_access:
            return Take(result.request, id, EMPTY)
        consumed = FrozenMap({name: thousandths(n) for name, n in result.consumed_capacity.items()})
        device = self._devices.by_id.get(id)
        return Take(
            result.request,
            id,
            consumed if result.share_id else None,
            device.gpu if device else None,
        )

    def _unallocated(
        self, name: str, wanted: dra.DeviceClaim, *, is_shared: bool
    ) -> tuple[Claim, list[int]]:
        requests, least = [], []
        for request in wanted.requests:
            if not request.options:
                raise InvalidInput(f"the request {request.name} is of a kind that is not known")
            options = [self._request(*option) for option in request.options.items()]
            requests.append(tuple(option for option, _ in options))
            least.append(min(gpu for _, gpu in options))
        constraints = tuple(_constraint(rule, wanted) for rule in wanted.constraints)
        claim = Claim(
            kind="device",
            name=name,
            is_shared=is_shared,
            requests=tuple(requests),
            constraints=constraints,
        )
        return claim, least

    def _request(self, name: str, wanted: dra.ExactRequest) -> tuple[Request, int]:
        """With the least `gpu` that it could take."""
        own = self._references.require(dra.DeviceClass, wanted.device_class_name)
        mode = fields.field("allocationMode", fields.choice, wanted.allocation_mode, _MODES, "mode")
        of_class = _expressions(own.spec.selectors)
        needs = DeviceRequest(
            of_class + _expressions(wanted.selectors),
            tuple(map(taints.toleration, msgspec.to_builtins(wanted.tolerations))),
            FrozenMap({key: thousandths(n) for key, n in wanted.capacity.requests.items()}),
            wants_all=mode == "All",
        )
        count = (
            None if mode == "All" else fields.field("count", fields.whole, wanted.count, 1, 2**31)
        )
        if not self._references.all(
            dra.ResourceSlice
        ):  # the least depends on them, so this is noted
            why = self._references.unlisted.get(dra.ResourceSlice, "no driver has published any")
            raise InvalidInput(f"needs devices, and there is no ResourceSlice; {why}")
        shares = [
            0 if device.gpu is None or wanted.admin_access else device.gpu_share(amounts)
            for device in self._devices.models(of_class)
            if (amounts := needs.amounts_of(device)) is not None
        ]
        least = min(shares, default=0)
        gpu = least * min(count or 1, MOST_TAKES) if least == DEVICE else least
        return Request(name, needs, count, wanted.admin_access), gpu

    def written(self, claim: dra.ResourceClaim, takes: Sequence[Take], node: str) -> dict[str, Any]:
        """The claim's `status.allocation`. Raises `InvalidInput` if a device or a class has gone."""
        options, results, configs = claim.spec.devices.options, [], []
        terms: list[kube.NodeSelectorTerm] = []
        for take in takes:
            device, wanted = self._devices.by_id.get(take.item), options.get(take.request)
            if device is None or wanted is None:
                raise InvalidInput(f"the devices of the claim {claim.metadata.name} have changed")
            result = dict(zip(("driver", "pool", "device"), device.id, strict=True))
            results.append(result | {"request": take.request} | _result_fields(take, wanted))
            if device.node_selection.node_name or device.pins:
                terms.append(selectors.named(node))
            elif device.node_selection.node_selector:
                terms += device.node_selection.node_selector.node_selector_terms
        used = list(dict.fromkeys(take.request for take in takes))
        for name in used:
            own = self._references.get(dra.DeviceClass, options[name].device_class_name)
            for config in own.spec.config if own else ():
                configs.append({"source": "FromClass", "requests": [name], "opaque": config.opaque})
        for config in claim.spec.devices.config:
            if any(_is_among(name, config.requests) for name in used):
                configs.append({"source": "FromClaim", **msgspec.to_builtins(config)})
        nodes = {"nodeSelector": kube.NodeSelector([_all_of(terms, node)])} if terms else {}
        return {"devices": {"results": results, "config": configs}, **nodes}


def claim_name(pod: kube.Pod, own: kube.PodResourceClaim) -> str | None:
    """None until it is made from its template, and empty if none needs to be."""
    if not own.resource_claim_template_name:
        return own.resource_claim_name
    made = (status for status in pod.status.resource_claim_statuses if status.name == own.name)
    return next((status.resource_claim_name for status in made), None)


def claim_names(pod: kube.Pod) -> Iterator[str]:
    return filter(None, dict.fromkeys(claim_name(pod, own) for own in pod.spec.resource_claims))


def charged_once(members: Iterable[Workload]) -> Iterator[Workload]:
    """Of a gang's pods that share a claim, only the first asks for its GPUs."""
    seen = set[str]()
    for member in members:
        spec = spec_of(member)
        shared = {claim.name for claim in spec.claims if claim.is_shared and claim.kind == "device"}
        of_plugins = sum(spec.request.get(resource, 0) for resource in GPU_VENDORS) * DEVICE
        yield with_gpu(member, of_plugins) if shared & seen else member
        seen |= shared


def with_gpu(workload: Workload, gpu: int) -> Workload:
    spec = spec_of(workload)
    request = FrozenMap({name: n for name, n in (spec.request | {"gpu": gpu}).items() if n})
    return assemble(workload.name, structs.replace(spec, request=request))


def _combined(needs: Sequence[tuple[Claim, list[int]]]) -> DeviceNeeds:
    """A request is whole GPUs or one share, so shares count only where there is no whole one."""
    amounts = [amount for _, own in needs for amount in own]
    whole = sum(amount for amount in amounts if amount >= DEVICE)
    return DeviceNeeds(tuple(claim for claim, _ in needs), whole or max(amounts, default=0))


def _expressions(given: Iterable[dra.DeviceSelector]) -> tuple[str, ...]:
    expressions = tuple(selector.cel.expression for selector in given)
    for expression in expressions:
        cel.program(expression)
    return expressions


def _is_among(option: str, requests: Sequence[str]) -> bool:
    """No names stand for all requests, and a request's name for all its alternatives."""
    return not requests or option in requests or option.partition("/")[0] in requests


def _constraint(rule: dra.DeviceConstraint, wanted: dra.DeviceClaim) -> Constraint:
    if not (attribute := rule.match_attribute or rule.distinct_attribute):
        raise InvalidInput("its claim has a constraint of a kind that is not known")
    requests = frozenset(name for name in wanted.options if _is_among(name, rule.requests))
    return Constraint(requests, attribute, is_distinct=not rule.match_attribute)


def _result_fields(take: Take, wanted: dra.ExactRequest) -> dict[str, Any]:
    own: dict[str, Any] = {"tolerations": wanted.tolerations} if wanted.tolerations else {}
    if wanted.admin_access:
        return own | {"adminAccess": True}
    if take.amounts is not None:
        consumed = {
            name: f"{n}m" if n % 1_000 else str(n // 1_000) for name, n in take.amounts.items()
        }
        own |= {"shareID": str(uuid.uuid4()), "consumedCapacity": consumed}
    return own


def _all_of(terms: Sequence[kube.NodeSelectorTerm], node: str) -> kube.NodeSelectorTerm:
    """A slice's selector has exactly one term."""
    if selectors.named(node) in terms:
        return selectors.named(node)
    distinct = {msgspec.json.encode(term): term for term in terms}.values()
    return kube.NodeSelectorTerm(
        [rule for term in distinct for rule in term.match_expressions],
        [rule for term in distinct for rule in term.match_fields],
    )
