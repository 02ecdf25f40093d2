"""What the real controllers make, and what the scheduler writes back, on a real API server."""

import re

import httpx
import pytest

from tests.kube import objects as the
from tests.kube import stand_ins
from tests.kube.cluster import container
from tests.services import eventually, free_port

APP = {"app": "x"}


def controller(kind, replicas, pod=None, **spec):
    own = {"schedulerName": "moorage", "containers": [container(cpu="100m")]} | (pod or {})
    template = {"metadata": {"labels": APP}, "spec": own}
    spec |= {"replicas": replicas, "selector": {"matchLabels": APP}, "template": template}
    return the.item("apps/v1", kind, "x", "default", spec=spec)


def nodes_of(cluster, count):
    def look():
        found = [pod["spec"].get("nodeName") for pod in cluster.items("Pod", labelSelector="app=x")]
        return len(found) == count and all(found) and found

    return eventually(look, 40)


def node_of(cluster, name):
    return cluster.read(name)["spec"].get("nodeName")


def said(cluster, reason):
    return [own["message"] for own in cluster.items("Event", fieldSelector=f"reason={reason}")]


def preferring(kind):
    term = {"topologyKey": the.HOST, "labelSelector": {"matchLabels": APP}}
    rule = [{"weight": 1, "podAffinityTerm": term}]
    return {"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": rule}}}


GPUS = {"containers": [container(gpu=1)]}
SOFT = {"topologyKey": the.HOST, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}


def test_replicas_keep_apart_unless_they_have_gpus_or_prefer_to_be_together(full_cluster):
    cluster = full_cluster
    for name in "abc":
        cluster.node(name, room={"nvidia.com/gpu": "8"})
    cluster.schedule("--strategy", "binpack")
    spread = {"topologySpreadConstraints": [SOFT | {"labelSelector": {"matchLabels": APP}}]}
    for pod, distinct in (
        ({}, 3),
        (GPUS, 1),
        (GPUS | preferring("podAntiAffinity"), 3),
        (GPUS | spread, 3),
        (preferring("podAffinity"), 1),
    ):
        made = cluster.add(controller("ReplicaSet", 3, pod))
        assert len(set(nodes_of(cluster, 3))) == distinct, pod
        cluster.remove(made)
        cluster.call("DELETE", "/api/v1/namespaces/default/pods", gracePeriodSeconds=0)
        eventually(lambda: not cluster.items("Pod", labelSelector="app=x"))


def test_a_new_stateful_set_gets_its_volumes_where_its_pods_go(full_cluster):
    cluster = full_cluster
    cluster.run_kubelet()
    cluster.run_provisioner()
    for name in "abc":
        cluster.node(name, {"zone": name})
    cluster.add(the.storage_class("fast", only={"zone": ["b", "c"]}))
    cluster.schedule()
    claim = the.volume_claim("data", "fast")
    cluster.add(controller("StatefulSet", 2, volumeClaimTemplates=[claim]))
    assert sorted(nodes_of(cluster, 2)) == ["b", "c"]
    assert [
        bool(own["spec"].get("volumeName")) for own in cluster.items("PersistentVolumeClaim")
    ] == [True] * 2


def test_room_is_held_while_volumes_bind_and_is_freed_at_the_timeout(full_cluster):
    cluster = full_cluster
    for name in "ab":
        cluster.node(name)
    cluster.add(the.storage_class("slow"), the.volume_claim("data", "slow"), the.pod_group("g", 2))
    cluster.schedule("--bind-timeout", "4s")
    group = {"scheduling.x-k8s.io/pod-group": "g"}
    cluster.pod("p", 7, group, volumes=the.mounts("data"))
    cluster.pod("q", 7, group)
    eventually(lambda: cluster.get("PersistentVolumeClaim", "data")["metadata"].get("annotations"))
    cluster.pod("small", 1)
    cluster.pod("rival", 7)
    assert (cluster.fate("small") in "ab", "needs 7 cpu" in cluster.fate("rival")) == (True, True)
    eventually(lambda: node_of(cluster, "rival"))
    eventually(
        lambda: "the volumes of p were not bound in time (4 s)" in said(cluster, "FailedScheduling")
    )
    assert (node_of(cluster, "p"), node_of(cluster, "q")) == (None, None)
    stand_ins.provision(cluster, cluster.get("PersistentVolumeClaim", "data"))
    cluster.delete("rival")
    eventually(lambda: node_of(cluster, "p") and node_of(cluster, "q"))


