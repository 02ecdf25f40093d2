"""A workload: a name, and the spec of what it asks for."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from moorage.model import fields, limits, quantities, rules, selectors, taints
from moorage.model import tenant as tenants
from moorage.model.claims import Attachment, Claim
from moorage.model.errors import InvalidInput
from moorage.model.fields import field
from moorage.model.frozen import EMPTY, FrozenMap
from moorage.model.life import PLAIN, Duration, Life
from moorage.model.quantities import DEVICE, Amounts, Quantity
from moorage.model.rules import AffinityTerm, Preference, RuleLike, SoftSpread, Spread, WeightedTerm
from moorage.model.selectors import EVERYTHING, Labels, LabelsLike, Selector, SelectorLike
from moorage.model.taints import TaintLike, Toleration
from moorage.model.tenant import Tenancy

Key = tuple[str | None, str]  # a tenant, and a name that is unique within it

SECRET = "(hidden)"  # what is shown in place of a value of `env`


class WorkloadSpec(Struct, frozen=True, cache_hash=True, gc=False, kw_only=True):
    """All of a workload but its name. `request` leaves out what it wants none of."""

    request: Amounts
    gpu_memory: int = 0
    labels: Labels = EMPTY
    tenant: str | None = None
    tenancy: Tenancy | None = None
    node: str | None = None
    selector: Selector = EVERYTHING
    tolerations: tuple[Toleration, ...] = ()
    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    spread: tuple[Spread, ...] = ()
    soft_affinity: tuple[WeightedTerm, ...] = ()
    soft_anti_affinity: tuple[WeightedTerm, ...] = ()
    soft_spread: tuple[SoftSpread, ...] = ()
    prefer: tuple[Preference, ...] = ()
    warm: tuple[str, ...] = ()
    life: Life = PLAIN
    # Only a Kubernetes pod has these, and they have no written form.
    claims: tuple[Claim, ...] = ()
    attachments: tuple[Attachment, ...] = ()  # sorted
    disruption_budget: str | None = None  # its key in `FleetState.disruptions_left`
    may_preempt: bool = True

    @property
    def needs(self) -> Amounts:
        """`request`, with `gpu_memory` as one more resource."""
        return (
            FrozenMap(self.request, gpu_memory=self.gpu_memory) if self.gpu_memory else self.request
        )

    @property
    def takes_items(self) -> bool:
        """Whether it takes a single thing, and not only amounts: a volume, a device or a port."""
        return bool(self.claims or self.attachments) or self.life.has_port

    @property
    def terms(self) -> tuple[AffinityTerm, ...]:
        """Every required rule that concerns other workloads."""
        return self.affinity + self.anti_affinity + self.spread

    @property
    def soft_terms(self) -> tuple[AffinityTerm, ...]:
        """The rules about other workloads that rank nodes, and rule none out."""
        return self.soft_affinity + self.soft_anti_affinity + self.soft_spread


class Workload:
    """Something that needs room on one node.

    Quantities are numbers or text: `cpu="500m"`, `memory="16Gi"`. `gpu` is a share of one device
    or a whole number of devices. The other fields are described in `docs/placement.md`,
    `docs/lifecycle.md` and `docs/agent.md`.
    """

    __slots__ = ("_name", "_spec")

    def __init__(
        self,
        name: str,
        *,
        cpu: Quantity | None = None,
        memory: Quantity | None = None,
        disk: Quantity | None = None,
        gpu: Quantity | None = None,
        gpu_memory: Quantity | None = None,
        extended: Mapping[str, Quantity] | None = None,
        labels: LabelsLike | None = None,
        tenant: str | None = None,
        tenancy: Tenancy | None = None,
        node: str | None = None,
        selector: SelectorLike | None = None,
        tolerations: TaintLike | Sequence[TaintLike] | None = None,
        affinity: RuleLike | Sequence[RuleLike] | None = None,
        anti_affinity: RuleLike | Sequence[RuleLike] | None = None,
        spread: RuleLike | Sequence[RuleLike] | None = None,
        soft_affinity: RuleLike | Sequence[RuleLike] | None = None,
        soft_anti_affinity: RuleLike | Sequence[RuleLike] | None = None,
        soft_spread: RuleLike | Sequence[RuleLike] | None = None,
        prefer: RuleLike | Sequence[RuleLike] | None = None,
        warm: str | Sequence[str] | None = None,
        ttl: Duration | None = None,
        time_limit: Duration | None = None,
        wait: bool | None = None,
        priority: int | None = None,
        movable: bool | None = None,
        service: str | None = None,
        port: int | Literal["auto"] | None = None,
        metadata: Mapping[str, str] | None = None,
        preemptible: bool | None = None,
        grace: Duration | None = None,
        paused_ttl: Duration | None = None,
        ready: str | Mapping[str, Duration] | None = None,
        command: str | Sequence[str | float] | None = None,
        image: str | None = None,
        env: Mapping[str, str | float] | None = None,
    ) -> None:
        self._name = field("name", fields.name, name)
        given: dict[str, Any] = {"request": _request(cpu, memory, disk, gpu, extended)}
        own = EMPTY
        if labels is not None:
            own = given["labels"] = field("labels", selectors.labels, labels)
        if gpu_memory is not None:
            given["gpu_memory"] = field("gpu_memory", quantities.parse, "gpu_memory", gpu_memory)
        if tenant is not None:
            given["tenant"] = field("tenant", fields.name, tenant)
        if tenancy is not None:
            given["tenancy"] = field("tenancy", tenants.tenancy, tenancy)
        if node is not None:
            given["node"] = field("node", fields.name, node)
        if selector is not None:
            given["selector"] = field("selector", selectors.selector, selector)
        if tolerations is not None:
            given["tolerations"] = field(
                "tolerations", fields.items, tolerations, taints.toleration
            )
        if affinity is not None:
            given["affinity"] = _rules("affinity", affinity, rules.term, own)
        if anti_affinity is not None:
            given["anti_affinity"] = _rules("anti_affinity", anti_affinity, rules.term, own)
        if spread is not None:
            given["spread"] = _rules("spread", spread, rules.spread, own)
        if soft_affinity is not None:
            given["soft_affinity"] = _rules(
                "soft_affinity", soft_affinity, rules.weighted_term, own
            )
        if soft_anti_affinity is not None:
            given["soft_anti_affinity"] = _rules(
                "soft_anti_affinity", soft_anti_affinity, rules.weighted_term, own
            )
        if soft_spread is not None:
            given["soft_spread"] = _rules("soft_spread", soft_spread, rules.soft_spread, own)
        if prefer is not None:
            given["prefer"] = field("prefer", fields.items, prefer, rules.preference)
        if warm is not None:
            given["warm"] = field("warm", cached_names, warm, limits.ITEMS)
        of_life = (
            ttl, time_limit, wait, priority, movable, service, port, metadata, preemptible, grace,
            paused_ttl, ready, command, image, env,
        )  # fmt: skip
        if of_life.count(None) < len(of_life):
            given["life"] = Life.parse(
                ttl=ttl, time_limit=time_limit, wait=wait, priority=priority, movable=movable,
                service=service, port=port, metadata=metadata, preemptible=preemptible, grace=grace,
                paused_ttl=paused_ttl, ready=ready, command=command, image=image, env=env,
            )  # fmt: skip
        self._spec = _checked(WorkloadSpec(**given))

    @property
    def name(self) -> str:
        return self._name

    @property
    def tenant(self) -> str | None:
        return self._spec.tenant

    @property
    def labels(self) -> Mapping[str, str]:
        return self._spec.labels

    @property
    def resources(self) -> Mapping[str, int]:
        """What it asks for: millicores, bytes, thousandths of a GPU, and counts."""
        return self._spec.request

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._spec.life.metadata

    def named(self, name: str) -> "Workload":
        """The same workload under another name. This is cheaper than building it again."""
        return assemble(field("name", fields.name, name), self._spec)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, such that `Workload(**w.to_dict()) == w`."""
        spec = self._spec
        written = {
            "name": self._name,
            **quantities.write_fields(spec.request),
            "gpu_memory": quantities.write("gpu_memory", spec.gpu_memory),
            "labels": dict(spec.labels),
            "tenant": spec.tenant,
            "tenancy": spec.tenancy,
            "node": spec.node,
            "selector": spec.selector.written(),
            "tolerations": [str(toleration) for toleration in spec.tolerations],
            "affinity": [term.written() for term in spec.affinity],
            "anti_affinity": [term.written() for term in spec.anti_affinity],
            "spread": [rule.written() for rule in spec.spread],
            "soft_affinity": [term.written() for term in spec.soft_affinity],
            "soft_anti_affinity": [term.written() for term in spec.soft_anti_affinity],
            "soft_spread": [rule.written() for rule in spec.soft_spread],
            "prefer": [preference.written() for preference in spec.prefer],
            "warm": list(spec.warm),
            **spec.life.written(),
        }
        return {key: value for key, value in written.items() if value}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Workload):
            return NotImplemented
        return self._name == other._name and self._spec == other._spec

    def __hash__(self) -> int:
        return hash((self._name, self._spec))

    def __repr__(self) -> str:
        return fields.call_text("Workload", without_env_values(self.to_dict()))


