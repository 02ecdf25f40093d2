"""The commands that change what a deployment should be. The controller then makes it so."""

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from moorage.fleet.deployments import replicas, starting
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model import fields, limits
from moorage.model.deployments import (
    REPLICA,
    Deployment,
    DeploymentRecord,
    Range,
    Revision,
    changed,
    declared,
    is_same_revision,
)
from moorage.model.errors import Conflict, InvalidInput, NotFound
from moorage.model.fields import quote
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Key, spec_of, with_spec


def find(state: FleetState, key: Key) -> DeploymentRecord:
    if key not in state.deployments:
        owner = "" if key[0] is None else f" of tenant {quote(key[0])}"
        names = (name for tenant, name in state.deployments if tenant == key[0])
        raise NotFound(
            f"there is no deployment {quote(key[1])}{owner}{fields.guess(key[1], names)}"
        )
    return state.deployments[key]


def check_totals(state: FleetState, given: Sequence[Deployment]) -> None:
    """All of a tenant's replicas may have to wait, so its deployments must fit in its queue."""
    tenants = {new.tenant for new in given}
    after = {key: own.deployment for key, own in state.deployments.items() if key[0] in tenants}
    counts, sizes = Counter[str | None](), Counter[str | None]()
    for (tenant, _), own in (after | {(new.tenant, new.name): new for new in given}).items():
        counts[tenant] += tenant is not None
        sizes[tenant] += declared(own).replicas.max * len(declared(own).template.members)
    if max(counts.values(), default=0) > limits.TENANT_DEPLOYMENTS:
        raise InvalidInput(f"a tenant is limited to {limits.TENANT_DEPLOYMENTS:,} deployments")
    if max(sizes.values(), default=0) > limits.QUEUED:
        raise InvalidInput(f"a tenant's deployments are limited to {limits.QUEUED:,} workloads")


def put(state: FleetState, new: Deployment, placements: list[Placement]) -> None:
    bounds = declared(new).replicas
    if (record := state.deployments.get((new.tenant, new.name))) is None:
        # It starts with one even if it may have none, so that a fault in it shows at once.
        state.record(DeploymentRecord(deployment=new, wanted=bounds.clamp(1)), "created")
        return
    if not is_same_revision(new, record.deployment):
        known = (own for own in (record.fallback, record.previous) if own)
        number = next((own.number for own in known if is_same_revision(own.deployment, new)), None)
        record = _updating(record, number)
    _declare(state, record, new, "updated", placements)


def scale(state: FleetState, record: DeploymentRecord, bounds: Range) -> None:
    if (new := changed(record.deployment, replicas=bounds)) != record.deployment:
        check_totals(state, [new])
        _declare(state, record, new, "scaled", [])


def restart(state: FleetState, record: DeploymentRecord) -> None:
    state.record(_updating(record, None), "restarted")


def roll_back(state: FleetState, record: DeploymentRecord, placements: list[Placement]) -> None:
    """To what the update under way started from, or else to what the last one replaced."""
    if (earlier := record.fallback or record.previous) is None:
        raise Conflict(f"{quote(record.deployment.name)} has no earlier revision that has served")
    then = declared(earlier.deployment)
    has_service = replicas.service_for(DeploymentRecord(deployment=earlier.deployment, wanted=0))
    bounds = (
        declared(record.deployment).replicas if has_service else Range(record.wanted, record.wanted)
    )
    new = changed(record.deployment, template=then.template, ready=then.ready, replicas=bounds)
    _declare(state, _updating(record, earlier.number), new, "rolled_back", placements)


def remove(state: FleetState, record: DeploymentRecord, placements: list[Placement]) -> None:
    state.record(structs.replace(record, wanted=0), "removed")
    starting.stop(state, replicas.Copy(placements, is_serving=False), "removed")


def _updating(record: DeploymentRecord, number: int | None) -> DeploymentRecord:
    """On its way to an earlier revision, or to a new one. It falls back on the last that has served."""
    has_served = record.has_served and not replicas.is_stalled(record)
    fallback = Revision(record.revision, record.deployment) if has_served else record.fallback
    is_return = fallback is not None and fallback.number == number
    return structs.replace(
        record,
        revision=number or record.last_revision + 1,
        last_revision=record.last_revision + (number is None),
        has_served=is_return,
        failed_starts=0,
        fallback=None if is_return else fallback,
        failures=(),
    )


def _declare(
    state: FleetState,
    record: DeploymentRecord,
    new: Deployment,
    cause: str,
    placements: list[Placement],
) -> None:
    wanted = declared(new).replicas.clamp(record.wanted)
    state.record(structs.replace(record, deployment=new, wanted=wanted), cause)
    for listed in placements:
        own = state.placements.get((listed.tenant, listed.workload))  # its gang may just have ended
        if own and replicas.revision_of(own) == record.revision and own.state != "stopping":
            _amend(state, own, Revision(record.revision, new))


def _amend(state: FleetState, placement: Placement, revision: Revision) -> None:
    """Give it what needs no restart: its `ready` check, and the metadata for gateways."""
    members = starting.members_of(revision, placement.request.labels[REPLICA])
    steady = placement.workload.partition("~")[0]
    own = spec_in(placement).life
    new = next((spec_of(member).life for member in members if member.name == steady), own)
    if (life := structs.replace(own, ready=new.ready, metadata=new.metadata)) == own:
        return
    if placement.state == "queued":
        lifecycle.end(state, placement, "released")  # it is made again
    else:
        spec = structs.replace(spec_in(placement), life=life)
        lifecycle.change(state, placement, "amended", request=with_spec(placement.request, spec))
