"""Gives pending pods to the fleet, singly or as a gang, or else keeps the cause. No I/O.

A group with no bound pod is placed as one gang, or queued as one. Once it has a bound pod, others join it
singly, in that pod's domain.
"""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec import structs

from moorage.fleet import transaction
from moorage.fleet.gangs import commands as gangs
from moorage.fleet.gangs.search import GangSearch, Job
from moorage.fleet.queue import line
from moorage.fleet.workloads import placing
from moorage.formats.kubernetes import groups
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.footprints import Footprint
from moorage.formats.kubernetes.resource_claims import charged_once
from moorage.kube.bound_pods import bound_at
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.pod_groups import Group
from moorage.model.errors import InvalidInput
from moorage.model.gangs import Gang, GangRecord
from moorage.model.records import Placement
from moorage.model.selectors import Selector
from moorage.model.workload import Workload, assemble, spec_of


class Submitter:
    """Call its `submit` methods inside the fleet's cycle. Room for future workers is held for `hold`."""

    def __init__(self, cache: ClusterCache, hold: float) -> None:
        self._cache, self._placements, self._state = cache, cache.placements, cache.placements.state
        self._hold = hold
        self.blocked: dict[str, str] = {}  # by uid, the cause
        self.domains: dict[str, Selector] = {}  # by uid, where a pod must join its gang
        self._translated: dict[str, Workload | InvalidInput] = {}

    def forget(self, uid: str) -> None:
        self._translated.pop(uid, None)
        self.domains.pop(uid, None)
        self.blocked.pop(uid, None)

    def translate(self, pod: kube.Pod) -> Workload | InvalidInput:
        uid = pod.metadata.uid
        if uid not in self._translated:
            with self._cache.dependents.reading(uid):
                try:
                    self._translated[uid] = self._workload(uid, pod, like=pod)
                except InvalidInput as error:
                    self._translated[uid] = error.with_traceback(None)
        return self._translated[uid]

    def _workload(self, name: str, pod: kube.Pod, like: kube.Pod) -> Workload:
        translator, life = self._cache.translator, self._cache.life_of(like)
        workload = translator.pending(name, pod, Footprint.of(pod))
        return translator.with_life(workload, like, structs.replace(life, wait=True))

    def _block(self, pod: kube.Pod, cause: object) -> None:
        self._placements.release(pod.metadata.uid)
        self.blocked[pod.metadata.uid] = str(cause)

    # Single pods

    def submit(self, pod: kube.Pod) -> None:
        workload = self.translate(pod)
        if isinstance(workload, InvalidInput):
            self._block(pod, workload)
        else:
            self._submit(pod, workload)

    def _submit(self, pod: kube.Pod, workload: Workload) -> None:
        """One that means the same as before keeps its place in the queue, and any promise."""
        old = self._placements.get(workload.name)
        self.blocked.pop(workload.name, None)
        if old is None or (old.node is None and (old.gang or old.request != workload)):
            self._placements.expect(workload)
            try:
                placing.place_or_enqueue(self._state, workload, self._since([pod]))
            except InvalidInput as error:
                self._block(pod, error)

    def _since(self, pods: Sequence[kube.Pod]) -> float:
        """So that a new leader has the same line."""
        now = self._state.timing.clock()
        return min(now, *(kube.seconds(pod.metadata.creation_timestamp) or now for pod in pods))

    # Groups

    def submit_group(self, group: Group, booked: Collection[str]) -> list[kube.Pod]:
        """Returns those that it has submitted or blocked: its pending pods that are not `booked`."""
        pending = [pod for uid, pod in group.pods.items() if uid in self._cache.pending]
        waiting = sorted(
            (pod for pod in pending if pod.metadata.uid not in booked),
            key=lambda pod: (pod.metadata.creation_timestamp, pod.metadata.name),
        )
        bound = group.bound(self._placements)
        if not (bound or len(waiting) < len(pending)) and not waiting:
            self.drop_placeholders(group)
        if not (waiting or (bound and group.is_new)):
            return []
        try:
            with self._cache.dependents.reading(group.key):
                rule = groups.rule_of(group.key, group.live(), self._cache.references)
                if bound:
                    self._join(group, rule, waiting, bound)
                elif len(waiting) < len(pending):
                    raise InvalidInput(_waits_for_first(group))
                else:
                    self._form(group, rule, waiting)
        except InvalidInput as error:
            for pod in waiting:
                own = self._translated.get(pod.metadata.uid)
                self._block(pod, own if isinstance(own, InvalidInput) else error)
            if len(waiting) == len(pending) and not bound:
                self.drop_placeholders(group)
        group.is_new = False
        return waiting

    def _form(self, group: Group, rule: groups.Rule, waiting: list[kube.Pod]) -> None:
        done = group.in_phase("Succeeded")
        groups.first_members(group.key, rule, waiting, done)  # before the work of translating them
        workloads = {pod.metadata.uid: self.translate(pod) for pod in waiting}
        ready = {uid: own for uid, own in workloads.items() if isinstance(own, Workload)}
        try:
            usable = [pod for pod in waiting if pod.metadata.uid in ready]
            pods = groups.first_members(group.key, rule, usable, done)
        except InvalidInput:
            pod = next(pod for pod in waiting if pod.metadata.uid not in ready)
            cause = f"{pod.metadata.name} {workloads[pod.metadata.uid]}"
            raise InvalidInput(f"waits for its group {group.key.name}, in which {cause}") from None
        members = list(charged_once(ready[pod.metadata.uid] for pod in pods))
        if not all(spec_of(member).may_preempt for member in members):
            members = list(map(_never_preempting, members))
        placeholders = self._placeholders_for(group, pods[0], rule.size - len(members))
        gang = Gang("new", members + placeholders, rule.within, rule.near, stop_together=False)
        first = self._placements.get(members[0].name)
        old = first and self._state.gangs.get((first.tenant, first.gang or ""))
        chosen = {member.name for member in members}
        if not (old and old.state == "queued" and structs.replace(old.gang, name="new") == gang):
            placing.check_size(self._state, len(gang.members))
            self.drop_placeholders(group)
            for member in gang.members:
                self._placements.expect(member)
            group.placeholders = [placeholder.name for placeholder in placeholders]
            named = structs.replace(gang, name=group.new_gang_name())
            record = GangRecord(gang=named, state="queued", since=self._since(pods))
            if gangs.try_start(self._state, record) is not None:
                gangs.enqueue(self._state, record, "queued")
        for pod in waiting:
            if (uid := pod.metadata.uid) in chosen:
                self.blocked.pop(uid, None)
            else:
                self._block(pod, _waits_for_first(group) if uid in ready else workloads[uid])

    def _join(
        self, group: Group, rule: groups.Rule, waiting: list[kube.Pod], bound: list[Placement]
    ) -> None:
        domain = rule.domain_of(self._state.engine.account_of(bound[0]).machine.labels)
        joining = []
        for pod in waiting:
            if isinstance(workload := self.translate(pod), InvalidInput):
                self._block(pod, workload)
            else:
                joining.append((pod, groups.confined(workload, domain)))
                self.domains[workload.name] = domain
        missing = rule.size - len(bound) - len(group.in_phase("Succeeded"))
        rest = [workload for _, workload in joining[: max(missing, 0)]]
        if group.is_new:
            leader = next(filter(groups.is_leader, group.live()), None)
            future = self._placeholders_for(group, leader, missing - len(rest)) if leader else []
            self._finish_gang(group, rest, [groups.confined(own, domain) for own in future])
        if missing > 1 and group.key.api != "lws" and not self._could_all_fit(rest, missing):
            joining = [(pod, _never_preempting(workload)) for pod, workload in joining]
        for pod, workload in joining:
            if group.placeholders and self._placements.get(workload.name) is None:
                self._take_over(group.placeholders.pop(), workload)
            self._submit(pod, workload)

    def _could_all_fit(self, rest: list[Workload], missing: int) -> bool:
        """With victims. The missing pods queue singly, and none may evict unless all would then fit."""
        queue = self._placements.cycle.queue
        found = [placement for own in rest if (placement := self._placements.get(own.name))]
        if any(own.node or own.id in queue.reservations.promises for own in found):
            return True  # that was judged before
        return len(rest) == missing and bool(line.victims_for(self._state, queue, Job(rest)))

    def _finish_gang(
        self, group: Group, rest: list[Workload], placeholders: list[Workload]
    ) -> None:
        """The last leader had bound a part of it. Placed one by one, a small pod could take the only room
        that a large one has, so the rest are placed together.
        """
        for member in rest + placeholders:
            self._placements.expect(member)
        group.placeholders = [placeholder.name for placeholder in placeholders]
        with transaction.Transaction(self._state) as booking:
            job = Job(rest + placeholders)
            if job.members and GangSearch(self._state, booking, job).run():
                booking.commit("placed")

    # Room for future workers

    def _placeholders_for(self, group: Group, leader: kube.Pod, count: int) -> list[Workload]:
        if group.key.api != "lws" or count <= 0 or self.is_hold_over(leader):
            return []
        worker = groups.future_worker(leader, self._cache.references)
        workload = self._workload("worker", worker, like=leader)
        return [workload.named(f"{leader.metadata.uid}/{index}") for index in range(count)]

    def is_hold_over(self, leader: kube.Pod) -> bool:
        since = bound_at(leader) if leader.spec.node_name else None
        return since is not None and self._state.timing.clock() > since + self._hold

    def _take_over(self, placeholder: str, workload: Workload) -> None:
        """That room is its own, whatever the queue has reserved there since."""
        state, held = self._state, self._placements.get(placeholder)
        self._placements.release(placeholder)
        if held is not None and held.node is not None:
            there = np.arange(state.engine.columns.width) == state.engine.account_of(held).row
            self._placements.expect(workload)
            with self._placements.cycle.queue.reservations.as_seen_by(state, None, is_first=True):
                if placement := transaction.best_placement(state, workload, there):
                    transaction.book(state, placement, "placed")

    def drop_placeholders(self, group: Group) -> None:
        while group.placeholders:
            self._placements.release(group.placeholders.pop())


def _never_preempting(workload: Workload) -> Workload:
    return assemble(workload.name, structs.replace(spec_of(workload), may_preempt=False))


def _waits_for_first(group: Group) -> str:
    return f"waits for the first pods of its group {group.key.name} to be bound"
