"""What an agent tells of its node, and what it is told in return."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from moorage.fleet.nodes import gpu_use, health
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model import limits
from moorage.model.node import Agent, GpuUse, Report
from moorage.model.programs import Exit
from moorage.model.records import Assignments, Placement, handle, is_pausing, is_resuming, spec_in
from moorage.placement.node_account import NodeAccount

UNTRACKED_DRIFT = 0.05  # of allocatable; a smaller drift is used at once, but is not worth a record


class Listing(NamedTuple):
    """What an agent found on its node, once it had acted on the assignments of change `seen`."""

    there: frozenset[str]
    starting: frozenset[str]
    paused: frozenset[str]
    faults: Mapping[str, str]
    seen: int
    unready: Mapping[str, str]  # those that are there and fail their `ready` check, with why
    exits: Mapping[str, Exit]


def heartbeat(
    state: FleetState,
    account: NodeAccount,
    news: Report,
    listing: Listing | None,
    gpus: tuple[GpuUse, ...] | None,
) -> Assignments:
    before = _recorded_part(account)
    if news.used_gpus is not None:
        gpu_use.forget(state, account)
    if gpus is not None and (used_gpus := gpu_use.take(state, account, gpus)) is not None:
        news = structs.replace(news, used_gpus=used_gpus)
    beats = None if account.heartbeat is False else True
    lists: Agent | None = "lists" if listing is not None and account.agent == "none" else None
    if account.status == "ready" and account.heartbeat and not (account.missed_beats or lists):
        health.reset_silence(state, account)  # as nearly every beat finds it
    else:
        health.take_report(state, account, Report("ready", 0, heartbeat=beats, agent=lists))
    if listing is None:
        state.agents.listed_as_of.pop(account.name, None)
    else:
        # A number from the future is of another history, as after a restore. It vouches for nothing.
        if listing.seen > state.journal.last:
            listing = listing._replace(seen=0)
        _settle(state, account, listing)
        state.agents.listed_as_of[account.name] = listing.seen
    if account.machine.links:  # the agent measures our load and the other system's together
        news = structs.replace(news, used=None)
    health.take_use(state, account, news)
    if _recorded_part(account) != before or _has_drifted(state, account):
        state.record_node(account, "reported")
    return assignments(state, account)


def assignments(state: FleetState, account: NodeAccount) -> Assignments:
    """An agent is told the state that is wanted, so one that is resuming or finishing is `running` here."""
    own = account.oldest_first() if account.agent == "runs" else ()
    running = {"state": "running", "cause": None, "stop_by": None}
    wanted = (structs.replace(p, **running) if p.finishing or is_resuming(p) else p for p in own)
    return Assignments(state.journal.last, state.timing.heartbeat_interval, tuple(wanted))


def _settle(state: FleetState, account: NodeAccount, listing: Listing) -> None:
    """Bring the node's placements into line with what its agent says is there."""
    orphans, runs, seen = {*listing.there, *listing.starting}, account.agent == "runs", listing.seen
    for placement in account.oldest_first():
        own = handle(placement)
        names = {own}
        if placement.fault or placement.ready_by or own in listing.faults or own in listing.unready:
            placement = _take_fault(state, placement, listing)
        if not runs:  # what an agent starts has its handle, so any other name is an orphan
            names |= {placement.workload, f"{placement.tenant}/{placement.workload}"}
        orphans -= names
        there, under_way = not names.isdisjoint(listing.there), own in listing.starting
        unstarted = "reserved" in (placement.state, placement.was)
        if there or under_way or (unstarted and placement.booked_change > seen):
            placement = health.found(state, placement)
            if runs and there and not under_way and placement.state == "reserved":
                # An agent that has just started does not yet know what to check, or whose run it is.
                life = spec_in(placement).life
                is_known = placement.booked_change <= seen or not (life.ready or life.runner)
                if is_known and own not in listing.unready:
                    lifecycle.confirm(state, placement)
            elif placement.booked_change > seen:
                continue  # the agent speaks of an earlier pause or resume
            elif is_pausing(placement) and own in listing.paused:
                lifecycle.change(state, placement, "paused", cause=None)
            elif is_resuming(placement) and not (
                own in listing.paused or under_way or placement.fault
            ):
                lifecycle.change(state, placement, "resumed", state="running", cause=None)
        elif placement.booked_change > seen:
            continue  # this list says nothing of it
        elif unstarted and not runs and placement.state != "lost" and placement.cause != "expired":
            continue  # another runtime may be starting it even now, and must say so itself
        else:
            exit = listing.exits.get(own)
            lifecycle.end(state, placement, _ending(placement, exit), exit)
    account.orphans = tuple(sorted(orphans)[: limits.ITEMS])


def _take_fault(state: FleetState, old: Placement, listing: Listing) -> Placement:
    """One that has run and fails its `ready` check has the same time to pass it again."""
    if old.state == "paused" and old.booked_change > listing.seen:
        return old  # the agent speaks of an earlier pause or resume
    fault, unready = listing.faults.get(handle(old)), listing.unready.get(handle(old))
    ready, ready_by = spec_in(old).life.ready, old.ready_by
    if old.state == "stopping":
        fault = fault or (old.fault if ready and old.cause == "failed" else None)
    elif ready and old.state == "running":
        ready_by = (ready_by or state.timing.clock() + ready.within) if unready else None
    if old.state in ("reserved", "running"):
        fault = fault or unready
    return lifecycle.change(state, old, "reported", fault=fault, ready_by=ready_by)


def _ending(placement: Placement, exit: Exit | None) -> str:
    if placement.state == "stopping":
        return lifecycle.ENDING.get(placement.cause or "", "released")
    return "completed" if exit is not None and exit.status == 0 else "failed"


def _recorded_part(account: NodeAccount) -> tuple[object, ...]:
    condition = account.status, account.heartbeat, account.agent, account.fenced_by
    return *condition, account.cached, account.orphans, account.used_gpus


def _has_drifted(state: FleetState, account: NodeAccount) -> bool:
    told = state.recorded[account.name].untracked
    return any(
        abs(account.untracked.get(r, 0) - told.get(r, 0)) > UNTRACKED_DRIFT * max(allocatable, 0)
        for r, allocatable in account.allocatable.items()
    )
