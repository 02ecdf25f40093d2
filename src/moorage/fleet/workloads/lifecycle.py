"""The commands that take a workload from state to state.

    queued -> reserved -> running <-> paused
    on a node -> stopping    asked to stop; still charged. A worker is first `finishing`
    on a node -> lost        its node is down; still charged; may run again
    any state -> ended       its room is freed, once. A victim with `wait` is then queued anew

Repeating a command changes nothing, so a caller that lost the answer can simply ask again.
"""

import math
from typing import Any

from msgspec import structs

from moorage.fleet import gateway_reports
from moorage.fleet.service_index import service_of
from moorage.fleet.state import FleetState
from moorage.fleet.transaction import Transaction, best_placement, book
from moorage.fleet.workloads import placing
from moorage.model.errors import Conflict, Refusal, Unplaceable
from moorage.model.fields import quote
from moorage.model.frozen import FrozenMap
from moorage.model.programs import Exit
from moorage.model.quantities import describe
from moorage.model.records import Placement, State, is_resuming, spec_in
from moorage.model.sharing import DEFAULT_GRACE
from moorage.placement.filters.room import Resource
from moorage.placement.node_account import NodeAccount
from moorage.placement.timeline import expected_end

# The states in which each verb is allowed. The last of each is the one that it leads to.
ALLOWED: dict[str, tuple[State, ...]] = {
    "confirm": ("reserved", "running"),
    "pause": ("running", "paused"),
    "resume": ("paused", "running"),
    "renew": ("queued", "reserved", "running", "paused", "lost"),
    "stop": ("queued", "reserved", "running", "paused", "lost", "stopping"),
}

# How a workload ends, given why it was asked to stop. Any other reason ends as `released`.
ENDING = dict.fromkeys(("expired", "time_limit", "deadline"), "expired") | {
    "failed": "failed",
    "preempted": "preempted",
}


def _require(verb: str, old: Placement) -> None:
    if old.state not in ALLOWED[verb]:
        why = f" ({old.cause})" if old.cause else ""
        raise Conflict(f"cannot {verb} {quote(old.workload)}: it is {old.state}{why}")


def change(state: FleetState, old: Placement, because: str, /, **fields: Any) -> Placement:
    """Give a placement new fields. It stays on its node."""
    new = structs.replace(old, **fields)
    return old if structs.astuple(new) == structs.astuple(old) else state.record(new, because)


def confirm(state: FleetState, old: Placement) -> Placement:
    _require("confirm", old)
    if old.state == "running":
        return renew(state, old)
    life, now = spec_in(old).life, state.timing.clock()
    new = change(
        state,
        old,
        "confirmed",
        state="running",
        booked_change=state.next_change(),
        expires_at=now + life.ttl if life.ttl else old.expires_at,
        ready_by=None,
        deadline=life.time_limit and min(now + life.time_limit, old.deadline or math.inf),
    )
    if original := original_of(state, new):
        hand_over(state, original)
    return new


def hand_over(state: FleetState, original: Placement) -> None:
    """Stop one whose replacement serves.

    Its requests have its grace. Under a drain, or with no grace, it runs until they have ended.
    """
    if not replacement_is_serving(state, original):
        return
    life = spec_in(original).life
    has_grace = life.grace is not None or life.runner
    waits = not has_grace or state.engine.account_of(original).is_held(original)
    if not (waits and gateway_reports.may_be_using(state, original)):
        ask_to_stop(state, original, "replaced")


def renew(state: FleetState, old: Placement, ttl: float | None = None) -> Placement:
    _require("renew", old)
    life = spec_in(old).life
    ttl = ttl or (life.paused_ttl if old.state == "paused" else None) or life.ttl
    if ttl is None or old.state == "queued":
        return old
    return change(state, old, "renewed", expires_at=state.timing.clock() + ttl)


def pause(state: FleetState, old: Placement) -> Placement:
    """Where an agent runs it, it is charged less only once the agent says that it is paused."""
    _require("pause", old)
    if state.engine.account_of(old).agent != "runs":
        lease = _new_lease(state, old, is_paused=True)
        return change(state, old, "paused", state="paused", cause=None, expires_at=lease)
    if old.state == "paused" and not is_resuming(old):
        return old
    return _ask_agent(state, old, "pausing", "asked")


def _ask_agent(state: FleetState, old: Placement, because: str, cause: str) -> Placement:
    """The fault of an earlier pause or resume says nothing of this one."""
    fields = {"booked_change": state.next_change(), "fault": None, "ready_by": None}
    lease = _new_lease(state, old, is_paused=cause == "asked")
    return change(state, old, because, state="paused", cause=cause, expires_at=lease, **fields)


def _new_lease(state: FleetState, old: Placement, *, is_paused: bool) -> float | None:
    """With a `paused_ttl`, a pause or a resume starts the lease that goes with it."""
    life, was_paused = spec_in(old).life, old.state == "paused" and not is_resuming(old)
    if life.paused_ttl is None or is_paused == was_paused:
        return old.expires_at
    return state.timing.clock() + (life.paused_ttl if is_paused else life.ttl or 0)


