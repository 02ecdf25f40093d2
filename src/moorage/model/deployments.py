"""Deployments: what is declared, what a fleet stores of one, and what it answers with."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, structs

from moorage.model import fields, life, limits, worker_metadata
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.frozen import FrozenMap
from moorage.model.gangs import Gang
from moorage.model.life import Duration, Ready
from moorage.model.records import Placement, spec_in
from moorage.model.workload import (
    WORKLOAD_FIELDS,
    Key,
    Workload,
    WorkloadSpec,
    assemble,
    spec_of,
    without_env_values,
)

# The labels of a replica's workloads. That of REPLICA is its steady name, such as `llama-0`.
DEPLOYMENT, REPLICA, REVISION = "moorage/deployment", "moorage/replica", "moorage/revision"
MOST_FAILED_STARTS = 3  # after which an update stalls
QUIET = 180  # seconds

ReplicaState = Literal["missing", "queued", "starting", "ready", "unready", "stopping", "lost"]
Progress = Literal["ready", "starting", "updating", "waiting", "failing", "stalled"]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class Range(Struct, frozen=True):
    """One replica for each `in_flight` requests. Fewer only after `quiet` seconds of needing fewer."""

    min: int
    max: int
    in_flight: int = 1
    quiet: float = QUIET

    def clamp(self, count: int) -> int:
        return max(self.min, min(count, self.max))


class Update(Struct, frozen=True):
    """In an update, how many replicas may be extra, and how many may be out of service."""

    surge: int = 1
    unavailable: int = 0


class Template(Struct, frozen=True, cache_hash=True):
    """What each replica is: one workload, or a gang of them."""

    members: tuple[Workload, ...]
    is_gang: bool = False
    within: str | None = None
    near: tuple[str, ...] = ()


class DeploymentSpec(Struct, frozen=True):
    name: str
    template: Template
    replicas: Range
    ready: Ready
    update: Update


class Deployment:
    """Keeps `replicas` copies of a `workload` running, or of a `gang`. See `docs/deployments.md`.

    Each argument may be plain data, as a file has it: `replicas={"min": 0, "max": 8, "in_flight": 16}`,
    `ready={"path": "/health", "within": "15m"}`, `update={"surge": 1, "unavailable": 0}`.
    """

    __slots__ = ("_spec",)

    def __init__(
        self,
        name: str,
        *,
        workload: Workload | Mapping[str, Any] | None = None,
        gang: Gang | Mapping[str, Any] | None = None,
        replicas: int | Mapping[str, Duration] = 1,
        ready: str | Mapping[str, Duration] | None = None,
        update: Mapping[str, int] | None = None,
        tenant: str | None = None,
    ) -> None:
        name, tenant = field("name", _name, name), optional("tenant", fields.name, tenant)
        if (workload is None) == (gang is None):
            raise InvalidInput("give either a workload or a gang")
        if gang is None:
            template = Template((field("workload", _member, workload, tenant, "workload"),))
        else:
            template = field("gang", _gang, gang, tenant)
        self._spec = DeploymentSpec(
            name,
            template,
            field("replicas", replica_range, replicas),
            optional("ready", life.ready, ready) or Ready(),
            field("update", _update, update or {}),
        )
        _check_whole(self._spec)

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def tenant(self) -> str | None:
        return self._spec.template.members[0].tenant

    def to_dict(self) -> dict[str, Any]:
        """Plain data, such that `Deployment(**d.to_dict()) == d`."""
        spec, template = self._spec, self._spec.template
        members = [_without(member.to_dict(), "tenant") for member in template.members]
        gang = {"members": members, "within": template.within, "near": list(template.near)}
        is_fixed = spec.replicas == Range(spec.replicas.min, spec.replicas.min)
        written = {
            "name": spec.name,
            "tenant": self.tenant,
            "replicas": spec.replicas.min if is_fixed else structs.asdict(spec.replicas),
            "workload": None if template.is_gang else _without(members[0], "name"),
            "gang": {k: value for k, value in gang.items() if value} if template.is_gang else None,
            "ready": spec.ready.written(),
            "update": structs.asdict(spec.update),
        }
        return {key: value for key, value in written.items() if value is not None}

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, Deployment) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        written = self.to_dict()
        if "workload" in written:
            written["workload"] = without_env_values(written["workload"])
        else:
            written["gang"]["members"] = list(map(without_env_values, written["gang"]["members"]))
        return fields.call_text("Deployment", written)


def declared(deployment: Deployment) -> DeploymentSpec:
    """The inside of a deployment, for Moorage's own layers. It is not part of the public surface."""
    if not isinstance(deployment, Deployment):
        raise InvalidInput(f"expected a Deployment, not {quote(deployment)}")
    return deployment._spec


