"""The account of one node, in Python's exact integers. For each resource:

    allocatable = capacity x overcommit - reserved
    charged     = the sum of its workloads' charges + untracked + the rest of each GPU that is held
    free        = allocatable - charged

A `NodeAccount` is the truth. `Columns` mirrors all of them, so that they can be searched at once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from moorage.model import node as nodes
from moorage.model.drains import GpuHold, Hold
from moorage.model.frozen import EMPTY, FrozenMap, shared
from moorage.model.node import Agent, DeviceShares, GpuUse, Machine, Report, Status
from moorage.model.profiles import Profile
from moorage.model.quantities import DEVICE, Amounts
from moorage.model.records import NodeState, Placement, is_asleep, spec_in

_NONE: frozenset[int] = frozenset()


class NodeAccount:
    __slots__ = (
        "_held_room", "active", "agent", "allocatable", "cached", "devices", "external_use",
        "fenced_by", "free", "gpu_holds", "gpu_use", "heartbeat", "held_gpus", "holds", "machine",
        "missed_beats", "name", "orphans", "placements", "planned", "port_clashes", "profile", "row",
        "starting", "status", "untracked", "used_gpus",
    )  # fmt: skip

    def __init__(self, name: str, machine: Machine, profile: Profile) -> None:
        self.name = name
        self.profile = profile
        self.row = -1
        self.status: Status = "ready"
        self.heartbeat: bool | None = None  # None: none has come yet, and none is expected
        self.agent: Agent = "none"
        self.orphans: tuple[str, ...] = ()
        self.fenced_by: str | None = None
        self.missed_beats = 0
        self.cached: tuple[str, ...] = ()
        self.holds: tuple[Hold, ...] = ()
        self.planned: tuple[Hold, ...] = ()
        self.gpu_holds: tuple[GpuHold, ...] = ()
        self.held_gpus = _NONE  # the devices that those name
        self.untracked: Amounts = EMPTY
        self.used_gpus: DeviceShares = ()
        self.external_use: Amounts = EMPTY
        self.gpu_use: tuple[GpuUse, ...] = ()
        self.port_clashes: tuple[int, ...] = ()  # at its address, as `Ports` counts them
        self.placements: dict[int, Placement] = {}
        self.declare(machine)

    def declare(self, machine: Machine) -> None:
        """Take a new description of the machine, and add its account up again."""
        self.machine = machine
        self.allocatable = shared(FrozenMap({r: self._allocatable(r) for r in machine.capacity}))
        self.free = dict(self.allocatable)
        self.devices = [DEVICE] * self.device_count
        # Each held device that the node has, with the thousandths that would be free but for the hold.
        self._held_room: tuple[tuple[int, int], ...] = ()
        self._take_held_room(self.held_gpus)
        self.starting = 0  # reserved
        self.active = 0  # reserved or running
        kept = {r: n for r, n in self.untracked.items() if r in self.free and not machine.links}
        named, self.untracked, self.used_gpus = self.used_gpus, EMPTY, ()
        gone = sum(share for index, share in named if index >= self.device_count)
        self.set_untracked(kept | {"gpu": kept.get("gpu", 0) - gone})
        if named:
            self._name_devices(named)
        if not machine.links:
            self.external_use = EMPTY
        for placement in self.placements.values():
            self._enter(placement, 1)

    def _allocatable(self, resource: str) -> int:
        machine, profile = self.machine, self.profile
        factor = machine.overcommit.get(resource, profile.overcommit.get(resource, 1))
        reserved = machine.reserved.get(resource, profile.reserved.get(resource, 0))
        return machine.capacity[resource] * factor.numerator // factor.denominator - reserved

    @property
    def device_count(self) -> int:
        return self.machine.capacity.get("gpu", 0) // DEVICE

    @property
    def held_count(self) -> int:
        """How many of its devices are held."""
        return len(self._held_room)

    @property
    def is_available(self) -> bool:
        """Whether it takes new work."""
        return self.status == "ready" and not self.holds

    def is_held(self, placement: Placement) -> bool:
        """Whether a drain wants it gone: that of the node, or that of one of its GPUs."""
        return bool(self.holds) or not self.held_gpus.isdisjoint(placement.gpus)

    def set_gpu_holds(self, gpu_holds: tuple[GpuHold, ...]) -> None:
        self.gpu_holds = gpu_holds
        self.held_gpus = frozenset(hold.gpu for hold in gpu_holds) or _NONE
        self._take_held_room(self.held_gpus)

    def _take_held_room(self, held: frozenset[int]) -> None:
        """Give back the room that holds have taken, and then take all that is free of `held`."""
        devices, count = self.devices, self.device_count
        for index, room in self._held_room:
            devices[index] += room
            self.free["gpu"] += room
        self._held_room = tuple((index, max(devices[index], 0)) for index in held if index < count)
        for index, room in self._held_room:
            devices[index] -= room
            self.free["gpu"] -= room

    def oldest_first(self) -> Iterator[Placement]:
        """Its placements, oldest first, each as it is when its turn comes: one may change the next."""
        for id in sorted(self.placements):
            if id in self.placements:
                yield self.placements[id]

    def add(self, placement: Placement) -> None:
        self.placements[placement.id] = placement
        self._enter(placement, 1)

    def remove(self, placement: Placement) -> None:
        del self.placements[placement.id]
        self._enter(placement, -1)

    def charge(self, placement: Placement) -> Mapping[str, int]:
        """What `placement` costs this node in its present state."""
        spec = spec_in(placement)
        request = spec.request
        if spec.gpu_memory:
            request = FrozenMap(request, gpu=placement.gpu_share)
        if placement.state == "paused" and is_asleep(placement):
            return self.profile.paused_charge(request)
        return request

    def _enter(self, placement: Placement, sign: int) -> None:
        """Adding and removing are this one function, so that they cannot drift apart."""
        free = self.free
        for resource, amount in self.charge(placement).items():
            free[resource] = free.get(resource, 0) - sign * amount
        if placement.state == "reserved":
            self.starting += sign
            self.active += sign
        elif placement.state == "running":
            self.active += sign
        if placement.gpus:
            self._take_devices(placement.gpus, sign * placement.gpu_share)

    def _take(self, amounts: Mapping[str, int], sign: int) -> None:
        free = self.free
        for resource, amount in amounts.items():
            free[resource] = free.get(resource, 0) - sign * amount

    def _take_devices(self, indexes: tuple[int, ...], share: int) -> None:
        # A device that is booked but no longer declared has 0 to give, and so shows as overbooked.
        devices = self.devices
        devices.extend([0] * (max(indexes) + 1 - len(devices)))
        for index in indexes:
            devices[index] -= share
        while len(devices) > self.device_count and devices[-1] == 0:
            devices.pop()
        if self._held_room:
            self._take_held_room(self.held_gpus)

    def report(self, report: Report) -> None:
        if report.status is not None:
            self.status = report.status
        if report.heartbeat is not None:
            self.heartbeat = report.heartbeat
        if report.agent is not None:
            self.agent = report.agent
        if report.missed_beats is not None:
            self.missed_beats = report.missed_beats
        if report.cached is not None:
            self.cached = report.cached
        if report.used_gpus is not None:
            self._name_devices(report.used_gpus)
        if report.used is not None and self.machine.links:
            known = self.external_use | report.used
            self.external_use = FrozenMap({r: n for r, n in known.items() if n})
        elif report.used is not None:
            tracked = self._tracked()
            heard = {
                r: used - tracked[r] for r, used in report.used.items() if r in self.allocatable
            }
            if self.used_gpus and "gpu" in heard:
                heard["gpu"] = max(heard["gpu"], sum(share for _, share in self.used_gpus))
            self.set_untracked(self.untracked | heard)

    def load_condition(self, node: NodeState) -> None:
        """Take all that `state` gives, apart from the machine and what follows from the placements."""
        self.status, self.missed_beats = node.status, node.missed_beats
        self.heartbeat, self.agent, self.cached = node.heartbeat, node.agent, node.cached
        self.holds, self.orphans, self.fenced_by = node.holds, node.orphans, node.fenced_by
        self.planned, self.external_use = node.planned_holds, FrozenMap(node.external_use) or EMPTY
        self.gpu_use = node.gpu_use
        self.set_gpu_holds(node.gpu_holds)
        self._name_devices(node.used_gpus)
        self.set_untracked(node.untracked)

    def _name_devices(self, shares: DeviceShares) -> None:
        """Say which devices the untracked load uses. Use that had no name is taken to be these."""
        before = sum(share for _, share in self.used_gpus)
        for index, share in self.used_gpus:
            self._take_devices((index,), -share)
        self.used_gpus = tuple(pair for pair in shares if pair[0] < self.device_count)
        for index, share in self.used_gpus:
            self._take_devices((index,), share)
        named = sum(share for _, share in self.used_gpus)
        self.set_untracked(
            self.untracked | {"gpu": max(named, self.untracked.get("gpu", 0) - before)}
        )

    def set_untracked(self, untracked: Mapping[str, int]) -> None:
        self._take(self.untracked, -1)
        self.untracked = FrozenMap({r: n for r, n in untracked.items() if n > 0}) or EMPTY
        self._take(self.untracked, 1)

    def _tracked(self) -> defaultdict[str, int]:
        """The part of a node's reported use that its own workloads explain."""
        total: defaultdict[str, int] = defaultdict(int)
        for placement in self.placements.values():
            if placement.state in ("running", "paused"):
                for resource, amount in self.charge(placement).items():
                    total[resource] += amount
        return total

    def implied_report(self) -> Report:
        """The report that would put a new account, with the same workloads, in this condition."""
        tracked = self._tracked() if self.untracked else {}
        used = self.external_use or {r: n + tracked[r] for r, n in self.untracked.items()}
        return Report(
            status=None if self.status == "ready" else self.status,
            missed_beats=self.missed_beats or None,
            used=FrozenMap(used) or None,
            used_gpus=self.used_gpus or None,
            cached=self.cached or None,
            heartbeat=self.heartbeat,
            agent=None if self.agent == "none" else self.agent,
        )

    def gpu_share(self, gpu_memory: int) -> int:
        """The thousandths of one of this node's devices that hold `gpu_memory`, rounded up."""
        return -(-gpu_memory * DEVICE // self.machine.gpu_memory)

    def state(self) -> NodeState:
        free = {r: n for r, n in self.free.items() if n or r in self.allocatable}
        charged = {r: self.allocatable.get(r, 0) - n for r, n in free.items()}
        own = {p.port for p in self.placements.values()} if self.port_clashes else ()
        clashes = tuple(port for port in self.port_clashes if port in own)
        return NodeState(
            name=self.name,
            node=nodes.assemble(self.name, self.machine, Report()),
            heartbeat=self.heartbeat,
            agent=self.agent,
            orphans=self.orphans,
            fenced_by=self.fenced_by,
            status=self.status,
            missed_beats=self.missed_beats,
            cached=self.cached,
            holds=self.holds,
            allocatable=self.allocatable,
            charged=FrozenMap(charged),
            untracked=self.untracked,
            free=FrozenMap(free),
            devices=tuple(self.devices),
            workloads=len(self.placements),
            used_gpus=self.used_gpus,
            external_use=self.external_use,
            planned_holds=self.planned,
            gpu_holds=self.gpu_holds,
            gpu_use=self.gpu_use,
            port_clashes=clashes,
            overbooked=bool(clashes)
            or min(self.devices, default=0) < 0
            or any(self._overdrawn(charged)),
        )

    def _overdrawn(self, charged: Mapping[str, int]) -> Iterable[bool]:
        """Going past a resource that is not `hard` is what the profile intends, and no fault."""
        for resource, amount in charged.items():
            if self.profile.admission.get(resource, "hard") == "hard":
                held = sum(room for _, room in self._held_room) if resource == "gpu" else 0
                yield amount - held > max(self.allocatable.get(resource, 0), 0)
