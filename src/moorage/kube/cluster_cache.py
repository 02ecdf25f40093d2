"""Keeps a `Fleet` equal to the cluster: its nodes, bound pods, volumes, devices and budgets. No I/O.

`put` only notes what a change concerns. `catch_up` then brings the fleet up to date, outside its cycle, so
the queue does not act on a half-listed cluster, or on room that a pod frees only to take it again.
"""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import TypeVar

import structlog
from msgspec import structs

from moorage.fleet.fleet import Fleet
from moorage.fleet.nodes import membership
from moorage.formats.kubernetes import device_objects as dra
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import resource_claims
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.budgets import Budget
from moorage.formats.kubernetes.groups import GroupKey, group_of
from moorage.formats.kubernetes.live_translation import LiveTranslator
from moorage.formats.kubernetes.references import lookups_of
from moorage.kube.bound_pods import BoundPods
from moorage.kube.dependents import Dependents
from moorage.kube.placements import Placements
from moorage.kube.pod_groups import Group
from moorage.model.errors import InvalidInput
from moorage.model.life import Life
from moorage.model.records import spec_in

T = TypeVar("T")

AT_ONCE = 500  # nodes, and pods, in one `catch_up`, so that the lease is renewed between calls

log = structlog.get_logger()


class ClusterCache:
    """`changed` has the pods and groups that `PendingPods` has yet to look at."""

    def __init__(self, fleet: Fleet, translator: LiveTranslator) -> None:
        self.translator, self.references = translator, translator.references
        self.placements = Placements(fleet, preempt=translator.preempt)
        self.bound = BoundPods(self.placements, translator)
        self.dependents = Dependents(self.references)
        self.pods: dict[str, kube.Pod] = {}  # by uid
        self.pending: dict[str, kube.Pod] = {}  # those that wait for this scheduler
        self.groups: dict[GroupKey, Group] = {}
        self.changed: dict[str | GroupKey, None] = {}
        self.spared: dict[str, float] = {}  # pods whose eviction was refused, and until when
        self._state = self.placements.state
        self._nodes: dict[str, kube.Node] = {}
        self._gone: dict[str, kube.Pod] = {}  # deleted, and perhaps still named by a claim
        # What is out of date in the fleet. Each is a set in order.
        self._stale_nodes: dict[str, None] = {}
        self._stale_lives: dict[GroupKey, None] = {}
        self._stale_pods: dict[str, None] = {}
        self._stale_gangs: dict[GroupKey, None] = {}
        self._stale_claims: dict[kube.Key, None] = {}
        self._stale_budgets: dict[kube.Key, None] = {}

    # Noting changes

    def put(self, old: kube.Resource | None, new: kube.Resource | None) -> None:
        item = new or old
        if isinstance(item, kube.Pod):
            self._put_pod(old if isinstance(old, kube.Pod) else None, item, is_gone=new is None)
        elif isinstance(item, kube.Node):
            self._nodes[item.metadata.name] = item
            self._stale_nodes[item.metadata.name] = None
            if new is None:
                del self._nodes[item.metadata.name]
        elif item is not None:
            self._put_referenced(old, new, item)

    def _put_pod(self, old: kube.Pod | None, pod: kube.Pod, *, is_gone: bool) -> None:
        uid, spec = pod.metadata.uid, pod.spec
        is_ours = spec.scheduler_name == self.translator.scheduler
        is_held_back = spec.scheduling_gates or pod.metadata.deletion_timestamp or pod.has_ended
        self.pods.pop(uid, None)
        self.pending.pop(uid, None)
        (self._gone if is_gone else self.pods)[uid] = pod
        if is_ours and not (is_gone or spec.node_name or is_held_back):
            self.pending[uid] = pod
        if is_ours and old and (key := group_of(old)):
            del self.groups[key].pods[uid]
            self._stale_lives[key] = None
        if is_ours and not is_gone and (key := group_of(pod)):
            self.groups.setdefault(key, Group(key)).pods[uid] = pod
            self._stale_lives[key] = None
        self._stale_pods[uid] = None

    def _put_referenced(
        self, old: kube.Resource | None, new: kube.Resource | None, item: kube.Resource
    ) -> None:
        try:
            stock = self.translator.put(old, new)
        except InvalidInput as error:
            log.warning("left out", kind=item.KIND.name, name=str(item), cause=str(error))
            stock = self.translator.put(new, None)
        for kind, source, items in stock:
            self._state.engine.inventories[kind].stock(source, items)
        if any(items for *_, items in stock):
            self._state.items_freed()
        if isinstance(item, dra.ResourceSlice):
            others = (self.references.get(dra.ResourceSlice, str(name)) for _, name, _ in stock)
            for node in {own.spec.node_name for own in (item, *others) if own} - {""}:
                self._stale_nodes[node] = None
                self._stale_pods |= dict.fromkeys(self.bound.on_node.get(node, ()))
        elif isinstance(item, storage.CsiNode):
            self._stale_nodes[item.metadata.name] = None
        elif isinstance(item, dra.ResourceClaim):
            self._stale_claims[item.key] = None
        elif isinstance(item, Budget):
            self._stale_budgets[item.key] = None
        if old is None or new is None or _translated_fields(old) != _translated_fields(new):
            self.note_readers(*lookups_of(item))
        for volume in (old, new):
            if isinstance(volume, storage.PersistentVolume) and volume.claimed_by:
                self.note_readers((storage.VolumeClaim, *volume.claimed_by))

    def note_readers(self, *lookups: Hashable) -> None:
        for reader in self.dependents.of(*lookups):
            if isinstance(reader, GroupKey):
                self._stale_lives[reader] = None
            else:
                self._stale_pods[str(reader)] = None

    def look_again(self, uid: str) -> None:
        self._stale_pods[uid] = None
        if group := self.group_of(self.pods.get(uid)):
            self._stale_lives[group.key] = None
        if (placement := self.placements.get(uid)) and spec_in(placement).disruption_budget:
            namespace, _, name = str(spec_in(placement).disruption_budget).partition("/")
            self._stale_budgets[namespace, name] = None

    # Catching up

    def catch_up(self) -> bool:
        """False if there is more to do."""
        for name in _take(self._stale_nodes, AT_ONCE):
            self._apply_node(name)
        if self._stale_nodes:
            return False
        for key in _take(self._stale_lives):
            self._apply_life(self.groups[key])
        for uid in _take(self._stale_pods, AT_ONCE):
            self._apply_pod(uid)
        if self._stale_pods:
            return False
        for key in _take(self._stale_gangs):
            self._apply_gang(self.groups[key])
        for claim in _take(self._stale_claims):
            self._apply_claim(*claim)
        for budget in _take(self._stale_budgets):
            self._apply_budget(*budget)
        return True

    def _apply_node(self, name: str) -> None:
        state, node = self._state, self._nodes.get(name)
        account, before = state.engine.accounts.get(name), state.journal.last
        try:
            if node is not None:
                membership.put(state, self.translator.node(node))
        except InvalidInput as error:
            log.warning("node left out", node=name, cause=str(error))
            node = None
        if (node is None) != (account is None):
            self._stale_pods |= dict.fromkeys(self.bound.on_node.get(name, ()))
        if node is None and account is not None:
            for placement in account.oldest_first():
                self.placements.release(placement.workload)
                self.changed[placement.workload] = None
            membership.remove(state, account, force=True)
            self.placements.forget_node(name)
        elif state.journal.last != before:
            self.placements.note_change(name)

    def group_of(self, pod: kube.Pod | None) -> Group | None:
        is_ours = pod is not None and pod.spec.scheduler_name == self.translator.scheduler
        key = group_of(pod) if pod and is_ours else None
        return self.groups.get(key) if key else None

    def life_of(self, pod: kube.Pod) -> Life:
        group = self.group_of(pod)
        return group.life if group and group.life else self._life([pod])

    def _life(self, pods: list[kube.Pod]) -> Life:
        life = self.translator.life(pods)
        is_spared = self.spared and any(pod.metadata.uid in self.spared for pod in pods)
        return structs.replace(life, preemptible=False) if is_spared else life

    def _apply_life(self, group: Group) -> None:
        if live := group.live():
            with self.dependents.reading(group.key):
                life = self._life(live)
            if life != group.life:
                group.life = life
                self._stale_pods |= dict.fromkeys(group.pods)
        self._stale_gangs[group.key] = None

    def _apply_gang(self, group: Group) -> None:
        self.changed[group.key] = None
        if group.pods:
            group.join_gang(self.placements)
        else:
            for name in group.placeholders:
                self.placements.release(name)
            del self.groups[group.key]
            self.dependents.forget(group.key)

    def _apply_pod(self, uid: str) -> None:
        """Another scheduler's pod counts as present on the node that it is nominated for."""
        self.changed[uid] = None
        if uid in self.pending or (pod := self.pods.get(uid) or self._gone.get(uid)) is None:
            return
        names, namespace = list(resource_claims.claim_names(pod)), pod.metadata.namespace
        self._stale_claims |= {(namespace, name): None for name in names}
        node, is_over = pod.spec.node_name, uid in self._gone or pod.has_ended
        if not (node or pod.metadata.deletion_timestamp):
            is_ours = pod.spec.scheduler_name == self.translator.scheduler
            node = "" if is_ours else pod.status.nominated_node_name
        with self.dependents.reading(uid):
            # Its devices are free only once its claims no longer name it. A preemptor waits for that.
            claims = (self.references.get(dra.ResourceClaim, name, namespace) for name in names)
            if node and (not is_over or any(claim and uid in claim.consumers for claim in claims)):
                self.bound.charge(pod, node, self.life_of(pod), is_gone=is_over)
                if group := self.group_of(pod):
                    self._stale_gangs[group.key] = None
                return
        self.bound.release(uid)
        self.dependents.forget(uid)
        self._gone.pop(uid, None)
        self.spared.pop(uid, None)

    def _apply_claim(self, namespace: str, name: str) -> None:
        """A claim keeps its devices through its pods, so preempting them frees those.

        If it has a pod that is not charged, or none, the inventory holds them.
        """
        claim, own = self.references.get(dra.ResourceClaim, name, namespace), f"{namespace}/{name}"

        def keeps_it(uid: str) -> bool:
            placement = self.placements.get(uid) if uid in self.bound.node_of else None
            return placement is not None and any(c.name == own for c in spec_in(placement).claims)

        allocation = None
        if claim and not (claim.consumers and all(map(keeps_it, claim.consumers))):
            allocation = self.translator.resource_claims.allocation(claim)
        if self._state.engine.inventories["device"].hold(own, allocation):
            self._state.items_freed()

    def _apply_budget(self, namespace: str, name: str) -> None:
        budget, own = self.references.get(Budget, name, namespace), f"{namespace}/{name}"
        before = self._state.disruptions_left.pop(own, 0)
        if budget is not None:
            chosen = ((self.placements.get(uid), self.pods.get(uid)) for uid in self.bound.victims)
            self._state.disruptions_left[own] = left = budget.allowed_now - sum(
                spec_in(victim).disruption_budget == own
                for victim, pod in chosen
                if victim and pod and pod.metadata.name not in budget.status.disrupted_pods
            )
            if left > before:
                self.placements.cycle.queue.budget_raised(self._state)


def _translated_fields(item: kube.Resource) -> object:
    """What a pod's translation reads of it. Some objects change often in other ways."""
    if isinstance(item, Budget):
        return item.spec.selector, item.allowed_at_most
    return item.metadata.labels if isinstance(item, kube.Namespace) else item


def _take(stale: dict[T, None], most: int | None = None) -> Iterator[T]:
    for key in list(islice(stale, most)):
        del stale[key]
        yield key
    if not stale:
        stale.clear()  # or else each later walk passes all the slots that were deleted