def changed(deployment: Deployment, **parts: Any) -> Deployment:
    new = Deployment.__new__(Deployment)
    new._spec = structs.replace(deployment._spec, **parts)
    _check_whole(new._spec)
    return new


def of_tenant(deployment: Deployment, tenant: str | None) -> Deployment:
    if tenant in (None, declared(deployment).template.members[0].tenant):
        return deployment
    if deployment.tenant is not None:
        raise InvalidInput(f"is not {quote(tenant)}, for whom it is applied", ("tenant",))
    return Deployment(**deployment.to_dict(), tenant=tenant)


def deployment_of(placement: Placement) -> Key | None:
    labels = spec_in(placement).labels
    return (
        (placement.tenant, labels[DEPLOYMENT])
        if DEPLOYMENT in labels and REPLICA in labels
        else None
    )


def is_same_revision(one: Deployment, other: Deployment) -> bool:
    """Whether they differ only in what needs no restart."""

    def running(deployment: Deployment) -> Template:
        template = declared(deployment).template
        return structs.replace(
            template, members=tuple(map(_without_gateway_metadata, template.members))
        )

    return running(one) == running(other)


def _without_gateway_metadata(member: Workload) -> Workload:
    spec, prefix = spec_of(member), worker_metadata.PREFIX
    kept = FrozenMap({k: v for k, v in member.metadata.items() if not k.startswith(prefix)})
    return assemble(
        member.name, structs.replace(spec, life=structs.replace(spec.life, metadata=kept))
    )


def workers_of(deployment: Deployment) -> list[WorkloadSpec]:
    """Of one replica, those that gateways route to."""
    specs = map(spec_of, declared(deployment).template.members)
    return [spec for spec in specs if spec.life.service is not None]


def replica_range(value: object) -> Range:
    if not isinstance(value, Mapping):
        return Range(count := _count(value), count)
    given = fields.record(value, Range.__struct_fields__, ["max", "in_flight"])
    least, most = field("min", _count, given.get("min", 0)), field("max", _count, given["max"])
    if most < least:
        raise InvalidInput(f"is below the min of {least}", ("max",))
    in_flight = field("in_flight", fields.whole, given["in_flight"], 1, 10**6)
    return Range(least, most, in_flight, field("quiet", life.duration, given.get("quiet", QUIET)))


def _count(value: object) -> int:
    return fields.whole(value, 0, limits.REPLICAS)


def _name(value: object) -> str:
    if not _NAME.fullmatch(name := fields.name(value)):
        raise InvalidInput(f"{quote(name)} must be at most 63 letters, digits, dots, - and _")
    return name


def _update(value: object) -> Update:
    given = fields.record(value, Update.__struct_fields__)
    update = Update(**{key: field(key, _count, count) for key, count in given.items()})
    if not (update.surge or update.unavailable):
        raise InvalidInput("surge and unavailable are both 0, so no update could start; raise one")
    return update


def _member(value: object, tenant: str | None, name: str) -> Workload:
    given = fields.record(
        value.to_dict() if isinstance(value, Workload) else value, WORKLOAD_FIELDS
    )
    given = {key: item for key, item in given.items() if item != "" and key != "name"}
    if tenant is not None and given.setdefault("tenant", tenant) != tenant:
        raise InvalidInput("differs from the deployment's; give one", ("tenant",))
    for key, why in (("ttl", "nobody would renew it"), ("ready", "give it to the deployment")):
        if key in given:
            raise InvalidInput(f"is not for a replica: {why}", (key,))
    member = Workload(name, **_without(_without(given, "wait"), "movable"))
    if ours := member.labels.keys() & {DEPLOYMENT, REPLICA, REVISION}:
        raise InvalidInput("is set by the deployment; remove it", ("labels", min(ours)))
    if len(member.labels) > limits.ITEMS - 3:
        raise InvalidInput(f"a replica is limited to {limits.ITEMS - 3} of its own", ("labels",))
    if spec_of(member).life.service is not None:
        worker_metadata.check(member.metadata)
    return member


