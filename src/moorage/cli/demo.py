"""`moorage demo`: a short tour, on a sample fleet that ships in the package."""

from importlib import resources

from msgspec import structs

from moorage.cli import display, options
from moorage.cli.ask import print_explanation
from moorage.cli.place import print_result
from moorage.cli.replay import DEFAULT_LOAD, outcomes_json, print_outcomes
from moorage.formats.fleet_file import FleetFile
from moorage.formats.workloads_file import open_workloads
from moorage.model.workload import Workload
from moorage.replay.placement import Replay, mean

SEEDS = 10


def demo(as_json: options.AsJson = False) -> None:
    """Place workloads on a sample fleet, explain a refusal, and compare strategies."""
    with resources.as_file(resources.files(__package__) / "sample" / "fleet.yaml") as path:
        file = FleetFile(path)
    with resources.as_file(resources.files(__package__) / "sample" / "workloads.yaml") as path:
        jobs = open_workloads(path).jobs()

    fleet = file.build()
    placed = [placement for job in jobs for placement in fleet.place_all(job.workloads)]
    too_big = Workload("finetune", cpu=16, memory="64Gi", gpu=4, selector="gpu_model=H100")
    explanation = fleet.explain(too_big)
    replay = Replay(file, jobs, load=DEFAULT_LOAD)
    outcomes = {
        name: mean([replay.run(name, seed) for seed in range(SEEDS)])
        for name in ("tight", "binpack", "least-loaded")
    }

    if as_json:
        display.print_json(
            {
                "placements": [display.placement_json(each) for each in placed],
                "refusal": explanation.refusal and structs.asdict(explanation.refusal),
                "strategies": outcomes_json(outcomes),
            }
        )
        return
    _heading("1. Place workloads, and book their room", "place FLEET WORKLOADS")
    print_result(fleet, placed, [], everything=True)
    display.say()
    _heading("2. Ask why one more does not fit", "explain FLEET --gpu 4 ...")
    print_explanation(too_big, explanation, everything=True)
    display.say()
    _heading("3. Compare strategies under overload", "replay placement FLEET WORKLOADS")
    print_outcomes(outcomes)


def _heading(title: str, command: str) -> None:
    display.say(title, "bold cyan")
    display.say(f"$ moorage {command}\n", "dim")
