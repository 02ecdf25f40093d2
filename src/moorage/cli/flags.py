"""The flags that describe a workload or a node. Each is declared here once, for every command."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option

from moorage.cli import options
from moorage.model.errors import InvalidInput
from moorage.model.workload import Workload

Command = Callable[..., None]
Fields = dict[str, Any]  # those that were given, under the names that the model has for them


class Flag(NamedTuple):
    name: str
    help: str
    type: Any = str
    metavar: str | None = None
    is_mapping: bool = False


def _pairs(name: str, help: str = "Repeat it.", metavar: str = "KEY=VALUE") -> Flag:
    return Flag(name, help, list[str], metavar, is_mapping=True)


_RESOURCES = {
    "cpu": Flag("--cpu", "Cores, such as 2 or 500m."),
    "memory": Flag("--memory", "Such as 16Gi."),
    "disk": Flag("--disk", "Such as 100Gi."),
    "gpu": Flag("--gpu", "Devices, or a workload's share of one."),
    "gpu_memory": Flag("--gpu-memory", "Of each device, or a workload's part of one."),
}
WORKLOAD = _RESOURCES | {
    "selector": Flag("--selector", options.SELECTOR_HELP),
    "service": Flag("--service", "Gateways of this service route to it."),
    "port": Flag("--port", "Where it serves: a number, or auto."),
    "command": Flag("--command", "For an agent with --run. No shell reads it.", metavar="COMMAND"),
    "image": Flag("--image", "For an agent with --run container."),
    "env": _pairs("--env"),
    "ready": Flag("--ready", "It is running only once this answers.", metavar="PATH"),
    "labels": _pairs("--label"),
    "metadata": _pairs("--metadata"),
    "ttl": Flag("--ttl", "It expires unless renewed within this.", metavar="TIME"),
    "paused_ttl": Flag("--paused-ttl", "In place of --ttl while it is paused.", metavar="TIME"),
    "time_limit": Flag("--time-limit", "Ask it to stop after this.", metavar="TIME"),
    "priority": Flag("--priority", "In the queue. Higher goes first.", int),
    "preemptible": Flag("--preemptible", "It may borrow, and be stopped for other work.", bool),
    "grace": Flag("--grace", "To save its work when it must stop.", metavar="TIME"),
    "movable": Flag("--movable", "A drain replaces it elsewhere.", bool),
    "tenant": Flag("--tenant", "Whose workload it is. A tenant's token implies it."),
}
NODE = _RESOURCES | {
    "gpu_groups": Flag(
        "--gpu-groups", "Linked GPUs, such as 0-3,4-7 or 0+2,1+3.", metavar="GROUPS"
    ),
    "extended": _pairs("--extended", "Any other resource. Repeat it.", "RESOURCE=AMOUNT"),
    "labels": _pairs("--label"),
    "taints": Flag("--taint", "All of its taints.", list[str], "KEY=VALUE:EFFECT"),
    "address": Flag("--address", "Where gateways reach it."),
    "ports": Flag("--ports", "For port auto, such as 20000-29999.", metavar="RANGE"),
    "slurm": Flag("--slurm", "Its name in Slurm.", metavar="NAME"),
    "kubernetes": Flag("--kubernetes", "Its name in Kubernetes.", metavar="NAME"),
    "share": _pairs("--share", "What those two leave to Moorage.", "RESOURCE=AMOUNT"),
    "tenant": Flag("--tenant", "Dedicate it to this tenant."),
}


def describes(flags: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Give a command `flags` in place of its parameter `described`, which receives their values.

    A command that has a parameter of the same name as a field keeps its own meaning for that flag.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        added = {field: flag for field, flag in flags.items() if field not in own}

        @wraps(command)
        def run(**arguments: Any) -> None:
            values = {field: _value(flag, arguments.pop(field)) for field, flag in added.items()}
            command(described=options.given(**values), **arguments)

        parameters = []
        for name, parameter in own.items():
            if name == "described":
                parameters += [_parameter(field, flag) for field, flag in added.items()]
            else:
                parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(field: str, flag: Flag) -> inspect.Parameter:
    option = Option(flag.name, help=flag.help, metavar=flag.metavar)
    annotation: Any = Annotated[flag.type | None, option]
    return inspect.Parameter(
        field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _value(flag: Flag, given: Any) -> Any:
    return options.pairs(flag.name, given) or None if flag.is_mapping else given


def workload(name: str, described: Fields) -> Workload:
    """An error names the flag that is at fault."""
    try:
        return Workload(name, **described)
    except InvalidInput as error:
        field, *inner = error.path or ("",)
        if field not in WORKLOAD:
            raise
        raise InvalidInput(error.cause, (WORKLOAD[str(field)].name, *inner)) from None