def test_a_provisioner_that_gives_up_gets_another_try(full_cluster):
    cluster, acts = full_cluster, [stand_ins.provision, stand_ins.give_up]
    cluster.run_provisioner(lambda *arguments: acts.pop()(*arguments))
    cluster.node("a")
    cluster.add(the.storage_class("fast"), the.volume_claim("data", "fast"))
    cluster.schedule()
    cluster.pod("p", volumes=the.mounts("data"))
    assert (eventually(lambda: node_of(cluster, "p")), acts) == ("a", [])


def test_a_claim_is_written_as_drivers_expect_and_is_freed_if_it_blocks_its_pod(full_cluster):
    cluster = full_cluster
    opaque = {"driver": the.GPU_DRIVER, "parameters": {"mode": "fast"}}
    for name in "ab":
        cluster.node(name)
        cluster.add(the.resource_slice(name, [the.device("gpu-0")], name))
    wanted = the.first_available("any", the.request("two", count=2), the.request("one"))
    config = [{"requests": [name], "opaque": opaque} for name in ("any", "any/two")]
    claim = cluster.add(
        the.device_class(config=[{"opaque": opaque}]),
        the.resource_claim("c", wanted, config=config),
    )
    on_a = {
        "results": [
            {"request": "any/one", "driver": the.GPU_DRIVER, "pool": "a", "device": "gpu-0"}
        ]
    }
    stale = {"devices": on_a, "nodeSelector": the.node_selector({the.HOST: "a"})}
    cluster.patch(claim, {"status": {"allocation": stale}}, "status")
    cluster.schedule()
    pod = cluster.pod("p", resourceClaims=the.claims("c"), nodeSelector={the.HOST: "b"})
    assert eventually(lambda: node_of(cluster, "p")) == "b"
    written = cluster.get("ResourceClaim", "c")
    assert written["metadata"]["finalizers"] == ["resource.kubernetes.io/delete-protection"]
    on_b = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]}
    assert written["status"] == {
        "allocation": {
            "devices": {
                "results": [on_a["results"][0] | {"pool": "b"}],
                "config": [
                    {"source": "FromClass", "requests": ["any/one"], "opaque": opaque},
                    {"source": "FromClaim", "requests": ["any"], "opaque": opaque},
                ],
            },
            "nodeSelector": {"nodeSelectorTerms": [on_b]},
        },
        "reservedFor": [{"resource": "pods", "name": "p", "uid": pod["metadata"]["uid"]}],
    }


