"""A node: what a machine has, and what was last heard of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from msgspec import Struct, structs

from moorage.model import fields, life, limits, profiles, quantities, selectors
from moorage.model import taints as tainting
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.frozen import FrozenMap
from moorage.model.profiles import Factors
from moorage.model.programs import RunMode
from moorage.model.quantities import DEVICE, Amounts, Quantity
from moorage.model.selectors import Labels, LabelsLike
from moorage.model.taints import Taint, TaintLike
from moorage.model.workload import cached_names

Status = Literal["ready", "unresponsive", "down"]
Agent = Literal["none", "lists", "runs"]  # what a node's agent does about its workloads
System = Literal["slurm", "kubernetes"]
DeviceShares = tuple[tuple[int, int], ...]  # a device's index, and thousandths of it
DeviceSharesLike = Sequence[int] | Mapping[int, Quantity] | Mapping[str, Quantity]
GpuGroups = tuple[tuple[int, ...], ...]  # each has the indexes of devices that are linked

PORTS = range(20_000, 30_000)  # for `port="auto"`. The kernel gives out those from 32,768 up.

_INDEX_OR_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_HOST = re.compile(r"[A-Za-z0-9_.:-]+")


class Links(Struct, frozen=True, gc=False):
    """A machine's `names` in the other systems that give out its room, and what was declared of it."""

    names: FrozenMap[str]
    share: Amounts
    capacity: Amounts
    max_workloads: int | None


class Machine(Struct, frozen=True, gc=False, kw_only=True):
    """What an operator declares. `capacity` leaves out the resources that were not given.

    With `links`, `capacity` and `max_workloads` are only what is ours to give out.
    """

    capacity: Amounts
    gpu_memory: int
    labels: Labels
    taints: tuple[Taint, ...]
    tenant: str | None
    reserved: Amounts
    overcommit: Factors
    max_starting: int | None
    max_workloads: int | None
    address: str | None
    metadata: FrozenMap[str]
    links: Links | None = None
    listing: System | None = None
    gpu_groups: GpuGroups = ()
    ports: range = PORTS
    runner: RunMode | None = None
    allow_tenants: tuple[str, ...] = ()

    def runs_for(self, tenant: str | None) -> bool:
        """A process has its agent's own rights, so not every tenant may start one."""
        return self.runner != "process" or tenant in (None, self.tenant, *self.allow_tenants)


class GpuUse(Struct, frozen=True, gc=False):
    """One device now. `memory` and `busy` are thousandths of it. With a `fault` it is not given out."""

    index: int
    memory: int = 0
    busy: int | None = None
    fault: str | None = None


class Report(Struct, frozen=True, gc=False):
    """News of a node's condition. A field that is None brings no news."""

    status: Status | None = None
    missed_beats: int | None = None
    used: Amounts | None = None
    cached: tuple[str, ...] | None = None
    heartbeat: bool | None = None
    agent: Agent | None = None
    used_gpus: DeviceShares | None = None

    @classmethod
    def parse(
        cls,
        status: object,
        missed_beats: object,
        used: object,
        cached: object,
        heartbeat: object = None,
        agent: object = None,
        used_gpus: object = None,
    ) -> "Report":
        agents: tuple[Agent, ...] = get_args(Agent)
        statuses: tuple[Status, ...] = get_args(Status)
        return cls(
            optional("status", fields.choice, status, statuses, "status"),
            optional("missed_beats", fields.whole, missed_beats, 0, 10**9),
            optional("used", quantities.amounts, used),
            optional("cached", cached_names, cached),
            optional("heartbeat", fields.flag, heartbeat),
            optional("agent", fields.choice, agent, agents, "kind of agent"),
            optional("used_gpus", _device_shares, used_gpus),
        )


