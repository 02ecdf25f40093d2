"""Runs cases side by side under one scheduler, so that one fault hits each after a different write."""

import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.kube import objects as new
from tests.kube import stand_ins
from tests.kube.cluster import container
from tests.kube.faults.forked import forked
from tests.kube.faults.gate import Gate, case_of
from tests.kube.faults.invariants import KINDS, Objects, condition, node_of, violations
from tests.kube.faults.scenarios import SHARED
from tests.kube.proxy import proxy
from tests.services import eventually

PATIENCE = 40  # seconds, for each wait


class Trial:
    def __init__(self, cluster, folder, cases):
        self._cluster, self._folder, self._cases = cluster, folder, cases
        self._probes, self._history = count(), {}
        cluster.add(*SHARED)
        cluster.node("probe", {"case": "probe"})
        self._for_each_case(self._set_up)
        eventually(self._is_set_up, PATIENCE)
        self._before = self._look()

    def without_fault(self):
        """Returns each case's writes."""
        with self._scheduler(gate := Gate()):
            self._finish(gate)
        return gate.writes

    def kill(self, stops):
        with self._scheduler(gate := Gate(stops)):
            self._reach(gate)
        self._cluster.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/moorage/leases")
        self._meanwhile()
        with self._scheduler(gate := Gate()):
            self._finish(gate)

    def cut(self, stops):
        with self._scheduler(gate := Gate(stops)):
            self._reach(gate)
            gate.cut_watches()
            assert gate.is_listing.wait(PATIENCE)
            gate.lose_answers()
            self._meanwhile()
            gate.let_list()
            self._finish(gate)

    # Before

    def _for_each_case(self, act):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(act, self._cases))

    def _set_up(self, case):
        """Pods that are there from the start run, and have the first free device of their node."""
        used = Counter()
        for item in case.first:
            pod = self._cluster.add(item)
            if item["kind"] != "Pod" or not (node := node_of(pod)):
                continue
            stand_ins.start_pod(self._cluster, pod)
            for own in pod["spec"].get("resourceClaims", ()):
                claim = self._cluster.get("ResourceClaim", own["name"], case.name)
                self._cluster.patch(
                    claim, {"status": allocated(pod, f"gpu-{used[node]}")}, "status"
                )
                finalizers = ["resource.kubernetes.io/delete-protection"]
                self._cluster.patch(claim, {"metadata": {"finalizers": finalizers}})
                used[node] += 1

    def _is_set_up(self):
        """The controllers have done their part, so that the first leader's writes are always the same."""
        items = self._cluster.items
        return (
            all(own["status"]["phase"] == "Available" for own in items("PersistentVolume"))
            and all(
                own["status"]["currentHealthy"] == own["status"]["expectedPods"] > 0
                for own in items("PodDisruptionBudget")
            )
            and all(
                "resourceClaimName" in own or pod["status"].get("resourceClaimStatuses")
                for pod in items("Pod")
                for own in pod["spec"].get("resourceClaims", ())
            )
        )

    @contextmanager
    def _scheduler(self, gate):
        with proxy(self._cluster, gate) as url:
            config = self._cluster.kubeconfig("moorage-scheduler", url=url)
            try:
                with forked(self._folder, "kube", "schedule", "--preempt", "--kubeconfig", config):
                    yield
            finally:
                gate.close()

    # During

    def _look(self):
        """By case, the objects as they were at one moment."""
        version = self._cluster.call("GET", "/api/v1/pods", limit=1)["metadata"]["resourceVersion"]
        exactly, found = (
            {"resourceVersion": version, "resourceVersionMatch": "Exact"},
            defaultdict(list),
        )
        for item in (item for kind in KINDS for item in self._cluster.items(kind, **exactly)):
            found[case_of(item)].append(item)
        return {case.name: Objects(found[case.name]) for case in self._cases}

    def _await(self, gate, objections):
        """Looks until `objections(case, objects)` has none. Nothing may be booked twice meanwhile."""
        end = time.monotonic() + PATIENCE
        while True:
            now, left = self._look(), {}
            for case in self._cases:
                own = now[case.name]
                twice = violations(self._before[case.name], own, is_over=False)
                assert not twice, self._report(gate, now, {case.name: twice})
                if found := objections(case, own):
                    left[case.name] = found
            if not left:
                return
            assert time.monotonic() < end, self._report(gate, now, left)
            time.sleep(0.1)

    def _report(self, gate, now, left):
        lines = []
        for case, found in left.items():
            lines += [f"{case}: {found}", f"  before the fault: {self._history.get(case)}"]
            lines.append(f"  by this scheduler: {gate.writes[case]}")
            for name, pod in now[case].pods.items():
                lines.append(
                    f"  {name}: {node_of(pod) or condition(pod, 'PodScheduled').get('message')}"
                )
        return "\n".join(lines)

    def _play_the_rest(self, case, now):
        """What the kubelet, a provisioner and the controller of a LeaderWorkerSet would do now."""
        for pod in _terminating(now):
            stand_ins.end_pod(self._cluster, pod)
        for claim in now.volume_claims.values():
            own = claim["metadata"]
            if (
                new.SELECTED_NODE in own.get("annotations", {})
                and f"pvc-{own['uid']}" not in now.volumes
            ):
                stand_ins.provision(self._cluster, claim)
        if case.workers and "main-0" in now.bound and "main-1" not in now.pods:
            self._cluster.add(*case.workers)

    def _reach(self, gate):
        def objections(case, now):
            if gate.is_stopped(case.name):
                return []
            if len(_terminating(now)) in (0, case.victims):
                self._play_the_rest(case, now)
            return ["it has not come to its write"]

        self._await(gate, objections)
        self._history = {case: list(writes) for case, writes in gate.writes.items()}

    def _meanwhile(self):
        now = self._look()

        def act(case):
            if not (case.is_slow or case.workers):
                self._play_the_rest(case, now[case.name])
            self._cluster.add(*case.late)

        self._for_each_case(act)

    # After

    def _probe(self):
        """Returns once the scheduler has bound a new pod of the lowest priority."""
        name = f"probe-{next(self._probes)}"
        self._cluster.pod(name, nodeSelector={"case": "probe"}, containers=[container()])
        eventually(lambda: node_of(self._cluster.read(name)), PATIENCE)

    def _finish(self, gate):
        """Until all is as it should be, and the scheduler then writes nothing but a probe's bind."""

        def objections(case, now):
            self._play_the_rest(case, now)
            return violations(self._before[case.name], now) + _unfinished(case, now)

        self._probe()
        while True:
            self._await(gate, objections)
            written = gate.count()
            self._probe()
            self._await(gate, objections)
            if gate.count() == written + 1:
                return


def allocated(pod, device):
    """The status of a claim that has this device of the pod's node."""
    node, own = node_of(pod), pod["metadata"]
    result = {"request": "gpu", "driver": new.GPU_DRIVER, "pool": node, "device": device}
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    allocation = {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [there]}}
    consumer = {"resource": "pods", "name": own["name"], "uid": own.get("uid")}
    return {"allocation": allocation, "reservedFor": [consumer]}


def _terminating(now):
    return [pod for pod in now.pods.values() if pod["metadata"].get("deletionTimestamp")]


def _unfinished(case, now):
    """A late pod may take what was not yet written down, unless a pod was evicted for that."""
    has_yielded = not case.victims and any(name.startswith("late") for name in now.bound)
    return [
        f"{name} is neither bound nor rightly refused"
        for name, pod in now.pods.items()
        if name not in now.bound
        and (
            (name.startswith("main") and not has_yielded)
            or condition(pod, "PodScheduled").get("reason") != "Unschedulable"
        )
    ]
