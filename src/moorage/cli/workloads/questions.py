"""`moorage explain`, `rank` and `capacity`: questions about each workload by itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from msgspec import structs
from rich.text import Text

from moorage.cli import display, flags, local, options
from moorage.cli.workloads.answers import (
    explanation_json,
    print_explanation,
    print_subject,
    subject_json,
)
from moorage.fleet.fleet import Fleet
from moorage.fleet.workloads.questions import MOST_TRIED
from moorage.formats.fleet_file import FleetFile
from moorage.formats.workloads_file import open_workloads
from moorage.model.errors import InvalidInput, Unplaceable
from moorage.model.records import Explanation
from moorage.model.workload import Workload, concerns_itself


class Question(NamedTuple):
    fleet: Fleet
    workloads: list[Workload]  # one for each entry, whatever its count
    gangs: list[list[Workload]]
    as_json: bool
    everything: bool


Answer = Callable[[Question], None]

Subjects = Annotated[
    Path | None,
    typer.Argument(metavar="WORKLOADS", help="A file of workloads, in place of --cpu and so on."),
]


def _question(answer: Answer) -> Callable[..., None]:
    """A command that asks about the workloads in a file, or about one that its options describe."""

    def command(
        fleet_path: options.FleetPath,
        workloads_path: Subjects = None,
        *,
        described: flags.Fields,
        strategy: local.StrategyName = None,
        profile: options.ProfileName = None,
        as_json: options.AsJson = False,
        everything: options.AllRows = False,
    ) -> None:
        if (workloads_path is None) != bool(described):
            raise InvalidInput(
                "give either a workloads file, or options such as --cpu 2 --memory 8Gi"
            )
        fleet, source = local.fleet(fleet_path, strategy, profile)
        workloads, gangs = _subjects(workloads_path, described, source)
        answer(Question(fleet, workloads, gangs, as_json, everything))

    command.__name__, command.__doc__ = answer.__name__, answer.__doc__
    return flags.describes(flags.WORKLOAD)(command)


def _subjects(
    path: Path | None, described: flags.Fields, source: FleetFile
) -> tuple[list[Workload], list[list[Workload]]]:
    if path is not None:
        file = open_workloads(path, source)
        ganged = any("gang" in entry.extras for entry in file.entries)
        gangs = [job.workloads for job in file.jobs() if len(job.workloads) > 1] if ganged else []
        return [entry.value for entry in file.entries], gangs
    return [flags.workload("workload", described)], []


@_question
def explain(asked: Question) -> None:
    """Show where a workload would go, and why not elsewhere."""
    fleet, workloads, gangs, as_json, everything = asked
    answers = [(workload, fleet.explain(workload)) for workload in workloads]
    answers += filter(None, (_refused_gang(fleet, gang) for gang in gangs))
    if as_json:
        display.print_json({"explanations": [explanation_json(*answer) for answer in answers]})
    else:
        for index, (workload, explanation) in enumerate(answers):
            if index:
                display.say()
            print_explanation(workload, explanation, everything)
    local.advise_on_gpus(fleet)
    raise typer.Exit(int(any(explanation.refusal for _, explanation in answers)))


def _refused_gang(fleet: Fleet, gang: list[Workload]) -> tuple[Workload, Explanation] | None:
    """Each member may fit, and the gang not. Trying it is harmless: this fleet is never saved."""
    trial = [member.named(f"{member.name[:240]} (gang)") for member in gang]
    try:
        for placement in fleet.place_all(trial):
            fleet.release(placement.workload, tenant=placement.tenant)
    except Unplaceable as error:
        why = error.refusal
        member = next(workload for workload in trial if workload.name == why.workload)
        return member, Explanation(
            placement=None, refusal=why, checked=why.checked, reasons=why.reasons, verdicts={}
        )
    return None


@_question
def rank(asked: Question) -> None:
    """List every ready node by its score for a workload, best first."""
    fleet, workloads, _, as_json, everything = asked
    answers = [(workload, fleet.rank(workload)) for workload in workloads]
    if as_json:
        rankings = [
            subject_json(workload) | {"nodes": list(map(structs.asdict, ranked))}
            for workload, ranked in answers
        ]
        display.print_json({"rankings": rankings})
        return
    for index, (workload, ranked) in enumerate(answers):
        if index:
            display.say()
        print_subject(workload)
        shown, hidden = display.head(ranked, everything)
        rows: list[list[display.Cell]] = [
            [item.node, f"{item.score:.1f}", display.bar(item.score / 100, 20), _fits(item.fits)]
            for item in shown
        ]
        display.print_table(["node", ">score", "", "fits"], rows, hidden)


def _fits(fits: bool) -> Text:
    return Text("yes", "green") if fits else Text("no", "red")


@_question
def capacity(asked: Question) -> None:
    """Count how many more of a workload fit."""
    fleet, workloads, _, as_json, everything = asked
    answers = [
        (w, fleet.capacity(w, limit=MOST_TRIED if concerns_itself(w) else None)) for w in workloads
    ]
    if as_json:
        counts = [subject_json(workload) | {"capacity": count} for workload, count in answers]
        display.print_json({"capacities": counts})
        return
    shown, hidden = display.head(answers, everything)
    rows = (
        [display.name_text(w), display.request_text(w), "no limit" if n is None else f"{n:,}"]
        for w, n in shown
    )
    display.print_table(["workload", "request", ">more that fit"], rows, hidden)