class Node:
    """A machine that can hold workloads.

    `gpu` is a number of devices, and `gpu_memory` is that of each. `gpu_groups` says which are linked,
    as `[[0, 1], [2, 3]]` or `"0-1,2-3"`. `status`, `missed_beats`, `used`,
    `used_gpus` and `cached` are its condition, as `Fleet.report` takes it. `slurm` and `kubernetes` are
    its names there, and then only its `share` is given out here. `listing` marks a copy that was read
    from such a system's listing: nobody can ask that system, so it is never drained. `ports`
    is the range for `port="auto"`, as `"20000-29999"`. `runner` is what its agent starts workloads as.
    See `docs/placement.md`.
    """

    __slots__ = ("_machine", "_name", "_report")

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
        taints: TaintLike | Sequence[TaintLike] | None = None,
        tenant: str | None = None,
        reserved: Mapping[str, Quantity] | None = None,
        overcommit: Mapping[str, Quantity] | None = None,
        max_starting: int | None = None,
        max_workloads: int | None = None,
        address: str | None = None,
        metadata: Mapping[str, str] | None = None,
        slurm: str | None = None,
        kubernetes: str | None = None,
        share: Mapping[str, Quantity] | None = None,
        heartbeat: bool | None = None,
        agent: Agent | None = None,
        status: Status | None = None,
        missed_beats: int | None = None,
        used: Mapping[str, Quantity] | None = None,
        cached: str | Sequence[str] | None = None,
        used_gpus: DeviceSharesLike | None = None,
        listing: System | None = None,
        gpu_groups: str | Sequence[str | Sequence[int]] | None = None,
        ports: str | None = None,
        runner: RunMode | None = None,
        allow_tenants: str | Sequence[str] | None = None,
    ) -> None:
        self._name = field("name", fields.name, name)
        self._machine = Machine(
            capacity=_whole_devices(quantities.combine(cpu, memory, disk, gpu, extended)),
            gpu_memory=optional("gpu_memory", _gpu_memory, gpu_memory) or 0,
            labels=field("labels", selectors.labels, labels),
            taints=field("taints", fields.items, taints, tainting.taint),
            tenant=optional("tenant", fields.name, tenant),
            reserved=field("reserved", quantities.amounts, reserved),
            overcommit=field("overcommit", profiles.overcommit, overcommit),
            max_starting=optional("max_starting", fields.whole, max_starting, 0, 10**9),
            max_workloads=optional("max_workloads", fields.whole, max_workloads, 0, 10**9),
            address=optional("address", _address, address),
            metadata=field("metadata", life.metadata, metadata),
            listing=optional("listing", fields.choice, listing, get_args(System), "system"),
            gpu_groups=optional("gpu_groups", _gpu_groups, gpu_groups) or (),
            ports=optional("ports", _ports, ports) or PORTS,
            runner=optional("runner", fields.choice, runner, get_args(RunMode), "runner"),
            allow_tenants=field("allow_tenants", fields.items, allow_tenants, fields.name),
        )
        if self._machine.allow_tenants and self._machine.runner != "process":
            raise InvalidInput("goes with the runner process", ("allow_tenants",))
        for group in self._machine.gpu_groups:
            field("gpu_groups", check_device, self._machine, group[-1])
        if (slurm, kubernetes, share) != (None, None, None):
            self._machine = _shared(self._machine, share, slurm=slurm, kubernetes=kubernetes)
        self._report = Report.parse(status, missed_beats, used, cached, heartbeat, agent, used_gpus)
        field("reserved", check_declared, self._machine, self._machine.reserved)
        check_report(self._machine, self._report)

    @property
    def name(self) -> str:
        return self._name

    @property
    def tenant(self) -> str | None:
        return self._machine.tenant

    @property
    def labels(self) -> Mapping[str, str]:
        return self._machine.labels

    @property
    def resources(self) -> Mapping[str, int]:
        """Its capacity: millicores, bytes, thousandths of a GPU, and counts."""
        return (self._machine.links or self._machine).capacity

    @property
    def address(self) -> str | None:
        return self._machine.address

    def named(self, name: str) -> "Node":
        """The same node under another name. This is cheaper than building it again."""
        return assemble(field("name", fields.name, name), self._machine, self._report)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, such that `Node(**n.to_dict()) == n`."""
        machine, report = self._machine, self._report
        links, whole = machine.links, machine.links or machine
        declared = {
            "name": self._name,
            **quantities.write_fields(whole.capacity),
            "gpu_memory": quantities.write("gpu_memory", machine.gpu_memory) or None,
            "gpu_groups": [list(group) for group in machine.gpu_groups],
            "labels": dict(machine.labels),
            "taints": [str(taint) for taint in machine.taints],
            "tenant": machine.tenant,
            "reserved": quantities.write_all(machine.reserved),
            "overcommit": {resource: str(by) for resource, by in machine.overcommit.items()},
            "max_starting": machine.max_starting,
            "max_workloads": whole.max_workloads,
            "address": machine.address,
            "metadata": dict(machine.metadata),
            **(links.names if links else {}),
            "share": links and quantities.write_all(links.share),
            "listing": machine.listing,
            "ports": None if machine.ports == PORTS else f"{machine.ports[0]}-{machine.ports[-1]}",
            "runner": machine.runner,
            "allow_tenants": list(machine.allow_tenants),
        }
        reported = {
            "heartbeat": report.heartbeat,
            "agent": report.agent,
            "status": report.status,
            "missed_beats": report.missed_beats,
            "used": None if report.used is None else quantities.write_all(report.used),
            "cached": None if report.cached is None else list(report.cached),
            "used_gpus": None if report.used_gpus is None else _written_shares(report.used_gpus),
        }
        return {k: v for k, v in declared.items() if v not in (None, [], {})} | {
            k: v for k, v in reported.items() if v is not None
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node):
            return NotImplemented
        return self._name == other._name and parts_of(self) == parts_of(other)

    def __hash__(self) -> int:
        return hash((self._name, self._machine))

    def __repr__(self) -> str:
        return fields.call_text("Node", self.to_dict())


def parts_of(node: Node) -> tuple[Machine, Report]:
    """The inside of a node, for Moorage's own layers. It is not part of the public surface."""
    if not isinstance(node, Node):
        raise InvalidInput(f"expected a Node, not {fields.quote(node)}")
    return node._machine, node._report


