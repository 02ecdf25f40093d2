"""The commands that put a workload on a node."""

from collections.abc import Sequence
from typing import get_args

from msgspec import structs

from moorage.fleet.state import FleetState
from moorage.model import fields, limits
from moorage.model.errors import Conflict, InvalidInput, Refusal, Unplaceable
from moorage.model.fields import field, quote
from moorage.model.quantities import DEVICE
from moorage.model.records import Placement, State
from moorage.model.workload import Shape, Workload, key_of, shape_of
from moorage.placement import refusals
from moorage.placement.book import Book
from moorage.placement.engine import Engine
from moorage.placement.funnel import Funnel

ON_A_NODE: tuple[State, ...] = tuple(state for state in get_args(State) if state != "ended")


def place(state: FleetState, workload: Workload) -> Placement:
    placement = repeat_of(state, workload)
    if placement is None:
        _check_size(state, 1)
        placement = decide(state.engine, workload, state.next_id())
        state.engine.book(placement)
        commit(state, placement, "placed")
    return placement


def decide(engine: Engine, workload: Workload, id: int) -> Placement:
    book = engine.choose(workload)
    if book is None:
        raise Unplaceable(refusals.refusal(workload.name, Funnel(engine, shape_of(workload))))
    return engine.seat(book, workload, id)


def commit(state: FleetState, placement: Placement, cause: str) -> None:
    """Make a booking known: by name, to the strategy, and in the journal."""
    state.placements[key_of(placement.request)] = placement
    state.engine.learn(placement)
    state.journal.add(cause, placement)


def repeat_of(state: FleetState, workload: Workload) -> Placement | None:
    """The placement that this very request already has."""
    first = state.placements.get(key_of(workload))
    if first is not None and first.request != workload:
        raise Conflict(
            f"{quote(workload.name)} is already placed, with another request; "
            "release it first, or use another name"
        )
    return first


def place_all(state: FleetState, gang: Sequence[Workload]) -> list[Placement]:
    if len(gang) > limits.GANG:
        raise InvalidInput(f"a gang of {len(gang):,} is over the limit of {limits.GANG:,}")
    seen = set()
    for index, workload in enumerate(gang):
        key = key_of(workload)
        if key in seen:
            raise InvalidInput(f"{quote(workload.name)} is in the gang twice", (index, "name"))
        seen.add(key)
    new = [workload for workload in gang if repeat_of(state, workload) is None]
    _check_size(state, len(new))
    try:
        booked = _book_together(state, new)
    except Unplaceable as refused:
        # Small members that go first can take the only room that a large one has.
        largest_first = sorted(new, key=_size, reverse=True)
        if largest_first == new:
            raise
        try:
            booked = _book_together(state, largest_first)
        except Unplaceable:
            raise refused from None
    for placement in booked:
        commit(state, placement, "placed")
    return [state.placements[key_of(workload)] for workload in gang]


def _book_together(state: FleetState, gang: Sequence[Workload]) -> list[Placement]:
    engine = state.engine
    booked: list[Placement] = []
    try:
        for workload in gang:
            book = engine.choose(workload)
            if book is None:
                raise Unplaceable(_gang_refusal(engine, gang, len(booked)))
            booked.append(engine.seat(book, workload, state.next_id() + len(booked)))
            engine.book(booked[-1])
    except BaseException:
        for placement in reversed(booked):
            engine.unbook(placement)
        raise
    return booked


def _gang_refusal(engine: Engine, gang: Sequence[Workload], fitted: int) -> Refusal:
    shape = shape_of(gang[fitted])
    copies = sum(shape_of(member) == shape for member in gang)
    refusal = refusals.refusal(gang[fitted].name, Funnel(engine, shape), copies)
    if not fitted:
        return refusal
    message = f"{refusal.message}, after room for {fitted} of its gang of {len(gang)}"
    return structs.replace(refusal, message=message)


def _size(workload: Workload) -> list[int]:
    return [workload.resources.get(resource, 0) for resource in ("gpu", "memory", "cpu")]


def adopt(
    state: FleetState, workload: Workload, node: str, given: object, gpus: object, share: object
) -> Placement:
    shape, book = shape_of(workload), state.book(node)
    condition = field("state", fields.choice, given, ON_A_NODE, "state")
    if key_of(workload) in state.placements:
        raise Conflict(f"{quote(workload.name)} is already placed; use another name")
    if shape.node not in (None, node):
        raise InvalidInput(f"pins it to {shape.node}, and it is on {node}", ("node",))
    _check_size(state, 1)
    state.engine.columns.check_room_for(shape.request)
    count, each = _gpu_request(book, shape, share)
    devices = field("gpus", _devices, book, gpus, count, each)
    placement = Placement(state.next_id(), workload, node, devices, each, condition)
    state.engine.columns.track(shape.request)
    state.engine.book(placement)
    commit(state, placement, "adopted")
    return placement


def _gpu_request(book: Book, shape: Shape, share: object) -> tuple[int, int]:
    """How many devices an adopted workload holds, and how much of each."""
    if not shape.gpu_memory:
        if share is not None:
            raise InvalidInput("goes only with gpu_memory; remove it", ("gpu_share",))
        gpu = shape.request.get("gpu", 0)
        return -(-gpu // DEVICE), min(gpu, DEVICE)
    if share is not None:
        return 1, field("gpu_share", fields.whole, share, 1, DEVICE)
    if shape.gpu_memory > book.machine.gpu_memory:
        raise InvalidInput(
            f"no device of {book.name} declares that much; ask by gpu", ("gpu_memory",)
        )
    return 1, book.gpu_share(shape.gpu_memory)


def _devices(book: Book, given: object, count: int, share: int) -> tuple[int, ...]:
    if given is None:
        # The fullest devices that have room, then the emptiest that have not, then made-up ones.
        free = book.devices
        ranked = sorted(range(len(free)), key=lambda i: (free[i] < share, abs(free[i] - share)))
        return tuple(sorted([*ranked, *range(len(free), count)][:count]))
    indexes = fields.items(given, lambda i: fields.whole(i, 0, limits.DEVICES - 1), limits.DEVICES)
    if not len(indexes) == len(set(indexes)) == count:
        raise InvalidInput(f"must name {count} different devices, to match its gpu")
    return tuple(sorted(indexes))


def _check_size(state: FleetState, more: int) -> None:
    if len(state.placements) + more > limits.WORKLOADS:
        raise InvalidInput(f"a fleet is limited to {limits.WORKLOADS:,} workloads")
