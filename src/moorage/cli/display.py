"""Tables that read well in 80 columns. Users' text is only ever printed as text, never markup."""

import json
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moorage.model.quantities import describe
from moorage.model.records import NodeState, Placement
from moorage.model.workload import Workload, spec_of

MOST_ROWS = 30

Cell = str | Text


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(text, style))


def warn(text: str) -> None:
    console(stderr=True).print(Text(f"warning: {text}", "yellow"), soft_wrap=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def table(headings: Sequence[str], rows: Iterable[Iterable[Cell]]) -> Table:
    """A heading that starts with > is aligned to the right. A long cell folds, and is never cut."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        justify: Literal["left", "right"] = "right" if heading.startswith(">") else "left"
        result.add_column(Text(heading.removeprefix(">")), justify=justify, overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def print_table(headings: Sequence[str], rows: Iterable[Iterable[Cell]], hidden: int = 0) -> None:
    console().print(table(headings, rows))
    if hidden:
        say(f"... and {hidden:,} more; --all prints them", "dim")


def head(items: Sequence[Any], everything: bool) -> tuple[Sequence[Any], int]:
    """The items to print, and how many are left out."""
    shown = items if everything else items[:MOST_ROWS]
    return shown, len(items) - len(shown)


def bar(fraction: float, width: int = 8) -> Text:
    """Only what is quite empty looks empty, and only what is quite full looks full."""
    full, empty = "#." if console().options.ascii_only else "█░"
    filled = width if fraction >= 1 else min(math.ceil(max(fraction, 0) * width), width - 1)
    colour = "red" if fraction > 1 else "yellow" if fraction >= 0.9 else "green"
    return Text.assemble((full * filled, colour), (empty * (width - filled), "dim"))


def request_text(workload: Workload) -> str:
    needs = spec_of(workload).needs
    return ", ".join(f"{describe(r, n, math.ceil)} {r}" for r, n in needs.items()) or "nothing"


def count_text(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def full_name(tenant: str | None, name: str) -> str:
    return f"{tenant}/{name}" if tenant else name


def name_text(workload: Workload) -> str:
    return full_name(workload.tenant, workload.name)


def log_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%m-%d %H:%M:%S}"


def duration_text(seconds: float) -> str:
    """In the largest unit that keeps it exact."""
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.15g}s"


def rounded_duration(seconds: float) -> str:
    """Rounded down, in the largest unit of which it has two."""
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds // 1:.0f}s"


def devices_text(placement: Placement) -> str:
    """Runs of devices are joined, as in 0-3,6."""
    runs: list[list[int]] = []
    for index in placement.gpus:
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def placement_json(placement: Placement) -> dict[str, Any]:
    return {
        "workload": placement.workload,
        "tenant": placement.tenant,
        "node": placement.node,
        "gpus": list(placement.gpus),
        "gpu_share": placement.gpu_share,
        "state": placement.state,
        "id": placement.id,
    }


def node_json(node: NodeState) -> dict[str, Any]:
    shown = ("status", "allocatable", "charged", "untracked", "free", "devices", "workloads")
    return {
        "name": node.name,
        **{field: getattr(node, field) for field in shown},
        "holds": [{"owner": hold.owner, "reason": hold.reason} for hold in node.holds],
        "overbooked": node.overbooked,
    }
