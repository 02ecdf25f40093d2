"""`moorage agent`."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import platformdirs
from typer import Option

from moorage.cli import options
from moorage.formats.bodies import addressable
from moorage.model import life
from moorage.model.errors import InvalidInput
from moorage.model.fields import choice, field, optional
from moorage.model.node import Node
from moorage.model.programs import RunMode
from moorage.model.quantities import DEVICE

LIST_SECONDS = 8  # a heartbeat waits for it


def _command(help: str, *names: str) -> Any:
    return Option(*names, metavar="COMMAND", help=help)


def _engine(given: str | None) -> str:
    names = [given] if given else ["docker", "podman"]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        raise InvalidInput(f"needs {' or '.join(names)}, which is not installed here", ("--run",))
    return found


def agent(
    name: Annotated[str | None, Option(help="Default: this machine's host name.")] = None,
    address: Annotated[str | None, Option(help="Where gateways reach this machine.")] = None,
    zone: Annotated[str | None, Option(help="The label zone.")] = None,
    provider: Annotated[str | None, Option(help="The label provider.")] = None,
    label: options.Pairs = None,
    metadata: options.Pairs = None,
    taint: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE:EFFECT", help="Repeat it.")
    ] = None,
    cpu: Annotated[str | None, Option(help="In place of what is detected.")] = None,
    memory: Annotated[str | None, Option(help="In place of what is detected.")] = None,
    disk: Annotated[str | None, Option(help="In place of what is detected.")] = None,
    gpu: Annotated[str | None, Option(help="Give out only the first so many GPUs.")] = None,
    gpu_memory: Annotated[
        str | None, Option(help="Of each GPU, in place of what is detected.")
    ] = None,
    disk_path: Annotated[Path, Option(help="The file system that workloads use.")] = Path("/"),
    max_starting: Annotated[
        int | None, Option(help="The most workloads that start at once.")
    ] = None,
    ports: Annotated[
        str | None, Option(metavar="RANGE", help="For port auto. Default: 20000-29999.")
    ] = None,
    run: Annotated[
        str | None,
        Option(metavar="process|container", help="Start each workload's command or image."),
    ] = None,
    allow_tenant: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run this tenant's processes too. Repeat it.")
    ] = None,
    engine: Annotated[
        str | None,
        Option(metavar="PROGRAM", help="For containers. Default: docker, or else podman."),
    ] = None,
    list_: Annotated[
        str | None, _command("Prints the workloads that are here, one on a line.", "--list")
    ] = None,
    start: Annotated[
        str | None, _command("Starts a workload, and returns once it is listed.")
    ] = None,
    stop: Annotated[str | None, _command("Stops a workload.")] = None,
    pause: Annotated[str | None, _command("Pauses a workload.")] = None,
    resume: Annotated[str | None, _command("Resumes a workload.")] = None,
    cached: Annotated[str | None, _command("Prints the cached names, one on a line.")] = None,
    command_timeout: Annotated[str, Option(help="For start, stop, pause and resume.")] = "5m",
    state: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where the credential and the logs are kept.")
    ] = None,
) -> None:
    """Join this machine to a server, and keep it informed.

    The first time, MOORAGE_TOKEN is a join token. With --run, or with --start, --stop and --list, it also
    runs the workloads that are placed here.
    """
    from moorage.agent.commands import Command
    from moorage.agent.gpus import Gpus
    from moorage.agent.launchers import Containers, Processes
    from moorage.agent.loop import Agent
    from moorage.agent.machine import Machine
    from moorage.agent.runtime import Runtime
    from moorage.cli.daemons import logs

    if (start or stop or pause or resume) and not (
        start and stop and list_ and bool(pause) == bool(resume)
    ):
        raise InvalidInput("give --start, --stop and --list together, and --pause with --resume")
    runner = optional("--run", choice, run, get_args(RunMode), "runner")
    if runner and (start or list_):
        raise InvalidInput(
            "stands in for --start, --stop and --list; give one or the other", ("--run",)
        )
    for flag, given, needed in (
        ("--allow-tenant", allow_tenant, "process"),
        ("--engine", engine, "container"),
    ):
        if given and runner != needed:
            raise InvalidInput(f"goes with --run {needed}", (flag,))
    if not disk_path.exists():
        raise InvalidInput(f"there is no {disk_path}", ("--disk-path",))
    logs.as_json()
    timeout = field("--command-timeout", life.duration, command_timeout)
    name = addressable(name or socket.gethostname())
    wanted = None if gpu is None else Node(name, gpu=gpu).resources.get("gpu", 0) // DEVICE
    gpus = Gpus.detect(os.environ.get("CUDA_VISIBLE_DEVICES"), wanted)
    texts = {
        "start": start,
        "stop": stop,
        "pause": pause,
        "resume": resume,
        "list": list_,
        "cached": cached,
    }
    commands = {
        verb: field(
            f"--{verb}",
            Command.parse,
            text,
            LIST_SECONDS if verb in ("list", "cached") else timeout,
            gpus.uuids(),
        )
        for verb, text in texts.items()
        if text is not None
    }
    machine = Machine(disk_path)
    detected = machine.detect() | gpus.fields()
    overrides = options.given(cpu=cpu, memory=memory, disk=disk, gpu_memory=gpu_memory)
    labels = detected.pop("labels") | gpus.labels() | options.given(zone=zone, provider=provider)
    node = Node(
        name,
        **detected | overrides,
        labels=labels | options.pairs("--label", label),
        metadata=options.pairs("--metadata", metadata),
        taints=taint,
        address=address,
        max_starting=max_starting,
        ports=ports,
        runner=runner,
        allow_tenants=allow_tenant,
        agent="runs" if start or runner else "lists" if list_ else "none",
    )
    folder = state or platformdirs.user_state_path("moorage")
    runtime = None
    if runner:
        uuids = gpus.uuids()
        launcher = Processes(uuids) if runner == "process" else Containers(uuids, _engine(engine))
        runtime = Runtime(folder / f"{name}.workloads", launcher, allow_tenant or ())
        runtime.lock()
    running = Agent(
        node,
        machine,
        gpus,
        commands,
        folder,
        os.environ.get("MOORAGE_TOKEN", "").strip() or None,
        overridden=set(overrides),
        runtime=runtime,
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))  # the workloads go on running
    running.run()
