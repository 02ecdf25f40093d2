"""What the commands that decide on a fleet of their own share. The others need not load all this."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from moorage.cli import display, options
from moorage.fleet.fleet import Fleet, state_of
from moorage.formats.fleet_file import FleetFile
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.quantities import DEVICE
from moorage.model.workload import Workload
from moorage.placement import strategies
from moorage.placement.strategies import BUILT_IN
from moorage.placement.strategies.custom import Candidates, Scorer

STRATEGY_HELP = f"One of {', '.join(BUILT_IN)}, or your own as module:function."
StrategyName = Annotated[str | None, Option("--strategy", metavar="NAME", help=STRATEGY_HELP)]


def strategy(name: str) -> str | Scorer:
    """A user's own function is imported only from here: no file can name one."""
    if ":" not in name:
        return str(fields.field("--strategy", fields.choice, name, BUILT_IN, "strategy"))
    module, _, attribute = name.partition(":")
    sys.path.append("")  # as `python -m moorage` has it
    try:
        function: Scorer = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise InvalidInput(f"cannot load {name}: {error!r}", ("--strategy",)) from None
    finally:
        sys.path.pop()
    if not callable(function):
        raise InvalidInput(f"{name} is not a function", ("--strategy",))

    def guarded(nodes: Candidates, workload: Workload) -> Any:
        try:
            return function(nodes, workload)
        except Exception as error:
            raise InvalidInput(f"{name} raised {error!r}", ("--strategy",)) from error

    return guarded


def fleet(
    path: Path, strategy_name: str | None, profile_name: str | None
) -> tuple[Fleet, FleetFile]:
    """With its file, from which a workloads file's Kubernetes objects take volumes and the like."""
    chosen = (
        None if strategy_name is None else strategy(strategy_name),
        options.profile(profile_name),
    )
    source = FleetFile(path)
    return source.build(*chosen), source


def advise_on_gpus(fleet: Fleet) -> None:
    engine = state_of(fleet).engine
    if (
        strategies.name_of(engine.strategy) == "binpack"
        and engine.columns.capacity["gpu"].max() >= DEVICE
    ):
        note = "note: this fleet has GPUs, and binpack strands them; use --strategy tight"
        display.console(stderr=True).print(Text(note, "yellow"))
