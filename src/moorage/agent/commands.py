"""The operator's own commands. A workload reaches them as data: environment and standard input.

No shell is involved, and nothing of a workload is ever put in a command's arguments.
"""

import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from moorage.formats import wire
from moorage.model.deployments import REPLICA
from moorage.model.errors import InvalidInput, MoorageError
from moorage.model.records import Placement, handle, spec_in

# CUDA numbers the fastest device first unless told to number them as NVML does.
DEFAULT_VARIABLES = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class CommandFailed(MoorageError):
    """A tenant may be shown its message, so that names nothing of the machine."""

    code = "command_failed"


@dataclass(frozen=True)
class Command:
    arguments: tuple[str, ...]
    timeout: float
    gpu_uuids: Mapping[int, str]  # by index

    @classmethod
    def parse(cls, text: str, timeout: float, gpu_uuids: Mapping[int, str]) -> "Command":
        try:
            arguments = tuple(shlex.split(text))
        except ValueError as error:
            raise InvalidInput(f"{error}; check its quotes") from None
        if not arguments or shutil.which(arguments[0]) is None:
            raise InvalidInput(f"{text!r} does not start with a program that can be run here")
        return cls(arguments, timeout, gpu_uuids)

    def act_on(self, placement: Placement, on_spawn: Callable[[int], None]) -> None:
        """The timeout of a stop command starts only when the workload's grace ends."""
        variables = environment(placement, self.gpu_uuids)
        timeout = self.timeout + grace_left(placement)
        self._run(variables, wire.encode(placement), sys.stderr.fileno(), timeout, on_spawn)

    def lines(self) -> list[str]:
        # Files and not pipes: a daemon that the command leaves behind would hold a pipe open.
        with tempfile.TemporaryFile() as output:
            self._run({}, b"", output.fileno(), self.timeout)
            output.seek(0)
            return [
                line.strip()
                for line in output.read().decode(errors="replace").splitlines()
                if line.strip()
            ]

    def _run(
        self,
        variables: dict[str, str],
        given: bytes,
        output: int,
        timeout: float,
        on_spawn: Callable[[int], None] | None = None,
    ) -> None:
        try:
            with tempfile.TemporaryFile() as stdin:
                stdin.write(given)
                stdin.seek(0)
                # In a session of its own, what it starts outlives the agent and its Ctrl-C.
                process = subprocess.Popen(
                    self.arguments,
                    stdin=stdin,
                    stdout=output,
                    env=DEFAULT_VARIABLES | inherited_environment() | variables,
                    start_new_session=True,
                )
        except OSError as error:
            raise CommandFailed(f"could not be run: {error.strerror}") from None
        if on_spawn is not None:
            on_spawn(process.pid)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise CommandFailed(f"took over {timeout:g} s") from None
        if status:
            raise CommandFailed(f"exited with {status}")


def inherited_environment() -> dict[str, str]:
    """The agent's own, without Moorage's variables, which may hold a token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("MOORAGE_")}


def grace_left(placement: Placement) -> int:
    """In whole seconds, as `docker stop --time` and `timeout` take them."""
    return max(math.ceil((placement.stop_by or 0) - time.time()), 0)


def environment(placement: Placement, gpu_uuids: Mapping[int, str]) -> dict[str, str]:
    resources, rank = placement.request.resources, placement.rank
    variables = {
        "HANDLE": handle(placement),
        "WORKLOAD": placement.workload,
        "TENANT": placement.tenant or "",
        "GANG": placement.gang or "",
        "STOP_CAUSE": placement.cause if placement.state == "stopping" else "",
        "GRACE_SECONDS": "" if placement.stop_by is None else grace_left(placement),
        "CPU_MILLI": resources.get("cpu", 0),
        "MEMORY_BYTES": resources.get("memory", 0),
        "DISK_BYTES": resources.get("disk", 0),
        "GPUS": ",".join(map(str, placement.gpus)),
        "GPU_UUIDS": ",".join(gpu_uuids.get(index, str(index)) for index in placement.gpus),
        "GPU_SHARE_MILLI": placement.gpu_share,
        "SERVICE": spec_in(placement).life.service or "",
        "PORT": placement.port or spec_in(placement).life.port or "",
        "ADDRESS": placement.address or "",
        "REPLICA": placement.request.labels.get(REPLICA, ""),
        "RANK": rank.index if rank else "",
        "GANG_SIZE": rank.size if rank else "",
        "LEADER_ADDRESS": (rank and rank.address) or "",
        "LEADER_PORT": (rank and rank.port) or "",
        **{
            f"METADATA_{key.upper()}": value
            for key, value in placement.request.metadata.items()
            if key.isascii() and key.isidentifier()
        },
    }
    return {f"MOORAGE_{name}": str(value) for name, value in variables.items()}
