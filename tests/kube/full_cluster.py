"""An API server with the real controller manager and kube-scheduler, and the CRDs of gangs.

kube-scheduler serves `default-scheduler`. The garbage collector runs, so an owner must really exist.
"""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.kube import stand_ins
from tests.kube.cluster import PROGRAMS, Cluster, address, collection, path_to
from tests.kube.objects import COSCHEDULING, DEVICES, LEADER_WORKER, STORAGE, VOLCANO
from tests.services import eventually

MERGE = {"content-type": "application/merge-patch+json"}
LASTING_NAMESPACES = ("default", "other", "slurm")
# What `clear` deletes, makers before what they make: version, kind, and whether it has a namespace.
KINDS = [
    *(("apps/v1", kind, True) for kind in ("Deployment", "ReplicaSet", "StatefulSet")),
    ("batch/v1", "Job", True),
    (LEADER_WORKER, "LeaderWorkerSet", True),
    (COSCHEDULING, "PodGroup", True),
    (VOLCANO, "PodGroup", True),
    ("policy/v1", "PodDisruptionBudget", True),
    *(("v1", kind, True) for kind in ("Pod", "PersistentVolumeClaim", "Service")),
    *((DEVICES, kind, True) for kind in ("ResourceClaim", "ResourceClaimTemplate")),
    *((DEVICES, kind, False) for kind in ("ResourceSlice", "DeviceClass")),
    *(("v1", kind, False) for kind in ("PersistentVolume", "Node")),
    *((STORAGE, kind, False) for kind in ("StorageClass", "CSINode", "CSIDriver")),
    (STORAGE, "CSIStorageCapacity", True),
    ("scheduling.k8s.io/v1", "PriorityClass", False),
    ("apps/v1", "ControllerRevision", True),
    ("v1", "Event", True),
]
_NOT_BUILT_IN = {
    "Service": "metadata.name!=kubernetes",
    "PriorityClass": "metadata.name!=system-node-critical,metadata.name!=system-cluster-critical",
}


def _find(kind, version):
    return next((v, has_space) for v, k, has_space in KINDS if k == kind and version in (None, v))


class FullCluster(Cluster):
    FEATURE_GATES = "DRAConsumableCapacity=true"

    def install(self):
        definitions = list(yaml.safe_load_all(Path(__file__).with_name("crds.yaml").read_text()))
        self.add(*definitions)
        super().install()
        self.http.delete(path_to("apps/v1", "Deployment", "moorage")).raise_for_status()
        eventually(lambda: all(self.http.get(path_to(v, k)).is_success for v, k, _ in KINDS))
        self.script("start-controllers")
        self.script("start-scheduler")

    def add(self, *items):
        """Creates them in order, and returns the last as it was stored."""
        for item in items:
            stored = self.call("POST", collection(item), item, fieldValidation="Strict")
        return stored

    def get(self, kind, name, namespace="default", version=None):
        """Volcano's PodGroup needs its `version`."""
        version, has_namespace = _find(kind, version)
        return self.call("GET", f"{path_to(version, kind, has_namespace and namespace)}/{name}")

    def items(self, kind, version=None, **query):
        """Of all namespaces, each with its kind, as kubectl lists them."""
        version = version or _find(kind, None)[0]
        listed = self.call("GET", path_to(version, kind), **query)["items"]
        return [{"apiVersion": version, "kind": kind} | item for item in listed]

    def patch(self, item, changes, subresource=""):
        """A JSON merge patch, which custom resources take too."""
        path = f"{address(item)}/{subresource}".rstrip("/")
        answer = self.http.patch(path, json=changes, headers=MERGE)
        assert answer.is_success, answer.text
        return answer.json()

    def remove(self, item):
        self.call("DELETE", address(item), gracePeriodSeconds=0)

    def kubectl(self, *arguments):
        own = "--kubeconfig", self.folder / "kubeconfig", "--cache-dir", self.folder / "cache"
        return subprocess.check_output([PROGRAMS / "kubectl", *own, *arguments], text=True)

    def run_kubelet(self, **options):
        self.until_the_end.enter_context(stand_ins.kubelet(self, **options))

    def run_provisioner(self, *act, **options):
        self.until_the_end.enter_context(stand_ins.provisioner(self, *act, **options))

    def clear(self):
        # A controller that has not yet seen its object go may make another pod, so look again.
        while [kind for version, kind, _ in KINDS if self._delete_all(version, kind)]:
            pass
        self.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/moorage/leases")
        for namespace in self.items("Namespace", "v1"):
            self._reset(namespace)

    def _delete_all(self, version, kind):
        """Whether there were any."""
        which = {"fieldSelector": _NOT_BUILT_IN.get(kind, "")}
        found = self.items(kind, version, **which)
        for path in {collection(item) for item in found}:
            self.call("DELETE", path, gracePeriodSeconds=0, propagationPolicy="Background", **which)
        for item in found:
            if item["metadata"].get("finalizers"):
                self.http.patch(
                    address(item), json={"metadata": {"finalizers": None}}, headers=MERGE
                )
        return bool(found)

    def _reset(self, namespace):
        own = namespace["metadata"]
        name = own["name"]
        if name in LASTING_NAMESPACES:
            labels = {"kubernetes.io/metadata.name": name}
            labels |= {} if name == "default" else {"team": name}
            if own["labels"] != labels or own.get("annotations"):
                fresh = {"metadata": {"name": name, "labels": labels}}
                self.call("PUT", address(namespace), namespace | fresh)
        elif name != "moorage" and not name.startswith("kube-"):
            ending = self.call("DELETE", address(namespace))  # and play the namespace controller
            self.call("PUT", f"{address(namespace)}/finalize", ending | {"spec": {}})


@pytest.fixture(scope="session")
def full_kubernetes():
    with FullCluster.started() as started:
        yield started


@pytest.fixture
def full_cluster(full_kubernetes, tmp_path):
    with full_kubernetes.for_one_test(tmp_path):
        yield full_kubernetes
