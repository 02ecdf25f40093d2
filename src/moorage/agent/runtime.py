"""The agent's own start, stop, pause, resume and list, for `--run`. Each workload gets a supervisor.

All that it knows is in the workloads' folders, so the agent may be killed at any step.
"""

import errno
import fcntl
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from threading import RLock

from moorage.agent import supervisor
from moorage.agent.commands import CommandFailed, grace_left
from moorage.agent.launchers import Launch, Processes
from moorage.agent.run_folder import RunFolder
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.programs import Exit, Log
from moorage.model.records import Placement, handle, ports_of, spec_in

MOST_KEPT = 32  # folders of workloads that are over, for their logs
MOST_EXITS = 24  # in one heartbeat
LEAST_GRACE = 1  # seconds, for one whose grace has run out while its requests drained


class Runtime:
    """`tenants` are those whose processes it may start."""

    def __init__(self, folder: Path, launcher: Processes, tenants: Iterable[str]) -> None:
        self._folder, self._launcher, self.tenants = folder.absolute(), launcher, {None, *tenants}
        self._assigned: dict[str, Placement] = {}
        self._is_assigned = False  # until then, no folder is known to be of no more use
        self._exited: list[str] = []  # those that are assigned, as of the last list
        self._lock = RLock()
        self.wake: Callable[[], None] = lambda: None
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                os.mkfifo(folder / "exits", 0o600)
        except OSError as error:
            raise InvalidInput(f"{folder}: {error.strerror}; check --state") from None

    def lock(self) -> None:
        """For as long as this process lives. Two agents would each start what is assigned."""
        try:
            fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"{self._folder} is in use by another agent; stop that first") from None

    def watch(self) -> None:
        """Each supervisor writes a line here as it ends."""
        fifo = os.open(self._folder / "exits", os.O_RDWR)
        while os.read(fifo, 4_096):
            self.wake()

    def assign(self, placements: Iterable[Placement]) -> None:
        self._assigned = {handle(placement): placement for placement in placements}
        self._is_assigned = True

    # Acting

    def act(self, verb: str, placement: Placement, _: Callable[[int], None]) -> None:
        run = RunFolder(self._folder / handle(placement))
        try:
            if verb == "start":
                self._start(placement, run)
            elif verb == "stop":
                self._stop(placement, run)
            else:
                self._launcher.set_paused(run, verb == "pause")
        except OSError as error:
            raise CommandFailed(f"failed on its node: {error.strerror}") from None

    def _start(self, placement: Placement, run: RunFolder) -> None:
        if spec_in(placement).life.runner != self._launcher.runner:
            raise CommandFailed(f"failed: its node runs only what is a {self._launcher.runner}")
        if self._launcher.runner == "process" and placement.tenant not in self.tenants:
            raise CommandFailed("failed: its node's agent runs no processes for its tenant")
        if placement.rank and placement.rank.port is None:
            raise CommandFailed(
                "failed: its gang's first node has no free port for them to meet at"
            )
        with self._lock:
            if (run.is_supervised() or run.has("started")) and _is_of(run, placement.booked_at):
                return
            if run.is_supervised():
                raise CommandFailed("failed: a workload of an earlier store runs under its id")
            for port in ports_of(placement):
                _check_free(placement.address, port)
            shutil.rmtree(run.path, ignore_errors=True)
            run.path.mkdir(0o700)
            token = secrets.token_hex(16)
            (run.path / "identity").write_text(f"{token} {placement.booked_at!r}")
            launch = self._launcher.launch(placement, run, token)
            os.mkfifo(run.path / "orders", 0o600)
            orders = os.open(run.path / "orders", os.O_RDWR)
        try:  # the supervisor inherits the FIFO, so there is no moment when it is there unseen
            self._spawn(launch, run, orders)
        finally:
            os.close(orders)

    def _spawn(self, launch: Launch, run: RunFolder, orders: int) -> None:
        task = {"folder": str(run.path), "orders": orders, "notify": str(self._folder / "exits")}
        with tempfile.TemporaryFile(dir=run.path) as given:
            given.write(json.dumps(task | launch._asdict()).encode())
            given.seek(0)
            failed = subprocess.call(
                [sys.executable, "-I", "-S", supervisor.__file__],
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                pass_fds=[orders],
                start_new_session=True,
            )
        if failed:
            raise CommandFailed("failed: its supervisor did not start")

    def _stop(self, placement: Placement, run: RunFolder) -> None:
        if self._launcher.runner == "container":
            with suppress(CommandFailed):  # one that is paused gets no signal
                self._launcher.set_paused(run, False)
        run.order(f"stop {max(grace_left(placement), LEAST_GRACE)}")
        while run.is_supervised():
            time.sleep(0.1)

    # Reporting

    def listed(self) -> list[str]:
        """One that has exited is listed until nothing of it is left, and its exit can be reported."""
        with self._lock:
            runs = [RunFolder(path) for path in self._folder.glob("moorage-*")]
            over = {run.path.name: run for run in runs if self._is_over(run)}
            exited = [
                name
                for name, placement in self._assigned.items()
                if (run := over.get(name))
                and run.has("started")
                and _is_of(run, placement.booked_at)
            ]
            self._exited, later = exited[:MOST_EXITS], exited[MOST_EXITS:]
            if later:
                self.wake()
            if self._is_assigned:
                forgotten = (run.path for name, run in over.items() if name not in self._assigned)
                for path in sorted(forgotten, key=os.path.getmtime, reverse=True)[MOST_KEPT:]:
                    shutil.rmtree(path, ignore_errors=True)
            return [self._listed_as(run) for run in runs if run.path.name not in over] + later

    def _listed_as(self, run: RunFolder) -> str:
        """One that has another workload's id is an orphan."""
        owner = self._assigned.get(name := run.path.name)
        return name if owner is None or _is_of(run, owner.booked_at) else f"{name}-earlier"

    def _is_over(self, run: RunFolder) -> bool:
        if run.has("over"):
            return True
        if run.is_supervised():
            return False
        if run.has("started") and not self._launcher.clean_up(run, run.token()):
            if self._launcher.runner == "process":  # what was just killed is soon gone
                time.sleep(0.05)
                self.wake()
            return False
        with suppress(OSError):
            (run.path / "over").touch()
        return True

    def exits(self) -> dict[str, Exit]:
        return {name: RunFolder(self._folder / name).exit() for name in self._exited}

    def log(self, id: int, booked_at: float | None, after: int | None) -> Log:
        run = RunFolder(self._folder / f"moorage-{id:d}")
        return run.log(after) if _is_of(run, booked_at) else Log("", 0, is_over=True)


def _is_of(run: RunFolder, booked_at: float | None) -> bool:
    """A new store gives out the same ids again, and so may one that was restored."""
    return run.text("identity").partition(" ")[2] == repr(booked_at)


def _check_free(address: str | None, port: int) -> None:
    """At the node's address, or at any if that is not one of this machine's own."""
    for host in (address or "", ""):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                return probe.bind((host, port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise CommandFailed(f"failed: something else holds the port {port}") from None
    return None
