"""Every node's account as NumPy columns, with logs of the rows that changed.

Rows are in the order in which the nodes joined, so the first of several equal rows wins a tie. A
row is never reused: a node that leaves makes it blank, and the engine builds new columns when they
run out of rows.

Admission is one comparison for every resource and mode: a request passes while it is at most
`room[resource]`. What differs is what that column holds.

    hard        what is free (the very same array as `free`)
    ceiling     the capacity
    soft        an unlimited amount, on a node that has the resource at all
    gpu         all the wholly free devices, or failing those the largest free share
    gpu_memory  the memory of the largest free share
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from moorage.model.profiles import Profile
from moorage.model.quantities import DEVICE, STANDARD
from moorage.model.workload import WorkloadSpec
from moorage.placement import gpu_groups
from moorage.placement.arrays import ALL, Floats, Ints, Mask, Rows
from moorage.placement.node_account import NodeAccount
from moorage.placement.node_attributes import Attributes

ENDLESS = 2**62
FLOOR = -ENDLESS
LOG_LENGTH = 4_096


class ChangeLog:
    """The rows that changed last. A reader that is over `worth_replaying` behind does better to scan."""

    __slots__ = ("_ring", "_versions", "_writer", "version", "worth_replaying")

    def __init__(self, width: int, worth_replaying: int) -> None:
        self.version = 0  # counts changes
        self.worth_replaying = min(worth_replaying, LOG_LENGTH)
        # Each row is written twice, so that any recent stretch of the ring is one contiguous slice.
        self._ring: Ints = np.zeros(2 * LOG_LENGTH, np.int64)
        self._writer = self._ring.data
        self._versions = np.zeros(width, np.int64).data  # by row, just after its last change

    def add(self, row: int) -> None:
        slot = self.version % LOG_LENGTH
        self._writer[slot] = self._writer[slot + LOG_LENGTH] = row
        self._versions[row] = self.version = self.version + 1

    def version_of(self, row: int) -> int:
        return self._versions[row]

    def last(self, count: int) -> Iterable[int]:
        start = (self.version - count) % LOG_LENGTH
        return self._writer[start : start + count]

    def since(self, version: int) -> Rows:
        """The rows that changed, perhaps with repeats, or else `ALL`."""
        count, start = self.version - version, version % LOG_LENGTH
        return ALL if count > self.worth_replaying else self._ring[start : start + count]

    def each_since(self, version: int) -> Ints:
        """The rows that changed, each once. For a reader to whom one row costs more than this scan."""
        return np.flatnonzero(np.asarray(self._versions) > version)


class Columns:
    def __init__(
        self, width: int, profile: Profile, order: Callable[[NodeAccount], float] | None
    ) -> None:
        self.width = width
        self.accounts: list[NodeAccount] = []  # by row; those that are not `present` have left
        self._present: Mask = np.zeros(width, np.bool_)
        self.present = self._present.view()
        self.present.flags.writeable = False  # filters hand it out as their mask
        self.ready: Mask = np.zeros(width, np.bool_)
        self.down: Mask = np.zeros(width, np.bool_)
        self.held: Mask = np.zeros(width, np.bool_)
        self.soft_tainted: set[int] = set()  # rows
        self.runners: set[int] = set()  # the rows with one
        self.drain_planned: set[int] = set()  # the rows with a planned hold
        self.drain_begins: Floats = np.full(width, np.inf)  # when the first begins

        self.labels = Attributes(width)
        self.cached = Attributes(width)  # a key for each cached name
        self.traits = Attributes(width)  # "tenant", "taints" and "runner"

        self.zeros = self._ints()
        self.declared: dict[str, Mask] = {}  # the nodes that have the resource, even if 0 of it
        self.capacity: dict[str, Ints] = {}
        self.allocatable: dict[str, Ints] = {}
        self.free: dict[str, Ints] = {}
        self.room = {"gpu": self._ints(), "gpu_memory": self._ints()}
        self.room_when_empty = {"gpu": self._ints(), "gpu_memory": self._ints()}
        self.devices = np.zeros((width, 0), np.int16)  # thousandths free of each
        self.gpu_memory = self._ints()
        self.held_gpu = self._ints()  # thousandths: all of each device that is held
        self.grouped: set[int] = set()  # the rows whose devices are in more than one group
        # Of those rows, the most thousandths that are free in one group.
        self.linked_gpu = np.full(width, ENDLESS)

        self.active = self._ints()
        self.missed_beats = self._ints()
        self.caps: dict[str, Ints] = {}  # how many more workloads each cap allows, if any is set
        self.most_at_once = np.full(width, ENDLESS)  # the lowest cap of each row, when empty
        self.order: Floats = np.zeros(width)  # the strategy's cost, where it ignores the request

        self.changes = ChangeLog(width, width // 4)  # of anything
        self.descriptions = ChangeLog(width, 32 + width // 128)  # of what a `NodeFilter` reads
        # A memoryview sets one item in half the time that NumPy takes.
        self._free_writers: dict[str, memoryview] = {}
        self._active_writer: memoryview = self.active.data
        self._order_writer: Any = self.order.data
        self._order = order
        self._admission = profile.admission
        self.track(STANDARD)

    def _ints(self) -> Ints:
        return np.zeros(self.width, np.int64)

    def track(self, resources: Iterable[str]) -> None:
        """Make sure that each resource has its columns. A node without it has 0 in them all."""
        for resource in resources:
            if resource in self.free:
                continue
            self.declared[resource] = np.zeros(self.width, np.bool_)
            capacity = self.capacity[resource] = self._ints()
            allocatable = self.allocatable[resource] = self._ints()
            free = self.free[resource] = self._ints()
            self._free_writers[resource] = free.data
            endless = self._ints()
            now, when_empty = {
                "hard": (free, allocatable),
                "ceiling": (capacity, capacity),
                "soft": (endless, endless),
            }[self._admission.get(resource, "hard")]
            self.room.setdefault(resource, now)
            self.room_when_empty.setdefault(resource, when_empty)

    def is_hard(self, resource: str) -> bool:
        """Whether a request must fit in what is free of it."""
        return resource == "gpu" or self.room.get(resource) is self.free.get(resource)

    def free_when_empty(self, resource: str) -> Ints:
        """With the holds on GPUs as they are. `room_when_empty` is with those lifted too."""
        allocatable = self.allocatable[resource]
        return allocatable - self.held_gpu if resource == "gpu" else allocatable

    def gpu_needed(self, spec: WorkloadSpec, rows: Rows) -> Ints:
        """The thousandths of a GPU that `spec` would take on each row."""
        if not spec.gpu_memory:
            return self.zeros[rows] + spec.request.get("gpu", 0)
        return -(-spec.gpu_memory * DEVICE // np.maximum(self.gpu_memory[rows], 1))

    def append(self, account: NodeAccount) -> None:
        account.row = len(self.accounts)
        self.accounts.append(account)
        self.write(account)

    def write(self, account: NodeAccount) -> None:
        """Mirror all of `account` in its row, which must be blank."""
        row, machine = account.row, account.machine
        self._present[row] = True
        self.track(account.free)
        for resource, capacity in machine.capacity.items():
            self.declared[resource][row] = True
            self.capacity[resource][row] = capacity
            self.allocatable[resource][row] = account.allocatable[resource]
            if self._admission.get(resource) == "soft":
                self.room[resource][row] = ENDLESS
        if account.device_count:
            missing = account.device_count - self.devices.shape[1]
            if missing > 0:
                self.devices = np.pad(self.devices, ((0, 0), (0, missing)))
            self.gpu_memory[row] = machine.gpu_memory
            _write_gpu_room(self.room_when_empty, account, account.allocatable["gpu"])
            if 0 < max(map(len, machine.gpu_groups), default=0) < account.device_count:
                self.grouped.add(row)
        for cap in ("max_starting", "max_workloads"):
            if (most := getattr(machine, cap)) is not None:
                if cap not in self.caps:
                    self.caps[cap] = np.full(self.width, ENDLESS)
                self.most_at_once[row] = min(self.most_at_once[row], most)
        for attributes, key, value in self._attributes(account):
            attributes.set(row, key, value)
        if any(taint.soft for taint in machine.taints):
            self.soft_tainted.add(row)
        if machine.runner is not None:
            self.runners.add(row)
        self.ready[row], self.down[row], self.held[row] = _condition(account)
        self.descriptions.add(row)
        self.write_condition(account, ())

    def remove(self, account: NodeAccount) -> None:
        self.blank(account)
        self.descriptions.add(account.row)
        self.changes.add(account.row)

    def blank(self, account: NodeAccount) -> None:
        row = account.row
        self._present[row] = self.ready[row] = self.down[row] = self.held[row] = False
        self.soft_tainted.discard(row)
        self.runners.discard(row)
        self.drain_planned.discard(row)
        self.grouped.discard(row)
        for columns in (
            self.declared,
            self.capacity,
            self.allocatable,
            self.free,
            self.room,
            self.room_when_empty,
        ):
            for column in columns.values():
                column[row] = 0
        for column in (*self.caps.values(), self.most_at_once, self.linked_gpu):
            column[row] = ENDLESS
        self.devices[row] = self.gpu_memory[row] = self.held_gpu[row] = 0
        for attributes, key, _ in self._attributes(account):
            attributes.set(row, key, None)
        for name in account.cached:
            self.cached.set(row, name, None)

    def _attributes(self, account: NodeAccount) -> Iterable[tuple[Attributes, str, Hashable]]:
        for key, value in account.machine.labels.items():
            yield self.labels, key, value
        if account.machine.tenant is not None:
            yield self.traits, "tenant", account.machine.tenant
        if account.machine.taints:
            yield self.traits, "taints", account.machine.taints
        if account.machine.runner is not None:
            yield self.traits, "runner", account.machine.runner

    def write_condition(self, account: NodeAccount, was_cached: tuple[str, ...]) -> None:
        """Mirror what a report or a drain can change."""
        row = account.row
        if (condition := _condition(account)) != (self.ready[row], self.down[row], self.held[row]):
            self.ready[row], self.down[row], self.held[row] = condition
            self.descriptions.add(row)
        if (held := account.held_count * DEVICE) != self.held_gpu.item(row):
            self.held_gpu[row] = held
            self.descriptions.add(row)
        self.missed_beats[row] = account.missed_beats
        if account.planned or row in self.drain_planned:
            (self.drain_planned.add if account.planned else self.drain_planned.discard)(row)
            self.drain_begins[row] = min((hold.at or 0 for hold in account.planned), default=np.inf)
        if account.cached != was_cached:
            for name in set(was_cached).symmetric_difference(account.cached):
                self.cached.set(row, name, None if name in was_cached else True)
        self.write_balance(account)

    def all_but(self, accounts: Iterable[NodeAccount]) -> Mask:
        """A new mask of every node except those."""
        mask = self.present.copy()
        mask[[account.row for account in accounts]] = False
        return mask

    def available(self) -> Mask:
        """The nodes that take new work."""
        return self.ready & ~self.held

    def write_balance(self, account: NodeAccount) -> None:
        """Mirror what a booking can change. This is the hot path."""
        row, free = account.row, self._free_writers
        for resource, amount in account.free.items():
            # An account can go lower than 64 bits do, where nothing is refused or checked.
            free[resource][row] = amount if amount > FLOOR else FLOOR
        self._active_writer[row] = account.active
        if account.devices:
            self._write_devices(account)
        if self.caps:
            self._write_caps(account)
        if self._order is not None:
            self._order_writer[row] = self._order(account)
        self.changes.add(row)

    def _write_devices(self, account: NodeAccount) -> None:
        shares = [share if share > 0 else 0 for share in account.devices[: account.device_count]]
        self.devices[account.row, : len(shares)] = shares
        largest = shares.count(DEVICE) * DEVICE or max(shares, default=0)
        _write_gpu_room(self.room, account, min(largest, account.free["gpu"]))
        if account.row in self.grouped:
            most = gpu_groups.most_linked(shares, account.machine.gpu_groups)
            self.linked_gpu[account.row] = most * DEVICE

    def _write_caps(self, account: NodeAccount) -> None:
        machine = account.machine
        if machine.max_starting is not None:
            self.caps["max_starting"][account.row] = machine.max_starting - account.starting
        if machine.max_workloads is not None:
            self.caps["max_workloads"][account.row] = machine.max_workloads - len(
                account.placements
            )


def _condition(account: NodeAccount) -> tuple[bool, bool, bool]:
    return account.status == "ready", account.status == "down", bool(account.holds)


def _write_gpu_room(room: Mapping[str, Ints], account: NodeAccount, thousandths: int) -> None:
    thousandths = max(thousandths, 0)
    room["gpu"][account.row] = thousandths
    room["gpu_memory"][account.row] = (
        min(thousandths, DEVICE) * account.machine.gpu_memory // DEVICE
    )
