"""An agent's life: join, then list, report and act, whether or not the server is there."""

import random
import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from threading import Event, Thread

import structlog

from moorage.agent.commands import Command, CommandFailed
from moorage.agent.gpus import Gpus
from moorage.agent.machine import Machine
from moorage.agent.probes import Probes
from moorage.agent.runner import Action, Runner
from moorage.agent.runtime import Runtime
from moorage.agent.state_file import StateFile
from moorage.backoff import LogOnce
from moorage.client import Client
from moorage.client.service_verbs import next_log_request
from moorage.formats.bodies import LogAnswer
from moorage.model import fields, limits
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable
from moorage.model.node import GpuUse, Node

POLL_SECONDS = 30
GPU_CHECK_SECONDS = 10.0
VERBS = ("start", "stop", "pause", "resume")

log = structlog.get_logger()


class Agent:
    def __init__(
        self,
        node: Node,
        machine: Machine,
        gpus: Gpus,
        commands: Mapping[str, Command],
        state: Path,
        join_token: str | None,
        overridden: Collection[str],
        runtime: Runtime | None = None,
    ) -> None:
        self._node, self._machine, self._commands = node, machine, commands
        self._gpus, self._runtime = gpus, runtime
        self._gpu_reading: list[GpuUse] | None = None  # that the server has yet to get
        self._withheld = gpus.withheld()
        self._reported_withheld: set[int] = set()  # as the server has them
        self._join_token = join_token
        # No use is reported for resources set by a flag: the machine's use may not be this node's.
        self._overridden = overridden
        self._state = StateFile(state / f"{node.name}.json")
        self._client = Client(token=self._state.credential, retry_for=0)
        self._name = ""  # as the server has it, once we have joined
        self._seen = 0
        self._interval = 2.0
        self._outage = LogOnce[str]()
        self._wake = Event()
        self._actions: dict[str, Action] = {v: commands[v].act_on for v in VERBS if v in commands}
        if runtime is not None:
            runtime.wake = self._wake.set
            self._actions = {v: partial(runtime.act, v) for v in VERBS}
        self._runner = Runner(self._actions, self._state, self._wake.set)
        self._probes = Probes(self._wake.set)

    def run(self) -> None:
        if self._actions:
            Thread(target=self._watch, daemon=True).start()
        if self._runtime is not None:
            Thread(target=self._runtime.watch, daemon=True).start()
            Thread(target=self._serve_logs, args=[self._runtime], daemon=True).start()
        if self._gpus.uuids():
            Thread(target=self._watch_gpus, daemon=True).start()
        while True:
            self._wake.clear()
            try:
                self._name = self._name or self._join()
                self._heartbeat()
                if self._outage.reset():
                    log.info("the server is back")
                pause = self._interval
            except Unavailable as error:
                if self._outage.is_new("away"):  # one line for an outage, whatever its causes
                    log.warning("the server is away; workloads go on", cause=str(error))
                pause = min(self._interval, 3)
            except Denied:
                if self._name:  # revoked, or the node was removed: joining again would undo that
                    raise Denied(
                        "this node's credential is no longer good; "
                        "to join again, use a join token that is named after the node"
                    ) from None
                raise
            # Always early, so that a beat is never missed, and never in step with other agents.
            self._wake.wait(pause * random.uniform(0.6, 0.9))

    def _join(self) -> str:
        """Join with the saved credential. If the server refuses it, register it with the join token."""
        node = Node(**self._node.to_dict(), used_gpus=sorted(self._withheld) or None)
        try:
            joined = self._client.join(node, self._state.credential)
        except Denied as error:
            if self._join_token is None:
                raise Denied(
                    f"{error}; to join, give a token from: moorage token create join"
                ) from None
            self._state.credential_refused()
            self._client.close()
            self._client = Client(token=self._state.credential, retry_for=0)
            with Client(token=self._join_token, retry_for=0) as joiner:
                joined = joiner.join(node, self._state.credential)
        self._state.credential_accepted()
        log.info("joined", node=joined.name, credential=joined.credential and joined.credential.id)
        self._reported_withheld = {index for index, _ in joined.used_gpus}
        if self._runtime is not None:
            self._runtime.tenants.add(joined.node.tenant)
        return joined.name

    def _heartbeat(self) -> None:
        starting = self._runner.starting()
        listed = self._runtime.listed() if self._runtime else self._list("list", limits.LISTED)
        if listed is None and self._actions:
            return  # with no heartbeat the node turns unresponsive, and gets no new workloads
        withheld, reading, self._gpu_reading = self._withheld, self._gpu_reading, None
        answer = self._client.heartbeat(
            self._name,
            used={r: n for r, n in self._machine.used().items() if r not in self._overridden},
            cached=self._list("cached", limits.CACHED),
            workloads=listed,
            starting=starting,
            paused=self._runner.paused(),
            faults=self._runner.faults(),
            seen=self._seen,
            used_gpus=None if withheld == self._reported_withheld else sorted(withheld),
            unready=self._probes.unready(set(listed or ())) or None,
            exits=(self._runtime and self._runtime.exits()) or None,
            gpus=reading,
        )
        self._reported_withheld = withheld
        self._interval = answer.interval
        if listed is not None:  # without a listing, the assignments must not be reported as seen
            if self._runtime is not None:
                self._runtime.assign(answer.placements)
            self._probes.follow(answer.placements, set(listed))
            self._runner.reconcile(answer.placements, set(listed), set(starting))
            self._seen = answer.last_change

    def _list(self, verb: str, limit: int) -> list[str] | None:
        """The command's lines, or None if there is no such command or it failed. Never [] for that."""
        if verb not in self._commands:
            return None
        try:
            lines = self._commands[verb].lines()
            return list(fields.items(lines, lambda line: fields.name(line, limits.TEXT), limit))
        except (CommandFailed, InvalidInput) as error:
            log.error(f"{verb} failed", cause=str(error))
            return None

    def _watch(self) -> None:
        """Wake the loop as soon as the assignments change, rather than at the next beat."""
        after = None
        while True:
            try:
                if self._name:
                    after = self._client.assignments(
                        self._name, after=after, wait=0 if after is None else POLL_SECONDS
                    ).last_change
                    self._wake.set()
                time.sleep(0.02)
            except MoorageError:
                time.sleep(random.uniform(0.5, 1.5))

    def _watch_gpus(self) -> None:
        """A failing device can make NVML hang, and that must not stop the heartbeats."""
        lost: set[int] = set()
        while True:
            self._gpu_reading = reading = self._gpus.read()
            before, lost = lost, {gpu.index for gpu in reading if gpu.fault} - self._withheld
            for index in sorted(lost - before):
                log.error("a GPU is lost", index=index)
            for index in sorted(before - lost):
                log.info("a GPU is back", index=index)
            time.sleep(GPU_CHECK_SECONDS)

    def _serve_logs(self, runtime: Runtime) -> None:
        answer = None
        while True:
            try:
                request = self._name and next_log_request(self._client, self._name, answer)
                answer = None
                if request:
                    part = runtime.log(request.placement, request.booked_at, request.after)
                    answer = LogAnswer(request.id, part)
                elif not self._name:
                    time.sleep(0.05)
            except (MoorageError, OSError):
                time.sleep(random.uniform(0.5, 1.5))
