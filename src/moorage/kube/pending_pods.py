"""Runs the fleet's cycle for the pods that wait, and hands out what it books. No I/O.

A pending pod is in one of these at a time:

    _to_submit       new or changed, and not yet given to the fleet
    blocked          needs something that no node can give, such as a missing claim or the rest of its group
    the queue        fits no node now
    a `Booking`      has room, and is being bound
    _backing_off     its booking was given up, and it is tried again after a pause
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from moorage.fleet.changes import Change
from moorage.fleet.workloads import placing
from moorage.formats.kubernetes import groups
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.groups import GroupKey
from moorage.formats.kubernetes.resource_claims import with_gpu
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.submitter import Submitter
from moorage.model.errors import InvalidInput
from moorage.model.records import Placement, spec_in

SLICE_SECONDS = 0.05  # of one call of `schedule`, so that writes and the lease go on between calls


@dataclass(eq=False)
class Booking:
    """Room for one pod, or for the pods of a gang. `wake` is called when one of them has changed."""

    placements: dict[str, Placement]  # by uid
    as_of: int  # `Placements.version`
    keeps_room: bool = False  # after a bind that fails: it is in a group, or has preempted
    is_running: bool = True  # its writes may still be under way
    changed: set[str] = field(default_factory=set)
    wake: Callable[[], None] = lambda: None


@dataclass
class Outcome:
    """Of one call of `schedule`."""

    bookings: list[Booking]
    refused: list[str]
    changes: list[Change]


class PendingPods:
    def __init__(self, cache: ClusterCache, hold: float) -> None:
        self._cache, self._placements = cache, cache.placements
        self.submitter = Submitter(cache, hold)
        self.bookings: dict[str, Booking] = {}  # by uid, until the pod is seen on its node
        self._backing_off: set[str] = set()
        self._to_submit: dict[str | GroupKey, None] = {}
        self._is_sorted = True

    @property
    def has_pods_to_submit(self) -> bool:
        return bool(self._to_submit)

    def catch_up(self) -> bool:
        """Take the cluster's changes. Only after True may the methods below be called."""
        if not self._cache.catch_up():
            return False
        changed, self._cache.changed = self._cache.changed, {}
        for key in changed:
            if isinstance(key, GroupKey):
                self._submit_later(key)
            else:
                self._note(key)
        return True

    def _note(self, uid: str) -> None:
        cache, booking = self._cache, self.bookings.get(uid)
        self.submitter.forget(uid)
        if booking is not None:
            booking.changed.add(uid)
            booking.wake()
            if booking.is_running and self._placements.get(uid) is None:
                self._keep_devices(booking.placements[uid], is_kept=True)
        if uid in cache.pending:
            if booking is None and uid not in self._backing_off:
                group = cache.group_of(cache.pending[uid])
                self._submit_later(group.key if group else uid)
        elif uid in cache.bound.node_of or not (booking and booking.is_running):
            self._backing_off.discard(uid)
            self.bookings.pop(uid, None)
            if uid not in cache.bound.node_of:
                self._placements.release(uid)

    def _keep_devices(self, booked: Placement, *, is_kept: bool) -> None:
        """Its node is gone, and yet a write of its claims may still land."""
        state = self._placements.state
        for claim in (claim for claim in spec_in(booked).claims if claim.kind == "device"):
            name, allocation = (
                f"{booked.workload} {claim.name}",
                claim.allocation if is_kept else None,
            )
            if state.engine.inventories["device"].hold(name, allocation):
                state.items_freed()

    def _submit_later(self, key: str | GroupKey) -> None:
        self._to_submit[key], self._is_sorted = None, False

    # The cycle

    def schedule(self, *, tick: bool = False) -> Outcome:
        cycle, submitted = self._placements.cycle, list[str]()
        with cycle:
            pass  # room that has come free goes to the queue before any new pod
        for key in self._next_to_submit(until=monotonic() + SLICE_SECONDS):
            with cycle:
                submitted += self._submit(key)
        if tick:
            self._end_holds()
            cycle.tick()
        # The queue may have placed a member of a group that has changed, and must be formed anew.
        while stale := list(filter(self._has_new_room, self._to_submit)):
            for key in stale:
                del self._to_submit[key]
                with cycle:
                    submitted += self._submit(key)
        changes = self._placements.state.journal.take()
        bookings = self._bookings_in(changes)
        return Outcome(bookings, [uid for uid in submitted if uid not in self.bookings], changes)

    def _has_new_room(self, key: str | GroupKey) -> bool:
        group = self._cache.groups.get(key) if isinstance(key, GroupKey) else None
        return group is not None and any(
            uid in self._cache.pending
            and uid not in self.bookings
            and (own := self._placements.get(uid))
            and own.node
            for uid in group.pods
        )

    def _next_to_submit(self, until: float) -> Iterator[str | GroupKey]:
        if not self._is_sorted:
            self._to_submit = dict.fromkeys(sorted(self._to_submit, key=self._order))
            self._is_sorted = True
        for key in list(self._to_submit):
            del self._to_submit[key]
            yield key
            if monotonic() > until:
                return

    def _order(self, key: str | GroupKey) -> tuple[bool, bool, int, str]:
        """What the last leader had begun goes first: a gang that is partly bound, then a preemptor."""
        cache = self._cache
        if isinstance(key, GroupKey):
            pods = cache.groups[key].live() if key in cache.groups else []
        else:
            pods = [cache.pending[key]] if key in cache.pending else []
        return (
            not any(pod.spec.node_name for pod in pods),
            not any(pod.status.nominated_node_name for pod in pods),
            -max((pod.spec.priority or 0 for pod in pods), default=0),
            min((pod.metadata.creation_timestamp for pod in pods), default=""),
        )

    def _submit(self, key: str | GroupKey) -> list[str]:
        cache = self._cache
        if isinstance(key, GroupKey):
            if (group := cache.groups.get(key)) is None:
                return []
            booked = {uid for uid in group.pods if uid in self.bookings or uid in self._backing_off}
            return [pod.metadata.uid for pod in self.submitter.submit_group(group, booked)]
        placement, pod = self._placements.get(key), cache.pending.get(key)
        if pod is None or key in self.bookings or (placement and placement.node):
            return []
        self.submitter.submit(pod)
        return [key]

    def _end_holds(self) -> None:
        for group in self._cache.groups.values():
            leaders = filter(groups.is_leader, group.live()) if group.placeholders else ()
            if any(map(self.submitter.is_hold_over, leaders)):
                self.submitter.drop_placeholders(group)

    def _bookings_in(self, changes: list[Change]) -> list[Booking]:
        found: dict[object, Booking] = {}
        for change in changes:
            if change.cause != "placed" or not isinstance(placed := change.value, Placement):
                continue
            uid, now = placed.workload, self._placements.get(placed.workload)
            if (pod := self._cache.pending.get(uid)) and now and now.id == placed.id:
                new = Booking({}, self._placements.version)
                booking = self.bookings[uid] = found.setdefault(placed.gang or placed.id, new)
                booking.placements[uid] = placed
                booking.keeps_room |= bool(
                    self._cache.group_of(pod) or pod.status.nominated_node_name
                )
                if placed.queued_at is not None:  # it may have changed since it was queued
                    booking.changed.add(uid)
        return list(found.values())

    # Bookings

    def is_refused(self, uid: str) -> bool:
        placement = self._placements.get(uid)
        return placement.state == "queued" if placement else uid in self.submitter.blocked

    def lost(self, booking: Booking, uid: str) -> str | None:
        """Why the pod no longer has the room that was booked, or None if it has."""
        booked, placement = booking.placements[uid], self._placements.get(uid)
        if uid not in self._cache.pending:
            return "a pod is no longer pending"
        if placement is None or placement.id != booked.id or placement.state == "stopping":
            return f"the room on {booked.node} is lost"
        group = self._cache.group_of(pod := self._cache.pending[uid])
        if (
            group
            and groups.is_leader(pod)
            and not all(map(self._placements.get, group.placeholders))
        ):
            return "the room for its workers is lost"
        return None

    def obstacle(self, booking: Booking, uid: str) -> str | None:
        """Why the pod can no longer be bound to its node, or None if it can."""
        if cause := self.lost(booking, uid):
            return cause
        pod, placement = self._cache.pending[uid], self._placements.get(uid)
        assert placement is not None
        if uid in booking.changed or self._placements.is_stale(placement, booking.as_of):
            if isinstance(workload := self.submitter.translate(pod), InvalidInput):
                return f"{pod.metadata.name} {workload}"
            # Which of a claim's pods is charged for its GPUs may have changed, and is no matter here.
            workload = with_gpu(workload, spec_in(placement).request.get("gpu", 0))
            if not placing.still_fits(self._placements.state, placement, workload):
                return f"{pod.metadata.name} no longer fits {placement.node}"
        return None

    def finish(self, booking: Booking, unbound: list[str]) -> list[kube.Pod]:
        """Its writes are over. Free the room of the pods `unbound`, and return those to `retry`."""
        booking.is_running = False
        for booked in booking.placements.values():
            self._keep_devices(booked, is_kept=False)
        failed = [self._cache.pending[uid] for uid in unbound if uid in self._cache.pending]
        for uid in (pod.metadata.uid for pod in failed):
            del self.bookings[uid]
            self._placements.release(uid)
            self._backing_off.add(uid)
        for group in {self._cache.group_of(pod) for pod in failed}:
            if group is not None and not group.bound(self._placements):
                self.submitter.drop_placeholders(group)
        self._cache.changed |= {
            uid: None for uid in booking.placements if uid not in self._cache.pending
        }
        return failed

    def retry(self, pods: list[kube.Pod]) -> None:
        for uid in (pod.metadata.uid for pod in pods):
            self._backing_off.discard(uid)
            self._cache.changed[uid] = None
