"""Makes a booking true in the cluster: first all of its pods' volumes and claims, and then their binds.

The API server checks nothing at a bind, and accepts one device in two claims. So room is freed only once
no write that relies on it can still land.
"""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial
from time import monotonic

import structlog

from moorage.backoff import Backoff
from moorage.formats.kubernetes import objects as kube
from moorage.kube import claim_writes, events
from moorage.kube.api import Refused
from moorage.kube.claim_writes import Write
from moorage.kube.cluster import Cluster
from moorage.kube.concurrency import for_each
from moorage.kube.metrics import Metrics
from moorage.kube.pending_pods import Booking
from moorage.model.errors import InvalidInput, MoorageError, Unavailable
from moorage.model.records import Placement, spec_in

AT_ONCE = 32  # bookings that write
FIRST_RETRY, LONGEST_RETRY = 0.25, 10  # seconds
LANDS_WITHIN = 65  # seconds: an API server drops a request after 60

log = structlog.get_logger()


class Binder:
    """A booking has `timeout` seconds for its volumes and claims, and as many again for its binds."""

    def __init__(
        self, cluster: Cluster, recorder: events.EventRecorder, metrics: Metrics, timeout: float
    ) -> None:
        self._cluster, self._cache, self._pending = cluster, cluster.cache, cluster.pending
        self._events, self._metrics, self._timeout = recorder, metrics, timeout
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._backoffs: dict[str, Backoff] = {}  # by the uid of a pod whose booking was given up
        self.undoing: dict[str, asyncio.Event] = {}  # by uid; set when that is over

    async def bind(self, booking: Booking) -> None:
        unbound = dict.fromkeys(booking.placements, "")
        try:
            await self._prepare(booking, monotonic() + self._timeout)
            await self._bind_all(booking, unbound, monotonic() + self._timeout)
        except MoorageError as error:
            unbound = dict.fromkeys(unbound, str(error))
        for uid in booking.placements.keys() - unbound.keys():
            self._backoffs.pop(uid, None)
        if failed := self._pending.finish(booking, list(unbound)):
            self._back_off(failed, unbound)
        self._cluster.changed.set()

    def _back_off(self, pods: list[kube.Pod], causes: dict[str, str]) -> None:
        self._backoffs = {u: own for u, own in self._backoffs.items() if u in self._cache.pending}
        backoff = self._backoffs.setdefault(
            pods[0].metadata.uid, Backoff(FIRST_RETRY, LONGEST_RETRY)
        )
        for pod in pods:
            log.warning("booking given up", pod=str(pod), cause=causes[pod.metadata.uid])
            self._events.record(pod, "Warning", "FailedScheduling", causes[pod.metadata.uid])
        self._metrics.given_up.inc(len(pods))

        def retry() -> None:
            self._pending.retry(pods)
            self._cluster.changed.set()

        asyncio.get_running_loop().call_later(backoff.next_delay(), retry)

    def _check(self, booking: Booking, *uids: str) -> None:
        for uid in uids:
            if cause := self._pending.obstacle(booking, uid):
                raise InvalidInput(cause)

    def _check_room(self, booking: Booking) -> None:
        for uid in booking.placements:
            if cause := self._pending.lost(booking, uid):
                raise InvalidInput(cause)

    # Volumes and claims

    async def _prepare(self, booking: Booking, deadline: float) -> None:
        """While volumes bind, it keeps its room and takes no turn from other bookings."""
        translator, changed = self._cache.translator, asyncio.Event()
        pods = [pod for uid in booking.placements if (pod := self._cache.pending.get(uid))]
        if not (pods := list(filter(claim_writes.has_claims, pods))):
            return
        for over in [self.undoing[uid] for uid in booking.placements if uid in self.undoing]:
            await over.wait()
        placements = [(pod, booking.placements[pod.metadata.uid]) for pod in pods]

        def next_write(pod: kube.Pod, placement: Placement) -> Write | None:
            self._check_room(booking)
            return claim_writes.next_write(translator, pod, placement)

        if plans := [partial(next_write, *pair) for pair in placements if spec_in(pair[1]).claims]:
            await self._cluster.settle()
            self._check(booking, *booking.placements)
            await for_each(plans, partial(self._write_all, deadline=deadline))
        booking.wake = changed.set
        while True:
            await self._cluster.settle()
            pods = [pod for pod in pods if not claim_writes.are_volumes_bound(translator, pod)]
            if not pods:
                return
            self._check_room(booking)
            changed.clear()
            try:
                await asyncio.wait_for(changed.wait(), deadline - monotonic())
            except TimeoutError:
                cause = f"the volumes of {pods[0].metadata.name} were not bound in time"
                raise InvalidInput(f"{cause} ({self._timeout:g} s)") from None

    async def _write_all(self, plan: Callable[[], Write | None], deadline: float) -> None:
        """A write with no answer is sent again, until the version that it names has been replaced."""
        backoff, in_doubt = Backoff(FIRST_RETRY / 8, LONGEST_RETRY), None
        cause: MoorageError
        while True:
            async with self._slots:
                await self._cluster.settle()
                if (write := in_doubt or plan()) is None:
                    return
                try:
                    await self._cluster.write_if_unchanged(*write)
                    in_doubt = None
                    continue
                except Refused as error:
                    if error.status != 409:
                        raise
                    in_doubt, cause = None, error
                except Unavailable as error:
                    log.warning("write failed", of=write.item.path, cause=str(error))
                    in_doubt, cause = write, error
            await asyncio.sleep(backoff.next_delay())
            # A 409 may mean that our own earlier try has landed, so wait until the cache shows what has.
            while not in_doubt and self._cluster.is_latest(write.item) and monotonic() < deadline:
                await asyncio.sleep(backoff.next_delay())
            if monotonic() >= deadline:
                await asyncio.sleep(LANDS_WITHIN if in_doubt else 0)
                raise InvalidInput(f"{write.item} could not be written: {cause}")

    async def undo_claims(self, pod: kube.Pod) -> None:
        """`undoing` must have its uid."""
        try:
            if write := claim_writes.next_undoing(self._cache.translator, pod):
                await self._write_all(
                    partial(next, iter([write]), None), monotonic() + self._timeout
                )
        except MoorageError as error:
            log.warning("cannot free a claim", pod=str(pod), cause=str(error))
        self.undoing.pop(pod.metadata.uid).set()

    # Binds

    async def _bind_all(self, booking: Booking, unbound: dict[str, str], deadline: float) -> None:
        """Takes out of `unbound` those that are bound, and notes the causes for the others."""
        backoff, trying, is_first = Backoff(FIRST_RETRY / 8, LONGEST_RETRY), set(unbound), True

        failed: list[tuple[kube.Pod, MoorageError]] = []

        async def bind(uid: str) -> None:
            await self._cluster.settle()
            if cause := self._pending.obstacle(booking, uid):
                unbound[uid] = cause
                trying.remove(uid)
            elif failure := await self._bind(pod := self._cache.pending[uid], booking):
                failed.append((pod, failure))
            else:
                del unbound[uid]
                trying.remove(uid)

        async def resolve_failure(attempt: tuple[kube.Pod, MoorageError]) -> None:
            uid, failure = attempt[0].metadata.uid, attempt[1]
            unbound[uid] = str(failure)
            if await self._is_bound_after(*attempt):
                del unbound[uid]
            if uid not in unbound or not (booking.keeps_room or _is_conflict(failure)):
                trying.remove(uid)

        while trying and (is_first or monotonic() < deadline):
            if not is_first:
                await asyncio.sleep(backoff.next_delay())
            async with self._slots:
                if is_first and len(trying) > 1:  # no member is bound until all have room
                    await self._cluster.settle()
                    self._check(booking, *trying)
                await for_each([uid for uid in unbound if uid in trying], bind)
            while failed:  # which may take long, and so has no turn
                await resolve_failure(failed.pop())
            is_first = False

    async def _bind(self, pod: kube.Pod, booking: Booking) -> MoorageError | None:
        own, node = pod.metadata, booking.placements[pod.metadata.uid].node
        binding = {
            "metadata": {"name": own.name, "uid": own.uid, "resourceVersion": own.resource_version},
            "target": {"kind": "Node", "name": node},
        }
        try:
            await self._cluster.api.call("POST", f"{pod.path}/binding", binding)
        except MoorageError as error:
            if not _is_conflict(error):
                log.warning("bind failed", pod=str(pod), node=node, cause=str(error))
                self._metrics.failed_binds.inc()
            return error
        self._metrics.binds.inc()
        self._events.record(pod, "Normal", "Scheduled", f"assigned {pod} to {node}")
        return None

    async def _is_bound_after(self, pod: kube.Pod, failure: MoorageError) -> bool:
        """Whether the pod is bound despite `failure`. If so its room is kept until the watch shows it.

        A bind with no answer may still be on its way. It names the pod's version, so any write to
        the pod stops it for good.
        """
        backoff = Backoff(2 * FIRST_RETRY, LONGEST_RETRY)
        while pod.metadata.uid in self._cache.pending:
            try:
                if not _is_conflict(failure):
                    message = f"{failure} (attempt {secrets.token_hex(2)})"
                    await events.mark_unscheduled(self._cluster, pod, "SchedulerError", message)
                    return False
            except MoorageError as error:
                log.warning("cannot mark a pod", pod=str(pod), cause=str(error))
            try:
                now = await self._cluster.read_again(pod)
                is_stopped = now.metadata.resource_version != pod.metadata.resource_version
                if is_stopped or not isinstance(failure, Unavailable):
                    return now.metadata.uid == pod.metadata.uid and bool(now.spec.node_name)
            except MoorageError as error:
                log.warning("cannot tell if a pod is bound", pod=str(pod), cause=str(error))
            await asyncio.sleep(backoff.next_delay())
        return False


def _is_conflict(error: MoorageError) -> bool:
    return isinstance(error, Refused) and error.status == 409
