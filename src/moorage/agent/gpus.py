"""Which of this machine's GPUs are given out.

A device's index on the node is its index in NVML. One that must not be given out is withheld: it is
counted, and reported as in use. Leaving it out would renumber the devices of running workloads.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

import structlog

from moorage.agent import nvml
from moorage.agent.nvml import Device
from moorage.model import limits
from moorage.model.node import GpuUse
from moorage.model.quantities import DEVICE

_INDEX = re.compile(r"\+?[0-9]{1,9}")  # CUDA ignores whatever follows the digits
_UUID = ("GPU-", "MIG-")

log = structlog.get_logger()


@dataclass(frozen=True)
class Gpus:
    count: int
    offered: Mapping[int, Device]  # by index
    groups: Sequence[Sequence[int]] = ()  # of those that are linked

    @classmethod
    def detect(cls, visible: str | None, wanted: int | None = None) -> "Gpus":
        """`visible` is CUDA_VISIBLE_DEVICES, and `wanted` is the operator's own count."""
        devices = nvml.devices()
        if len(devices) < (wanted or 0):
            log.info("--gpu gives more GPUs than NVML lists, and is believed", listed=len(devices))
            devices += [_unlisted(devices)] * (limits.DEVICES - len(devices))
        if visible is None:
            ours = _without_small(dict(enumerate(map(_as_cuda_sees, devices))), wanted or 0)
        else:
            ours = _visible(devices, visible)
        offered = {}
        # Faults come last, so that no device outside the operator's share replaces a lost one.
        for index, device in sorted(ours.items())[:wanted]:
            if device.fault:
                log.error("a GPU cannot be used", index=index, cause=device.fault)
            else:
                offered[index] = device
        if len(offered) < (wanted or 0):
            log.warning("fewer GPUs can be used than --gpu gives", usable=len(offered))
        if any(device.uuid and not device.memory for device in offered.values()):
            log.info("NVML does not tell the GPUs' memory, so only --gpu-memory can")
        if not offered:
            return cls(0, {})
        listed = [index for index, device in offered.items() if device.uuid]
        groups = nvml.linked(listed) if len(listed) > 1 else []
        return cls(len(devices) if wanted is None else max(offered) + 1, offered, groups)

    def fields(self) -> dict[str, Any]:
        """Those of a `Node`."""
        if not self.offered:
            return {}
        memory = min(device.memory for device in self.offered.values())
        return {"gpu": self.count, "gpu_memory": memory or None, "gpu_groups": self.groups}

    def labels(self) -> dict[str, str]:
        """A selector picks a node and not a device, so a mix must not pass for one of its models."""
        models = {f"gpu_model.{i}": gpu.model for i, gpu in self.offered.items() if gpu.model}
        distinct = set(models.values())
        if len(distinct) > 1:
            return {"gpu_model": "mixed"} | models
        return {"gpu_model": distinct.pop()} if distinct else {}

    def uuids(self) -> dict[int, str]:
        return {index: device.uuid for index, device in self.offered.items() if device.uuid}

    def withheld(self) -> set[int]:
        return set(range(self.count)) - self.offered.keys()

    def read(self) -> list[GpuUse]:
        """Each device's use and health now. This may block for seconds."""
        there = {part.uuid: part for gpu in nvml.devices() for part in (gpu, *gpu.instances)}
        found = [GpuUse(index, fault="is withheld by its agent") for index in self.withheld()]
        for index, uuid in self.uuids().items():
            if (gpu := there.get(uuid)) is None:
                found.append(
                    GpuUse(index, fault="does not answer, and may have fallen off the bus")
                )
            else:
                memory = min(gpu.used * DEVICE // gpu.memory, DEVICE) if gpu.memory else 0
                found.append(GpuUse(index, memory, gpu.busy and min(gpu.busy * 10, DEVICE)))
        return sorted(found, key=lambda use: use.index)


def _unlisted(listed: Sequence[Device]) -> Device:
    """A device that only the operator knows of is taken to be like the smallest that is listed."""
    working = (_as_cuda_sees(gpu) for gpu in listed if not gpu.fault)
    smallest = min(working, key=lambda device: device.memory, default=Device())
    return Device(model=smallest.model, memory=smallest.memory)


def _as_cuda_sees(gpu: Device) -> Device:
    """CUDA cannot use the whole of a GPU in MIG mode, and takes its first instance."""
    return gpu.instances[0] if gpu.instances else gpu


def _without_small(devices: dict[int, Device], wanted: int) -> dict[int, Device]:
    """A node has one `gpu_memory`, the least, so a display card would shrink all the others."""
    usual = median_high([device.memory for device in devices.values() if not device.fault] or [0])
    large = {i: gpu for i, gpu in devices.items() if gpu.fault or 2 * gpu.memory >= usual}
    if len(large) < wanted:
        return devices
    for index in sorted(devices.keys() - large.keys()):
        log.info("a GPU has under half the memory of the others, and is withheld", index=index)
    return large


def _visible(devices: Sequence[Device], variable: str) -> dict[int, Device]:
    """As CUDA reads it: the first invalid entry ends the list, and a repeated one empties it."""
    visible: dict[int, Device] = {}
    for entry in map(str.strip, variable.split(",")):
        named = _named(devices, entry)
        if not named and entry.startswith(_UUID) and any(gpu.fault for gpu in devices):
            continue  # NVML does not tell the UUID of a lost device, so this may be it
        if len(named) != 1:
            if variable:
                log.warning("CUDA_VISIBLE_DEVICES ends where it names no one device", entry=entry)
            break
        ((index, device),) = named
        if visible.get(index) == device:
            log.warning("CUDA_VISIBLE_DEVICES names a device twice, and so none", entry=entry)
            return {}
        visible.setdefault(index, device)  # of two instances of one GPU, CUDA takes the first
    return visible


def _named(devices: Sequence[Device], entry: str) -> list[tuple[int, Device]]:
    """An entry is an index, or the start of the UUID of a GPU or of a MIG instance."""
    if digits := _INDEX.match(entry):
        index = int(digits[0])
        return [(index, _as_cuda_sees(devices[index]))] if index < len(devices) else []
    return [
        (index, _as_cuda_sees(part))
        for index, gpu in enumerate(devices)
        for part in (gpu, *gpu.instances)
        if entry.startswith(_UUID) and part.uuid.startswith(entry)
    ]
