"""The rig itself, with kube-scheduler: a failure here is not Moorage's."""

from tests.kube import objects as new
from tests.kube.cluster import container
from tests.kube.full_cluster import KINDS
from tests.services import eventually


def test_kube_scheduler_runs_a_deployment_with_a_volume_and_a_share(full_cluster):
    cluster, labels = full_cluster, {"app": "x"}
    cluster.run_kubelet()
    cluster.run_provisioner()
    cluster.node("a")
    gpu = new.device("gpu-0", {"model": "h100"}, {"memory": "80Gi"}, allowMultipleAllocations=True)
    half = new.request(capacity={"requests": {"memory": "40Gi"}})
    pod = {
        "containers": [container(cpu=1)],
        "volumes": [new.ephemeral("scratch", "fast"), *new.mounts("data")],
        "resourceClaims": new.claims(templates=["half"]),
        "priorityClassName": "high",
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    cluster.add(
        new.item("v1", "Namespace", "extra"),
        new.storage_class("fast", only={new.HOST: ["a"]}),
        new.csi_driver(),
        new.csi_node("a", limit=3),
        new.storage_capacity("room", "fast", "10Gi", {new.HOST: "a"}),
        new.volume("disk", "local", on={new.HOST: "a"}),
        new.storage_class("local", new.NO_PROVISIONER),
        new.volume_claim("data", "local"),
        new.device_class(),
        new.resource_slice("a", [gpu], "a"),
        new.claim_template("half", half),
        new.resource_claim("spare", new.first_available("any", half), namespace="extra"),
        new.priority_class("high", 10),
        new.disruption_budget("x", labels, minAvailable=1),
        new.pod_group("g", 2),
        new.pod_group("g", 2, new.VOLCANO),
        new.leader_worker_set("l", 2, pod),
        new.item("apps/v1", "Deployment", "x", "default", spec=spec),
    )
    eventually(lambda: cluster.get("PodDisruptionBudget", "x")["status"]["disruptionsAllowed"], 60)
    first = cluster.items("Pod")[0]["metadata"]["name"]
    cluster.kubectl("delete", "pod", first, "--timeout=20s")
    group = cluster.get("PodGroup", "g", version=new.VOLCANO)
    assert cluster.patch(group, {"status": {"phase": "Inqueue"}}, "status")["status"]


def test_each_test_starts_empty(full_cluster):
    left = [item for version, kind, _ in KINDS for item in full_cluster.items(kind, version)]
    names = {item["metadata"]["name"] for item in left if item["kind"] != "Event"}
    assert names == {"kubernetes", "system-cluster-critical", "system-node-critical"}
    assert "extra" not in full_cluster.kubectl("get", "namespaces")
