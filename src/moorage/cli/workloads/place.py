"""`moorage place`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from moorage.cli import display, local, options
from moorage.cli.nodes.node_table import print_nodes
from moorage.cli.workloads.answers import Refused, print_refused, refused_members
from moorage.fleet.fleet import Fleet, cycle_of
from moorage.fleet.gangs import commands as gangs
from moorage.formats import fleet_file
from moorage.formats.workloads_file import Job, WorkloadsFile, open_workloads
from moorage.model.errors import Conflict, InvalidInput, Refusal, Unplaceable
from moorage.model.records import Placement
from moorage.model.workload import Workload


def place(
    fleet_path: options.FleetPath,
    workloads_path: options.WorkloadsPath,
    strategy: local.StrategyName = None,
    profile: options.ProfileName = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FLEET", help="Write the resulting fleet here.")
    ] = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Place workloads in order, and say why any is refused."""
    if out is not None:
        fleet_file.check_writable(out)
    fleet, source = local.fleet(fleet_path, strategy, profile)
    placed, refused = _place_each(fleet, open_workloads(workloads_path, source))
    if out is not None:
        fleet_file.write_fleet(fleet, out)
    if as_json:
        display.print_json(
            {
                "placements": [display.placement_json(placement) for placement in placed],
                "unplaced": [structs.asdict(why) | {"tenant": w.tenant} for w, why in refused],
                "nodes": [display.node_json(node) for node in fleet.nodes()],
            }
        )
    else:
        print_result(fleet, placed, refused, everything)
    local.advise_on_gpus(fleet)
    raise typer.Exit(1 if refused else 0)


def _place_each(fleet: Fleet, file: WorkloadsFile) -> tuple[list[Placement], list[Refused]]:
    placed: list[Placement] = []
    refused: list[Refused] = []
    for job in file.jobs():
        try:
            with file.document.blame("workloads", job.index):
                placed += _place_job(fleet, job)
        except Unplaceable as error:
            refused += refused_members(job.workloads, error.refusal)
        except Conflict as error:
            with file.document.blame("workloads", job.index):
                raise InvalidInput(str(error), ("name",)) from None
    for _, namespace, name, cause in file.unreadable:
        why = Refusal(
            workload=name,
            code=InvalidInput.code,
            message=cause,
            checked=0,
            reasons={},
            retryable=False,
        )
        refused.append((Workload(name.strip() or "unnamed", tenant=namespace.strip() or None), why))
    return placed, refused


def _place_job(fleet: Fleet, job: Job) -> list[Placement]:
    """Nothing is queued, since nothing here would ever end."""
    if job.gang is None:
        return fleet.place_all(job.workloads)
    with cycle_of(fleet) as state:
        return state.members_of(gangs.place_gang(state, job.gang, may_wait=False))


def print_result(
    fleet: Fleet, placed: Sequence[Placement], refused: Sequence[Refused], everything: bool
) -> None:
    if placed:
        shown, hidden = display.head(placed, everything)
        rows = (
            [
                display.name_text(placement.request),
                placement.node,
                display.devices_text(placement),
                display.request_text(placement.request),
            ]
            for placement in shown
        )
        gpus = "gpus" if any(placement.gpus for placement in shown) else ""
        display.print_table(["workload", "node", gpus, "request"], rows, hidden)
        display.say()
    print_nodes(fleet.nodes(), everything)
    if refused:
        display.say()
        print_refused(refused, everything)
    display.say(f"\n{len(placed):,} placed, {len(refused):,} refused", "bold")
