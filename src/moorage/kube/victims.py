"""Turns the fleet's promises into the pods to nominate and to evict. No I/O.

A victim is evicted only while a promise still needs it. Otherwise it is put back as it was.

A gang goes whole. All its pods are marked before any is evicted, and each mark says how many they are.
So if a new leader finds an unmarked pod, none has been evicted. If it finds too few pods, some have.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moorage.fleet.changes import Change
from moorage.fleet.queue.heads import job_of
from moorage.formats.kubernetes import objects as kube
from moorage.kube.bound_pods import DISRUPTED
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.pending_pods import PendingPods
from moorage.kube.pod_groups import Group
from moorage.model.records import Placement
from moorage.model.sharing import Promise

SPARED_SECONDS = 30  # after its eviction was refused

_GANG_SIZE = re.compile(r", with its gang of (\d{1,9})$")


class Preemption(NamedTuple):
    nominated: list[tuple[kube.Pod, str]]  # with their nodes
    victims: list[kube.Pod]
    message: str


class Victims:
    def __init__(self, cache: ClusterCache, pending: PendingPods) -> None:
        self._cache, self._pending, self._placements = cache, pending, cache.placements
        self._state, self._queue = cache.placements.state, cache.placements.cycle.queue
        self._chosen = cache.bound.victims
        self.evicting: set[str] = set()  # until they are seen to terminate
        self._refused: set[int] = set()  # ids that were put back, while a promise has them

    def take(self, changes: Sequence[Change]) -> list[Preemption]:
        """After each cycle, with its changes."""
        made = {}
        for value in (change.value for change in changes):
            if isinstance(value, Promise):
                made[value.waiter] = value
            elif isinstance(value, Placement) and value.cause == "preempted" and value.node:
                self._note_victim(value)
        self.evicting &= self._chosen
        promises = self._state.table(Promise)
        left = {self._id_of(uid) for uid in self._chosen - self.evicting if self._is_bound(uid)}
        due = (
            promise
            for promise in (promises.values() if left else made.values())
            if promise.waiter in self._queue.reservations.promises
            and (promise.waiter in made or not left.isdisjoint(promise.victims))
        )
        return [self._preemption(promise) for promise in due if self._can_be_kept(promise)]

    def _can_be_kept(self, promise: Promise) -> bool:
        """If not, `take_unneeded` puts its victims back, and the fleet chooses again."""
        stopping = self._queue.promises.stopping(promise.waiter)
        uids = (victim.workload for victim in stopping if victim.workload in self._chosen)
        marked = filter(self._cache.bound.is_marked, filter(None, map(self._cache.pods.get, uids)))
        return self._refused.isdisjoint(promise.victims) and not any(
            group.bound(self._placements) and not self._is_partly_evicted(group)
            for group in filter(None, set(map(self._cache.group_of, marked)))
        )

    def _note_victim(self, victim: Placement) -> None:
        """One that is not bound yet loses only its booking."""
        uid, now = victim.workload, self._placements.get(victim.workload)
        pod = self._cache.pods.get(uid)
        if now is None or now.id != victim.id:
            return
        if booking := self._pending.bookings.get(uid):
            booking.wake()
        if pod is not None and not (pod.metadata.deletion_timestamp or pod.has_ended):
            self._chosen.add(uid)
        elif pod is None and not booking and uid not in self._cache.bound.node_of:
            self._cache.changed[uid] = None  # a placeholder, which is then released

    def _id_of(self, uid: str) -> int:
        placement = self._placements.get(uid)
        return placement.id if placement and placement.preempted_by else 0

    def _is_bound(self, uid: str) -> bool:
        return uid in self._cache.bound.node_of

    def _preemption(self, promise: Promise) -> Preemption:
        pods, waiter = self._cache.pods, self._queue.waiting.find(promise.waiter)[1].placement
        members = zip(job_of(self._state, waiter).members, promise.nodes, strict=True)
        nominated = [(pods[member.name], node) for member, node in members if member.name in pods]
        uids = (victim.workload for victim in self._queue.promises.stopping(promise.waiter))
        group = self._cache.group_of(first := nominated[0][0])
        by = f"the group {group.key.namespace}/{group.key.name}" if group else str(first)
        return Preemption(nominated, self._start(list(uids)), f"preempted by {by}")

    def _start(self, uids: list[str]) -> list[kube.Pod]:
        """With all that are chosen of their groups, since a gang goes whole."""
        for group in {self._cache.group_of(self._cache.pods.get(uid)) for uid in uids}:
            uids += group.pods if group else ()
        due = [
            uid for uid in dict.fromkeys(uids) if uid in self._chosen and uid not in self.evicting
        ]
        due = list(filter(self._is_bound, due))
        self.evicting.update(due)
        return [self._cache.pods[uid] for uid in due]

    def marks(self, victims: Sequence[kube.Pod], message: str) -> list[tuple[kube.Pod, str]]:
        """Each with what to write on it."""
        sizes = Counter(map(self._cache.group_of, victims))
        for group in filter(None, sizes):
            if self._is_partly_evicted(group):
                sizes[group] = max(sizes[group], *map(_size_in_mark, group.pods.values()))
        groups = ((pod, self._cache.group_of(pod)) for pod in victims)
        return [
            (pod, f"{message}, with its gang of {sizes[group]}" if group else message)
            for pod, group in groups
        ]

    def _is_partly_evicted(self, group: Group) -> bool:
        """By us. A member that a drain has evicted is no reason to evict the rest."""
        marked = list(filter(self._cache.bound.is_marked, group.pods.values()))
        if marked and any(map(_is_evicted, group.pods.values())):
            return True
        has_unmarked = any(
            pod.spec.node_name and not self._cache.bound.is_marked(pod) for pod in group.live()
        )
        return not has_unmarked and len(marked) < max(map(_size_in_mark, marked), default=0)

    def is_needed(self, pods: Sequence[kube.Pod]) -> bool:
        ids = {self._id_of(pod.metadata.uid) for pod in pods}
        return any(
            not ids.isdisjoint(own.victims) for own in self._queue.reservations.promises.values()
        )

    def take_unneeded(self) -> tuple[list[kube.Pod], list[kube.Pod]]:
        """Once every pod is submitted. Returns the pods to evict all the same, and those put back.

        The first are the rest of a gang whose eviction has begun.
        """
        to_evict, put_back = list[kube.Pod](), list[kube.Pod]()
        for uid in self._chosen - self.evicting:
            if not self._id_of(uid):
                self._chosen.remove(uid)
            elif self._is_bound(uid) and uid not in self.evicting:
                group = self._cache.group_of(self._cache.pods[uid])
                if group and self._is_partly_evicted(group):
                    to_evict += self._start([uid])
                else:
                    put_back.append(self._cache.pods[uid])
                    self.put_back(uid)
        return to_evict, put_back

    def put_back(self, uid: str, *, is_refused: bool = False) -> None:
        """The fleet then looks for other victims, if it still needs any."""
        if is_refused:
            self._cache.spared[uid] = self._state.timing.clock() + SPARED_SECONDS
            self._refused.add(self._id_of(uid))
        self.evicting.discard(uid)
        if uid in self._chosen:
            self._chosen.remove(uid)
            self._cache.look_again(uid)
            self._placements.release(uid)

    def tick(self) -> None:
        now, promises = self._state.timing.clock(), self._queue.reservations.promises.values()
        self._refused = {id for id in self._refused if any(id in own.victims for own in promises)}
        for uid in [uid for uid, until in self._cache.spared.items() if until < now]:
            del self._cache.spared[uid]
            self._cache.look_again(uid)


def _is_evicted(pod: kube.Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp and pod.condition(DISRUPTED))


def _size_in_mark(pod: kube.Pod) -> int:
    mark = pod.condition(DISRUPTED)
    found = _GANG_SIZE.search(mark.message) if mark and mark.status == "True" else None
    return int(found[1]) if found else 0
