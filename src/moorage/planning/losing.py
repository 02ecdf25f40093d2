"""Whether everything still fits if some nodes go.

All that was on them must start elsewhere, except Kubernetes' DaemonSet and static pods. A gang
that must be within one domain, and loses a member, starts again as a whole.
"""

from collections.abc import Mapping, Sequence

from msgspec import structs

from moorage.fleet.copying import copy_of
from moorage.fleet.fleet import Fleet, state_of
from moorage.fleet.gangs.search import Job
from moorage.model.errors import InvalidInput
from moorage.model.gangs import GangState
from moorage.model.pod_labels import PER_NODE
from moorage.model.records import Placement, spec_in
from moorage.model.selectors import Selector
from moorage.model.workload import Key, Workload, spec_of
from moorage.placement.filters.trace import could_pass
from moorage.planning import bounds, clearing, gang_room
from moorage.planning.draft import STRATEGIES, Draft, IsLate, steps, untracked_note
from moorage.planning.plans import Outcome, Plan

NODES_TO_CLEAR = 32


def plan(
    fleet: Fleet, selector: Selector, is_late: IsLate, gangs: Sequence[GangState] | None = None
) -> Plan:
    """`gangs` is for a fleet that is a server's snapshot, which has only their members."""
    found, gangs = [], fleet.gangs() if gangs is None else gangs
    within = {(gang.tenant, gang.name): gang.within for gang in gangs if gang.within}
    for strategy in (*STRATEGIES, "spread"):
        found.append(_attempt(copy_of(fleet, strategy), selector, is_late, within))
        if is_late() or found[-1].result == found[-1].lower_bound:
            break
    best = min(found, key=lambda plan: (plan.result, len(plan.steps)))
    return structs.replace(best, timed_out=found[-1].timed_out)


def _attempt(copy: Fleet, selector: Selector, is_late: IsLate, within: Mapping[Key, str]) -> Plan:
    accounts = state_of(copy).engine.accounts.values()
    gone = [account for account in accounts if selector.matches(account.machine.labels)]
    if not gone:
        raise InvalidInput(f"no node matches {selector}")
    running = [
        placement
        for account in gone
        for placement in account.placements.values()
        if placement.state != "stopping" and not placement.replaced_by
    ]
    displaced = [placement for placement in running if PER_NODE not in placement.request.labels]
    notes = [untracked_note(gone)]
    if per_node := len(running) - len(displaced):
        notes.append(f"DaemonSet and static pods that end with their nodes: {per_node:,}")
    for lost in gone:
        copy.remove_node(lost.name, force=True)
    draft = Draft(copy, is_late)
    engine = draft.engine
    specs = {spec_in(placement) for placement in displaced}
    feasible = {spec: int(could_pass(engine, engine.filters(spec)).sum()) for spec in specs}
    possible = [placement.request for placement in displaced if feasible[spec_in(placement)]]
    excess, resource = bounds.left_out(draft.columns, possible)
    bound = len(displaced) - len(possible) + excess

    left = sorted(displaced, key=lambda p: (feasible[spec_in(p)], -draft.size(p.request)))
    moves: list[tuple[Placement, Placement]] = []
    left_out = []
    for key, label in within.items():
        if lost_members := [p for p in left if (p.tenant, p.gang) == key]:
            left = [p for p in left if (p.tenant, p.gang) != key]
            if not _place_gang_again(draft, lost_members, label, moves):
                why = f"its gang has room in no one {label}"
                left_out += [Outcome(p.workload, p.tenant, None, why) for p in lost_members]
    while True:  # again, for those whose affinity was to one that came later
        before, left = (
            left,
            [p for p in left if not _place_again(draft, p, moves, forcing=not excess)],
        )
        if len(left) == len(before) or not any(spec_in(p).terms for p in left):
            break
    left_out += [Outcome(p.workload, p.tenant, None, _why_not(draft, p.request)) for p in left]

    timed_out = len(left_out) > bound and is_late()
    if excess:
        reason = f"the other nodes together have too little free {resource}"
    elif bound:
        reason = "some workloads fit no other node, even an empty one"
    else:
        reason = "the search ran out of time" if timed_out else "no arrangement was found"
    return Plan(
        goal="lose",
        met=not left_out,
        reason=reason if left_out else "",
        note="; ".join(filter(None, notes)),
        measure="workloads without room",
        before=len(displaced),
        result=len(left_out),
        lower_bound=bound,
        timed_out=timed_out,
        steps=steps(moves),
        emptied=tuple(account.name for account in gone),
        outcomes=tuple(left_out),
    )


def _place_again(
    draft: Draft, old: Placement, moves: list[tuple[Placement, Placement]], *, forcing: bool
) -> bool:
    account = None if draft.is_late() else draft.engine.choose(old.request)
    if account is None and forcing and not draft.is_late():
        account = clearing.make_room(
            draft, old.request, draft.columns.present, nodes=NODES_TO_CLEAR, most=3
        )
    if account is not None:
        moves += [*draft.take_moves(), (old, draft.add(old.request, account))]
    return account is not None


def _place_gang_again(
    draft: Draft, lost: list[Placement], within: str, moves: list[tuple[Placement, Placement]]
) -> bool:
    gang, start = (lost[0].tenant, lost[0].gang), draft.mark()
    others = [p for p in draft.state.placements.values() if (p.tenant, p.gang) == gang]
    for member in others:
        draft.remove(member)
    members = lost + others
    placed = gang_room.place(draft, Job([member.request for member in members], within))
    if placed is None:
        draft.back_to(start)
        return False
    pairs = zip(members, placed, strict=True)
    moves += [*draft.take_moves(), *((old, new) for old, new in pairs if old.node != new.node)]
    return True


def _why_not(draft: Draft, workload: Workload) -> str:
    if draft.is_late():
        return "was not tried in time"
    return draft.engine.trace(spec_of(workload)).refusal(workload.name).message