def assemble(name: str, machine: Machine, report: Report) -> Node:
    """A node from parts that have been checked already."""
    node = Node.__new__(Node)
    node._name, node._machine, node._report = name, machine, report
    return node


def check_declared(machine: Machine, amounts: Mapping[str, int]) -> None:
    """An amount of a resource that the node lacks is most likely a misspelling."""
    for resource in amounts:
        if resource not in machine.capacity and resource not in quantities.STANDARD:
            known = dict.fromkeys([*quantities.STANDARD, *machine.capacity])
            raise InvalidInput(fields.unknown("resource", resource, known), (resource,))


def check_report(machine: Machine, report: Report) -> None:
    field("used", check_declared, machine, report.used or {})
    for index, _ in report.used_gpus or ():
        field("used_gpus", check_device, machine, index)


def check_device(machine: Machine, index: int) -> None:
    count = (machine.links or machine).capacity.get("gpu", 0) // DEVICE
    if index >= count:
        raise InvalidInput(f"names device {index}, and the node has {count}, counted from 0")


def gpu_use(value: object) -> GpuUse:
    if not isinstance(value, GpuUse):
        raise InvalidInput(f"expected a GpuUse, not {quote(value)}")
    return GpuUse(
        field("index", fields.whole, value.index, 0, limits.DEVICES - 1),
        field("memory", fields.whole, value.memory, 0, DEVICE),
        optional("busy", fields.whole, value.busy, 0, DEVICE),
        optional("fault", fields.text, value.fault),
    )


def _ports(value: object) -> range:
    ends = _INDEX_OR_RANGE.fullmatch(fields.text(value).replace(" ", ""))
    if not (ends and (ports := range(life.port(ends[1]), life.port(ends[2] or ends[1]) + 1))):
        raise InvalidInput(f"expected a range like 20000-29999, not {quote(value)}")
    return ports


