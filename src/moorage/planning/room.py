"""Makes room for some workloads and gangs, in as few moves as can be found."""

from collections.abc import Sequence

from moorage.fleet.copying import copy_of
from moorage.fleet.fleet import Fleet
from moorage.fleet.gangs.search import Job
from moorage.model.gangs import Gang
from moorage.model.records import Placement
from moorage.model.workload import Workload, spec_of
from moorage.placement import topology
from moorage.planning import bounds, clearing, gang_room
from moorage.planning.draft import Draft, IsLate, steps
from moorage.planning.plans import Outcome, Plan


def plan(fleet: Fleet, wanted: Sequence[Workload | Gang], is_late: IsLate) -> Plan:
    """For all of them at once, or with no steps at all."""
    draft, outcomes, reason = Draft(copy_of(fleet, "tight"), is_late), [], ""

    def size(request: Workload | Gang) -> float:
        return sum(map(draft.size, _members(request)))

    least = _fewest_moves(draft, max(wanted, key=size)) if wanted else 0
    missing, resource = bounds.left_out(draft.columns, [w for own in wanted for w in _members(own)])
    for request in sorted(wanted, key=size, reverse=True):
        placed = _place(draft, request, may_move=not missing)
        if placed is None:
            reason = _why_not(draft, request, resource if missing else None)
            outcomes = [Outcome(request.name, request.tenant, None, reason)]
            break
        outcomes += [Outcome(own.workload, own.tenant, own.node) for own in placed]
    moves = () if reason else steps(draft.moves)
    return Plan(
        goal="room",
        met=not reason,
        reason=reason,
        measure="moves",
        result=len(moves),
        lower_bound=0 if reason else least or 0,
        timed_out=bool(reason) and is_late(),
        steps=moves,
        outcomes=tuple(outcomes),
    )


def _members(request: Workload | Gang) -> Sequence[Workload]:
    return request.members if isinstance(request, Gang) else [request]


def _place(draft: Draft, request: Workload | Gang, *, may_move: bool) -> list[Placement] | None:
    if isinstance(request, Gang):
        return gang_room.place(draft, Job.of(request)) if may_move else None
    account = draft.engine.choose(request)
    if account is None and may_move:
        everywhere = draft.columns.present
        account = clearing.make_room(draft, request, everywhere) or clearing.make_room_by_chains(
            draft, request
        )
    return None if account is None else [draft.add(request, account)]


def _fewest_moves(draft: Draft, workload: Workload | Gang) -> int | None:
    if isinstance(workload, Gang):
        return min((least for least, _ in gang_room.options(draft, Job.of(workload))), default=None)
    if draft.engine.choose(workload) is not None:
        return 0
    feasible = clearing.feasible_nodes(draft, spec_of(workload), draft.columns.present)
    counts = (bounds.moves_for(draft.columns, a, workload, draft.movable(a)) for a in feasible)
    return min((max(count, 1) for count in counts if count is not None), default=None)


def _is_unknown_label(draft: Draft, key: str | None) -> bool:
    return key is not None and not topology.domains_of(draft.columns, [key]).any()


def _why_not(draft: Draft, workload: Workload | Gang, short_of: str | None) -> str:
    if isinstance(workload, Gang):
        message, is_hopeless = "has no room", False
        where = f"No {workload.within} would have" if workload.within else "The fleet would have no"
    else:
        refusal = draft.engine.trace(spec_of(workload)).refusal(workload.name)
        message, is_hopeless, where = refusal.message, not refusal.retryable, "No node would have"
    if is_hopeless:
        cause = "It would fit no node, even an empty one"
    elif isinstance(workload, Gang) and _is_unknown_label(draft, workload.within):
        cause = f"No node has the label {workload.within}"
    elif short_of:
        cause = f"All the free {short_of} of the fleet together is not enough"
    elif _fewest_moves(draft, workload) is None:
        cause = f"{where} room, even without all of its movable workloads"
    elif draft.is_late():
        cause = "The search ran out of time"
    else:
        cause = "No place was found for what would have to move"
    return f"{workload.name} {message}. {cause}"
