"""Where a movable workload of a held node or GPU would go."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from moorage.fleet.state import FleetState
from moorage.fleet.transaction import Transaction, best_placement, placement_on
from moorage.fleet.workloads import placing
from moorage.model.deployments import DEPLOYMENT, REPLICA
from moorage.model.records import Placement, spec_in
from moorage.placement.arrays import Mask


def is_wanted(placement: Placement) -> bool:
    is_staying = placement.replaced_by is None and placement.state not in ("stopping", "ended")
    return is_staying and placement.gang is None and spec_in(placement).life.movable


def is_waiting_to_retry(state: FleetState, placement: Placement) -> bool:
    """Whether it is a replica whose last replacement has failed, and the wait for that is not over."""
    labels = placement.request.labels
    record = state.deployments.get((placement.tenant, labels.get(DEPLOYMENT, "")))
    return record is not None and any(
        failure.replica == labels.get(REPLICA) and failure.retry_at > state.timing.clock()
        for failure in record.failures
    )


def find(state: FleetState, original: Placement) -> Placement | None:
    """A replacement that is not yet booked. The original counts in neither its rules nor its quota.

    If it can, it keeps off the nodes where an earlier one failed, and those that a roll has yet to drain.
    """
    failed = state.failed_on.get(original.id, set())
    rolled = {name for roll in state.rollouts.values() for name in (*roll.pending, *roll.held)}
    with Transaction(state) as what_if, _before_the_queue(state), ExitStack() as stack:
        beside = _beside(state, original)
        account = state.engine.account_of(original)
        barred = set() if beside or account.holds else {account.name}
        stack.enter_context(_without(state, what_if, original))
        for names in dict.fromkeys(map(frozenset, (failed | rolled, failed, ()))):
            within = _all_but(state, names | barred) if names or barred else None
            if found := best_placement(state, original.request, within, check_quota=False):
                return beside if found.node == original.node else found
    return None


def _beside(state: FleetState, original: Placement) -> Placement | None:
    """Its replacement on other GPUs of its own node. For a while both run, so both must fit."""
    account, spec = state.engine.account_of(original), spec_in(original)
    if account.holds or state.engine.trace(spec).verdict(account.row):
        return None
    return placement_on(state, account, original.request)


def why_none(state: FleetState, original: Placement) -> str | None:
    with (
        Transaction(state) as what_if,
        _before_the_queue(state),
        _without(state, what_if, original),
    ):
        if state.engine.choose(original.request) is None:
            return placing.refusal(state, original.request, check_quota=False).message
    if state.engine.account_of(original).holds or find(state, original):
        return None
    return f"only {original.node} would do, and it cannot hold the two at once"


@contextmanager
def _without(state: FleetState, what_if: Transaction, original: Placement) -> Iterator[None]:
    """But it keeps its port, since both will run at once."""
    account = state.engine.account_of(original)
    what_if.remove(original)
    state.engine.ports.count(original, account, 1)
    try:
        yield
    finally:
        state.engine.ports.count(original, account, -1)


@contextmanager
def _before_the_queue(state: FleetState) -> Iterator[None]:
    """Of the room that is reserved, a replacement leaves only what is promised to a preemptor."""
    everything = state.engine.reservations
    state.engine.reservations = [reservation for reservation in everything if reservation.victims]
    try:
        yield
    finally:
        state.engine.reservations = everything


def _all_but(state: FleetState, names: Iterable[str]) -> Mask:
    return state.engine.columns.all_but(filter(None, map(state.engine.accounts.get, names)))