WORKLOAD_FIELDS = dict.fromkeys(inspect.signature(Workload).parameters)


class BookedWorkload(Workload):
    """One with `port="auto"` that has got its port. Older agents and clients read the number here."""

    __slots__ = ("port",)
    port: int

    def named(self, name: str) -> Workload:
        return with_port(super().named(name), self.port)


def with_spec(workload: Workload, spec: WorkloadSpec) -> Workload:
    new = assemble(workload.name, spec)
    return with_port(new, workload.port) if isinstance(workload, BookedWorkload) else new


def with_port(workload: Workload, port: int) -> Workload:
    booked = BookedWorkload.__new__(BookedWorkload)
    booked._name, booked._spec, booked.port = workload._name, workload._spec, port
    return booked


def without_env_values(written: dict[str, Any]) -> dict[str, Any]:
    return written | {"env": dict.fromkeys(written["env"], SECRET)} if "env" in written else written


def spec_of(workload: Workload) -> WorkloadSpec:
    """The inside of a workload, for Moorage's own layers. It is not part of the public surface."""
    try:
        return workload._spec
    except AttributeError:
        raise InvalidInput(f"expected a Workload, not {fields.quote(workload)}") from None


def key_of(workload: Workload) -> Key:
    return spec_of(workload).tenant, workload._name