def _gang(value: object, tenant: str | None) -> Template:
    if isinstance(value, Gang):
        value = {"members": value.members, "within": value.within, "near": value.near}
    given = fields.record(value, ("members", "within", "near"), ["members"])

    def copies(item: object) -> list[Workload]:
        own = item.to_dict() if isinstance(item, Workload) else item
        own = fields.record(own, (*WORKLOAD_FIELDS, "count"), ["name"])
        count = field("count", fields.whole, own.pop("count", 1), 1, limits.ITEMS)
        member = _member(own, tenant, field("name", _name, own["name"]))
        names = [f"{member.name}-{n + 1}" for n in range(count)] if count > 1 else [member.name]
        return [member.named(field("name", _name, name)) for name in names]

    members = [
        copy for own in field("members", fields.items, given["members"], copies) for copy in own
    ]
    if len(members) > limits.ITEMS:
        raise InvalidInput(f"a replica is limited to {limits.ITEMS} members", ("members",))
    gang = Gang("checked", members, given.get("within"), given.get("near", ()))
    return Template(tuple(members), True, gang.within, tuple(gang.near))


def _check_whole(spec: DeploymentSpec) -> None:
    lives = [spec_of(member).life for member in spec.template.members]
    services = {own.service for own in lives} - {None}
    if spec.ready.path and not any(own.has_port for own in lives):
        raise InvalidInput("needs the port to ask; give the workload one", ("ready", "path"))
    if len(services) > 1:
        raise InvalidInput("its members name two services; name one", ("gang", "members"))
    if spec.replicas.min < spec.replicas.max and not services:
        raise InvalidInput("can follow only a service's requests; add service", ("replicas",))


def _without(written: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in written.items() if name != key}


class Revision(Struct, frozen=True):
    number: int
    deployment: Deployment


class ReplicaFailure(Struct, frozen=True, kw_only=True):
    """The last of `count` failures in a row of one replica. That was the placement `id`."""

    replica: str
    revision: int
    id: int
    node: str | None
    count: int
    cause: str
    at: float
    retry_at: float
    last_lines: tuple[str, ...] = ()


class DeploymentRecord(Struct, frozen=True, kw_only=True):
    """A deployment as change records have it. Its replicas are the workloads with its label.

    `fallback` is the revision that an update under way started from, and `previous` the one that the last
    finished update replaced.
    """

    deployment: Deployment
    wanted: int
    revision: int = 1
    last_revision: int = 1
    has_served: bool = False  # whether a replica of this revision ever has
    failed_starts: int = 0  # of the update under way, with those that failed soon after
    fallback: Revision | None = None
    previous: Revision | None = None
    failures: tuple[ReplicaFailure, ...] = ()


class Replica(Struct, frozen=True, kw_only=True):
    """While one is replaced, two have its `name`. `cause` says what it waits for, or why it stops."""

    name: str
    revision: int
    state: ReplicaState
    cause: str | None = None
    placements: tuple[Placement, ...] = ()


class DeploymentState(Struct, frozen=True, kw_only=True):
    """A deployment now. `ready` of the `wanted` replicas serve, and `updated` do so at this `revision`.

    It is `failing` while a replica's last start has failed, and `stalled` once that has stopped an update.
    """

    name: str
    tenant: str | None
    deployment: Deployment
    state: Progress
    cause: str | None
    revision: int
    wanted: int
    ready: int
    updated: int
    replicas: tuple[Replica, ...]
    failures: tuple[ReplicaFailure, ...]


class Difference(Struct, frozen=True, kw_only=True):
    """What `apply` does to one thing. `changes` has each field as `cpu: 2 -> 4`, but no value of `env`."""

    kind: Literal["node", "tenant", "deployment"]
    name: str
    tenant: str | None = None
    action: Literal["add", "change", "remove"]
    changes: tuple[str, ...] = ()
    restarts: bool = False
