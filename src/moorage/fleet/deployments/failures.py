"""Notes why a replica failed, and how long its slot waits before the next start."""

from collections.abc import Collection
from heapq import nlargest

from msgspec import structs

from moorage.fleet.deployments.replicas import revision_of
from moorage.fleet.state import FleetState
from moorage.model.deployments import REPLICA, DeploymentRecord, ReplicaFailure
from moorage.model.records import Placement

LONGEST_WAIT = 300  # seconds. The waits are 0, 1, 2, 4 and so on.
MOST_WITH_LINES = 3
STEADY = 600  # seconds on its node, after which the failure of one that ran is a first


def is_failure(old: Placement, new: Placement) -> bool:
    """A replica is not meant to end, so one that completes has failed too."""
    return old.state != "stopping" and new.cause in ("failed", "completed")


def has_exited_after_failure(new: Placement) -> bool:
    return new.stop_cause == "failed" and new.exit is not None


def with_failure(
    state: FleetState, record: DeploymentRecord, old: Placement, new: Placement
) -> DeploymentRecord:
    name, revision, now = new.request.labels[REPLICA], revision_of(new), state.timing.clock()
    by_replica = {failure.replica: failure for failure in record.failures}
    last, lines = by_replica.get(name), new.exit.last_lines if new.exit else ()
    if last and last.id == new.id:
        by_replica[name] = structs.replace(last, last_lines=lines)
        return structs.replace(record, failures=_latest_with_lines(by_replica.values()))
    # The members of a gang often fail together, and count once.
    if not is_failure(old, new) or (last and new.gang and (new.booked_at or 0) <= last.at - 1e-9):
        return record
    has_run = "running" in (old.state, old.was)
    was_steady = has_run and now - (new.booked_at or 0) >= STEADY
    count = last.count + 1 if last and last.revision == revision and not was_steady else 1
    if last is None or last.revision != record.revision or revision == record.revision:
        by_replica[name] = ReplicaFailure(
            replica=name,
            revision=revision,
            id=new.id,
            node=new.node,
            count=count,
            cause=new.fault or str(new.exit or "is gone from its node"),
            at=now,
            retry_at=now + (min(2 ** min(count - 2, 20), LONGEST_WAIT) if count > 1 else 0),
            last_lines=lines,
        )
    is_of_update = record.fallback is not None and revision == record.revision and not was_steady
    return structs.replace(
        record,
        failures=_latest_with_lines(by_replica.values()),
        failed_starts=record.failed_starts + is_of_update,
    )


def _latest_with_lines(failures: Collection[ReplicaFailure]) -> tuple[ReplicaFailure, ...]:
    """All are stored anew with each change to their deployment, so only a few keep their lines."""
    latest = {own.id for own in nlargest(MOST_WITH_LINES, failures, key=lambda f: (f.at, f.id))}
    return tuple(
        structs.replace(own, last_lines=()) if own.last_lines and own.id not in latest else own
        for own in failures
    )
