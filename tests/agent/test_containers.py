"""`moorage agent --run container`, with a real podman."""

import json
import secrets
import shutil
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest

from moorage import Fleet, Node, Workload
from moorage.agent.launchers import Containers
from moorage.agent.run_folder import RunFolder
from tests.services import POSTGRES, eventually, require

# A test machine may not allow podman's own limits, or have the cgroups that crun needs.
SETTINGS = (
    '[containers]\ndefault_ulimits = ["nofile=1024", "nproc=1024"]\n[engine]\nruntime = "runc"\n'
)


def podman(*arguments):
    return subprocess.check_output(["podman", *arguments], text=True, stderr=subprocess.DEVNULL)


@pytest.fixture
def image(file, tmp_path, monkeypatch):
    require("podman", POSTGRES.with_name("podman.sh"))
    monkeypatch.setenv("CONTAINERS_CONF", str(file("containers.conf", SETTINGS)))
    with tarfile.open(tmp_path / "image.tar", "w", dereference=True) as archive:
        archive.add(shutil.which("busybox"), "bin/busybox")
    podman(
        "import", tmp_path / "image.tar", name := f"localhost/moorage-test-{secrets.token_hex(4)}"
    )
    yield name
    podman("rmi", "--force", name)


def containers(image):
    return podman("ps", "--all", "--quiet", f"--filter=ancestor={image}").split()


def test_a_container_serves_within_its_limits_and_outlives_the_agent(image, rig, moorage):
    agent = rig.join("a", "--engine", "podman", runner="container")
    script = 'trap "echo saved; exit 0" TERM; echo "$WORD" >/dev/shm/word; '
    script += "busybox httpd -p $MOORAGE_PORT -h /dev/shm; "
    command = ["busybox", "sh", "-c", script + "while :; do busybox sleep 0.1; done"]
    fields = {"cpu": 0.5, "memory": "64Mi", "port": "auto", "ready": "/word", "tenant": "any"}
    env = {"WORD": "a $(b)", "CONTAINERS_CONF": "/nowhere"}  # which must not steer the client
    running = rig.run(Workload("w", image=image, command=command, env=env, **fields), "running")
    assert httpx.get(f"http://127.0.0.1:{running.port}/word", trust_env=False).text == "a $(b)\n"
    (shown,) = json.loads(podman("inspect", *containers(image)))
    limits = shown["HostConfig"]
    assert (limits["Memory"], limits["NanoCpus"], limits["Privileged"]) == (2**26, 5 * 10**8, False)
    assert (shown["EffectiveCaps"] or [], shown["Mounts"], limits["NetworkMode"]) == (
        [],
        [],
        "bridge",
    )
    agent.kill(), agent.launch()
    assert moorage("workload", "pause", "any/w", "--wait", "--timeout", 30).status == 0
    rig.admin.stop("w", tenant="any")
    ended = rig.admin.wait("w", tenant="any", until="ended", timeout=30)
    assert (ended.exit.status, ended.exit.last_lines, containers(image)) == (0, ("saved",), [])


def test_a_container_that_ignores_sigterm_is_removed_and_a_failure_has_its_status(image, rig):
    rig.join("a", "--engine", "podman", runner="container")
    failed = rig.run(Workload("fails", image=image, command="busybox sh -c 'echo why; exit 3'"))
    assert (failed.exit.status, failed.exit.last_lines) == (3, ("why",))
    rig.run(
        Workload(
            "deaf", image=image, command="busybox sh -c 'echo up; exec busybox sleep 600'", grace=1
        ),
        "running",
    )
    eventually(lambda: rig.log("deaf"))
    rig.admin.stop("deaf")
    assert (rig.admin.wait("deaf", until="ended", timeout=30).state, containers(image)) == (
        "ended",
        [],
    )


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("docker", ['--gpus="device=GPU-a,GPU-b"']),
        ("podman", ["--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b"]),
    ],
)
def test_each_engine_is_given_the_gpus_in_its_own_way(tmp_path, engine, flags):
    workload = Workload(
        "w", gpu=2, image="x", command="--privileged", env={"NVIDIA_VISIBLE_DEVICES": "all"}
    )
    placement = Fleet([Node("a", gpu=2, runner="container")]).place(workload)
    launch = Containers({0: "GPU-a", 1: "GPU-b"}, engine).launch(
        placement, RunFolder(tmp_path), "token"
    )
    assert launch.arguments[-3 - len(flags) :] == [*flags, "--", "x", "--privileged"]
    assert "NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b\n" in Path(tmp_path, "env").read_text()