def resume(state: FleetState, old: Placement, elsewhere: bool) -> Placement:
    """Where an agent runs it, it is charged in full at once, and is `running` when the agent says so."""
    _require("resume", old)
    account = state.engine.account_of(old)
    if is_resuming(old) and account.agent == "runs":
        return old
    if old.state == "paused":
        if why := _refusal_to_resume(state, account, old):
            # An agent holds the paused process, and the name is not free until it has stopped it.
            if not elsewhere or account.agent == "runs" or old.gang is not None:
                raise Unplaceable(why)
            return _resume_elsewhere(state, old)
        if account.agent == "runs":
            return _ask_agent(state, old, "resuming", "resuming")
    lease = _new_lease(state, old, is_paused=False)
    return change(state, old, "resumed", state="running", cause=None, expires_at=lease)


def _refusal_to_resume(state: FleetState, account: NodeAccount, old: Placement) -> Refusal | None:
    columns, paused = state.engine.columns, account.charge(old)
    running = account.charge(structs.replace(old, state="running"))
    more = [Resource(name, n - paused[name]) for name, n in running.items() if n > paused[name]]
    if short := next((need for need in more if not need.passes_row(columns, account.row)), None):
        code, reason, name = short.code, short.reason, short.name
        message = (
            f"needs {describe(name, short.amount, math.ceil)} more {name} to resume; "
            f"{account.name} has {describe(name, max(columns.room[name].item(account.row), 0))} free"
        )
    elif account.status != "ready":
        code, reason = "no_nodes", "health"
        message = f"cannot resume on {account.name}, which is {account.status}"
    elif more and _would_delay_a_reservation(state, account, old):
        code, reason = "insufficient_resources", "set_aside"
        message = f"the room that it needs on {account.name} is set aside for the queue"
    else:
        return None
    reasons = FrozenMap({reason: 1})
    return Refusal(
        workload=old.workload,
        code=code,
        message=message,
        checked=1,
        reasons=reasons,
        retryable=True,
    )


def _would_delay_a_reservation(state: FleetState, account: NodeAccount, old: Placement) -> bool:
    reserved = state.engine.reserved(spec_in(old))
    with Transaction(state) as what_if:
        what_if.remove(old)
        ends_at = expected_end(old, -math.inf)
        return not structs.replace(reserved, ends_at=ends_at).mask(state.engine)[account.row]


def _resume_elsewhere(state: FleetState, old: Placement) -> Placement:
    """End a paused workload's placement and give it a new one, or leave it as it was."""
    with Transaction(state) as what_if:
        what_if.remove(old)
        new = best_placement(state, old.request, check_quota=False)
        if new is None:
            raise Unplaceable(placing.refusal(state, old.request, check_quota=False))
    end(state, old, "moved")
    new_state = "reserved" if state.engine.account_of(new).agent == "runs" else "running"
    return book(state, structs.replace(new, state=new_state, deadline=old.deadline), "resumed")


def preempt(state: FleetState, old: Placement, by: str) -> Placement:
    stop_by = _end_of_grace(state, old, DEFAULT_GRACE)
    return ask_to_stop(state, old, "preempted", preempted_by=by, stop_by=stop_by)


def _end_of_grace(state: FleetState, old: Placement, default: float | None = None) -> float | None:
    """It gets no longer than its time limit gives it, since a reservation or a drain may count on that."""
    asked = spec_in(old).life.grace
    if (grace := asked or default) is None:
        return None
    latest = (old.deadline or math.inf) + (asked or 0)
    return min(state.timing.clock() + min(grace, state.sharing.max_grace), latest)


def stop(state: FleetState, old: Placement) -> Placement:
    if old.state == "ended" and old.node is None:  # it was queued, and this is a repeat
        return old
    _require("stop", old)
    old = _forgo_requeue(state, old, "asked")
    return (
        end(state, old, "released") if old.state == "queued" else ask_to_stop(state, old, "asked")
    )


def _forgo_requeue(state: FleetState, old: Placement, cause: str) -> Placement:
    """A victim that its owner stops or releases ends for good."""
    return change(state, old, "stopping", cause=cause) if old.cause == "preempted" else old


def ask_to_stop(state: FleetState, old: Placement, cause: str, **fields: Any) -> Placement:
    """Its lease and time limit are dropped, so that only a report that it is gone frees its room."""
    if old.state == "stopping":
        return old
    # Gateways may still reach a worker that is lost, or whose agent has yet to report a pause.
    last = old.was if old.state == "lost" else old.state
    may_run = last == "running" or (last == "paused" and old.cause is not None)
    finishing = may_run and bool(state.gateways) and gateway_reports.may_be_using(state, old)
    has_grace = finishing or spec_in(old).life.runner
    new = change(
        state,
        old,
        "stopping",
        state="stopping",
        cause=cause,
        was="reserved" if "reserved" in (old.state, old.was) else None,
        expires_at=None,
        deadline=None,
        ready_by=None,
        finishing=finishing,
        **{"stop_by": _end_of_grace(state, old, DEFAULT_GRACE if has_grace else None)} | fields,
    )
    _unlink(state, new, wanted=cause in ("replaced", "deadline", "failed"))
    return new


