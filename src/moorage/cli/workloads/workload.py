"""`moorage workload`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Argument, Option

from moorage.cli import display, flags, options, remote, waiting
from moorage.cli.workloads import answers, ended, gangs, in_bulk, line, logs, submit
from moorage.cli.workloads.placement_text import (
    print_placements,
    request_fields,
    state_and_fault,
    state_text,
)
from moorage.model import life
from moorage.model.errors import Superseded
from moorage.model.fields import choice, field
from moorage.model.records import Placement, Until, is_asleep, is_pausing, is_resuming, spec_in

if TYPE_CHECKING:
    from moorage.client import Client

app = typer.Typer(help="A server's workloads.", no_args_is_help=True)

Name = Annotated[str, Argument(metavar="NAME", help="Or TENANT/NAME, as listings print it.")]
Names = Annotated[
    list[str], Argument(metavar="NAME...", help="Or TENANT/NAME, as listings print it.")
]
Id = Annotated[int | None, Option("--id", help="Only if it is still this placement.")]
UntilDone = Annotated[
    bool, Option("--wait", help="Block until its agent has done it. Exit 1 if that fails.")
]

POLL_SECONDS = 0.2

app.command()(submit.place)
app.command()(logs.logs)


@app.command("list")
def list_workloads(
    state: Annotated[
        str | None, Option(help="Only those in this state, which may be ended.")
    ] = None,
    node: Annotated[str | None, Option(help="Only those on this node.")] = None,
    labels: Annotated[
        str | None,
        Option("--label", metavar="SELECTOR", help="Only those with these, such as user=ann."),
    ] = None,
    with_ended: Annotated[bool, Option("--ended", help="Also those that ended lately.")] = False,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """List workloads, oldest first."""
    with remote.client() as client:
        given = options.given(tenant=tenant, node=node, state=state, labels=labels)
        found = client.placements(**given, ended=with_ended)
    if as_json:
        remote.print_json({"placements": found})
    elif found:
        print_placements(found, everything)
    else:
        display.say("no workloads")


@app.command()
def show(name: Name, tenant: remote.TenantName = None, as_json: options.AsJson = False) -> None:
    """Show a workload or gang. If it is queued, say why, and when it should start."""
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        if gang := gangs.find(client, name, tenant):
            return remote.print_json(gang) if as_json else gangs.show(client, gang)
        found = logs.named(client, name, tenant)
        if as_json:
            return remote.print_json(found)
        remote.print_fields(
            [
                ("workload", display.name_text(found.request)),
                ("id", found.id),
                ("state", state_text(found)),
                ("gang", found.gang),
                ("preempted by", found.preempted_by),
                ("stop by", remote.moment(found.stop_by)),
                ("fault", found.fault),
                ("exit", found.exit),
                ("since", remote.moment(found.since)),
                ("node", found.node),
                ("address", found.port and f"{found.address or found.node}:{found.port}"),
                ("rank", found.rank and f"{found.rank.index} of {found.rank.size}"),
                ("gpus", display.devices_text(found)),
                ("request", display.request_text(found.request)),
                *request_fields(found.request),
                ("expires", remote.moment(found.expires_at)),
                ("deadline", remote.moment(found.deadline)),
                ("ready by", remote.moment(found.ready_by)),
                ("a drain stops it", remote.moment(found.drain_at)),
                ("replaces", found.replaces),
                ("replaced by", found.replaced_by),
            ]
        )
        for last in found.exit.last_lines if found.exit else ():
            print(f"  | {last}")
        if found.state == "queued":
            display.say()
            _print_why_queued(client, found)
    return None


def _print_why_queued(client: "Client", found: Placement) -> None:
    """`explain` is about one more workload like it, so it says little of a gang or a preemptor."""
    for entry in client.waiting(found.workload, tenant=found.tenant):
        display.say(line.place_in_line(entry))
        answer = client.explain(found.request)
        if answer.refusal is None or answer.refusal.message != entry.message:
            display.say(entry.message)
        if not entry.is_gang and entry.reason != "victims":
            display.say()
            answers.print_explanation(found.request, answer, everything=False)


@app.command()
@flags.describes(flags.WORKLOAD)
def explain(
    described: flags.Fields,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Show where a workload would go, and why not elsewhere."""
    workload = flags.workload("workload", described)
    with remote.client() as client:
        explanation = client.explain(workload)
    if as_json:
        display.print_json({"explanations": [answers.explanation_json(workload, explanation)]})
    else:
        answers.print_explanation(workload, explanation, everything)
    raise typer.Exit(int(explanation.refusal is not None))


