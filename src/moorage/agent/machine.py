"""What this machine has, and how much of it is in use, within the limits of our cgroup."""

import math
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import structlog

from moorage.model import quantities

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # as Kubernetes names them
CPU_WINDOW = 5.0  # seconds; a shorter reading is mostly our own start, or a passing spike

log = structlog.get_logger()


class Machine:
    def __init__(self, disk: Path, root: Path = Path("/")) -> None:
        self._disk, self._root = disk, root
        psutil.cpu_percent()  # each reading is of the time since the last
        self._cpu_read_at = time.monotonic()

    def detect(self) -> dict[str, Any]:
        """The fields of a `Node`."""
        cores = psutil.cpu_count() or 1
        with suppress(AttributeError):  # not on macOS
            cores = len(psutil.Process().cpu_affinity() or range(cores))
        architecture = platform.machine().lower()
        gpus, gpu_labels = detect_gpus()
        return {
            "cpu": min(cores, *self._cpu_limits()),
            "memory": min(psutil.virtual_memory().total, self._memory_limit()[0]),
            "disk": shutil.disk_usage(self._disk).total,
            **gpus,
            "labels": {"arch": _ARCHITECTURES.get(architecture, architecture), **gpu_labels},
        }

    def used(self) -> dict[str, str | int]:
        """Where a cgroup is the tighter limit, the host's use says nothing of ours."""
        host, disk = psutil.virtual_memory(), shutil.disk_usage(self._disk)
        limit, folder = self._memory_limit()
        memory = (
            _working_set(folder) if folder and limit < host.total else host.total - host.available
        )
        amounts = {"memory": memory, "disk": disk.total - disk.free}
        cores = psutil.cpu_count() or 1
        if min(self._cpu_limits()) >= cores and time.monotonic() >= self._cpu_read_at + CPU_WINDOW:
            self._cpu_read_at = time.monotonic()
            amounts["cpu"] = round(psutil.cpu_percent() * cores * 10)
        return quantities.write_all(amounts)

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Our cgroup and each above it, since any of them may set a limit. Versions 1 and 2."""
        mount = self._root / "sys/fs/cgroup"
        for line in _read(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (mount / controllers / each for each in (own, *own.parents))

    def _cpu_limits(self) -> Iterator[float]:
        yield math.inf
        for folder in self._cgroups("cpu"):
            text = _read(folder / "cpu.max") or " ".join(
                _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
            )
            quota, _, period = text.partition(" ")
            if quota.isdigit() and period.isdigit():
                yield int(quota) / int(period)

    def _memory_limit(self) -> tuple[float, Path | None]:
        limits = [
            (int(text), folder)
            for folder in self._cgroups("memory")
            if (
                text := _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
            ).isdigit()
        ]
        return min(limits, default=(math.inf, None))


def _working_set(folder: Path) -> int:
    """What a cgroup uses, less the file cache that the kernel would give back."""
    used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    return max(used - int(stats.get("total_inactive_file", stats.get("inactive_file", 0))), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def detect_gpus() -> tuple[dict[str, Any], dict[str, str]]:
    """Fields and labels, from NVML. Device indexes are NVML's, which are in the order of the bus."""
    try:
        import pynvml
    except ImportError:
        if Path("/proc/driver/nvidia").exists():
            log.warning("there are GPUs here, and detecting them needs the extra 'gpu'")
        return {}, {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return {}, {}
    try:
        devices = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        models = ["-".join(pynvml.nvmlDeviceGetName(each).split()) for each in devices]
        sizes = [pynvml.nvmlDeviceGetMemoryInfo(each).total for each in devices]
    except pynvml.NVMLError as error:
        log.warning("the GPUs could not be read; give them with --gpu", cause=str(error))
        return {}, {}
    finally:
        pynvml.nvmlShutdown()
    if not devices:
        return {}, {}
    # A selector picks a node and not a device, so a mix must not pass for any one of its models.
    labels = {"gpu_model": models[0]}
    if len(set(models)) > 1:
        labels = {"gpu_model": "mixed"} | {
            f"gpu_model.{i}": model for i, model in enumerate(models)
        }
    return {"gpu": len(devices), "gpu_memory": min(sizes)}, labels