@pytest.mark.parametrize(
    ("version", "metadata", "phases"),
    [
        (
            the.COSCHEDULING,
            {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
            "Pending Running Finished",
        ),
        (
            the.VOLCANO,
            {"annotations": {"scheduling.k8s.io/group-name": "g"}},
            "Inqueue Running Completed",
        ),
    ],
)
def test_a_groups_status_is_written_back(full_cluster, version, metadata, phases):
    cluster, phases = full_cluster, phases.split()
    cluster.run_kubelet()
    cluster.node("a")
    cluster.add(the.pod_group("g", 2, version))
    cluster.schedule()

    def reaches(phase, **counts):
        wanted = ({"phase": phase} | counts).items()
        eventually(
            lambda: (
                wanted <= cluster.get("PodGroup", "g", version=version).get("status", {}).items()
            )
        )

    pods = [cluster.pod("p", metadata=metadata)]
    reaches(phases[0])
    pods.append(cluster.pod("q", metadata=metadata))
    reaches(phases[1], running=2)
    for pod in pods:
        cluster.patch(pod, {"status": {"phase": "Succeeded"}}, "status")
    reaches(phases[2], succeeded=2)


def test_a_preemption_keeps_to_a_budget_and_tells_both_sides(full_cluster, tmp_path):
    cluster, here = full_cluster, f"127.0.0.1:{free_port()}"
    cluster.run_kubelet(ends_deletions=False)
    cluster.node("a")
    (settings := tmp_path / "settings.yaml").write_text("tenants: []")
    process = cluster.schedule("--preempt", "--listen", here, "--settings", settings)
    budget = the.disruption_budget("b", APP, maxUnavailable=1)
    cluster.add(the.priority_class("high", 10**9), budget)
    slow = {"containers": [container(cpu=4)], "terminationGracePeriodSeconds": 3_600}
    cluster.add(controller("ReplicaSet", 2, slow))
    victims = nodes_of(cluster, 2) and cluster.items("Pod", labelSelector="app=x")
    eventually(lambda: cluster.get("PodDisruptionBudget", "b")["status"]["disruptionsAllowed"])
    cluster.pod("p", 8, priorityClassName="high")
    assert cluster.fate("p").startswith("needs 8 cpu")
    settings.write_text("tenants: [")
    eventually(lambda: "settings not changed" in process.log.read_text())
    assert said(cluster, "Preempted") == []

    cluster.patch(budget, {"spec": {"maxUnavailable": 2}})
    eventually(lambda: said(cluster, "Preempted") == ["preempted by default/p, on a"] * 2)
    for victim in (cluster.read(own["metadata"]["name"]) for own in victims):
        conditions = {own["type"]: own["status"] for own in victim["status"]["conditions"]}
        grace = victim["metadata"]["deletionGracePeriodSeconds"]
        assert (conditions["DisruptionTarget"], grace) == ("True", 600)
    promised = r"waits for 2 preempted workloads to stop\. Place in line: 1\. Should start by 20"
    eventually(lambda: re.match(promised, cluster.fate("p")), 30)
    assert cluster.read("p")["status"]["nominatedNodeName"] == "a"
    for victim in victims:
        stand_ins.end_pod(cluster, victim)
    assert eventually(lambda: node_of(cluster, "p")) == "a"
    wanted = {
        "moorage_kube_leader 1.0",
        "moorage_kube_binds_total 3.0",
        "moorage_kube_evictions_total 2.0",
        "moorage_kube_bad_settings_total 1.0",
        'moorage_kube_pending_pods{state="queued"} 2.0',
        'moorage_tenant_used{resource="cpu",tenant="default"} 8.0',
    }
    eventually(
        lambda: wanted <= set(httpx.get(f"http://{here}/metrics", trust_env=False).text.split("\n"))
    )


def test_an_account_with_only_the_rights_of_the_last_release_still_binds(full_cluster):
    cluster, path = (
        full_cluster,
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/moorage-scheduler",
    )
    cluster.until_the_end.callback(
        cluster.call, "PATCH", path, {"rules": cluster.call("GET", path)["rules"]}
    )
    read = ["nodes", "namespaces", "persistentvolumes", "persistentvolumeclaims", "pods"]
    rights = (
        (read, ["list", "watch"]),
        (["pods/binding", "events"], ["create"]),
        (["pods/status"], ["patch"]),
    )
    rules = [{"apiGroups": [""], "resources": kinds, "verbs": verbs} for kinds, verbs in rights]
    cluster.call("PATCH", path, {"rules": rules})
    cluster.node("a")
    cluster.add(the.resource_claim("c"))
    cluster.schedule()
    cluster.pod("plain")
    cluster.pod("claiming", resourceClaims=the.claims("c"))
    assert cluster.fate("plain") == "a"
    assert cluster.fate("claiming").endswith("which is missing; it may not be listed")
