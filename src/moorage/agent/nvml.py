"""Reads NVIDIA's devices through NVML. An error of one device says nothing of the others."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import structlog

try:
    import pynvml
except ImportError:  # it comes with the extra 'gpu'
    pynvml = None

_DRIVER = Path("/proc/driver/nvidia")

log = structlog.get_logger()


@dataclass(frozen=True)
class Device:
    """A GPU, or a MIG instance of one. What is not known is empty, or 0."""

    uuid: str = ""
    model: str = ""
    memory: int = 0
    fault: str = ""  # why it cannot be used
    instances: tuple["Device", ...] = ()
    used: int = field(default=0, compare=False)  # bytes of its memory
    busy: int | None = field(default=None, compare=False)  # percent of the time


def devices() -> list[Device]:
    """In NVML's order, which is that of `nvidia-smi`. A device that fails keeps its place."""
    if pynvml is None:
        if _DRIVER.exists():
            log.warning("there are GPUs here, and detecting them needs the extra 'gpu'")
        return []
    try:
        pynvml.nvmlInit()
        try:
            return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        # A machine with neither the library nor the driver has nothing to report.
        if _DRIVER.exists() or not isinstance(error, pynvml.NVMLError_LibraryNotFound):
            log.warning("the GPUs could not be read; check nvidia-smi", cause=str(error))
        return []


def linked(indexes: Iterable[int]) -> list[list[int]]:
    """Those of these GPUs that NVLink joins, in groups, and of the rest those under one PCIe switch."""
    try:
        pynvml.nvmlInit()
        try:
            handles = {index: pynvml.nvmlDeviceGetHandleByIndex(index) for index in indexes}
            whole = {i: handle for i, handle in handles.items() if not _is_partitioned(handle)}
            by_nvlink = _groups(whole, _has_nvlink)
            rest = {i: h for i, h in whole.items() if not any(i in group for group in by_nvlink)}
            return by_nvlink + _groups(rest, _shares_a_switch)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.warning("the GPUs' links could not be read; check nvidia-smi topo -m", cause=str(error))
        return []


def _groups(handles: Mapping[int, Any], are_linked: Callable[[Any, Any], bool]) -> list[list[int]]:
    """Every two in a group are linked directly, so a mesh such as the DGX-1's makes two groups of four."""
    groups: list[list[int]] = []
    for index, handle in handles.items():
        for group in groups:
            if all(are_linked(handle, handles[member]) for member in group):
                group.append(index)
                break
        else:
            groups.append([index])
    return [group for group in groups if len(group) > 1]


def _has_nvlink(one: Any, other: Any) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        status = pynvml.nvmlDeviceGetP2PStatus(one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)
    return False


def _shares_a_switch(one: Any, other: Any) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        level = pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other)
        return bool(level <= pynvml.NVML_TOPOLOGY_SINGLE)
    return False


def _gpu(index: int) -> Device:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _describe(handle)
        if not _is_partitioned(handle):
            return gpu
        instances = _instances(handle)
        fault = "" if instances else "it is in MIG mode, with no instance that can be read"
        return replace(gpu, instances=instances, fault=fault)
    except pynvml.NVMLError as error:
        return Device(fault=str(error))


def _describe(handle: Any) -> Device:
    memory, used, busy = 0, 0, None
    # A GB10 has no memory of its own, and only a privileged caller is told that of a GPU in MIG mode.
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
        memory, used = info.total, info.used
    with suppress(pynvml.NVMLError):  # a MIG instance does not tell
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    model = "-".join(pynvml.nvmlDeviceGetName(handle).split())
    return Device(pynvml.nvmlDeviceGetUUID(handle), model, memory, used=used, busy=busy)


def _is_partitioned(handle: Any) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return False  # the GPU, or the driver, has no MIG
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _instances(handle: Any) -> tuple[Device, ...]:
    instances = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            instances.append(_describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)))
    return tuple(instances)
