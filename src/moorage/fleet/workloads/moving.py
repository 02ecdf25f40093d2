"""Moves a workload: its replacement is booked on another node before it is freed on its own."""

from msgspec import structs

from moorage.fleet import transaction
from moorage.fleet.state import FleetState
from moorage.fleet.transaction import Transaction
from moorage.fleet.workloads import lifecycle, placing
from moorage.model.errors import Conflict
from moorage.model.fields import quote
from moorage.model.records import Placement, spec_in
from moorage.placement.node_account import NodeAccount


def move(
    state: FleetState, original: Placement, account: NodeAccount, gpus: tuple[int, ...]
) -> Placement:
    placing.check_size(state, 1)
    return book_replacement(state, original, destination(state, original, account, gpus))


def destination(
    state: FleetState, original: Placement, account: NodeAccount, gpus: tuple[int, ...]
) -> Placement:
    """Its placement on that node, and on those devices if any are given. This books nothing."""
    cannot = f"cannot move {quote(original.workload)} to {quote(account.name)}"
    if why := "it is there already" if original.node == account.name else obstacle(original):
        raise Conflict(f"{cannot}: {why}")
    if (source := state.engine.account_of(original)).status != "ready":
        raise Conflict(f"{cannot}: its own node is {source.status}; drain that")
    if failed := failed_filter(state, original, account):
        raise Conflict(f"{cannot}: that node fails the filter {failed}")
    new = transaction.placement_on(state, account, original.request)
    with_room = {index for index, free in enumerate(account.devices) if free >= new.gpu_share}
    if gpus and not len(gpus) == len(with_room.intersection(gpus)) == len(new.gpus):
        raise Conflict(f"{cannot}: the devices {list(gpus)} do not have the room that it needs")
    return structs.replace(new, gpus=tuple(sorted(gpus)) or new.gpus)


def book_replacement(state: FleetState, original: Placement, new: Placement) -> Placement:
    """Book `new` as `NAME~NUMBER`. The original is asked to stop once that runs."""
    request = placing.renamed(state, new.request)
    new = structs.replace(new, workload=request.name, request=request, replaces=original.workload)
    new = transaction.book(state, new, "replacing")
    lifecycle.change(state, original, "replacing", replaced_by=new.workload)
    return new


def obstacle(placement: Placement) -> str | None:
    """Why it cannot be moved anywhere."""
    spec = spec_in(placement)
    if not spec.life.movable or spec.node is not None:
        return "it is pinned" if spec.life.movable else "it is not movable"
    if placement.gang is not None:
        return "it is in a gang"
    if placement.state not in ("reserved", "running"):
        return f"it is {placement.state}"
    if placement.replaced_by or (placement.replaces and placement.state == "reserved"):
        return "it is being moved already"
    return None


def failed_filter(state: FleetState, original: Placement, account: NodeAccount) -> str | None:
    """The rules must hold while both are there, and also once the original has gone."""
    spec = spec_in(original)
    failed = state.engine.trace(spec).verdict(account.row)
    if failed or not spec.terms:
        return failed
    with Transaction(state) as what_if:
        what_if.remove(original)
        return state.engine.trace(spec).verdict(account.row)
