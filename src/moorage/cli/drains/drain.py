"""`moorage node drain`, and the commands around it."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from moorage.cli import display, options, remote, waiting
from moorage.cli.nodes import node_names
from moorage.cli.nodes.node_names import Names
from moorage.cli.nodes.node_table import held_gpus_text
from moorage.model import drains, life
from moorage.model.drains import DrainStatus, Hold
from moorage.model.errors import InvalidInput
from moorage.model.fields import optional, quote

if TYPE_CHECKING:
    from moorage.client import Client

POLL_SECONDS = 0.5


class Eviction(StrEnum):
    now = "now"
    deadline = "deadline"
    never = "never"


Owner = Annotated[str, Option(help="Whose hold it is.")]
Reason = Annotated[str, Option(help="Shown to whoever finds the node held.")]
Deadline = Annotated[
    str | None, Option(metavar="TIME", help="After this long, ask a node's workloads to stop.")
]
Evict = Annotated[Eviction | None, Option(help="When Kubernetes pods are evicted.")]
Gpus = Annotated[
    list[str] | None,
    Option(
        "--gpu", metavar="INDEX", help="Only this GPU, and not the node. Repeat it, or give 3,5."
    ),
]


def drain(
    names: Names,
    gpus: Gpus = None,
    reason: Reason = "",
    owner: Owner = "admin",
    deadline: Deadline = None,
    evict: Evict = None,
    at: Annotated[
        str | None,
        Option(
            metavar="TIME", help="Begin after this long, or at a date such as 2030-01-31T06:00."
        ),
    ] = None,
    wait: waiting.UntilDrained = False,
    timeout: remote.Timeout = None,
    as_json: options.AsJson = False,
) -> None:
    """Hold nodes, or single GPUs. With --wait, exit 0 only once all are drained."""
    seconds = optional("--deadline", life.duration, deadline)
    max_wait = waiting.seconds(wait, timeout)
    # A duration, so that it is the server's clock that counts.
    hold = options.given(
        deadline=seconds and f"{seconds:f}s",
        evict=evict and evict.value,
        at=optional("--at", _beginning, at),
        gpus=_indexes(gpus),
    )
    with remote.client() as client:
        statuses = []
        for name in node_names.existing(client, names):
            planned = client.drain_status(name).planned if at else ()
            statuses.append(client.drain(name, owner=owner, reason=reason, **hold))
            _warn_of_replaced_plans(planned, statuses[-1])
        statuses = _watch(client, statuses, max_wait, as_json, ["draining"])
    if as_json:
        node_names.print_json(names, statuses)
    raise typer.Exit(int(wait and any(status.state != "drained" for status in statuses)))


def _warn_of_replaced_plans(before: Sequence[Hold], after: DrainStatus) -> None:
    kept = {(hold.owner, hold.at) for hold in _all_holds(after)}
    for hold in before:
        if (hold.owner, hold.at) not in kept:
            reason = f" ({hold.reason})" if hold.reason else ""
            display.warn(
                f"this replaces the drain of {after.node} that {hold.owner} planned for "
                f"{remote.moment(hold.at)}{reason}; to have both, give each its own --owner"
            )


def _indexes(given: Sequence[str] | None) -> tuple[int, ...] | None:
    return optional("--gpu", drains.gpu_indexes, ",".join(given).split(",") if given else None)


def _subject(status: DrainStatus) -> str:
    gpus = ",".join(map(str, status.gpus))
    return f"GPU {gpus} of {status.node}" if gpus else status.node


def _beginning(given: str) -> float | str:
    """A duration, or a date. One with no offset is in local time."""
    if "-" not in given[1:]:
        return f"{life.duration(given):f}s"
    try:
        at = datetime.fromisoformat(given).timestamp()
    except (ValueError, OverflowError):
        raise InvalidInput(
            f"expected a date such as 2030-01-31T06:00, not {quote(given)}"
        ) from None
    if at < time.time():
        raise InvalidInput(f"{given} is in the past; to drain now, leave it out")
    return at


def drained(
    names: Names,
    gpus: Gpus = None,
    wait: waiting.UntilDrained = False,
    timeout: remote.Timeout = None,
    as_json: options.AsJson = False,
) -> None:
    """Exit 0 only if all of these nodes may be switched off."""
    max_wait, indexes = waiting.seconds(wait, timeout), _indexes(gpus)
    with remote.client() as client:
        statuses = [
            client.drain_status(name, gpus=indexes) for name in node_names.expand(client, names)
        ]
        statuses = _watch(client, statuses, max_wait, as_json, ["draining", "active"])
    if as_json:
        node_names.print_json(names, statuses)
    raise typer.Exit(int(any(status.state != "drained" for status in statuses)))


def undrain(
    names: Names,
    gpus: Gpus = None,
    owner: Annotated[
        str | None, Option(help="Whose hold it is. By default, the one that `drain` gives you.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Lift every owner's hold.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Lift holds. Exit 1 if a node has only others' holds."""
    statuses, refused, indexes = [], False, _indexes(gpus)
    with remote.client() as client:
        for name in node_names.existing(client, names):
            before = _all_holds(client.drain_status(name, gpus=indexes))
            statuses.append(status := client.undrain(name, owner=owner, force=force, gpus=indexes))
            refused |= bool(before) and _all_holds(status) == before
            if not as_json:
                display.say(_after_undrain(status, before))
                if indexes is None and (held := held_gpus_text(client.node(name))):
                    display.say(f"{held} is still held; to lift that, give --gpu", "yellow")
    if as_json:
        node_names.print_json(names, statuses)
    raise typer.Exit(int(refused))


