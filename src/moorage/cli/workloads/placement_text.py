"""Placements in words and tables."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from moorage.cli import display
from moorage.model.programs import printable
from moorage.model.quantities import STANDARD
from moorage.model.records import Placement, is_pausing, is_resuming
from moorage.model.workload import Workload


def state_text(placement: Placement) -> str:
    if is_pausing(placement):
        return "asked to pause"
    if is_resuming(placement):
        return "asked to resume"
    causes = (
        f"{placement.cause}; finishing its requests" if placement.finishing else placement.cause
    )
    if placement.stop_cause not in (None, placement.cause):
        causes = f"{causes}; stopped: {placement.stop_cause}"
    return f"{placement.state} ({causes})" if causes else placement.state


def state_and_fault(placement: Placement) -> str:
    return state_text(placement) + (f", but {placement.fault}" if placement.fault else "")


def print_placements(placements: Sequence[Placement], everything: bool) -> None:
    shown, hidden = display.head(placements, everything)
    rows = (
        [
            display.name_text(p.request),
            state_and_fault(p),
            p.node or "",
            display.devices_text(p),
            display.request_text(p.request),
        ]
        for p in shown
    )
    if shown:
        gpus = "gpus" if any(p.gpus for p in shown) else ""
        display.print_table(["workload", "state", "node", gpus, "request"], rows, hidden)


def request_fields(workload: Workload) -> Iterator[tuple[str, str]]:
    """Every field that was given, but for its name, tenant and resources. An item has its own line."""
    for key, value in workload.to_dict().items():
        if key in ("ttl", "paused_ttl", "time_limit", "grace"):
            value = display.duration_text(value)
        elif key == "command":
            value = printable(shlex.join(value))
        elif key == "env":
            value = ", ".join(value)  # --json has the values
        elif isinstance(value, Mapping):
            value = [f"{name}={item}" for name, item in value.items()]
        if key not in ("name", "tenant", *STANDARD, "gpu_memory", "extended"):
            items = value if isinstance(value, list) else [value]
            lines = (i if isinstance(i, str) else json.dumps(i, ensure_ascii=False) for i in items)
            yield "pinned to" if key == "node" else key.replace("_", " "), "\n".join(lines)
