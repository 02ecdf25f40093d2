"""The pods of each group. Those on nodes are one gang in the fleet, so they are preempted whole. No I/O."""

from dataclasses import dataclass, field
from itertools import count

from moorage.fleet.gangs import commands as gangs
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.groups import GroupKey
from moorage.kube.placements import Placements
from moorage.model import limits
from moorage.model.life import Life
from moorage.model.records import Placement

_numbers = count(1)


@dataclass(eq=False)
class Group:
    key: GroupKey
    pods: dict[str, kube.Pod] = field(default_factory=dict)  # by uid, with those that have ended
    life: Life | None = None
    # Workloads that hold room for the workers which a LeaderWorkerSet has yet to make.
    placeholders: list[str] = field(default_factory=list)
    is_new: bool = True  # to this leader, which has yet to place any of it

    def live(self) -> list[kube.Pod]:
        pods = self.pods.values()
        return [pod for pod in pods if not (pod.has_ended or pod.metadata.deletion_timestamp)]

    def in_phase(self, phase: str) -> list[kube.Pod]:
        return [pod for pod in self.pods.values() if pod.status.phase == phase]

    def bound(self, placements: Placements) -> list[Placement]:
        """Of its pods that are bound, and are to stay."""
        found = (placements.get(pod.metadata.uid) for pod in self.live() if pod.spec.node_name)
        return [placement for placement in found if placement and placement.state != "stopping"]

    def new_gang_name(self) -> str:
        """An earlier gang of this group may still be stopping, and the group's own name may be any text."""
        return f"gang#{next(_numbers)}"

    def join_gang(self, placements: Placements) -> None:
        state, found = placements.state, map(placements.get, [*self.pods, *self.placeholders])
        members = [p for p in found if p and p.node and p.state != "stopping"][: limits.GANG]
        members = [member for member in members if member.tenant == members[0].tenant]
        records = (state.gangs.get((member.tenant, member.gang or "")) for member in members)
        record = next((own for own in records if own and own.state == "placed"), None)
        name = record.gang.name if record else self.new_gang_name()
        if any(member.gang != name for member in members):
            gangs.adopt(state, name, members)