def _all_holds(status: DrainStatus) -> tuple[Hold, ...]:
    return *status.holds, *status.planned


def _after_undrain(status: DrainStatus, before: Sequence[Hold]) -> str:
    if not (left := _all_holds(status)):
        return f"{_subject(status)} has no hold"
    others = "; ".join(
        (f"{hold.owner}: {hold.reason}" if hold.reason else hold.owner)
        + (f", from {remote.moment(hold.at)}" if hold in status.planned else "")
        for hold in left
    )
    lifted = (f"the hold of {hold.owner} is lifted; " for hold in before if hold not in left)
    return f"{''.join(lifted)}{_subject(status)} is still held by {others}"


def _watch(
    client: "Client",
    statuses: list[DrainStatus],
    timeout: float,
    as_json: bool,
    unfinished: Sequence[str],
) -> list[DrainStatus]:
    """Poll while any node is in one of the `unfinished` states, or its drain has yet to begin."""

    def is_done(status: DrainStatus) -> bool:
        return status.state not in unfinished and not (status.state == "active" and status.planned)

    return waiting.watch_drain(
        lambda: [client.drain_status(status.node, gpus=status.gpus or None) for status in statuses],
        first=statuses,
        is_done=lambda latest: all(map(is_done, latest)),
        render=_render,
        interval=lambda _: POLL_SECONDS,
        timeout=timeout,
        as_json=as_json,
    )


def _render(statuses: Sequence[DrainStatus]) -> Group:
    unfinished_first = sorted(statuses, key=lambda status: status.state == "drained")
    shown, hidden = display.head(unfinished_first, everything=False)
    parts: list[Text | Table] = [_headline(status) for status in shown]
    if len(statuses) > 1:
        done = sum(status.state == "drained" for status in statuses)
        more = f"... and {hidden:,} more; " if hidden else ""
        parts.append(Text(f"{more}{done:,} of {len(statuses):,} are drained", "bold"))
    rows = [
        [s.node, b.source, display.full_name(b.tenant, b.name), b.reason, remote.moment(b.deadline)]
        for s in statuses
        for b in (s.blockers if s.state == "draining" else s.outlasting)
    ]
    shown, hidden = display.head(rows, everything=False)
    first = 0 if len(statuses) > 1 else 1  # one node needs no column of nodes
    if shown:
        headings = ["node", "source", "blocker", "why", "ends"]
        parts.append(display.table(headings[first:], (row[first:] for row in shown)))
    return Group(*parts, *([Text(f"... and {hidden:,} more", "dim")] if hidden else []))


def _headline(status: DrainStatus) -> Text:
    subject = _subject(status)
    if status.state == "drained":
        return Text(
            f"{subject} is drained{'' if status.gpus else ', and may be switched off'}", "green"
        )
    if status.state == "active" and status.planned:
        begins = remote.moment(min(hold.at or 0 for hold in status.planned))
        left = f"{len(status.outlasting):,} would" if status.outlasting else "nothing would"
        return Text(f"{status.node} drains from {begins}; {left} still be there", "yellow")
    if status.state == "active":
        return Text(
            f"{subject} {'is held only in part' if status.holds else 'has no hold'}", "yellow"
        )
    headline = f"{subject} is draining; expected end: {remote.moment(status.expected_end)}"
    return Text("\n  ".join([headline, *_what_happens(status)]), "yellow")


def _what_happens(status: DrainStatus) -> Iterator[str]:
    """What the holds do to each kind of work, and when."""
    deadline = min((h.deadline for h in status.holds if h.deadline is not None), default=None)
    if deadline is not None:
        whose = "Moorage's own workloads" if status.linked_to else "workloads"
        yield f"{whose} are asked to stop at {remote.moment(deadline)}"
    if "slurm" in status.linked_to:
        at_deadline = "" if deadline is None else ", not even at the deadline"
        yield f"Slurm jobs are never cancelled{at_deadline}"
    if "kubernetes" in status.linked_to:
        safe, others = (_eviction_text(status.holds, replaceable) for replaceable in (True, False))
        if safe == others:
            yield f"pods are {safe}"
        else:
            yield f"pods that a controller brings back, and that are safe to evict, are {safe}"
            yield f"other pods are {others}"


def _eviction_text(holds: Sequence[Hold], is_replaceable: bool) -> str:
    at = drains.eviction_time(holds, is_replaceable=is_replaceable)
    if at is None:
        return "never evicted"
    return f"evicted at {remote.moment(at)}" if at else "evicted now"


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
