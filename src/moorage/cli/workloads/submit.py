"""`moorage workload place`: a workload, a gang, or those of a file."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import structs
from typer import Argument, Option

from moorage.cli import display, flags, options, remote, waiting
from moorage.cli.workloads import gangs, line
from moorage.cli.workloads.answers import Refused, print_refused, refused_members
from moorage.cli.workloads.placement_text import print_placements
from moorage.model import bulk, limits
from moorage.model.errors import InvalidInput, MoorageError, Refusal, Unplaceable
from moorage.model.gangs import Gang, GangState
from moorage.model.records import Placement, spec_in
from moorage.model.tenant import QUOTA_EXCEEDED
from moorage.model.workload import Workload, WorkloadSpec

if TYPE_CHECKING:
    from moorage.client import Client


@flags.describes(flags.WORKLOAD)
def place(
    name: Annotated[str | None, Argument(metavar="NAME")] = None,
    file: Annotated[
        Path | None, Option(metavar="WORKLOADS", help="Place the workloads of a file.")
    ] = None,
    *,
    described: flags.Fields,
    count: Annotated[
        int | None,
        Option(min=1, max=limits.GANG, metavar="N", help="A gang of N like this: all or none."),
    ] = None,
    within: Annotated[
        str | None, Option(metavar="LABEL", help="Keep the gang in one rack, zone or the like.")
    ] = None,
    near: Annotated[
        list[str] | None,
        Option(metavar="LABEL", help="Use the fewest of these. Repeat it, widest first."),
    ] = None,
    no_stop_together: Annotated[
        bool,
        Option("--no-stop-together", help="If a member fails or is lost, the others go on."),
    ] = False,
    queue: Annotated[bool, Option("--queue", help="If it does not fit, queue it.")] = False,
    wait: Annotated[bool, Option("--wait", help="Queue it, and block until it is placed.")] = False,
    timeout: remote.Timeout = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say if it fits, or whom it would preempt.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Place a workload, a gang, or the workloads of a file."""
    of_a_gang = {
        "--near": near,
        "--within": within is not None,
        "--no-stop-together": no_stop_together,
    }
    for flag, is_given in of_a_gang.items():
        if is_given and count is None:
            raise InvalidInput("goes with --count", (flag,))
    max_wait = waiting.seconds(wait, timeout)
    if name is not None and file is None:
        name, tenant = remote.split_name(name, described.get("tenant"))
        workload = flags.workload(name, described | {"tenant": tenant, "wait": queue or wait})
        request = (
            workload
            if count is None
            else gangs.of_copies(workload, count, within, near or (), not no_stop_together)
        )
        if dry_run:
            return _print_dry_run(request, as_json)
        if isinstance(request, Gang):
            return _place_gang(request, max_wait, as_json)
        return _place_each([[workload]], max_wait, as_json)
    if file is None or name or described or queue or count or dry_run:
        raise InvalidInput("give either a name with options such as --cpu 2, or --file alone")
    from moorage.formats.workloads_file import open_workloads

    jobs = [job.gang or job.workloads for job in open_workloads(file).jobs()]
    return _place_each([_willing_to_wait(job) if wait else job for job in jobs], max_wait, as_json)


def _place_each(jobs: Sequence[list[Workload] | Gang], max_wait: float, as_json: bool) -> None:
    placed: list[Placement] = []
    refused: list[Refused] = []
    with remote.client() as client:
        for job, result in zip(jobs, _submitted(client, jobs), strict=True):
            if isinstance(result, Unplaceable):
                refused += refused_members(
                    job.members if isinstance(job, Gang) else job, result.refusal
                )
            elif isinstance(result, MoorageError):
                raise result
            else:
                placed += result
        _warn_of_those_that_cannot_start(client, placed)
        if max_wait:
            end = time.monotonic() + max_wait
            placed = [
                client.wait(p.workload, tenant=p.tenant, timeout=max(end - time.monotonic(), 0))
                for p in placed
            ]
        if as_json:
            remote.print_json({"placements": placed, "unplaced": [why for _, why in refused]})
        else:
            print_placements(placed, everything=False)
            print_refused(refused, everything=False)
            if len(placed) == 1 and placed[0].state == "queued":
                line.print_place_in_line(client, placed[0].workload, placed[0].tenant)
    raise typer.Exit(int(bool(refused or (max_wait and any(p.node is None for p in placed)))))


