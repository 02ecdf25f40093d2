"""The controllers, and the context manager that runs them around every command."""

from moorage.fleet.deployments.controller import Deployments
from moorage.fleet.drain.controller import Drains
from moorage.fleet.drain.rollouts import Rollouts
from moorage.fleet.gangs.controller import Gangs
from moorage.fleet.nodes.health import Health
from moorage.fleet.queue.controller import Queue
from moorage.fleet.queue.recent_use import RecentUses
from moorage.fleet.services.leaving import LeavingWorkers
from moorage.fleet.state import Controller, FleetState
from moorage.fleet.workloads.expiry import Expiry, ForgetEnded
from moorage.model.errors import Conflict


class Cycle:
    """`with cycle as state:` holds the lock, ends leases before the command, and reconciles after it.

    So a lease ends on time even for a caller that never ticks, and room that a command frees goes to
    what waits for it before any newcomer.
    """

    def __init__(self, state: FleetState) -> None:
        self._state = state
        recent_uses = RecentUses()
        self.expiry, self.drains, self.queue = Expiry(), Drains(state), Queue(state, recent_uses)
        self.deployments = Deployments()
        self.controllers: tuple[Controller, ...] = (
            self.expiry,
            Health(),
            LeavingWorkers(),
            Rollouts(),
            self.drains,  # before the queue, which would otherwise take all the room that comes free
            Gangs(),
            *([recent_uses] if state.sharing.queue_order == "fair" else []),
            self.queue,
            self.deployments,  # after the queue, so that a new replica takes no room from what waits
            ForgetEnded(),
        )
        state.set_controllers(self.controllers)

    def __enter__(self) -> FleetState:
        state = self._state
        state.lock.acquire()
        try:
            if state.engine.strategy.in_callback:
                raise Conflict("a strategy cannot change the fleet that it is deciding for")
            if self.expiry.heap:
                self.expiry.tick(state)
            if state.woken:
                self.reconcile()
        except BaseException:
            state.lock.release()
            raise
        return state

    def __exit__(self, *_: object) -> None:
        try:
            if self._state.woken:
                self.reconcile()
        finally:
            self._state.lock.release()

    def tick(self) -> None:
        with self as state:
            for controller in self.controllers:
                state.woken.discard(controller)
                controller.tick(state)

    def reconcile(self) -> None:
        state = self._state
        while state.woken:
            controller = next(c for c in self.controllers if c in state.woken)
            state.woken.remove(controller)
            controller.reconcile(state)
