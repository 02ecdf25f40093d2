"""The scheduler's parts that do no I/O, fed by hand: so a test chooses the order of events."""

from itertools import count

import msgspec

from moorage import Fleet
from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes.live_translation import LiveTranslator
from moorage.formats.kubernetes.translation import REFERENCED
from moorage.kube import claim_writes
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.explaining import SEPARATOR, Explainer
from moorage.kube.pending_pods import PendingPods
from moorage.kube.victims import Victims

TYPES = {(t.KIND.version, t.KIND.name): t for t in (*REFERENCED, kube.Node, kube.Pod)}


def node(name="a", labels=None, room=None, **spec):
    status = {"allocatable": {"cpu": "4"} | (room or {})}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "spec": spec,
        "status": status,
    }


def pod(name, cpu=1, metadata=None, status=None, gpu=0, **spec):
    requests = {"cpu": cpu, "nvidia.com/gpu": gpu}
    spec = {
        "schedulerName": "moorage",
        "containers": [{"resources": {"requests": requests}}],
    } | spec
    own = {"name": name, "uid": name} | (metadata or {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": own,
        "spec": spec,
        "status": status or {},
    }


def merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    both = {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in (old | both).items() if value is not None}


class InMemory:
    """A pod's uid is its name."""

    def __init__(self, *items, preempt=False, now=1_800_000_000, **settings):
        self.now, self.objects, self._versions = now, {}, count(1)
        self.fleet = Fleet(history=10**9, clock=lambda: self.now, **settings)
        self.cache = ClusterCache(self.fleet, LiveTranslator(preempt=preempt))
        self.pending = PendingPods(self.cache, 600)
        self.victims = Victims(self.cache, self.pending)
        self.explainer = Explainer(self.cache.placements, self.pending)
        self.bookings, self.preemptions, self.put_back = [], [], []
        self._decoded = {}
        self.put(*items)

    def put(self, *items):
        for item in items:
            name, version = item["metadata"]["name"], str(next(self._versions))
            item = merged({"metadata": {"uid": name}}, item)
            item["metadata"]["resourceVersion"] = version
            key, new = (
                (item["kind"], name),
                kube.convert(item, TYPES[item["apiVersion"], item["kind"]]),
            )
            self.cache.put(self._decoded.get(key), new)
            self.objects[key], self._decoded[key] = item, new

    def patch(self, name, changes, kind="Pod"):
        self.put(merged(self.objects[kind, name], msgspec.to_builtins(changes)))

    def remove(self, *names, kind="Pod"):
        for name in names:
            del self.objects[kind, name]
            self.cache.put(self._decoded.pop((kind, name)), None)

    def catch_up(self):
        while not self.pending.catch_up():
            pass

    def schedule(self, seconds=0):
        """Runs cycles until nothing is left to do, with a tick if time passes."""
        self.now += seconds
        self.victims.tick()
        tick = bool(seconds)
        while True:
            self.catch_up()
            outcome, tick = self.pending.schedule(tick=tick), False
            self.bookings += outcome.bookings
            self.preemptions += self.victims.take(outcome.changes)
            if not self.pending.has_pods_to_submit:
                to_evict, put_back = self.victims.take_unneeded()
                self.put_back += (pod.metadata.name for pod in put_back)
                self.evict(to_evict)
                if not (to_evict or put_back or self.cache.changed):
                    return

    def binds(self, seconds=0):
        """Schedules and binds. By pod, its node, or None if its booking had to be given up."""
        self.schedule(seconds)
        found, bookings, self.bookings = {}, self.bookings, []
        for booking in bookings:
            self.catch_up()
            for uid, placement in booking.placements.items():
                if not self.pending.obstacle(booking, uid):
                    self._write_claims(uid, placement)
            is_lost = any(self.pending.obstacle(booking, uid) for uid in booking.placements)
            for uid, placement in booking.placements.items():
                found[uid] = None if is_lost else placement.node
                if not is_lost:
                    self.patch(uid, {"spec": {"nodeName": placement.node}})
            self.pending.retry(
                self.pending.finish(booking, list(booking.placements) if is_lost else [])
            )
        return found

    def _write_claims(self, uid, placement):
        translator, pod = self.cache.translator, self.cache.pods[uid]
        while write := claim_writes.next_write(translator, pod, placement):
            self.patch(write.item.metadata.name, write.body, write.item.KIND.name)
            self.catch_up()

    def end(self, *names):
        """Removes pods, and frees their resource claims as the controller manager does."""
        self.remove(*names)
        for (kind, name), claim in list(self.objects.items()):
            consumers = claim.get("status", {}).get("reservedFor", ())
            if (left := [own for own in consumers if own["uid"] not in names]) != list(consumers):
                freed = {} if left else {"allocation": None}
                self.patch(name, {"status": {"reservedFor": left} | freed}, kind)

    def devices(self, claim):
        allocation = self.objects["ResourceClaim", claim]["status"]["allocation"]
        return [result["device"] for result in allocation["devices"]["results"]]

    def evict(self, pods):
        mark = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        ending = {"metadata": {"deletionTimestamp": "later"}, "status": {"conditions": [mark]}}
        for pod in pods:
            if ("Pod", pod.metadata.name) in self.objects:
                self.patch(pod.metadata.name, ending)

    def evictions(self, seconds=0):
        """Schedules and evicts. The victims stay until they are removed."""
        self.schedule(seconds)
        victims = [pod for preemption in self.preemptions for pod in preemption.victims]
        self.preemptions = []
        self.evict(victims)
        return {pod.metadata.name for pod in victims}

    def why(self, uid):
        self.schedule()
        why = self.explainer.why_pending(uid)
        return why and why.message.partition(SEPARATOR)[0]
