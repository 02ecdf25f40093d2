"""`moorage plan`: on a fleet file, or with none on the server's fleet."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from moorage.cli import display, flags, local, options, remote
from moorage.cli.plans import applying
from moorage.fleet.fleet import Fleet
from moorage.formats.fleet_file import FleetFile
from moorage.formats.text import disk
from moorage.formats.text.document import file_error
from moorage.formats.workloads_file import open_workloads
from moorage.model import life, selectors
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import field
from moorage.model.gangs import Gang
from moorage.model.workload import Workload
from moorage.planning import consolidating, losing, room
from moorage.planning.draft import IsLate
from moorage.planning.plans import Plan, Step

app = typer.Typer(help="Plan moves on a copy of a fleet.", no_args_is_help=True)

FleetPath = Annotated[Path | None, Argument(metavar="[FLEET]", help="Default: the server's.")]
TimeLimit = Annotated[str, Option(metavar="TIME", help="For the search.")]
Out = Annotated[Path | None, Option(metavar="FLEET", help="Save the fleet as the plan leaves it.")]
StepTimeout = Annotated[str, Option(metavar="TIME", help="For each move on a server.")]


@app.command()
@flags.describes(flags.WORKLOAD)
def consolidate(
    fleet_path: FleetPath = None,
    wanted: Annotated[
        Path | None, Option("--for", metavar="WORKLOADS", help="Make room for these instead.")
    ] = None,
    gang: Annotated[
        str | None,
        Option(metavar="NAME", help="Make room for this gang, which waits on the server."),
    ] = None,
    *,
    described: flags.Fields,
    max_moves: Annotated[
        int | None, Option(min=0, metavar="N", help="Default: 45% of the workloads, or 100.")
    ] = None,
    time_limit: TimeLimit = "30s",
    apply: Annotated[
        bool, Option("--apply", help="Take the steps: on the server, or to --out.")
    ] = False,
    out: Out = None,
    timeout: StepTimeout = "10m",
    profile: options.ProfileName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Move movable workloads to empty nodes, or with --gpu and so on to make room for a request."""
    if gang is not None and fleet_path is not None:
        raise InvalidInput("is for a server; give a file's gang with --for", ("--gang",))
    if gang is not None and described.keys() == {"tenant"}:
        gang, described = display.full_name(described["tenant"], gang), {}
    if described.keys() == {"tenant"}:
        raise InvalidInput("goes with options such as --gpu 8", ("--tenant",))
    if sum((wanted is not None, gang is not None, bool(described), max_moves is not None)) > 1:
        raise InvalidInput(
            "give only one of --for, --gang, --max-moves, and options such as --gpu 8"
        )
    requests: list[Workload | Gang] | None = None
    if described or gang is not None:
        requests = [
            _waiting_gang(gang) if gang is not None else flags.workload("the request", described)
        ]
    max_wait = applying.check(fleet_path, out, timeout) if apply or out else 0
    fleet, source = _fleet_and_file(fleet_path, profile)
    if wanted is not None:
        jobs = open_workloads(wanted, source).jobs()
        requests = [own for job in jobs for own in ([job.gang] if job.gang else job.workloads)]
    if requests is None:
        plan = consolidating.plan(fleet, _deadline(time_limit), max_moves)
    else:
        plan = room.plan(fleet, requests, _deadline(time_limit))
    plan = _without_file_ids(fleet_path, plan)
    _show(plan, as_json, everything)
    if plan.met and (apply or out):
        applying.apply(fleet, plan.steps, out, max_wait)
        if gang is not None and (why := _why_it_waits(gang)):
            raise Conflict(f"the room is free, but {gang} still waits: {why}")
    raise typer.Exit(int(not plan.met))