app.command()(line.queue)


def _report(found: Placement, as_json: bool) -> None:
    if as_json:
        remote.print_json(found)
    else:
        display.say(f"{display.name_text(found.request)} is {state_and_fault(found)}")


def _act_on_each(
    verb: str, name: str, tenant: str | None, id: int | None, as_json: bool, **given: str
) -> None:
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        act = getattr(client, verb)
        if id is not None or (gang := gangs.find(client, name, tenant)) is None:
            return _report(act(name, tenant=tenant, id=id, **given), as_json)
        for member in gang.placements:
            act(member.workload, tenant=tenant, id=member.id, **given)
        return gangs.report(gangs.refreshed(client, gang), as_json)


@app.command()
def confirm(
    names: Names, tenant: remote.TenantName = None, id: Id = None, as_json: options.AsJson = False
) -> None:
    """Say that a reserved workload or gang is running, or that several workloads are."""
    if len(names) > 1:
        return in_bulk.run("confirm_each", names, tenant, id, as_json)
    return _act_on_each("confirm", names[0], tenant, id, as_json)


@app.command()
def stop(
    name: Name, tenant: remote.TenantName = None, id: Id = None, as_json: options.AsJson = False
) -> None:
    """Ask for a workload or gang to be stopped."""
    _act_on_each("stop", name, tenant, id, as_json)


@app.command()
def renew(
    name: Name,
    ttl: Annotated[
        str | None, Option(metavar="TIME", help="This once, in place of its own.")
    ] = None,
    tenant: remote.TenantName = None,
    id: Id = None,
    as_json: options.AsJson = False,
) -> None:
    """Restart the ttl of a workload or gang."""
    _act_on_each("renew", name, tenant, id, as_json, **options.given(ttl=ttl))


