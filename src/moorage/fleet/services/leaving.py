"""Lets a worker be stopped only once it has left the gateways, or its grace is over.

One that was replaced is asked to stop when its replacement serves. One that is stopping is `finishing`
while a gateway may have requests open on it, and its agent is not told to stop it until then.
"""

from moorage.fleet import gateway_reports
from moorage.fleet.service_index import service_of
from moorage.fleet.state import Controller, FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model.records import Placement
from moorage.model.workload import Key


class LeavingWorkers(Controller):
    def __init__(self) -> None:
        self._leaving: dict[Key, dict[str, None]] = {}  # their names, by service
        self._due: dict[Key, None] = {}

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if (new.finishing or new.replaced_by) and (service := service_of(new)):
            self._leaving.setdefault(service, {})[new.workload] = None

    def gateway_reported(self, state: FleetState, service: Key) -> None:
        if service in self._leaving:
            self._due[service] = None
            state.woken.add(self)

    def followed(self, state: FleetState) -> None:
        leaving, self._leaving = self._leaving, {}
        for (tenant, _), names in leaving.items():
            for worker in filter(None, (state.placements.get((tenant, name)) for name in names)):
                self.placement_changed(state, None, worker)

    def tick(self, state: FleetState) -> None:
        self._due = dict.fromkeys(self._leaving)
        self.reconcile(state)

    def reconcile(self, state: FleetState) -> None:
        due, self._due = self._due, {}
        for service in due:
            for name in self._leaving.pop(service, ()):
                if worker := state.placements.get((service[0], name)):
                    self._follow_up(state, worker)

    def _follow_up(self, state: FleetState, worker: Placement) -> None:
        if worker.finishing:
            has_time = state.timing.clock() < (worker.stop_by or 0)
            if not (has_time and gateway_reports.may_be_using(state, worker)):
                lifecycle.change(state, worker, "finished", finishing=False)
        elif worker.state != "stopping":
            lifecycle.hand_over(state, worker)
        self.placement_changed(state, None, state.placements[worker.tenant, worker.workload])