def release(state: FleetState, old: Placement, cause: str) -> Placement:
    """The owner says that a workload is gone. Where an agent runs it, only the agent knows that."""
    if cause == "preempted" and old.cause != cause:
        raise Conflict(f"{quote(old.workload)} was not preempted; release it without that cause")
    if cause == "released" and old.cause:
        old = _forgo_requeue(state, old, cause)
    if old.node is not None and state.engine.account_of(old).agent == "runs":
        return ask_to_stop(state, old, cause)
    return end(state, old, ENDING.get(old.cause or "", cause))


def expire(state: FleetState, old: Placement, now: float) -> None:
    """A lease, a time limit or the time to become ready has ended."""
    account, ready = state.engine.account_of(old), spec_in(old).life.ready
    if ready and old.ready_by is not None and old.ready_by <= now:
        why = f": {old.fault}" if old.fault else ""
        what = "failed its ready check for" if old.state == "running" else "was not ready within"
        ask_to_stop(state, old, "failed", fault=f"{what} {ready.within:g}s{why}")
    elif old.expires_at is None or old.expires_at > now:
        life = spec_in(old).life
        stop_by = (old.deadline or now) + (life.grace or 0)
        if life.preemptible:  # or else a long grace would keep borrowed room from any claim
            stop_by = min(stop_by, now + state.sharing.max_grace)
        ask_to_stop(state, old, "time_limit", stop_by=stop_by)
    elif account.status != "ready" or (account.heartbeat and account.missed_beats):
        ask_to_stop(state, old, "expired")  # its node may only be cut off
    else:
        release(state, old, "expired")


def end(state: FleetState, old: Placement, cause: str, exit: Exit | None = None) -> Placement:
    """Every way of ending comes through here."""
    if old.node is not None:
        state.agents.listed_as_of.pop(old.node, None)  # the agent's last list may have had it
        state.failed_on.pop(old.id, None)
    ended = structs.replace(
        old,
        state="ended",
        cause=cause,
        since=state.timing.clock(),
        was=None,
        expires_at=None,
        ready_by=None,
        finishing=False,
        exit=exit,
        stop_cause=old.cause if old.state == "stopping" else None,
    )
    state.record(ended, cause)
    if old.state != "stopping" and (old.replaces or old.replaced_by):
        _unlink(state, ended, wanted=cause in ("failed", "fenced"))
    if old.cause == "preempted" and _is_requeued_alone(old):
        first_arrival = next(
            at for at in (old.queued_at, old.booked_at, ended.since) if at is not None
        )
        return placing.enqueue(state, old.request, first_arrival, "requeued")
    return ended


def _is_requeued_alone(victim: Placement) -> bool:
    """A member goes back with its gang, and of a workload and its replacement only one does."""
    has_other = victim.replaced_by or (victim.replaces and victim.was == "reserved")
    return spec_in(victim).life.wait and not (victim.gang or has_other)


def _unlink(state: FleetState, leaving: Placement, *, wanted: bool) -> None:
    """Mend a replacement that is under way. `wanted` is whether its owner still wants it to run."""
    if (original := original_of(state, leaving)) and original.state != "stopping":
        state.failed_on.setdefault(original.id, set()).add(leaving.node or "")
        change(state, original, "replacement_ended", replaced_by=None)
    replacement = pending_replacement(state, leaving)
    if replacement is not None and not wanted:
        ask_to_stop(state, replacement, "cancelled")


def original_of(state: FleetState, replacement: Placement) -> Placement | None:
    original = state.placements.get((replacement.tenant, replacement.replaces or ""))
    return original if original and original.replaced_by == replacement.workload else None


def pending_replacement(state: FleetState, original: Placement) -> Placement | None:
    """One that has yet to run. Once it has, the move is final."""
    found = _replacement(state, original)
    return found if found and "reserved" in (found.state, found.was) else None


def is_replaced(state: FleetState, original: Placement) -> bool:
    return _replacement(state, original) is not None and not pending_replacement(state, original)


def replacement_is_serving(state: FleetState, original: Placement) -> bool:
    """Whether its replacement runs, and as a worker also passes every gateway's checks.

    A model can take minutes to load. One that no gateway can be given just now is not waited for.
    """
    new = _replacement(state, original)
    if new is None or not is_replaced(state, original):
        return False
    if new.state != "running" or replacement_is_serving(state, new):
        return True
    healthy = gateway_reports.found_healthy(state, service_of(new))
    return healthy is None or new.workload in healthy


def _replacement(state: FleetState, original: Placement) -> Placement | None:
    found = state.placements.get((original.tenant, original.replaced_by or ""))
    is_its_own = found and found.replaces == original.workload and found.state != "stopping"
    return found if is_its_own else None
