"""A pod's placement in the scheduler's fleet, where a workload is named by its pod's uid. No I/O."""

from moorage.fleet.fleet import Fleet, cycle_of, state_of
from moorage.fleet.workloads import lifecycle
from moorage.kube.settings import Tenants
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload


class Placements:
    """Also tells whether a placement was made on facts that have changed since."""

    def __init__(self, fleet: Fleet, *, preempt: bool) -> None:
        self.state, self.cycle = state_of(fleet), cycle_of(fleet)
        self.state.lock.acquire()  # for good: one thread has this fleet, and changes it outside its cycle
        self.tenants = Tenants(self.state, preempt=preempt)
        self._tenant_of: dict[str, str | None] = {}
        self.version = 0  # counts the changes that we did not book
        self._changed_at: dict[str, int] = {}  # by node
        self._repelled_at = 0  # when a pod with an anti-affinity last came

    def get(self, uid: str) -> Placement | None:
        return self.state.placements.get((self._tenant_of.get(uid), uid))

    def expect(self, workload: Workload) -> None:
        """Call this before the fleet is given `workload`. Its earlier placement is released."""
        self.release(workload.name)
        self.tenants.declare(workload.tenant)
        self._tenant_of[workload.name] = workload.tenant

    def release(self, uid: str) -> None:
        if placement := self.get(uid):
            lifecycle.release(self.state, placement, "released")
        self._tenant_of.pop(uid, None)

    def note_change(self, node: str, *, repels: bool = False) -> None:
        self.version += 1
        self._changed_at[node] = self.version
        if repels:
            self._repelled_at = self.version

    def forget_node(self, node: str) -> None:
        self._changed_at.pop(node, None)

    def is_stale(self, placement: Placement, as_of: int) -> bool:
        """Rules about pods reach past one node."""
        if spec_in(placement).terms:
            return self.version > as_of
        return max(self._changed_at.get(placement.node or "", 0), self._repelled_at) > as_of
