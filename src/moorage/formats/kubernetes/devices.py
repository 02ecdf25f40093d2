"""The devices of resource slices, as the items of a `Fleet`. No I/O.

A GPU on a node also counts in that node's `gpu`, so that quotas, reservations and strategies see it.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct, field

from moorage.formats.kubernetes import cel, selectors
from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes.selectors import NOTHING, NameRule
from moorage.model import quantities, taints
from moorage.model.claims import Capacity, Item
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY, FrozenMap
from moorage.model.quantities import DEVICE
from moorage.model.selectors import EVERYTHING, Selector
from moorage.model.taints import Taint, Toleration

GPU_DRIVERS = "gpu."  # how their names begin: gpu.nvidia.com, gpu.amd.com, gpu.intel.com
MOST_VERDICTS = 64  # that one device keeps

PoolKey = tuple[str, str]  # a driver and a pool


@lru_cache(maxsize=4_096)
def thousandths(quantity: str) -> int:
    return math.ceil(quantities.kubernetes(quantity) * 1_000)


class Device(Item, frozen=True, eq=False, kw_only=True):
    """Its id is its driver, pool and name. Capacities are in thousandths."""

    id: tuple[str, str, str]
    described: dra.Device
    node_selection: dra.NodeSelection
    taints: tuple[Taint, ...]
    is_pool_whole: bool
    verdicts: dict[str, bool] = field(default_factory=dict)  # by selector

    def matches(self, expressions: Iterable[str]) -> bool:
        for expression in expressions:
            if (verdict := self.verdicts.get(expression)) is None:
                if len(self.verdicts) == MOST_VERDICTS:
                    self.verdicts.clear()
                verdict = self.verdicts[expression] = cel.program(expression).matches(self._data())
            if not verdict:
                return False
        return True

    def _data(self) -> dict[str, Any]:
        driver, own = self.id[0], self.described
        attributes: dict[str, Any] = {}
        capacity: dict[str, Any] = {}
        for name, attribute in own.attributes.items():
            domain, _, bare = _qualified(driver, name).partition("/")
            attributes.setdefault(domain, {})[bare] = _value(attribute)
        for name, amount in own.capacity.items():
            domain, _, bare = _qualified(driver, name).partition("/")
            capacity.setdefault(domain, {})[bare] = cel.quantity(amount.value)
        return {
            "driver": driver,
            "attributes": attributes,
            "capacity": capacity,
            "allowMultipleAllocations": own.allow_multiple_allocations,
        }

    def gpu_share(self, amounts: Capacity | None) -> int:
        """The thousandths of it that `amounts` take, by its memory. Rounded down, so all shares fit."""
        if amounts is None or self.capacity is None:
            return DEVICE
        names = sorted(self.capacity, key=lambda name: (not name.endswith("memory"), name))
        return amounts.get(names[0], 0) * DEVICE // (self.capacity[names[0]] or 1) if names else 0


class DeviceRequest(Struct, frozen=True, cache_hash=True):
    selectors: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    capacity: Capacity = EMPTY
    wants_all: bool = False

    def __call__(self, item: Item) -> Capacity | None:
        assert isinstance(item, Device)
        if not item.matches(self.selectors):
            return None
        if self.wants_all and not item.is_pool_whole:
            raise InvalidInput(f"the pool {item.id[1]} is not wholly published yet")
        if item.taints and taints.untolerated(item.taints, self.tolerations):
            return None
        return self.amounts_of(item) if self.capacity or item.capacity else EMPTY

    def amounts_of(self, device: Device) -> Capacity | None:
        """Of each of its capacities. None if it has too little, or its policy forbids the request."""
        offered = device.described.capacity
        if not self.capacity.keys() <= offered.keys():
            return None
        amounts = {name: _consumed(self.capacity.get(name), own) for name, own in offered.items()}
        fits = all(amounts[name] <= thousandths(own.value) for name, own in offered.items())
        return FrozenMap({name: int(n) for name, n in amounts.items()}) if fits else None


def _consumed(asked: int | None, capacity: dra.DeviceCapacity) -> float:
    """A request is rounded up to what the policy allows. With no request, its default, or else all."""
    policy = capacity.request_policy
    if asked is None:
        return thousandths(policy.default or capacity.value)
    if policy.valid_values:
        return min(
            (n for n in map(thousandths, policy.valid_values) if n >= asked), default=math.inf
        )
    if (valid := policy.valid_range) is None:
        return asked
    least, step = thousandths(valid.min), thousandths(valid.step or "0") or 1
    rounded = least + -(-max(asked - least, 0) // step) * step
    return math.inf if valid.max and rounded > thousandths(valid.max) else rounded


class Devices:
    def __init__(self, by_name: NameRule) -> None:
        self._by_name = by_name
        self._pools: dict[PoolKey, dict[str, dra.ResourceSlice]] = {}  # with slices by name
        self._on_node: dict[str, dict[str, dra.ResourceSlice]] = {}
        self._of_slice: dict[str, list[Device]] = {}
        self.by_id: dict[Hashable, Device] = {}
        self.gpus: Counter[str] = Counter()  # by node
        # By a class's selectors and a slice: one device of each model that they pick.
        self._models: dict[tuple[str, ...], dict[str, dict[Hashable, Device]]] = {}
        self._all_models: dict[tuple[str, ...], list[Device]] = {}

    def restock(
        self, old: dra.ResourceSlice | None, new: dra.ResourceSlice | None
    ) -> list[tuple[Hashable, list[Device]]]:
        """The arguments of `Inventory.stock`. A slice bears on its pool, and on its node's GPU indexes."""
        changed: dict[str, dra.ResourceSlice] = {}
        if new is not None:
            self._check(new.spec)
        for item in filter(None, (old, new)):
            name, spec = item.metadata.name, item.spec
            pool = self._pools.setdefault((spec.driver, spec.pool.name), {})
            for index in (pool, self._on_node.setdefault(spec.node_name, {})):
                index[name] = item
                if item is old:
                    del index[name]
            changed |= {name: item, **pool}
        nodes = {item.spec.node_name for item in changed.values()} - {""}
        for node in nodes:
            changed |= self._on_node[node]
            del self.gpus[node]
        for name in changed:
            for device in self._of_slice.pop(name, ()):
                del self.by_id[device.id]
            for by_slice in self._models.values():
                by_slice.pop(name, None)
        self._all_models.clear()
        current = [name for name in sorted(changed) if self._is_current(changed[name])]
        for name in current:
            self._of_slice[name] = list(self._devices(changed[name]))
        # All are taken out first, since a device may have moved from one slice to another.
        return [(name, []) for name in changed] + [(n, self._of_slice[n]) for n in current]

    def _check(self, spec: dra.SliceSpec) -> None:
        """Raise for a malformed slice before anything has changed."""
        self._reach(spec)
        for own in spec.devices:
            self._reach(own), _taints(own)
            for amount in own.capacity.values():
                thousandths(amount.value)
            for attribute in own.attributes.values():
                _value(attribute)

    def _generation(self, item: dra.ResourceSlice) -> list[dra.ResourceSlice]:
        """The slices of the newest generation of its pool."""
        pool = self._pools[item.spec.driver, item.spec.pool.name].values()
        newest = max((other.spec.pool.generation for other in pool), default=0)
        return [other for other in pool if other.spec.pool.generation == newest]

    def _is_current(self, item: dra.ResourceSlice) -> bool:
        return any(other is item for other in self._generation(item))

    def _devices(self, item: dra.ResourceSlice) -> Iterator[Device]:
        spec = item.spec
        is_whole = len(self._generation(item)) == spec.pool.resource_slice_count
        has_gpus = spec.node_name and spec.driver.startswith(GPU_DRIVERS)
        indexes, reach = count(self.gpus[spec.node_name]), self._reach(spec)
        for own in spec.devices:
            if (id := (spec.driver, spec.pool.name, own.name)) in self.by_id:
                continue
            amounts = {name: thousandths(amount.value) for name, amount in own.capacity.items()}
            device = self.by_id[id] = Device(
                id=id,
                reach=self._reach(own) if spec.per_device_node_selection else reach,
                capacity=FrozenMap(amounts) if own.allow_multiple_allocations else None,
                attributes=FrozenMap(  # as text, since Python takes 1 and True to be equal
                    {_qualified(spec.driver, n): repr(_value(a)) for n, a in own.attributes.items()}
                ),
                pins=own.binds_to_node,
                gpu=next(indexes) if has_gpus else None,
                unusable=_why_unusable(own),
                described=own,
                node_selection=own if spec.per_device_node_selection else spec,
                taints=_taints(own),
                is_pool_whole=is_whole,
            )
            if has_gpus:
                self.gpus[spec.node_name] += 1
            yield device

    def _reach(self, node_selection: dra.NodeSelection) -> Selector:
        if node_selection.node_name:
            return selectors.of_node(node_selection.node_name, self._by_name)
        if node_selection.node_selector:
            return selectors.of_node_terms(node_selection.node_selector, self._by_name)
        return EVERYTHING if node_selection.all_nodes else NOTHING

    def models(self, expressions: tuple[str, ...]) -> list[Device]:
        """Of the devices that these selectors pick, one for each way of being counted as a GPU."""
        if expressions not in self._all_models:
            by_slice, found = self._models.setdefault(expressions, {}), dict[Hashable, Device]()
            for name, devices in self._of_slice.items():
                if name not in by_slice:
                    by_slice[name] = _models_among(devices, expressions)
                found |= by_slice[name]
            self._all_models[expressions] = list(found.values())
        return self._all_models[expressions]


def _models_among(devices: list[Device], expressions: tuple[str, ...]) -> dict[Hashable, Device]:
    found: dict[Hashable, Device] = {}
    for device in devices:
        own = device.described
        model = device.gpu is None, device.capacity is None, msgspec.json.encode(own.capacity)
        with suppress(InvalidInput):  # no claim can have such a device
            if model not in found and device.matches(expressions):
                found[model] = device
    return found


def _qualified(driver: str, name: str) -> str:
    return name if "/" in name else f"{driver}/{name}"


def _value(attribute: dra.Attribute) -> object:
    version = attribute.version and cel.version(attribute.version)
    return next(
        v for v in (attribute.whole, attribute.flag, version, attribute.string) if v is not None
    )


def _taints(device: dra.Device) -> tuple[Taint, ...]:
    hard = (taint for taint in device.taints if taint.effect in ("NoSchedule", "NoExecute"))
    return tuple(taints.taint(msgspec.to_builtins(taint)) for taint in hard)


def _why_unusable(device: dra.Device) -> str:
    if device.consumes_counters:
        return "is a partition with shared counters, which this scheduler cannot allocate"
    if device.binding_conditions:
        return "has binding conditions, which this scheduler cannot wait for"
    return ""
