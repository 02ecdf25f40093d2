"""`moorage demo`: a short tour, on a sample fleet that ships in the package."""

from pathlib import Path
from typing import Annotated

from msgspec import structs
from typer import Option

from moorage.cli import display, options
from moorage.cli.replays.replay_placement import DEFAULT_LOAD, outcomes_json, print_outcomes
from moorage.cli.workloads.answers import print_explanation
from moorage.cli.workloads.place import print_result
from moorage.demo import story
from moorage.formats.fleet_file import FleetFile, read_fleet
from moorage.formats.workloads_file import open_workloads
from moorage.model.errors import InvalidInput
from moorage.model.workload import Workload
from moorage.replay.placement import Replay, mean

SAMPLE = Path(__file__).with_name("sample")  # examples/ links to these files
SEEDS = 5


def demo(
    live: Annotated[
        bool, Option("--live", help="Run a simulated fleet with its dashboard, until Ctrl-C.")
    ] = False,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Of that dashboard. Default: any free port.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Take a short tour on a sample fleet."""
    if listen is not None and not live:
        raise InvalidInput("goes with --live", ("--listen",))
    if live:
        from moorage.cli.demo.live import run

        run(listen or "127.0.0.1:0", as_json)
        return
    fleet = read_fleet(SAMPLE / "fleet.yaml")
    jobs = open_workloads(SAMPLE / "workloads.yaml").jobs()
    placed = [placement for job in jobs for placement in fleet.place_all(job.workloads)]
    too_big = Workload("finetune", gpu=4, selector="gpu_model=H100")
    explanation = fleet.explain(too_big)
    replay = Replay(
        FleetFile(SAMPLE / "cluster.csv"),
        open_workloads(SAMPLE / "trace.csv").jobs(),
        load=DEFAULT_LOAD,
    )
    outcomes = {
        name: mean([replay.run(name, seed) for seed in range(SEEDS)])
        for name in ("tight", "binpack", "least-loaded")
    }

    if as_json:
        display.print_json(
            {
                "placements": [display.placement_json(placement) for placement in placed],
                "refusal": explanation.refusal and structs.asdict(explanation.refusal),
                "strategies": outcomes_json(outcomes),
                "story": story.chapters(),
            }
        )
        return
    _heading(
        "1. Place workloads, and book their room",
        "place examples/fleet.yaml examples/workloads.yaml",
    )
    print_result(fleet, placed, [], everything=True)
    display.say()
    _heading("2. Ask why one more does not fit", "explain FLEET --gpu 4 --selector gpu_model=H100")
    print_explanation(too_big, explanation, everything=True)
    display.say()
    _heading(
        "3. Compare strategies under overload",
        "replay placement examples/cluster.csv examples/trace.csv --seeds 5",
    )
    print_outcomes(outcomes)
    for number, (title, lines) in enumerate(story.chapters().items(), 4):
        display.say(f"\n{number}. {title}", "bold cyan")
        for line in lines:
            display.say(line)
    display.say(
        "\nFor all this on a dashboard, with a gateway under load: moorage demo --live", "dim"
    )


def _heading(title: str, command: str) -> None:
    display.say(title, "bold cyan")
    display.say(f"$ moorage {command}\n", "dim")
