"""The arguments and options that several commands share."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moorage.fleet.fleet import Fleet
from moorage.formats.fleet_file import FleetFile
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.profiles import PROFILES
from moorage.model.workload import Workload
from moorage.placement.strategies import BUILT_IN
from moorage.placement.strategies.custom import Candidates, Scorer

SELECTOR_HELP = "Of nodes, such as 'zone in (a,b)'."
STRATEGY_HELP = f"One of {', '.join(BUILT_IN)}, or your own as module:function."

FleetPath = Annotated[
    Path,
    Argument(metavar="FLEET", help="YAML, JSON, CSV, TSV or kubectl output. - is standard input."),
]
WorkloadsPath = Annotated[Path, Argument(metavar="WORKLOADS", help="A file of workloads.")]
StrategyName = Annotated[str | None, Option("--strategy", metavar="NAME", help=STRATEGY_HELP)]
ProfileName = Annotated[
    str | None, Option("--profile", metavar="NAME", help=f"One of {', '.join(PROFILES)}.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, Option(metavar="IMAGE", help="Draw the curves: PNG, SVG or PDF.")]
AllRows = Annotated[bool, Option("--all", help="Print every row of a long table.")]
Selector = Annotated[str | None, Option(help=SELECTOR_HELP)]
Pairs = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeat it.")]


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals or key in found:
            shown = fields.quote(key if option == "--env" else text)  # its value may be a secret
            raise InvalidInput(f"expected KEY=VALUE, each key once, not {shown}", (option,))
        found[key] = value
    return found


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


def profile(name: str | None) -> str | None:
    return fields.optional("--profile", fields.choice, name, PROFILES, "profile")


def fleet(
    path: Path, strategy_name: str | None, profile_name: str | None
) -> tuple[Fleet, FleetFile]:
    """With its file, from which a workloads file's Kubernetes objects take volumes and the like."""
    chosen = None if strategy_name is None else strategy(strategy_name), profile(profile_name)
    source = FleetFile(path)
    return source.build(*chosen), source
