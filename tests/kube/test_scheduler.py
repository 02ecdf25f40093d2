"""Real pod objects, bound on a real API server."""

import json
import threading
import time
from collections import Counter

from moorage.formats import read_fleet
from tests.kube.cluster import container
from tests.kube.proxy import meddling
from tests.services import eventually

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOST = "kubernetes.io/hostname"


def among(key, *values, by="matchExpressions"):
    return {by: [{"key": key, "operator": "In", "values": list(values)}]}


def on_nodes(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def term(topology=HOST, labels=None, **more):
    return {
        "topologyKey": topology,
        "labelSelector": {"matchLabels": labels or {"app": "x"}},
        **more,
    }


def spread(**more):
    return [term("zone", maxSkew=1, whenUnsatisfiable="DoNotSchedule", **more)]


def fate(cluster, name, **spec):
    cluster.pod(name, **spec)
    return cluster.fate(name, spec.get("namespace", "default"))


def is_bound(cluster, pod):
    return cluster.read(pod)["spec"].get("nodeName")


def test_room_is_counted_as_kubernetes_counts_it(cluster, file):
    cluster.node("a", room={"nvidia.com/gpu": "8"})
    cluster.node("amd", room={"cpu": "0", "amd.com/gpu": "16"})
    cluster.pod("theirs", cpu=3, nodeName="a", schedulerName="default-scheduler")
    cluster.pod("ended", cpu=4, nodeName="a")
    ended = cluster.read("ended")
    cluster.call(
        "PATCH", "/api/v1/namespaces/default/pods/ended/status", {"status": {"phase": "Failed"}}
    )
    cluster.pod("not-ours", schedulerName="default-scheduler")
    cluster.pod("gated", schedulingGates=[{"name": "wait"}])
    cluster.schedule()
    sidecar = container("s", restartPolicy="Always", gpu=8)
    assert "needs 16" in fate(
        cluster, "big", initContainers=[sidecar], containers=[container(gpu=8)]
    )
    inits = [
        container("i", cpu=4),
        container("s", restartPolicy="Always", cpu=1),
        container("j", cpu=2),
    ]
    assert fate(cluster, "four", cpu=2, initContainers=inits) == "a"
    refusal = "needs 2 cpu; the most free on an eligible node is 1 (a)"
    assert fate(cluster, "two", cpu=2) == f"{refusal}. Place in line: 2"

    def events():
        listed = cluster.call("GET", "/api/v1/namespaces/default/events")["items"]
        return {(e["involvedObject"]["name"], e["reason"], e["message"]) for e in listed}

    said = {
        ("two", "FailedScheduling", refusal),
        ("four", "Scheduled", "assigned default/four to a"),
    }
    eventually(lambda: said <= events())
    listing = [cluster.call("GET", f"/api/v1/{kind}") for kind in ("nodes", "pods")]
    items = [item | {"kind": entry["kind"][:-4]} for entry in listing for item in entry["items"]]
    saved = read_fleet(file("cluster.json", json.dumps({"kind": "List", "items": items})))
    assert (saved.node("a").free["cpu"], ended["spec"]["nodeName"]) == (1_000, "a")

    cluster.delete("theirs")
    eventually(lambda: is_bound(cluster, "two"))
    assert not is_bound(cluster, "gated")
    cluster.call(
        "PATCH", "/api/v1/namespaces/default/pods/gated", {"spec": {"schedulingGates": None}}
    )
    eventually(lambda: is_bound(cluster, "gated"))
    assert not is_bound(cluster, "not-ours")


def test_rules_about_nodes(cluster):
    cluster.node("cordoned", unschedulable=True)
    cluster.node("unready", ready="False")
    cluster.node("tainted", taints=[{"key": "k", "value": "v", "effect": "NoSchedule"}])
    cluster.node("b", {"zone": "b"}, room={"pods": "2"})
    cluster.schedule()
    for name in ("cordoned", "unready", "tainted"):
        assert "taint" in fate(cluster, name, nodeSelector={HOST: name})
    pinned = on_nodes(among("metadata.name", "tainted", by="matchFields"))
    assert (
        fate(cluster, "p", affinity=pinned, tolerations=[{"key": "k", "value": "v"}]) == "tainted"
    )
    assert "zone=x or zone=y" in fate(
        cluster, "q", affinity=on_nodes(among("zone", "x"), among("zone", "y"))
    )
    assert fate(cluster, "r", affinity=on_nodes(among("zone", "x"), among("zone", "b"))) == "b"
    assert (fate(cluster, "s"), "max_workloads" in fate(cluster, "t")) == ("b", True)
    cluster.call("PATCH", "/api/v1/nodes/cordoned", {"spec": {"unschedulable": False}})
    eventually(lambda: is_bound(cluster, "cordoned"))


def test_host_ports_clash_across_namespaces(cluster):
    cluster.node("a")
    cluster.schedule()

    def takes(name, namespace="default", **port):
        ports = [{"containerPort": 80, "hostPort": 80} | port]
        return fate(cluster, name, namespace=namespace, containers=[container(ports=ports)]) == "a"

    assert [
        takes("a", hostIP="10.0.0.1"),
        takes("b", hostIP="10.0.0.2"),
        takes("c", protocol="UDP"),
    ] == [True] * 3
    assert [
        takes("d", "other"),
        takes("e", hostIP="10.0.0.1"),
        takes("f", protocol="UDP", hostIP="::1"),
    ] == [False] * 3


def test_rules_about_other_pods(cluster):
    cluster.node("a")
    cluster.pod("x", labels={"app": "x"}, namespace="other", nodeName="a")
    repels = {"podAntiAffinity": {REQUIRED: [term(labels={"app": "shy"}, namespaceSelector={})]}}
    cluster.pod("y", labels={"tier": "y"}, namespace="other", nodeName="a", affinity=repels)
    cluster.schedule()

    def fits(name, kind, *terms):
        return fate(cluster, name, affinity={kind: {REQUIRED: list(terms)}}) == "a"

    other = {"namespaceSelector": {"matchLabels": {"team": "other"}}}
    assert fits("own-namespace", "podAntiAffinity", term())
    assert not fits("named", "podAntiAffinity", term(namespaces=["other"]))
    assert not fits("selected", "podAntiAffinity", term(**other))
    assert fits("near", "podAffinity", term(**other))
    assert not fits("both", "podAffinity", term(**other), term(labels={"tier": "y"}, **other))
    assert "anti-affinity of a workload" in fate(cluster, "shy", labels={"app": "shy"})
    assert not fits("early", "podAffinity", term(labels={"app": "late"}))
    cluster.pod("late", labels={"app": "late"}, nodeName="a")
    eventually(lambda: is_bound(cluster, "early"))


def test_a_hard_spread_counts_the_domains_that_kubernetes_counts(cluster):
    for name in "ab":
        cluster.node(name, {"zone": name, "pool": "ours"})
    cluster.node("c", {"zone": "c"}, unschedulable=True)
    cluster.node("a2", {"zone": "a"}, unschedulable=True)
    cluster.schedule("--strategy", "binpack")

    def place(name, nodes=None, **more):
        rule = spread(**more)
        return fate(
            cluster, name, labels={"app": "x"}, nodeSelector=nodes, topologySpreadConstraints=rule
        )

    assert {place("p1"), place("p2")} == {"a", "b"}
    assert "within 1" in place("p3")  # the cordoned zone is empty
    assert "within 1" in place("p4", nodeTaintsPolicy="Honor", minDomains=3)
    cluster.pod("outside", labels={"app": "x"}, nodeName="a2")
    assert {place("p5", {"pool": "ours"}), place("p6", nodeTaintsPolicy="Honor")} == {"a", "b"}


def test_a_pod_follows_its_volume_and_is_never_bound_on_a_guess(cluster):
    for name in "ab":
        cluster.node(name)
    cluster.schedule()
    size, once = {"storage": "1Gi"}, {"accessModes": ["ReadWriteOncePod"]}
    claim = once | {"resources": {"requests": size}}
    cluster.create("PersistentVolumeClaim", "data", metadata={"namespace": "default"}, spec=claim)
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    assert "claim data, which is unbound" in fate(cluster, "p", volumes=volumes)
    assert "ResourceClaim g, which is missing" in fate(
        cluster, "dra", resourceClaims=[{"name": "g", "resourceClaimName": "g"}]
    )
    reach = {"required": {"nodeSelectorTerms": [among(HOST, "b"), among(HOST, "z")]}}
    volume = once | {
        "capacity": size,
        "csi": {"driver": "d", "volumeHandle": "h"},
        "nodeAffinity": reach,
    }
    cluster.create("PersistentVolume", "disk", spec=volume)
    path = "/api/v1/namespaces/default/persistentvolumeclaims/data"
    cluster.call("PATCH", path, {"spec": {"volumeName": "disk"}})
    assert "unbound" in fate(cluster, "early", volumes=volumes)
    cluster.delete("early")
    cluster.create("PersistentVolume", "odd", spec=volume | {"claimRef": {"namespace": "default"}})
    cluster.call("PATCH", f"{path}/status", {"status": {"phase": "Bound"}})
    assert eventually(lambda: is_bound(cluster, "p")) == "b"
    assert "needs the claim data, which is ReadWriteOncePod" in fate(
        cluster, "second", volumes=volumes
    )


def test_one_leads_and_a_successor_overbooks_nothing(cluster):
    for name in "abcd":
        cluster.node(name)
    first = cluster.schedule()
    eventually(lambda: "scheduling" in first.log.read_text())
    second = cluster.schedule()
    for index in range(100):
        cluster.pod(f"p{index}", cpu="500m")
        if index == 30:
            assert "leading" not in second.log.read_text()
            first.kill()
    fates = Counter(cluster.fate(f"p{index}")[:5] for index in range(100))
    assert fates == dict.fromkeys("abcd", 16) | {"needs": 36}
    second.process.terminate()
    assert second.process.wait(10) == 0
    lease = cluster.call("GET", "/apis/coordination.k8s.io/v1/namespaces/moorage/leases/moorage")
    assert not lease["spec"].get("holderIdentity")


def test_a_bind_that_fails_frees_its_room_only_when_it_cannot_land(cluster):
    cluster.node("a", room={"cpu": "3"})
    cluster.node("elsewhere", unschedulable=True)
    late, done = [], set()

    def meddle(path, pass_on):
        name = path.split("/")[-2] if path.endswith("/binding") else None
        if name is None or name in done:
            return None
        done.add(name)
        if name == "taken":
            binding = {"metadata": {"name": name}, "target": {"name": "elsewhere"}}
            cluster.call("POST", path, binding)
            return None
        if name == "landed":
            pass_on()
        if name == "late":
            late.append(pass_on)
            cluster.pod("rival", nodeName="a", cpu=2)
        return 504, {"message": "no answer"}

    with meddling(cluster, meddle) as url:
        cluster.schedule(url=url)
        assert fate(cluster, "taken", cpu=3) == "elsewhere"
        cluster.pod("landed", cpu=1)
        assert eventually(lambda: is_bound(cluster, "landed")) == "a"
        cluster.pod("late", cpu=2)
        eventually(
            lambda: (
                "SchedulerError" in str(cluster.read("late"))
                or "needs" in str(cluster.read("late"))
            )
        )
        assert late[0]().status_code == 409
        cluster.delete("rival")
        assert eventually(lambda: is_bound(cluster, "late")) == "a"


def test_a_watch_that_is_gone_is_listed_again_before_anything_is_bound(cluster):
    cluster.node("a")
    cluster.pod("old", cpu=4, nodeName="a")
    is_cut, gone = threading.Event(), []

    def meddle(path, _):
        if is_cut.is_set():
            return None if "leases" in path else (503, {})
        if path.startswith("/api/v1/pods?") and "watch" in path and gone:
            return 200, {"type": "ERROR", "object": gone.pop()}
        return None

    with meddling(cluster, meddle) as url:
        process = cluster.schedule(url=url)
        assert "needs" in fate(cluster, "waits", cpu=5)
        is_cut.set()
        cluster.delete("old")
        cluster.pod("old", cpu=6, nodeName="a")
        cluster.pod("small", cpu=2)
        cluster.pod("none", cpu=1)
        time.sleep(0.5)
        gone.append({"code": 410, "message": "too old resource version"})
        is_cut.clear()
        assert sorted(cluster.fate(name)[:5] for name in ("small", "none")) == ["a", "needs"]
        assert (is_bound(cluster, "waits"), "410" in process.log.read_text()) == (None, True)


def test_bad_credentials_stop_a_start_and_are_not_shown(cluster, moorage, file):
    config = json.loads((cluster.folder / "kubeconfig").read_text())
    config["users"][0]["user"]["token"] = "the-secret"
    for text, said in ((json.dumps(config), "401"), ("token: [the-secret", "not a valid")):
        result = moorage("kube", "schedule", "--kubeconfig", file("config", text))
        assert (result.status, said in result.err, "the-secret" in result.err) == (2, True, False)
