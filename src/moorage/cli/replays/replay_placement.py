"""`moorage replay placement`."""

from collections.abc import Mapping
from typing import Annotated

import typer
from msgspec import structs
from rich.progress import Progress

from moorage.cli import display, local, options
from moorage.formats.fleet_file import FleetFile
from moorage.formats.workloads_file import open_workloads
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.quantities import describe
from moorage.placement.strategies import BUILT_IN
from moorage.replay import placement as replaying
from moorage.replay import plot as plotting
from moorage.replay.placement import PackingResult, Replay

DEFAULT_LOAD = 130

app = typer.Typer(
    help="Compare strategies, policies or queue orders on a trace.", no_args_is_help=True
)


@app.command()
def placement(
    fleet_path: options.FleetPath,
    workloads_path: options.WorkloadsPath,
    strategy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{local.STRATEGY_HELP} Repeat it. Default: all."),
    ] = None,
    profile: options.ProfileName = None,
    inflate: Annotated[
        int | None,
        typer.Option(
            min=1, max=1_000, metavar="PERCENT", help=f"Demand to reach. Default: {DEFAULT_LOAD}."
        ),
    ] = None,
    by_time: Annotated[
        bool, typer.Option("--by-time", help="Follow arrivals and departures, and do not inflate.")
    ] = False,
    resource: Annotated[
        str | None, typer.Option(help="What to measure. Default: gpu if any is wanted, else cpu.")
    ] = None,
    without_gpus: Annotated[
        bool, typer.Option("--without-gpus", help="Drop the workloads' GPU requests.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, max=1_000, help="Shuffles to average over.")] = 1,
    seed: Annotated[int, typer.Option(help="The first shuffle's seed.")] = 0,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay workloads on a fleet, and compare how well the strategies pack them."""
    if by_time and (inflate is not None or seeds > 1):
        raise InvalidInput("--by-time shuffles nothing, so it takes neither --inflate nor --seeds")
    if plot is not None:
        plotting.check(plot)
    strategies = {name: local.strategy(name) for name in options.names(strategy or BUILT_IN)}
    load = None if by_time else inflate or DEFAULT_LOAD
    resource = fields.optional("--resource", fields.name, resource)
    fleet = FleetFile(fleet_path)
    file = open_workloads(workloads_path, fleet)
    jobs = replaying.without_gpus(file.jobs()) if without_gpus else file.jobs()
    replay = Replay(fleet, jobs, load=load, resource=resource, profile=options.profile(profile))

    outcomes = {}
    errors = display.console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("replaying", total=len(strategies) * seeds)
        for name, chosen in strategies.items():
            runs = [
                replay.run(chosen, own_seed, lambda part: progress.advance(task, part))
                for own_seed in range(seed, seed + seeds)
            ]
            outcomes[name] = replaying.mean(runs)

    if plot is not None:
        plotting.draw_packing(plot, outcomes, replay.resource, inflated=load is not None)
    if as_json:
        method = {"resource": replay.resource, "inflate": load, "seeds": seeds, "seed": seed}
        display.print_json(method | {"strategies": outcomes_json(outcomes)})
    else:
        mean = f", mean of {seeds} seeds" if seeds > 1 else ""
        how = "by time, at the peak" if load is None else f"inflated to {load}%{mean}"
        amount = describe(replay.resource, replay.capacity)
        display.say(f"{len(replay.nodes):,} nodes with {amount} {replay.resource}; {how}\n")
        print_outcomes(outcomes)


def outcomes_json(outcomes: Mapping[str, PackingResult]) -> list[dict[str, object]]:
    return [
        {"strategy": name} | {k: v for k, v in structs.asdict(outcome).items() if k != "curve"}
        for name, outcome in outcomes.items()
    ]


def print_outcomes(outcomes: Mapping[str, PackingResult]) -> None:
    at_100 = any(outcome.allocated_at_100 is not None for outcome in outcomes.values())
    rows: list[list[display.Cell]] = [
        [
            name,
            _percent(item.allocated),
            display.bar(item.allocated / 100, 6),
            _percent(item.allocated_at_100) if at_100 else "",
            _percent(item.stranded),
            _percent(item.first_refusal),
            f"{item.nodes_used:,.0f}",
            f"{item.refused:,.0f}",
        ]
        for name, item in sorted(outcomes.items(), key=lambda pair: -pair[1].allocated)
    ]
    headings = ["strategy", ">allocated", "", ">at 100%" if at_100 else "", ">stranded"]
    display.print_table([*headings, ">first\nrefusal", ">nodes\nused", ">refused"], rows)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"
