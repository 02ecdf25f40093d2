"""`moorage node drain`, and the commands around it."""

import math
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from moorage.cli import display, options, remote
from moorage.model import life
from moorage.model.drains import DrainStatus
from moorage.model.errors import InvalidInput, Unavailable
from moorage.model.fields import optional

if TYPE_CHECKING:
    from moorage.client import Client

POLL_SECONDS = 0.5

Name = Annotated[str, Argument(metavar="NAME")]
Owner = Annotated[str, Option(help="Whose hold it is.")]
Reason = Annotated[str, Option(help="Shown to whoever finds the node held.")]
Wait = Annotated[bool, Option("--wait", help="Show the blockers until it is drained.")]


def drain(
    name: Name,
    reason: Reason = "",
    owner: Owner = "admin",
    deadline: Annotated[
        str | None, Option(metavar="TIME", help="After this long, ask all to stop.")
    ] = None,
    wait: Wait = False,
    timeout: remote.Timeout = None,
    as_json: options.AsJson = False,
) -> None:
    """Hold a node. With --wait, exit 0 only once it is drained."""
    after, patience = optional("--deadline", life.duration, deadline), patience_of(wait, timeout)
    with remote.client() as client:
        status = client.drain(
            name, owner=owner, reason=reason, deadline=after and time.time() + after
        )
        status = _watch(client, status, patience, as_json)
    raise typer.Exit(int(wait and status.state != "drained"))


def drained(
    name: Name, wait: Wait = False, timeout: remote.Timeout = None, as_json: options.AsJson = False
) -> None:
    """Exit 0 only if a node may be switched off."""
    patience = patience_of(wait, timeout)
    with remote.client() as client:
        status = _watch(client, client.drain_status(name), patience, as_json, until_held=True)
    raise typer.Exit(int(status.state != "drained"))


def undrain(
    name: Name,
    owner: Owner = "admin",
    force: Annotated[bool, Option("--force", help="Lift every owner's hold.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Lift a hold. Exit 1 if the node has only others' holds."""
    with remote.client() as client:
        before = client.drain_status(name).holds
        status = client.undrain(name, owner=owner, force=force)
    if as_json:
        remote.print_json(status)
    else:
        others = "; ".join(f"{h.owner}: {h.reason}" if h.reason else h.owner for h in status.holds)
        display.say(
            f"{status.node} is still held by {others}" if others else f"{status.node} has no hold"
        )
    raise typer.Exit(int(bool(before) and status.holds == before))


def patience_of(wait: bool, timeout: str | None) -> float:
    if timeout is not None and not wait:
        raise InvalidInput("goes with --wait", ("--timeout",))
    return (optional("--timeout", life.duration, timeout) or math.inf) if wait else 0


def _watch(
    client: "Client",
    status: DrainStatus,
    patience: float,
    as_json: bool,
    *,
    until_held: bool = False,
) -> DrainStatus:
    """A terminal shows the blockers in place. A log gets them again each time that they change."""
    console, end = display.console(stderr=as_json), time.monotonic() + patience
    waiting = ("draining", "active") if until_held else ("draining",)
    shown = None
    with (
        Live(console=console, auto_refresh=False, transient=True)
        if console.is_terminal
        else nullcontext() as live
    ):
        while status.state in waiting and time.monotonic() < end:
            if live is not None:
                live.update(_picture(status), refresh=True)
            elif status != shown:
                console.print(_picture(shown := status))
            time.sleep(POLL_SECONDS)
            try:
                status = client.drain_status(status.node)
            except Unavailable as error:  # no news is not "drained"
                if time.monotonic() >= end:
                    raise
                console.print(f"still waiting: {error}")
    if as_json:
        remote.print_json(status)
    elif status != shown:
        console.print(_picture(status))
    return status


def _picture(status: DrainStatus) -> Group:
    if status.state == "drained":
        return Group(Text(f"{status.node} is drained, and may be switched off", "green"))
    if status.state == "active":
        return Group(Text(f"{status.node} has no hold", "yellow"))
    shown, hidden = display.head(status.blockers, everything=False)
    rows = (
        [
            b.source,
            display.full_name(b.tenant, b.name),
            b.reason,
            remote.moment(b.deadline),
        ]
        for b in shown
    )
    headline = f"{status.node} is draining; expected end: {remote.moment(status.expected_end)}"
    for hold in status.holds:
        if hold.deadline is not None:
            headline += f"\nworkloads are asked to stop at {remote.moment(hold.deadline)}"
    more = [Text(f"... and {hidden:,} more", "dim")] if hidden else []
    return Group(
        Text(headline, "yellow"), display.table(["source", "blocker", "why", "ends"], rows), *more
    )


def pick(
    count: Annotated[int, Argument(min=0, help="How many.")] = 1,
    selector: options.Selector = None,
    as_json: options.AsJson = False,
) -> None:
    """Name the nodes that are cheapest to give up."""
    with remote.client() as client:
        names = client.pick(count, selector=selector)
    if as_json:
        display.print_json({"nodes": names})
    elif names:
        print("\n".join(names))


def roll(
    names: Annotated[list[str] | None, Argument(metavar="NAME...", help="In this order.")] = None,
    selector: options.Selector = None,
    owner: Owner = "roll",
    reason: Reason = "",
    max_unavailable: Annotated[
        int, Option(help="The most that are out at once, for any reason.")
    ] = 1,
    cancel: Annotated[bool, Option("--cancel", help="Hold no more nodes.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Start a rolling drain, or with no nodes show those under way."""
    if sum(map(bool, (names, selector is not None, cancel))) > 1:
        raise InvalidInput("give only one of names, --selector and --cancel")
    with remote.client() as client:
        if selector is not None:
            names = [node.name for node in client.nodes(selector=selector)]
            if not names:
                raise InvalidInput("matches no node", ("--selector",))
        if cancel:
            found = [client.cancel_rollout(owner)]
        elif names:
            found = [
                client.roll(names, owner=owner, reason=reason, max_unavailable=max_unavailable)
            ]
        else:
            found = client.rollouts()
    if as_json:
        return remote.print_json({"rollouts": found})
    rows = ([r.owner, ", ".join(r.held), f"{len(r.pending):,}", f"{len(r.nodes):,}"] for r in found)
    display.print_table(["owner", "held now", ">pending", ">nodes"], rows)
    if awaited := [[r.owner, b.name, b.source, b.reason] for r in found for b in r.waits_for]:
        display.say()
        display.print_table(["owner", "waits for", "source", "why"], *display.head(awaited, False))
    return None