@app.command()
def release(
    names: Names,
    tenant: remote.TenantName = None,
    id: Id = None,
    cause: Annotated[
        str | None, Option(help="failed; or preempted, which queues a victim again.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Say that a workload or gang is gone, or that several workloads are."""
    name, *others = names
    if others:
        return in_bulk.run("release_each", names, tenant, id, as_json, **options.given(cause=cause))
    bare_name, tenant = remote.split_name(name, tenant)
    given = options.given(tenant=tenant, cause=cause)
    with remote.client() as client:
        if id is None and gangs.find(client, bare_name, tenant):
            if gang := client.release_gang(bare_name, **given):
                return gangs.report(gang, as_json)
        elif found := client.release(bare_name, id=id, **given):
            return _report(found, as_json)
    return remote.print_json(None) if as_json else display.say(f"{name} was gone already")


@app.command("wait")
def wait_until_placed(
    name: Name,
    until: Annotated[str, Option(metavar="STATE", help="placed, running or ended.")] = "placed",
    timeout: remote.Timeout = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
) -> None:
    """Block until a workload or gang has its nodes, runs, or has ended. Exit 0 only if it did."""
    max_wait = waiting.seconds(True, timeout)
    goal = field("--until", choice, until, get_args(Until), "state")
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        if gang := gangs.find(client, name, tenant):
            gang = gangs.wait(client, gang, max_wait, goal)
            gangs.report(gang, as_json)
            raise typer.Exit(
                int(not (gangs.has_started(gang) if goal == "placed" else gang.state == goal))
            )
        found = client.wait(name, tenant=tenant, timeout=max_wait, until=goal)
    _report(found, as_json)
    raise typer.Exit(int(found.node is None if goal == "placed" else found.state != goal))


@app.command()
def extend(
    name: Name,
    by: Annotated[str, Argument(metavar="TIME", help="Such as 2h.")],
    tenant: remote.TenantName = None,
    id: Id = None,
    as_json: options.AsJson = False,
) -> None:
    """Give a running workload or gang more time. Only an administrator may."""
    seconds = field("TIME", life.duration, by)
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        found = client.extend(name, seconds, tenant=tenant, id=id)
        _warn_if_it_outlasts_a_planned_drain(client, found)
    if as_json:
        return remote.print_json(found)
    return display.say(f"{_own_or_gangs_name(found)} may run until {remote.moment(found.deadline)}")


def _warn_if_it_outlasts_a_planned_drain(client: "Client", extended: Placement) -> None:
    members: Sequence[Placement] = [extended]
    if extended.gang is not None:
        members = client.gang(extended.gang, tenant=extended.tenant).placements
    end = (extended.deadline or 0) + max(spec_in(member).life.grace or 0 for member in members)
    for node in dict.fromkeys(member.node for member in members if member.node):
        begins = min((hold.at or 0 for hold in client.node(node).planned_holds), default=end)
        if begins < end:
            display.warn(
                f"{_own_or_gangs_name(extended)} may still run when {node} drains, "
                f"from {remote.moment(begins)}"
            )


@app.command(context_settings={"ignore_unknown_options": True})  # so that -5 is a number
def set_priority(
    name: Name,
    priority: Annotated[int, Argument(metavar="N", help="Higher goes first.")],
    tenant: remote.TenantName = None,
    id: Id = None,
    as_json: options.AsJson = False,
) -> None:
    """Change the priority of a queued workload or gang."""
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        found = client.set_priority(name, priority, tenant=tenant, id=id)
        if as_json:
            return remote.print_json(found)
        display.say(
            f"{_own_or_gangs_name(found)} has the priority {priority}, and is {found.state}"
        )
        return line.print_place_in_line(client, found.workload, found.tenant)


def _own_or_gangs_name(placement: Placement) -> str:
    return display.full_name(placement.tenant, placement.gang or placement.workload)


@app.command()
def pause(
    name: Name,
    wait: UntilDone = False,
    timeout: remote.Timeout = None,
    tenant: remote.TenantName = None,
    id: Id = None,
    as_json: options.AsJson = False,
) -> None:
    """Pause a workload, and charge it less."""
    max_wait = waiting.seconds(wait, timeout)
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        found = _wait_for_agent(client, client.pause(name, tenant=tenant, id=id), max_wait)
    _report(found, as_json)
    raise typer.Exit(int(wait and not is_asleep(found)))


@app.command()
def resume(
    name: Name,
    elsewhere: Annotated[
        bool, Option("--elsewhere", help="On another node, if its own is full.")
    ] = False,
    wait: UntilDone = False,
    timeout: remote.Timeout = None,
    tenant: remote.TenantName = None,
    id: Id = None,
    as_json: options.AsJson = False,
) -> None:
    """Charge a paused workload in full again."""
    max_wait = waiting.seconds(wait, timeout)
    name, tenant = remote.split_name(name, tenant)
    with ended.client_for(name, tenant) as client:
        asked = client.resume(name, tenant=tenant, id=id, elsewhere=elsewhere)
        found = _wait_for_agent(client, asked, max_wait)
    _report(found, as_json)
    raise typer.Exit(int(wait and found.state != "running"))


def _wait_for_agent(client: "Client", asked: Placement, max_wait: float) -> Placement:
    """The placement once its agent has done what was `asked` or has failed to, or time is up."""
    found, end = asked, time.monotonic() + max_wait
    while _awaits_agent(found) and (left := end - time.monotonic()) > 0:
        time.sleep(min(POLL_SECONDS, left))
        found = client.placement(asked.workload, tenant=asked.tenant)
        if found.id != asked.id:
            raise Superseded(f"placement {asked.id} has ended, and its name is in use again")
    return found


def _awaits_agent(placement: Placement) -> bool:
    if not (is_pausing(placement) or is_resuming(placement)):
        return placement.state == "reserved"  # resumed elsewhere, and yet to be started there
    return placement.fault is None