def _gpu_groups(value: object) -> GpuGroups:
    if isinstance(value, str):
        value = re.findall(r"[^,;\s]+", re.sub(r" ?([+-]) ?", r"\1", fields.text(value, 8_192)))
    groups, seen = fields.items(value, _gpu_group, limits.DEVICES), set[int]()
    for index in (index for group in groups for index in group):
        if index in seen:
            raise InvalidInput(f"names device {index} twice; a device is in one group at most")
        seen.add(index)
    return tuple(sorted(group for group in groups if group))


def _gpu_group(value: object) -> tuple[int, ...]:
    """From a list of indexes, or from text such as `0-3` or `0+2`."""
    if not isinstance(value, (list, tuple, range)):
        ends = [_INDEX_OR_RANGE.fullmatch(part) for part in fields.text(value).split("+")]
        ranges = [range(int(end[1]), int(end[2] or end[1]) + 1) for end in ends if end]
        if len(ranges) < len(ends) or not all(ranges) or sum(map(len, ranges)) < 2:
            raise InvalidInput(
                f"{quote(value)} is not a group; write groups like 0-3,4-7 or 0+2,1+3 or [[0, 2], [1, 3]]"
            )
        value = [index for part in ranges for index in part[: limits.DEVICES + 1]]
    indexes = fields.items(value, lambda i: fields.whole(i, 0, limits.DEVICES - 1), limits.DEVICES)
    return tuple(sorted(indexes))


def _device_shares(value: object) -> DeviceShares:
    """From a list of whole devices, or from a mapping of each device to the share that is used."""
    is_mapping = isinstance(value, Mapping)
    given = list(value.items()) if isinstance(value, Mapping) else value

    def device(item: Any) -> tuple[int, int]:
        index, share = item if is_mapping else (item, 1)
        thousandths = quantities.parse("gpu", share)
        if thousandths > DEVICE:
            raise InvalidInput(f"{quote(share)} is more than one device; give a share from 0 to 1")
        return fields.whole(index, 0, limits.DEVICES - 1), thousandths

    shares = dict(fields.items(given, device, limits.DEVICES))
    return tuple(sorted((index, share) for index, share in shares.items() if share))


def _written_shares(shares: DeviceShares) -> list[int] | dict[str, str | int]:
    if all(share == DEVICE for _, share in shares):
        return [index for index, _ in shares]
    return {str(index): quantities.write("gpu", share) for index, share in shares}


def _shared(machine: Machine, share: object, **given: object) -> Machine:
    names = {key: field(key, fields.name, name) for key, name in given.items() if name is not None}
    if not names:
        raise InvalidInput("goes with slurm or kubernetes; give one, or remove it", ("share",))
    ours = field("share", quantities.amounts, share)
    for resource, amount in ours.items():
        if amount > machine.capacity.get(resource, 0):
            raise InvalidInput("is more than the node has", ("share", resource))
    capacity = FrozenMap({resource: ours.get(resource, 0) for resource in machine.capacity})
    return structs.replace(
        machine,
        capacity=field("share", _whole_devices, capacity),
        max_workloads=machine.max_workloads if ours else 0,
        links=Links(FrozenMap(names), ours, machine.capacity, machine.max_workloads),
    )


def _address(value: object) -> str:
    host = fields.name(value)
    if not _HOST.fullmatch(host) or host.count(":") == 1:
        raise InvalidInput(f"expected a host name or an IP address alone, not {fields.quote(host)}")
    return host


def _gpu_memory(value: object) -> int:
    return quantities.parse("gpu_memory", value)


def _whole_devices(capacity: Amounts) -> Amounts:
    gpu = capacity.get("gpu")
    if gpu is None:
        return capacity
    if gpu % DEVICE or gpu > limits.DEVICES * DEVICE:
        raise InvalidInput(
            f"a node has a whole number of devices, at most {limits.DEVICES:,}, "
            f"not {quantities.describe('gpu', gpu)}",
            ("gpu",),
        )
    return capacity if gpu else FrozenMap({r: n for r, n in capacity.items() if r != "gpu"})
