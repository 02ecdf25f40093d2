"""How a workload becomes a command line and an environment: as a process, or as a container."""

import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from ipaddress import IPv4Address
from typing import NamedTuple

import psutil

from moorage.agent.commands import (
    DEFAULT_VARIABLES,
    CommandFailed,
    environment,
    inherited_environment,
)
from moorage.agent.run_folder import RunFolder
from moorage.model.fields import quote
from moorage.model.programs import RunMode
from moorage.model.records import Placement, ports_of, spec_in

INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH")
TOKEN = "MOORAGE_RUN"
MOST_TASKS = 16_384  # processes and threads in one container
ENGINE_SECONDS = 8  # a heartbeat may wait for it

_REFERENCE = re.compile(r"\$\{(\w+)\}")


class Launch(NamedTuple):
    program: str
    arguments: list[str]
    env: dict[str, str]


class Processes:
    runner: RunMode = "process"

    def __init__(self, gpu_uuids: Mapping[int, str]) -> None:
        self._gpu_uuids = gpu_uuids

    def launch(self, placement: Placement, run: RunFolder, token: str) -> Launch:
        arguments, variables = _expanded(placement, self._gpu_uuids)
        env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        env |= DEFAULT_VARIABLES | variables
        env |= {"CUDA_VISIBLE_DEVICES": variables["MOORAGE_GPU_UUIDS"], TOKEN: token}
        if (program := shutil.which(arguments[0], path=env.get("PATH", os.defpath))) is None:
            written = spec_in(placement).life.command[0]  # what it expands to may be a secret
            raise CommandFailed(f"failed: there is no program {quote(written)} on its node")
        return Launch(program, arguments, env)

    def set_paused(self, run: RunFolder, is_paused: bool) -> None:
        run.order("pause" if is_paused else "resume")

    def clean_up(self, run: RunFolder, token: str) -> bool:
        """Kill what has left its process group or lost its supervisor. True once there is nothing."""
        left = [
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get(TOKEN) == token
        ]
        for process in left:
            with suppress(psutil.Error):
                process.kill()  # psutil first checks that the id has not been reused
        return not left


class Containers(Processes):
    """The engine's client stays attached, so it passes on the output, SIGTERM and the exit status."""

    runner: RunMode = "container"

    def __init__(self, gpu_uuids: Mapping[int, str], engine: str) -> None:
        super().__init__(gpu_uuids)
        self._engine = engine

    def launch(self, placement: Placement, run: RunFolder, token: str) -> Launch:
        command, variables = _expanded(placement, self._gpu_uuids)
        variables["NVIDIA_VISIBLE_DEVICES"] = (gpus := variables["MOORAGE_GPU_UUIDS"]) or "void"
        if name := next((name for name, value in variables.items() if "\n" in value), None):
            raise CommandFailed(
                f"failed: {name} has a line break, which a container cannot be given"
            )
        # In a file: as arguments anyone could read them, and as the client's own they could steer it.
        (run.path / "env").write_text(
            "".join(f"{name}={value}\n" for name, value in variables.items())
        )
        flags = [
            f"--name={_container(run, token)}",
            f"--env-file={run.path / 'env'}",
            "--log-driver=none",
        ]
        flags += [
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
            f"--pids-limit={MOST_TASKS}",
        ]
        flags += [f"--publish={_host(placement)}{port}:{port}" for port in ports_of(placement)]
        if cpu := placement.request.resources.get("cpu"):
            flags.append(f"--cpus={cpu / 1_000}")
        if memory := placement.request.resources.get("memory"):
            flags += [f"--{limit}={memory}" for limit in ("memory", "memory-swap", "shm-size")]
        if gpus and "podman" in os.path.basename(self._engine):
            flags += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus.split(",")]
        elif gpus:
            flags.append(f'--gpus="device={gpus}"')
        image = spec_in(placement).life.image or ""
        return Launch(
            self._engine,
            [self._engine, "run", *flags, "--", image, *command],
            inherited_environment(),
        )

    def set_paused(self, run: RunFolder, is_paused: bool) -> None:
        name = _container(run, run.token())
        if not self._ask("pause" if is_paused else "unpause", name):
            raise CommandFailed("was refused by the container engine")

    def clean_up(self, run: RunFolder, token: str) -> bool:
        (run.path / "env").unlink(missing_ok=True)
        return self._ask("rm", "--force", "--volumes", _container(run, token))

    def _ask(self, *arguments: str) -> bool:
        with suppress(OSError, subprocess.TimeoutExpired):
            command, env = [self._engine, *arguments], inherited_environment()
            done = subprocess.run(command, capture_output=True, env=env, timeout=ENGINE_SECONDS)
            is_gone = arguments[0] == "rm" and b"no such container" in done.stderr.lower()
            return not done.returncode or is_gone
        return False


def _container(run: RunFolder, token: str) -> str:
    return f"{run.path.name}-{token[:8]}"


def _host(placement: Placement) -> str:
    """The node's address, at which its ports are booked. Or all, if that is not the machine's own."""
    with suppress(OSError, ValueError), socket.socket() as probe:
        probe.bind((host := str(IPv4Address(placement.address)), 0))
        return f"{host}:"
    return ""


def _expanded(
    placement: Placement, gpu_uuids: Mapping[int, str]
) -> tuple[list[str], dict[str, str]]:
    """Its command and its variables. `${NAME}` stands for a variable, if there is such a one."""

    def expand(text: str, known: Mapping[str, str]) -> str:
        for name in _REFERENCE.findall(text):
            if name.startswith("MOORAGE_") and name not in known:
                (close,) = get_close_matches(name, ours, n=1, cutoff=0)
                raise CommandFailed(f"failed: there is no variable {name}; the nearest is {close}")
        return _REFERENCE.sub(lambda found: known.get(found[1], found[0]), text)

    life, ours = spec_in(placement).life, environment(placement, gpu_uuids)
    variables = {name: expand(value, ours) for name, value in life.env.items()} | ours
    return [expand(argument, variables) for argument in life.command], variables
