"""An index from each service to its workloads that are on nodes, with when those last changed."""

from collections.abc import Iterable

from moorage.model.records import Placement, spec_in
from moorage.model.services import Expected
from moorage.model.workload import Key


def service_of(placement: Placement) -> Key | None:
    service = spec_in(placement).life.service
    return None if service is None else (placement.tenant, service)


class ServiceIndex:
    def __init__(self) -> None:
        self.workers: dict[Key, dict[int, Placement]] = {}  # by id
        self.expected: dict[Key, dict[str, Expected]] = {}  # by the name of a deployment
        self.last_emptied = 0  # stands for the last change of every service that has no workers
        self._last_change: dict[Key, int] = {}
        self.changed: set[Key] | None = None  # gathered for one who gives a set, and empties it

    def update(self, service: Key, placement: Placement, change: int) -> None:
        workers = self.workers.setdefault(service, {})
        if placement.state in ("queued", "ended"):
            workers.pop(placement.id, None)
        else:
            workers[placement.id] = placement
        if not workers:
            del self.workers[service]
        self._note_change(service, change)

    def expect(self, service: Key, deployment: str, expected: Expected | None, change: int) -> None:
        own = self.expected.setdefault(service, {})
        before = own.pop(deployment, None)
        if expected is not None:
            own[deployment] = expected
        if not own:
            del self.expected[service]
        if before != expected:
            self._note_change(service, change)

    def _note_change(self, service: Key, change: int) -> None:
        self._last_change[service] = change
        if self.changed is not None:
            self.changed.add(service)
        if service not in self.workers and service not in self.expected:
            del self._last_change[service]
            self.last_emptied = change

    def node_changed(self, placements: Iterable[Placement], change: int) -> None:
        """A node's holds and address bear on the workers that are there."""
        for service in filter(None, map(service_of, placements if self.workers else ())):
            self._note_change(service, change)

    def may_have_changed(self, service: Key, after: int) -> bool:
        return self._last_change.get(service, self.last_emptied) > after
