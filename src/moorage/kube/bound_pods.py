"""Charges each pod that has a node to the fleet, whoever put it there. No I/O."""

import structlog
from msgspec import structs

from moorage.fleet.drain import holds
from moorage.fleet.workloads import adoption, lifecycle
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.footprints import Footprint, state_of_bound
from moorage.formats.kubernetes.live_translation import LiveTranslator
from moorage.kube.placements import Placements
from moorage.model.claims import claimed_gpus
from moorage.model.drains import Hold
from moorage.model.errors import InvalidInput
from moorage.model.life import Life
from moorage.model.records import Placement, spec_in
from moorage.model.workload import Workload, WorkloadSpec, spec_of

DISRUPTED = "DisruptionTarget"

log = structlog.get_logger()


class BoundPods:
    """`victims` are the pods that the fleet has preempted, and that are not terminating yet."""

    def __init__(self, placements: Placements, translator: LiveTranslator) -> None:
        self._placements, self._translator, self._state = placements, translator, placements.state
        self.node_of: dict[str, str] = {}
        self.on_node: dict[str, set[str]] = {}  # even one that is not there
        self.victims: set[str] = set()
        self._unreadable: set[str] = set()  # each with a hold on its node

    def charge(self, pod: kube.Pod, node: str, life: Life, *, is_gone: bool = False) -> None:
        """A pod that cannot be read closes its node, since what is free there is unknown."""
        uid, is_first_seen = pod.metadata.uid, pod.metadata.uid not in self.node_of
        if self.node_of.get(uid, node) != node:
            self.release(uid)
        self.node_of[uid] = node
        self.on_node.setdefault(node, set()).add(uid)
        is_leaving, old = (
            is_gone or bool(pod.metadata.deletion_timestamp),
            self._placements.get(uid),
        )
        if is_leaving:
            self.victims.discard(uid)
        if node not in self._state.engine.accounts:
            self.victims.discard(uid)
            self._placements.release(uid)
        elif not (old and old.node == node and old.preempted_by):  # a promise names it by its id
            try:
                self._adopt(pod, node, life, is_leaving=is_leaving, is_first_seen=is_first_seen)
                self._reopen(node, uid)
            except InvalidInput as error:
                log.warning("node closed", node=node, pod=str(pod), cause=str(error))
                self._placements.release(uid)
                self._unreadable.add(uid)
                hold = Hold(uid, "has a pod that cannot be read")
                holds.drain(self._state, self._state.node(node), hold)
                self._placements.note_change(node)

    def release(self, uid: str) -> None:
        if (node := self.node_of.pop(uid, None)) is not None:
            self.on_node[node].remove(uid)
            if not self.on_node[node]:
                del self.on_node[node]
            self.victims.discard(uid)
            self._placements.release(uid)
            self._reopen(node, uid)

    def _adopt(
        self, pod: kube.Pod, node: str, life: Life, *, is_leaving: bool, is_first_seen: bool
    ) -> None:
        translator, uid = self._translator, pod.metadata.uid
        workload = translator.with_life(translator.bound(uid, Footprint.of(pod), uid), pod, life)
        started = (
            kube.seconds(pod.status.start_time) if life.time_limit and not is_leaving else None
        )
        deadline = started and started + (life.time_limit or 0)
        old, spec = self._placements.get(uid), spec_of(workload)
        if old and old.node == node and _is_charged(old, workload, deadline, is_leaving=is_leaving):
            return
        # The last leader had chosen it, and may have evicted the other victims already.
        is_chosen = is_first_seen and old is None and life.preemptible and self.is_marked(pod)
        self._placements.expect(workload)
        condition = "stopping" if is_leaving or is_chosen else state_of_bound(pod)
        gpus = claimed_gpus(spec.claims, spec.request.get("gpu", 0)) or None
        placement = adoption.adopt(self._state, workload, node, condition, gpus, None)
        fields: dict[str, object] = {"deadline": deadline}
        if translator.preempt and condition == "stopping":
            fields = self._stop_fields(pod, life)
        elif life.preemptible and (booked_at := bound_at(pod)):
            fields["booked_at"] = booked_at
        lifecycle.change(self._state, placement, "adopted", **fields)
        if is_chosen and not is_leaving:
            self.victims.add(uid)
        self._placements.note_change(node, repels=bool(spec.anti_affinity))

    def _stop_fields(self, pod: kube.Pod, life: Life) -> dict[str, object]:
        """When it should be gone, so that a preemptor waits for it and takes no other in its place."""
        grace = min(life.grace or 0, self._state.sharing.max_grace)
        stop_by = (
            kube.seconds(pod.metadata.deletion_timestamp) or self._state.timing.clock() + grace
        )
        disrupted = pod.condition(DISRUPTED)
        if disrupted is None or disrupted.status != "True":
            return {"stop_by": stop_by}
        return {"stop_by": stop_by, "cause": "preempted", "preempted_by": disrupted.reason or "?"}

    def is_marked(self, pod: kube.Pod) -> bool:
        """Whether this scheduler has written on it that it is to be preempted."""
        mark = pod.condition(DISRUPTED)
        is_ours = mark is not None and mark.message.startswith(f"{self._translator.scheduler}:")
        return mark is not None and is_ours and mark.status == "True"

    def _reopen(self, node: str, uid: str) -> None:
        if uid in self._unreadable:
            self._unreadable.remove(uid)
            if account := self._state.engine.accounts.get(node):
                holds.undrain(self._state, account, uid, force=False)


def bound_at(pod: kube.Pod) -> float | None:
    scheduled = pod.condition("PodScheduled")
    return kube.seconds(
        scheduled.last_transition_time if scheduled else pod.metadata.creation_timestamp
    )


def _is_charged(old: Placement, new: Workload, deadline: float | None, *, is_leaving: bool) -> bool:
    """A placement that we booked stays as it is, if it bears on others as the bound pod does."""
    if _fields_that_affect_others(spec_in(old)) != _fields_that_affect_others(spec_of(new)):
        return False
    if old.cause == "time_limit":
        return not is_leaving
    return (old.state == "stopping", old.deadline) == (is_leaving, deadline)


def _fields_that_affect_others(spec: WorkloadSpec) -> tuple[object, ...]:
    return (
        spec.request,
        spec.labels,
        spec.tenant,
        spec.anti_affinity,
        spec.soft_affinity,
        spec.soft_anti_affinity,
        spec.claims,
        spec.attachments,
        spec.disruption_budget,
        structs.replace(spec.life, wait=False),
    )