@app.command()
def lose(
    selector: Annotated[str, Argument(metavar="SELECTOR", help="Of the nodes, such as zone=a.")],
    fleet_path: FleetPath = None,
    time_limit: TimeLimit = "30s",
    profile: options.ProfileName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Exit 0 if everything would still fit without those nodes."""
    among = field("SELECTOR", selectors.selector, selector)
    fleet, gangs = _fleet(fleet_path, profile), None
    if fleet_path is None:
        with remote.client() as client:
            gangs = client.gangs()
    plan = losing.plan(fleet, among, _deadline(time_limit), gangs)
    _show(_without_file_ids(fleet_path, plan), as_json, everything)
    raise typer.Exit(int(not plan.met))


@app.command()
def apply(
    plan_path: Annotated[Path, Argument(metavar="PLAN", help="What consolidate --json printed.")],
    fleet_path: FleetPath = None,
    out: Out = None,
    timeout: StepTimeout = "10m",
    profile: options.ProfileName = None,
    as_json: options.AsJson = False,
) -> None:
    """Take a saved plan's steps. One that has gone stale is refused at its first invalid step."""
    max_wait, name = applying.check(fleet_path, out, timeout), disk.display_name(plan_path)
    try:
        plan = msgspec.json.decode(disk.read_text(plan_path), type=Plan)
    except (msgspec.DecodeError, RecursionError) as error:
        raise file_error(name, None, f"is not a plan: {error}") from None
    if plan.goal == "lose":
        raise file_error(name, None, "only supposes that nodes are gone; to empty them, drain them")
    if not plan.met:
        raise file_error(name, None, f"did not meet its goal: {plan.reason}")
    fleet = _fleet(fleet_path, profile)
    applying.apply(fleet, _without_file_ids(fleet_path, plan).steps, out, max_wait)
    if busy := [
        node.name for node in fleet.nodes() if node.workloads and node.name in plan.emptied
    ]:
        display.console(stderr=True).print(f"given other work since the plan: {', '.join(busy)}")
    if as_json:
        display.print_json({"moved": len(plan.steps)})


def _waiting_gang(full_name: str) -> Gang:
    name, tenant = remote.split_name(full_name, None)
    with remote.client() as client:
        found = client.gang(name, tenant=tenant)
        if found.state != "queued":
            raise Conflict(f"{full_name} does not wait: it is {found.state}")
        for entry in client.waiting(name=name, tenant=tenant):
            if entry.position > 1:
                note = f"{full_name} is number {entry.position} in line, so others may take the room first"
                display.console(stderr=True).print(note)
    return Gang(name, [member.request for member in found.placements], found.within, found.near)


def _why_it_waits(full_name: str) -> str | None:
    name, tenant = remote.split_name(full_name, None)
    with remote.client() as client:
        return next((entry.message for entry in client.waiting(name=name, tenant=tenant)), None)


def _without_file_ids(path: Path | None, plan: Plan) -> Plan:
    """A file's workloads have no lasting ids."""
    bare = tuple(msgspec.structs.replace(step, id=None) for step in plan.steps)
    return plan if path is None else msgspec.structs.replace(plan, steps=bare)


def _fleet(path: Path | None, profile: str | None) -> Fleet:
    return _fleet_and_file(path, profile)[0]


def _fleet_and_file(path: Path | None, profile: str | None) -> tuple[Fleet, FleetFile | None]:
    if path is not None:
        return local.fleet(path, None, profile)
    if profile is not None:
        raise InvalidInput("goes with a fleet file; a server has its own", ("--profile",))
    with remote.client() as client:
        return client.snapshot(), None


def _deadline(limit: str) -> IsLate:
    end = time.monotonic() + field("--time-limit", life.duration, limit)
    return lambda: time.monotonic() > end


def _show(plan: Plan, as_json: bool, everything: bool) -> None:
    if as_json:
        return remote.print_json(plan)
    if plan.steps:
        display.print_table(
            ["workload", "from", "to"], *display.head(_rows(plan.steps), everything)
        )
    if plan.outcomes and (plan.met or plan.goal == "lose"):
        rows = [[o.workload, o.node or o.message] for o in plan.outcomes]
        headings = ["workload", "has room on" if plan.met else "has no room"]
        display.print_table(headings, *display.head(rows, everything))
    if plan.goal == "consolidate" and plan.emptied:
        shown, hidden = display.head(plan.emptied, everything)
        display.say(f"empties {', '.join(shown)}" + f" and {hidden:,} more" * bool(hidden))
    if plan.met or plan.goal != "room":
        gap = plan.result - plan.lower_bound
        distance = (
            f"{gap:,} above the lower bound of {plan.lower_bound:,}"
            if gap
            else "the least possible"
        )
        was = "" if plan.before is None else f" of {plan.before:,}"
        moves = "" if plan.goal == "room" else f"; moves: {len(plan.steps):,}"
        display.say(f"{plan.measure}: {plan.result:,}{was}, {distance}{moves}")
    if plan.note:
        display.say(plan.note, "yellow")
    if plan.reason:
        display.say(plan.reason, "yellow" if plan.met else "red")
    elif plan.capped:
        display.say("it stopped at its limit of moves; --max-moves allows more", "yellow")
    elif plan.timed_out:
        display.say("the search ran out of time; this is the best that it had found", "yellow")
    return None


def _rows(steps: Sequence[Step]) -> list[list[str]]:
    return [[display.full_name(s.tenant, s.workload), s.source, s.to] for s in steps]
