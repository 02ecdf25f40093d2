"""The controllers that act on each workload's own timers, and forget those that ended long ago."""

import heapq

from moorage.fleet.state import Controller, FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model.records import Placement

NEVER = float("inf")

Timer = tuple[float, int, str, str]  # when, and the placement's id, tenant and name


def due_at(placement: Placement) -> float:
    times = placement.expires_at, placement.deadline, placement.ready_by
    return min([at for at in times if at is not None], default=NEVER)


class Expiry(Controller):
    """A heap that is tidied lazily. A renewal adds nothing: the old timer is set again when it fires."""

    def __init__(self) -> None:
        self.heap: list[Timer] = []

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if new.expires_at is new.deadline is new.ready_by is None or new.state == "ended":
            return
        if old is None or due_at(new) < due_at(old):
            if len(self.heap) > 2 * len(state.placements) + 1_024:  # mostly of workloads now gone
                self.heap = [timer for timer in self.heap if _placement(state, timer)]
                heapq.heapify(self.heap)
            heapq.heappush(self.heap, (due_at(new), new.id, new.tenant or "", new.workload))

    def followed(self, state: FleetState) -> None:
        """Sets renewed timers again as they come due, or a takeover would have them all to do."""
        now = state.timing.clock()
        while self.heap and self.heap[0][0] <= now:
            placement = _placement(state, self.heap[0])
            if placement is not None and due_at(placement) <= now:
                return
            heapq.heappop(self.heap)
            if placement is not None:
                self.placement_changed(state, None, placement)

    def tick(self, state: FleetState) -> None:
        now = state.timing.clock()
        while self.heap and self.heap[0][0] <= now:
            placement = _placement(state, heapq.heappop(self.heap))
            if placement is not None and due_at(placement) <= now:
                lifecycle.expire(state, placement, now)
            elif placement is not None:
                self.placement_changed(state, None, placement)


def _placement(state: FleetState, timer: Timer) -> Placement | None:
    _, id, tenant, name = timer
    placement = state.placements.get((tenant or None, name))
    return placement if placement is not None and placement.id == id else None


class ForgetEnded(Controller):
    def tick(self, state: FleetState) -> None:
        horizon = state.timing.clock() - state.timing.keep_ended
        while state.ended and (next(iter(state.ended.values())).since or 0) <= horizon:
            state.ended.popitem(last=False)
