"""`moorage events`."""

import json
from typing import Annotated

import msgspec
from typer import Option

from moorage.cli import display, remote
from moorage.cli.workloads.placement_text import state_and_fault
from moorage.fleet import kinds
from moorage.fleet.changes import Change, node_of
from moorage.formats import wire
from moorage.model import fields
from moorage.model.deployments import DeploymentRecord, deployment_of
from moorage.model.records import NodeState, Placement


def events(
    kind: Annotated[
        list[str] | None, Option(help=f"Of {', '.join(kinds.BY_NAME)}. Repeat it.")
    ] = None,
    name: Annotated[str | None, Option(help="Only this one, with its replicas or members.")] = None,
    node: Annotated[str | None, Option(help="Only this node, and the workloads on it.")] = None,
    cause: Annotated[list[str] | None, Option(help="Such as failed. Repeat it.")] = None,
    tenant: remote.TenantName = None,
    after: Annotated[int | None, Option(min=0, metavar="N", help="Start after this event.")] = None,
    follow: Annotated[bool, Option(help="Go on until it is interrupted.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Print a server's changes as they happen."""
    wanted = [
        fields.field("--kind", fields.choice, own, kinds.BY_NAME, "kind") for own in kind or ()
    ]
    from moorage.client.clients import stored_events

    with remote.client() as client:
        for event in stored_events(client, after, tenant, follow=follow):
            change = event.change()
            if (
                (not wanted or event.kind in wanted)
                and (not cause or change.cause in cause)
                and (name is None or name in _names(change))
                and node in (None, node_of(change))
            ):
                print(_json(change, event.at) if as_json else _line(change, event.at), flush=True)


def _name(change: Change) -> str:
    key = kinds.BY_TYPE[type(change.value)].key(change.value)
    return key if isinstance(key, str) else display.full_name(*key)


def _names(change: Change) -> set[str | None]:
    names: set[str | None] = {_name(change), _name(change).rpartition("/")[2]}
    if isinstance(value := change.value, Placement):
        names |= {value.workload.partition("~")[0], value.gang}
        if deployment := deployment_of(value):
            names.add(deployment[1])
    return names


def _line(change: Change, at: float) -> str:
    match value := change.value:
        case Placement():
            where = f" on {value.node}" if value.node else ""
            now = f": {state_and_fault(value)}{where}{f'; it {value.exit}' if value.exit else ''}"
        case NodeState():
            now = f": {value.status}{', held' * bool(value.holds)}"
        case DeploymentRecord():
            now = f": revision {value.revision}, {value.wanted} wanted"
        case _:
            now = ""
    kind = kinds.BY_TYPE[type(value)].name
    return f"{display.log_time(at)} {change.number} {kind} {_name(change)} {change.cause}{now}"


def _json(change: Change, at: float) -> str:
    return json.dumps(
        {
            "number": change.number,
            "at": at,
            "kind": kinds.BY_TYPE[type(change.value)].name,
            "cause": change.cause,
            "gone": change.gone,
            "value": msgspec.json.decode(wire.encode(change.value)),
        }
    )