def _submitted(
    client: "Client", jobs: Sequence[list[Workload] | Gang]
) -> Iterator[Sequence[Placement] | MoorageError]:
    """The result of each job. Lone workloads that follow each other go in bulk."""

    def place_whole(job: list[Workload] | Gang) -> Sequence[Placement]:
        if isinstance(job, Gang):
            return client.place_gang(job).placements
        return client.place_all(job) if len(job) > 1 else [client.place(job[0])]

    for is_lone, group in groupby(jobs, lambda job: isinstance(job, list) and len(job) == 1):
        run = list(group)
        if is_lone and len(run) > 1:
            results = client.place_each(job[0] for job in run if isinstance(job, list))
            yield from (own if isinstance(own, MoorageError) else [own] for own in results)
        else:
            for job in run:
                yield from bulk.each([job], place_whole)


def _place_gang(gang: Gang, max_wait: float, as_json: bool) -> None:
    with remote.client() as client:
        try:
            found = client.place_gang(gang)
        except Unplaceable as error:
            if as_json:
                remote.print_json({"placements": [], "unplaced": [error.refusal], "gang": None})
            else:
                print_refused([(gang.members[0].named(gang.name), error.refusal)], everything=False)
            raise typer.Exit(1) from None
        _warn_if_gang_cannot_start(client, found)
        found = gangs.wait(client, found, max_wait)
        if as_json:
            remote.print_json({"placements": found.placements, "unplaced": [], "gang": found})
        elif found.state in ("queued", "ended"):
            display.say(gangs.headline(found))
            line.print_place_in_line(client, found.name, found.tenant)
        else:
            print_placements(found.placements, everything=False)
    raise typer.Exit(int(bool(max_wait) and not gangs.has_started(found)))


def _print_dry_run(request: Workload | Gang, as_json: bool) -> None:
    name = display.full_name(request.tenant, request.name)
    with remote.client() as client:
        (nodes, refusal), victims = _nodes_or_refusal(client, request), client.victims(request)
    if as_json:
        remote.print_json({"victims": victims, "refusal": refusal})
    elif victims:
        display.say(f"queued now, {name} would preempt:")
        rows = (
            [display.name_text(victim.request), victim.node or "", display.devices_text(victim)]
            for victim in victims
        )
        display.print_table(["workload", "node", "gpus"], rows)
    elif refusal:
        display.say(f"{name} does not fit now, and would preempt nothing: {refusal.message}")
    else:
        where = ", ".join(nodes) if len(nodes) <= 8 else f"{len(nodes):,} nodes"
        display.say(f"{name} would preempt nothing: it fits on {where}")


def _nodes_or_refusal(
    client: "Client", request: Workload | Gang
) -> tuple[list[str], Refusal | None]:
    if isinstance(request, Workload):
        answer = client.explain(request)
        return [answer.placement.node or ""] if answer.placement else [], answer.refusal
    try:
        return list(dict.fromkeys(p.node or "" for p in client.peek_gang(request))), None
    except Unplaceable as error:
        return [], error.refusal


def _warn_if_gang_cannot_start(client: "Client", gang: GangState) -> None:
    """`queue` has a gang's own refusal only if it is the first with its request."""
    demand = client.queue(tenant=gang.tenant) if gang.state == "queued" else []
    for group in demand:
        is_own = (group.example.tenant, group.refusal.workload) == (gang.tenant, gang.name)
        if is_own and not group.refusal.retryable:
            who = display.full_name(gang.tenant, gang.name)
            return _warn_cannot_start(who, group.refusal, group.refusal.message)
    return _warn_of_those_that_cannot_start(client, gang.placements)


def _warn_cannot_start(who: str, refusal: Refusal, why: str) -> None:
    until = "the quota is raised" if refusal.code == QUOTA_EXCEEDED else "the nodes change"
    display.warn(f"{who} cannot start until {until}: {why}")


def _warn_of_those_that_cannot_start(client: "Client", placements: Iterable[Placement]) -> None:
    """Warn of queued workloads that no node or quota could hold. Either may change, so they stay."""
    by_spec: dict[WorkloadSpec, list[Workload]] = {}
    for placement in placements:
        if placement.state == "queued":
            by_spec.setdefault(spec_in(placement), []).append(placement.request)
    for first, *others in by_spec.values():
        refusal = client.explain(first).refusal
        if refusal is not None and not refusal.retryable:
            who = display.name_text(first) + (f" and {len(others):,} like it" if others else "")
            why = refusal.message
            if refusal.code == "insufficient_resources":  # it tells only of what is free now
                why = f"no eligible node has {display.request_text(first)}, even when empty"
            _warn_cannot_start(who, refusal, why)


def _willing_to_wait(job: list[Workload] | Gang) -> list[Workload] | Gang:
    """Workloads that are only placed together never wait."""
    if isinstance(job, Gang):
        return structs.replace(job, wait=True)
    if len(job) > 1:
        return job
    described = job[0].to_dict()
    described["wait"] = True
    return [Workload(**described)]
