"""Looks at a deployment only when it, one of its replicas or its traffic has changed, or a wait is over."""

import math

from msgspec import structs

from moorage.fleet.deployments import converging, failures, replicas, scaling
from moorage.fleet.kinds import Value
from moorage.fleet.state import Controller, FleetState, RecordedNode
from moorage.model import worker_metadata
from moorage.model.deployments import DeploymentRecord, declared, deployment_of, workers_of
from moorage.model.records import Placement
from moorage.model.services import Expected
from moorage.model.workload import Key
from moorage.placement.node_account import NodeAccount


class Deployments(Controller):
    def __init__(self) -> None:
        self._placements: dict[Key, dict[int, Placement]] = {}  # by deployment and id
        self._due: dict[Key, list[tuple[Placement, Placement]]] = {}  # each with its failures
        self._due_at: dict[Key, float] = {}
        self._next_due = math.inf
        self._service_of: dict[Key, Key] = {}
        self._scalers: dict[Key, scaling.Scaler] = {}
        self._to_scale: dict[Key, None] = {}

    def placements_of(self, key: Key) -> list[Placement]:
        return list(self._placements.get(key, {}).values())

    def _wake(self, state: FleetState, key: Key) -> list[tuple[Placement, Placement]]:
        state.woken.add(self)
        return self._due.setdefault(key, [])

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if (key := deployment_of(new)) is None:
            return
        own = self._placements.setdefault(key, {})
        own[new.id] = new
        if new.state == "ended":
            del own[new.id]
        if not own:
            del self._placements[key]
        failed = self._wake(state, key)
        if old is not None and (
            failures.is_failure(old, new) or failures.has_exited_after_failure(new)
        ):
            failed.append((old, new))

    def node_changed(
        self, state: FleetState, account: NodeAccount, old: RecordedNode | None
    ) -> None:
        now = account.status, account.holds, account.gpu_holds
        if self._placements and old is not None and (old.status, old.holds, old.gpu_holds) != now:
            for key in filter(None, map(deployment_of, account.placements.values())):
                self._wake(state, key)

    def value_changed(self, state: FleetState, value: Value) -> None:
        if not isinstance(value, DeploymentRecord):
            return
        key = value.deployment.tenant, value.deployment.name
        self._wake(state, key)
        service = replicas.service_for(value) if key in state.deployments else None
        if (before := self._service_of.pop(key, None)) and before != service:
            state.services.expect(before, key[1], None, state.journal.last)
        if service:
            self._service_of[key] = service
            state.services.expect(service, key[1], _expected(value), state.journal.last)

    def gateway_reported(self, state: FleetState, service: Key) -> None:
        for name in state.services.expected.get(service, ()):
            key = service[0], name
            bounds = declared(state.deployments[key].deployment).replicas
            if bounds.min < bounds.max:
                self._to_scale[key] = None
                state.woken.add(self)
            if key in self._due_at or state.deployments[key].fallback:
                self._wake(state, key)

    def followed(self, state: FleetState) -> None:
        self._due = {key: [] for key in self._due if key in state.deployments}

    def tick(self, state: FleetState) -> None:
        if (now := state.timing.clock()) >= self._next_due:
            for key in [key for key, at in self._due_at.items() if at <= now]:
                self._wake(state, key)
            self._next_due = min((at for at in self._due_at.values() if at > now), default=math.inf)
        self.reconcile(state)

    def reconcile(self, state: FleetState) -> None:
        to_scale, self._to_scale = self._to_scale, {}
        for key in to_scale:
            if key in self._service_of:
                self._scale(state, key, state.deployments[key])
        due, self._due = self._due, {}
        for key, failed in due.items():
            self._due_at.pop(key, None)
            if (record := state.deployments.get(key)) is None:
                self._scalers.pop(key, None)
                continue
            before = record
            for old, new in failed:
                record = failures.with_failure(state, record, old, new)
            if record != before:
                state.record(record, "failed")
            if (at := converging.converge(state, record, self.placements_of(key))) < math.inf:
                self._due_at[key], self._next_due = at, min(at, self._next_due)
        if not self._due:
            state.woken.discard(self)

    def _scale(self, state: FleetState, key: Key, record: DeploymentRecord) -> None:
        service, workers = self._service_of[key], {p.workload for p in self.placements_of(key)}
        models = state.services.expected[service][key[1]].models
        wanted = self._scalers.setdefault(key, scaling.Scaler()).wanted(
            state.timing.monotonic(),
            declared(record.deployment).replicas,
            record.wanted,
            *scaling.requests_for(state, service, workers, models),
        )
        if wanted != record.wanted:
            state.record(structs.replace(record, wanted=wanted), "scaled")


def _expected(record: DeploymentRecord) -> Expected | None:
    own = declared(record.deployment)
    metadata = worker_metadata.check(workers_of(record.deployment)[0].life.metadata)
    return Expected(metadata.get("models", ()), own.ready.within) if own.replicas.max else None
