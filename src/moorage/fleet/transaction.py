"""Tries placements on the live fleet, and then keeps them or takes them back.

Every "what if?" goes through this: a gang, a replacement, a count of copies, a plan. It changes only the
accounts that it touches. Until `commit`, nothing is in the journal, no id is used up, and the strategy
learns nothing. Record nothing else while one has steps.
"""

import math

from msgspec import structs

from moorage.fleet import admission
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import usage_of
from moorage.model.life import PLAIN
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload, assemble, spec_of, with_port
from moorage.placement.arrays import Mask
from moorage.placement.node_account import NodeAccount


class Transaction:
    """As a context manager, it rolls back whatever was not committed."""

    __slots__ = ("_state", "_steps")

    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._steps: list[tuple[Placement, bool]] = []  # with True if added, and False if removed

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, *_: object) -> None:
        self.rollback()

    def try_place(self, workload: Workload, within: Mask | None = None) -> Placement | None:
        """Book `workload` on the best node, if one has room and its tenant's quota allows it."""
        placement = best_placement(self._state, workload, within)
        return placement and self.add(placement)

    def add(self, placement: Placement) -> Placement:
        """Book a placement, with no check."""
        placement = _charged(self._state, placement, len(self._steps))
        self._steps.append((placement, True))
        return placement

    def remove(self, placement: Placement) -> None:
        """See the fleet without a placement. This cannot be committed: only its owner can end one."""
        self._state.refund(placement)
        self._steps.append((placement, False))

    def savepoint(self) -> int:
        return len(self._steps)

    def rollback(self, savepoint: int = 0) -> None:
        while len(self._steps) > savepoint:
            placement, was_added = self._steps.pop()
            (self._state.refund if was_added else self._state.charge)(placement)

    def commit(self, cause: str) -> None:
        assert all(was_added for _, was_added in self._steps)
        steps, self._steps = self._steps, []
        for placement, _ in steps:
            self._state.record_booked(placement, cause)


def book(state: FleetState, placement: Placement, cause: str) -> Placement:
    """A transaction of one step."""
    placement = _charged(state, placement, 0)
    state.record_booked(placement, cause)
    return placement


def _charged(state: FleetState, placement: Placement, steps_before: int) -> Placement:
    """A new one gets the number that its change record will have."""
    if not placement.booked_change:
        number, now = state.journal.last + steps_before + 1, state.timing.clock()
        id = placement.id or number
        placement = structs.replace(placement, id=id, booked_change=number, booked_at=now)
    state.charge(placement)
    return placement


def best_placement(
    state: FleetState, workload: Workload, within: Mask | None = None, *, check_quota: bool = True
) -> Placement | None:
    """The placement that `workload` would get now. It is not booked, and its id is 0."""
    account = state.engine.choose(workload, within)
    if account is None:
        return None
    placement = placement_on(state, account, workload)
    is_limited = placement.tenant is not None or state.guarantees.is_counting
    return None if check_quota and is_limited and not is_admitted(state, placement) else placement


def is_admitted(state: FleetState, placement: Placement) -> bool:
    spec = spec_in(placement)
    return not admission.limit_reached_later(state, spec, usage_of(spec, placement))


def placement_on(state: FleetState, account: NodeAccount, workload: Workload) -> Placement:
    """As `best_placement`, on a node that is known to have room."""
    spec, engine = spec_of(workload), state.engine
    if spec.claims:
        workload = assemble(workload.name, spec := engine.allocate(account, spec))
    gpus, share = engine.choose_devices(account, spec)
    lease_end = spec.life.ttl and state.timing.clock() + spec.life.ttl
    name, node = workload.name, account.name
    placement = Placement(
        0, name, spec.tenant, workload, node, gpus, share, "reserved", expires_at=lease_end
    )
    if spec.life is not PLAIN:
        placement = with_life(state, account, placement)
    # However late it is confirmed, it must end in time.
    if engine.reservations or engine.columns.drain_planned:
        ends = (filter.latest_end(engine.columns, account) for filter in engine.filters(spec).timed)
        if (end := min(ends, default=math.inf)) < math.inf:
            return structs.replace(placement, deadline=end - (spec.life.grace or 0))
    return placement


def with_life(
    state: FleetState, account: NodeAccount, new: Placement, port: int | None = None
) -> Placement:
    """With its port, which for `auto` may be given, and the time by which it must be ready."""
    life = spec_in(new).life
    if life.ready and new.state == "reserved":
        new = structs.replace(new, ready_by=state.timing.clock() + life.ready.within)
    if (
        port := life.port
        or (life.auto_port and (port or state.engine.ports.choose(account)))
        or None
    ):
        request = with_port(new.request, port) if life.auto_port else new.request
        new = structs.replace(new, request=request, port=port, address=account.machine.address)
    return new
