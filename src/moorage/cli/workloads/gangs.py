"""What the `workload` commands do with a gang."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import structs

from moorage.cli import display, remote
from moorage.cli.workloads import line
from moorage.cli.workloads.placement_text import print_placements, request_fields
from moorage.model.errors import InvalidInput, NotFound
from moorage.model.gangs import Gang, GangState
from moorage.model.records import Until, is_waiting_until, spec_in
from moorage.model.workload import Workload

if TYPE_CHECKING:
    from moorage.client import Client


def of_copies(
    workload: Workload, count: int, within: str | None, near: Sequence[str], stop_together: bool
) -> Gang:
    """Its members are NAME-1, NAME-2 and so on, as with a file's `count`."""
    members = [workload.named(f"{workload.name}-{number}") for number in range(1, count + 1)]
    try:
        return Gang(workload.name, members, within=within, near=near, stop_together=stop_together)
    except InvalidInput as error:
        raise InvalidInput(error.cause, (f"--{error.path[0]}",)) from None


def find(client: "Client", name: str, tenant: str | None) -> GangState | None:
    """A workload of that name comes before a gang, unless it has ended."""
    gang = None
    with suppress(NotFound):
        gang = client.gang(name, tenant=tenant)
        if client.placement(name, tenant=tenant).state != "ended":
            return None
    return gang


def refreshed(client: "Client", gang: GangState) -> GangState:
    try:
        return client.gang(gang.name, tenant=gang.tenant)
    except NotFound:
        return structs.replace(gang, state="ended", placements=(), expected_start=None)


def wait(client: "Client", gang: GangState, seconds: float, until: Until = "placed") -> GangState:
    end = time.monotonic() + seconds
    while behind := [member for member in gang.placements if is_waiting_until(member, until)]:
        if (left := end - time.monotonic()) <= 0:
            break
        client.wait(behind[0].workload, tenant=gang.tenant, timeout=left, until=until)
        gang = refreshed(client, gang)
    return gang


def has_started(gang: GangState) -> bool:
    return any(member.node is not None for member in gang.placements)


def _state_text(gang: GangState) -> str:
    if gang.state != "stopping" and {member.state for member in gang.placements} == {"stopping"}:
        return "stopping"  # each was asked to by its own name
    has_cause = gang.cause and gang.state in ("stopping", "ended")
    return f"{gang.state} ({gang.cause})" if has_cause else gang.state


def headline(gang: GangState) -> str:
    return f"{display.full_name(gang.tenant, gang.name)} is {_state_text(gang)}"


def report(gang: GangState, as_json: bool) -> None:
    if as_json:
        remote.print_json(gang)
    else:
        display.say(headline(gang))


def show(client: "Client", gang: GangState) -> None:
    members = gang.placements
    rows: list[tuple[str, object]] = [
        ("gang", display.full_name(gang.tenant, gang.name)),
        ("state", _state_text(gang)),
        ("members", len(members)),
        ("within", gang.within),
        ("near", ", ".join(gang.near)),
    ]
    are_alike = len({spec_in(member) for member in members}) == 1
    if are_alike:
        example = members[0].request
        rows += [("each needs", display.request_text(example)), *request_fields(example)]
    for first in members[:1]:
        rows += [
            ("since", remote.moment(first.since)),
            ("deadline", remote.moment(first.deadline)),
            ("preempted by", first.preempted_by),
            ("stop by", remote.moment(first.stop_by)),
        ]
    remote.print_fields(rows)
    if gang.state != "queued" or not are_alike:
        display.say()
        print_placements(members, everything=False)
    if gang.state == "queued":
        display.say()
        line.print_place_in_line(client, gang.name, gang.tenant)
