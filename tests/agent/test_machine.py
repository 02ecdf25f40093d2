"""Detection. A test cannot set this machine's cgroup or give it a GPU, so those are stand-ins."""

import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from moorage import Node
from moorage.agent.machine import Machine, detect_gpus

GI = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/pods/ours",
    "sys/fs/cgroup/pods/cpu.max": "50000 100000",
    "sys/fs/cgroup/pods/memory.max": GI,
    "sys/fs/cgroup/pods/memory.current": GI // 2,
    "sys/fs/cgroup/pods/memory.stat": f"anon 1\ninactive_file {GI // 4}",
    "sys/fs/cgroup/pods/ours/cpu.max": "max 100000",
    "sys/fs/cgroup/pods/ours/memory.max": "max",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/ours\n3:cpu,cpuacct:/ours",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
    "sys/fs/cgroup/cpu,cpuacct/ours/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu,cpuacct/ours/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/ours/memory.limit_in_bytes": GI,
    "sys/fs/cgroup/memory/ours/memory.usage_in_bytes": GI // 2,
    "sys/fs/cgroup/memory/ours/memory.stat": f"total_inactive_file {GI // 4}",
}


def test_this_machine_makes_a_node():
    machine = Machine(Path("/"))
    node = Node("n", **machine.detect(), used=machine.used())
    assert 0 < node.resources["memory"] <= psutil.virtual_memory().total
    assert 0 < node.resources["cpu"] <= 1_000 * psutil.cpu_count()


def test_cpu_use_is_reported_only_once_it_has_been_watched_for_a_while(tmp_path, monkeypatch):
    machine = Machine(tmp_path, root=tmp_path)
    assert "cpu" not in machine.used()
    monkeypatch.setattr("moorage.agent.machine.CPU_WINDOW", 0)
    assert "cpu" in machine.used()


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_tightest_cgroup_limit_holds(tmp_path, monkeypatch, files):
    monkeypatch.setattr("moorage.agent.machine.CPU_WINDOW", 0)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    machine = Machine(tmp_path, root=tmp_path)
    assert machine.detect().items() >= {"cpu": 0.5, "memory": GI}.items()
    assert (machine.used()["memory"], "cpu" in machine.used()) == ("256Mi", False)


@pytest.mark.parametrize(("second", "model"), [("NVIDIA L4", "NVIDIA-L4"), ("NVIDIA A10", "mixed")])
def test_gpus_are_counted_with_their_model_and_least_memory(monkeypatch, second, model):
    nvml = SimpleNamespace(
        NVMLError=RuntimeError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetName=["NVIDIA L4", second].__getitem__,
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(total=(24 - index) * GI),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    fields, labels = detect_gpus()
    assert (fields, labels["gpu_model"]) == ({"gpu": 2, "gpu_memory": 23 * GI}, model)