def concerns_itself(workload: Workload) -> bool:
    """Whether its rules pick its own copies, so that each one changes where the next may go."""
    spec = spec_of(workload)
    return any(term.selector.matches(spec.labels) for term in spec.terms)


def assemble(name: str, spec: WorkloadSpec) -> Workload:
    """A workload from parts that have been checked already."""
    workload = Workload.__new__(Workload)
    workload._name, workload._spec = name, spec
    return workload


def cached_names(value: object, limit: int = limits.CACHED) -> tuple[str, ...]:
    """Names of images, snapshots or models, each once."""
    names = fields.items(value, lambda item: fields.name(item, limits.TEXT), limit)
    return tuple(sorted(set(names)))


def _rules(key: str, given: object, parse: Any, own: Labels) -> Any:
    return field(key, fields.items, given, lambda item: parse(item, own))


def _request(*given: Any) -> Amounts:
    try:
        return _remembered_request(*given)
    except TypeError:  # a mapping, which the cache cannot hash
        return _remembered_request.__wrapped__(*given)


@lru_cache(maxsize=1_024, typed=True)
def _remembered_request(*given: Any) -> Amounts:
    return FrozenMap({r: amount for r, amount in quantities.combine(*given).items() if amount})


@lru_cache(maxsize=1_024)
def _checked(spec: WorkloadSpec) -> WorkloadSpec:
    """Check what spans fields. The cache also lets a million workloads share a few specs."""
    gpu = spec.request.get("gpu", 0)
    if gpu > DEVICE and gpu % DEVICE:
        raise InvalidInput(
            f"{quantities.describe('gpu', gpu)} is neither a share of one device nor a whole "
            f"number of devices; ask for {gpu // DEVICE} or {gpu // DEVICE + 1}",
            ("gpu",),
        )
    if gpu > limits.DEVICES * DEVICE:
        raise InvalidInput(f"over the limit of {limits.DEVICES:,} devices on a node", ("gpu",))
    if gpu and spec.gpu_memory:
        raise InvalidInput("stands in for gpu; give only one of the two", ("gpu_memory",))
    return spec
