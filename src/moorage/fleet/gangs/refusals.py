"""Puts the refusal of a gang into words: what it needs, and the nearest miss."""

import math
from collections import Counter

from msgspec import structs

from moorage.fleet import admission
from moorage.fleet.gangs.search import GangSearch, Job, shapes_of
from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import total_usage
from moorage.fleet.transaction import Transaction
from moorage.fleet.workloads import placing
from moorage.model.errors import Refusal
from moorage.model.quantities import describe
from moorage.model.workload import Workload, spec_of
from moorage.placement import counting, topology
from moorage.placement.filters.trace import could_pass


def gang_refusal(state: FleetState, name: str, job: Job, *, gave_up: bool) -> Refusal:
    limit = admission.refusal(state, name, spec_of(job.members[0]), total_usage(job.members))
    if limit is not None:
        return limit
    if job.within is not None:
        return structs.replace(_refusal_within(state, job, job.within, gave_up), workload=name)
    why = refusal_in_turn(state, job, gave_up=gave_up)
    if why is None:  # it is queued, and is about to be tried again
        why = structs.replace(placing.refusal(state, job.members[0]), message="waits for its turn")
    return structs.replace(why, workload=name)


def refusal_in_turn(state: FleetState, job: Job, *, gave_up: bool) -> Refusal | None:
    """That of the first member that has no room once those before it have theirs."""
    members = job.members
    with Transaction(state) as what_if:
        fitted = next(
            (n for n, member in enumerate(members) if not what_if.try_place(member)), None
        )
        if fitted is None:
            return None
        why = placing.refusal(state, members[fitted])
    after = f", after room for {fitted} of its gang of {len(members)}" if fitted else ""
    return structs.replace(
        why,
        message=why.message + after + _GAVE_UP * gave_up,
        retryable=why.retryable and (len(members) == 1 or could_ever_fit(state, job)),
        proven=not gave_up,
    )


_GAVE_UP = "; the search for another arrangement gave up"


def _refusal_within(state: FleetState, job: Job, label: str, gave_up: bool) -> Refusal:
    search, columns = GangSearch(state, Transaction(state), job), state.engine.columns
    category = columns.labels[label]
    rooms = [topology.sum_by_domain(category.codes, copies) for copies in search.copies]
    shortfalls = [
        int(room[1:].max(initial=0)) - n for room, (_, n) in zip(rooms, search.shapes, strict=False)
    ]
    shape = next((index for index, short in enumerate(shortfalls) if short < 0), 0)
    (spec, count), room = search.shapes[shape], rooms[shape]
    trace, best = state.engine.trace(spec), int(room[1:].argmax()) + 1 if len(room) > 1 else 0
    why = trace.refusal("")
    resource = next((r for r in ("gpu", "gpu_memory", *spec.needs) if r in spec.needs), None)
    wanted = (
        f" with {describe(resource, spec.needs[resource], math.ceil)} {resource}"
        if resource
        else ""
    )
    fills_nodes = counting.copies_when_empty(state.engine, spec).max(initial=0) <= 1
    noun = ("node" if fills_nodes else "place") + "s" * (count != 1)
    needs = f"needs {count:,} {noun}{wanted} in one {label}"
    if shortfalls[shape] >= 0 and any(state.quotas.node_limits(spec.tenant)):
        quota = "within its tenant's quotas for classes of nodes"
        message = f"no {label} has room for all {len(job.members):,} of its members {quota}"
    elif shortfalls[shape] >= 0:
        message = f"no {label} has room for all {len(job.members):,} of its members together"
    elif not category.codes.any():
        message = f"{needs}; no node has the label {label}"
    elif best and room[best]:
        message = f"{needs}; the best is {category.values[best]}, with {room[best]:,}"
    elif trace.passing.any():
        message = f"{needs}; no node with room has the label {label}"
    elif why.code == "insufficient_resources":
        message = f"{needs}; no {label} has any. For one of them: {why.message}"
    else:
        message = f"{needs}; for one of them: {why.message}"
    return structs.replace(
        why,
        code="insufficient_resources" if trace.passing.any() else why.code,
        message=message + _GAVE_UP * gave_up,
        retryable=could_ever_fit(state, job),
        proven=not gave_up,
    )


def could_ever_fit(state: FleetState, job: Job) -> bool:
    """False if it has no room even on empty nodes. These are bounds, so True is no promise."""
    engine, by_tenant = state.engine, dict[str | None, list[Workload]]()
    for member in job.members:
        by_tenant.setdefault(member.tenant, []).append(member)
    if not all(state.quotas.could_ever_allow(t, total_usage(own)) for t, own in by_tenant.items()):
        return False
    if job.within is not None:
        domains = engine.columns.labels[job.within].codes
        for spec, count in shapes_of(engine, job.members):
            room = topology.sum_by_domain(domains, counting.copies_when_empty(engine, spec))
            if room[1:].max(initial=0) < count:
                return False
    copies = Counter(map(spec_of, job.members))
    feasible = {spec: could_pass(engine, engine.filters(spec)) for spec in copies}
    return counting.could_ever_fit(engine.columns, copies, feasible)
