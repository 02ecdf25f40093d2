"""`moorage place cluster.json manifests.yaml` answers as a scheduler in that cluster would."""

import json

import pytest
import yaml

from moorage import InvalidInput
from moorage.formats import read_fleet, read_workloads

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
HOST = "kubernetes.io/hostname"
PORT_80 = [{"ports": [{"containerPort": 80, "hostPort": 80}]}]

CHART = """\
---
# Source: shop/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data:
  items: many
---
# a template that rendered to nothing
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace:
  annotations:
spec:
  replicas: 2
  template:
    metadata:
      labels:
        app: web
        app: web
        canary: ""
    spec: &pod
      nodeSelector:
      hostNetwork: no
      tolerations: []
      containers:
        - name: web
          resources:
            requests: {cpu: 0.5, memory: 1e9}
        - name: proxy
          resources:
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: data}
spec: {replicas: 2, template: {spec: {containers: [{name: db}]}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: logs}
spec: {template: {spec: {containers: [{name: logs}]}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: web}
spec: {parallelism: 5, completions: 2, template: {spec: {containers: [{name: c}]}}}
---
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: nightly}
    spec: {jobTemplate: {spec: {template: {spec: {containers: [{name: c}]}}}}}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: paused}
    spec: {suspend: yes, jobTemplate: {spec: {template: {spec: {containers: [{name: c}]}}}}}
  - {apiVersion: batch.volcano.sh/v1alpha1, kind: Job, metadata: {name: other}, spec: {tasks: []}}
  - apiVersion: v1
    kind: Pod
    metadata: {generateName: debug-}
    spec: {nodeName: b, containers: [{name: c}]}
"""


def item(kind, name, namespace="default", labels=None, **fields):
    return {
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
    } | fields


def node(name, room=None, labels=None, **spec):
    status = {"allocatable": {"cpu": "4", "memory": "8Gi"} | (room or {})}
    return item(
        "Node", name, labels={HOST: name, "zone": name} | (labels or {}), spec=spec, status=status
    )


def pod(name="p", namespace="default", labels=None, wants=None, **spec):
    spec = {"containers": [{"resources": {"limits": wants}}]} | spec
    return item("Pod", name, namespace, labels or {"app": "x"}, spec=spec)


def terminating(given):
    return given | {"metadata": given["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}}


def term(**more):
    return {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "x"}}} | more


def spread(**more):
    return {"topologySpreadConstraints": [term(**more)], "nodeSelector": more.pop("on", None)}


def avoids(**more):
    return {"podAntiAffinity": {REQUIRED: [term(**more)]}}


def zone(name):
    return {"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]}


@pytest.fixture
def place(moorage, file, tmp_path):
    def run(cluster, manifests):
        """Each pod's node, or None. The fleet that results must also be saved and read back."""
        listing = file("cluster.json", json.dumps({"kind": "List", "items": cluster}))
        text = manifests if isinstance(manifests, str) else yaml.safe_dump_all(manifests)
        out = tmp_path / "out.yaml"
        run.result = result = moorage("place", listing, file("chart", text), "--json", "--out", out)
        answer = json.loads(result.out)
        placed = {p["workload"]: p["node"] for p in answer["placements"]}
        assert placed.items() <= {(p.workload, p.node) for p in read_fleet(out).placements()}
        assert result.status == (1 if answer["unplaced"] else 0)
        return placed | {refusal["workload"]: None for refusal in answer["unplaced"]}

    return run


def test_a_chart_is_read_as_people_write_it(place, tmp_path):
    cluster = [node("a"), node("b"), node("c", taints=[{"key": "k", "effect": "NoSchedule"}])]
    placed = place([*cluster, node("d", unschedulable=True)], CHART)
    assert list(placed) == [
        *("logs-a", "logs-b", "debug", "web-1", "web-2", "db-0", "db-1"),
        *("web-job-1", "web-job-2", "nightly"),
    ]
    assert ([placed[name] for name in ("logs-a", "logs-b", "debug")], place.result.err) == (
        list("abb"),
        "",
    )
    first = read_fleet(tmp_path / "out.yaml").placements()[3].request.to_dict()
    assert (first["cpu"], first["memory"], first["labels"]["canary"]) == ("500m", "1G", "")


A = node("a")
X_ON_A = pod("old", labels={"app": "x", "rev": "1"}, nodeName="a")
TAINTED = node("t", taints=[{"key": "k", "effect": "NoSchedule"}])
CLAIM = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}


def storage(*modes):
    reach = {"required": {"nodeSelectorTerms": [zone("b"), zone("c")]}}
    spec = {"volumeName": "disk", "accessModes": modes}
    return [
        item("PersistentVolumeClaim", "data", spec=spec, status={"phase": "Bound"}),
        item("PersistentVolume", "disk", spec={"nodeAffinity": reach}),
    ]


RULES = {
    "a spread in one domain": ([A, X_ON_A], pod(**spread()), "a"),
    "minDomains": ([A, X_ON_A], pod(**spread(minDomains=2)), None),
    "matchLabelKeys": (
        [A, TAINTED, X_ON_A],
        pod(labels={"app": "x", "rev": "2"}, **spread(matchLabelKeys=["rev"])),
        "a",
    ),
    "mismatchLabelKeys": (
        [A, X_ON_A],
        pod(labels={"rev": "1"}, affinity=avoids(mismatchLabelKeys=["rev"])),
        "a",
    ),
    "a tainted domain counts": ([A, TAINTED, X_ON_A], pod(**spread()), None),
    "nodeTaintsPolicy": ([A, TAINTED, X_ON_A], pod(**spread(nodeTaintsPolicy="Honor")), "a"),
    "a terminating pod is not spread": ([A, TAINTED, terminating(X_ON_A)], pod(**spread()), "a"),
    "preferred node affinity": (
        [A, node("b")],
        pod(affinity={"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": zone("b")}]}}),
        "b",
    ),
    "several terms": (
        [A, node("b")],
        pod(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [zone("z"), zone("b")]}}}),
        "b",
    ),
    "namespaceSelector that leaves its own out": (
        [A, X_ON_A, item("Namespace", "other", labels={"team": "t"})],
        pod(affinity=avoids(namespaceSelector={"matchLabels": {"team": "t"}})),
        "a",
    ),
    "namespaceSelector of all": ([A, X_ON_A], pod(affinity=avoids(namespaceSelector={})), None),
    "another namespace's pod, by name": (
        [A, pod("old", "other", nodeName="a")],
        pod(affinity=avoids(namespaces=["other"])),
        None,
    ),
    "a namespace that is not named": (
        [A, pod("old", "third", nodeName="a")],
        pod(affinity=avoids(namespaces=["other"])),
        "a",
    ),
    "another namespace's anti-affinity": (
        [A, pod("old", "other", nodeName="a", affinity=avoids(namespaceSelector={}))],
        pod(),
        None,
    ),
    "affinity to another namespace": (
        [
            A,
            node("b"),
            pod("old", "other", nodeName="b"),
            item("Namespace", "other", labels={"t": "t"}),
        ],
        pod(
            affinity={
                "podAffinity": {REQUIRED: [term(namespaceSelector={"matchLabels": {"t": "t"}})]}
            }
        ),
        "b",
    ),
    "another namespace's host port": (
        [A, pod("old", "other", nodeName="a", containers=PORT_80)],
        pod(containers=PORT_80),
        None,
    ),
    "AMD on NVIDIA": ([node("a", {"nvidia.com/gpu": "8"})], pod(wants={"amd.com/gpu": 1}), None),
    "NVIDIA beside AMD": (
        [node("a", {"amd.com/gpu": "1"}), node("b", {"nvidia.com/gpu": "8"})],
        pod(wants={"nvidia.com/gpu": 1}),
        "b",
    ),
    "a host port": (
        [A, pod("old", nodeName="a", containers=PORT_80)],
        pod(containers=PORT_80),
        None,
    ),
    "hostNetwork": (
        [A, pod("old", nodeName="a", containers=PORT_80)],
        pod(hostNetwork=True, containers=[{"ports": [{"containerPort": 80}]}]),
        None,
    ),
    "a bound volume": ([A, node("b"), *storage()], pod(**CLAIM), "b"),
    "ReadWriteOncePod": (
        [node("b"), node("c"), *storage("ReadWriteOncePod"), pod("old", nodeName="b", **CLAIM)],
        pod(**CLAIM),
        None,
    ),
    "a claim that is yet to be bound": (
        [A, item("PersistentVolumeClaim", "data")],
        pod(**CLAIM),
        "a",
    ),
    "a pod-level limit": ([A], pod(resources={"limits": {"cpu": 5}}), None),
}


@pytest.mark.parametrize(("cluster", "wanted", "expected"), RULES.values(), ids=RULES)
def test_a_rule_is_heeded(place, cluster, wanted, expected):
    assert (place(cluster, [wanted]), "warning" in place.result.err) == ({"p": expected}, False)


def test_pods_go_by_priority_and_a_terminating_one_does_not_go(place):
    wants = {"cpu": 2}
    pods = [
        terminating(pod("gone", wants=wants, priority=10**9)),
        pod("low", wants=wants, priority=20_000),
        pod("high", wants=wants, priority=30_000),
        pod("classed", wants=wants, priorityClassName="top"),
    ]
    placed = place([A, item("PriorityClass", "top", value=40_000)], pods)
    assert placed == {"classed": "a", "high": "a", "low": None}


def test_a_pod_that_cannot_be_judged_is_refused_and_the_rest_are_placed(place):
    pods = [pod("typo", wants={"memory": "8GB"}), pod("dra", resourceClaims=[{}]), pod()]
    assert place([A], pods) == {"p": "a", "typo": None, "dra": None}
    assert "chart, line 1: default/typo is not placed: memory: '8GB'" in place.result.err


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        (CLAIM, "Claim data, which is missing; add persistentvolumeclaims to the kubectl get"),
        ({"priorityClassName": "top"}, "the priority class top is not listed"),
        (
            {"affinity": avoids(namespaceSelector={"matchLabels": {"a": "b"}})},
            "list namespaces too",
        ),
    ],
)
def test_what_the_listing_lacks_is_said(place, spec, warning):
    assert place([A], [pod(**spec)]) == {"p": "a"}
    assert warning in place.result.err


def test_a_stateful_set_finds_its_volumes_and_its_running_pods(place):
    claim, volume = storage()
    claim["metadata"]["name"] = "data-db-1"
    template = {"spec": {"containers": [{}]}}
    spec = {
        "replicas": 2,
        "template": template,
        "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
    }
    cluster = [A, node("b"), claim, volume, pod("db-0", nodeName="a")]
    assert place(cluster, [item("StatefulSet", "db", spec=spec)]) == {"db-1": "b"}
    assert "default/db-0 runs already" in place.result.err


def controller(kind, name, container=None, **spec):
    return item(kind, name, spec={"template": {"spec": {"containers": [container or {}]}}} | spec)


def test_a_daemon_set_gets_its_nodes_before_other_pods_fill_them(place):
    two_cores = {"resources": {"requests": {"cpu": 2}}}
    chart = [
        controller("Deployment", "web", two_cores, replicas=2),
        controller("DaemonSet", "logs", two_cores),
    ]
    assert place([A, node("b")], chart) == {
        "logs-a": "a",
        "logs-b": "b",
        "web-1": "a",
        "web-2": "b",
    }


def test_a_pod_finds_the_peer_that_comes_later_in_its_chart(place):
    near = pod("web", labels={"app": "web"}, affinity={"podAffinity": {REQUIRED: [term()]}})
    chart = [near, pod("cache", nodeSelector={"zone": "b"})]
    assert place([A, node("b")], chart) == {"web": "b", "cache": "b"}


def test_a_daemon_set_adds_no_pod_where_it_runs_already(place):
    running = pod("proxy-x7k2p", nodeName="a", containers=PORT_80)
    running["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "proxy"}]
    chart = [controller("DaemonSet", "proxy", PORT_80[0])]
    assert place([A, node("b"), running], chart) == {"proxy-b": "b"}
    assert "proxy runs already on 1 of the nodes" in place.result.err


@pytest.mark.parametrize(("replicas", "pods"), [(None, 3), (4, 4), (0, 0)])
def test_an_autoscaler_raises_replicas_to_its_minimum(place, replicas, pods):
    spec = {"minReplicas": 3, "scaleTargetRef": {"kind": "Deployment", "name": "web"}}
    scaler = item("HorizontalPodAutoscaler", "h", apiVersion="autoscaling/v2", spec=spec)
    assert len(place([A], [controller("Deployment", "web", replicas=replicas), scaler])) == pods


@pytest.mark.parametrize(
    ("resources", "cause"),
    [
        ({"limits": {"nvidia.com/gpu": 0.5}}, "only a whole number, not 0.5"),
        ({"limits": {"gpu": 1}}, "'gpu' is not a Kubernetes resource"),
        ({"requests": {"cpu": 2}, "limits": {"cpu": "900m"}}, "2 is over the limit 900m"),
    ],
)
def test_a_request_that_the_api_server_rejects_does_not_fit(place, resources, cause):
    pods = [pod("bad", containers=[{"resources": resources}]), pod()]
    assert place([node("a", {"nvidia.com/gpu": "2"})], pods) == {"p": "a", "bad": None}
    assert cause in place.result.err


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        (controller("Job", "j", {"resource": {"limits": {"cpu": 9}}}), "has 'resource', which"),
        (controller("Job", "j", {"limits": {"cpu": 9}}), "has 'limits', which"),
        (pod("q", containers=[{"resources": {"request": {"cpu": 9}}}]), "has 'resources.request'"),
        (controller("deployment", "d"), "its pods are not counted"),
        (controller("Deployment", "d") | {"apiVersion": "v1"}, "its pods are not counted"),
        (controller("Rollout", "r") | {"apiVersion": "argoproj.io/v1"}, "its pods are not counted"),
    ],
)
def test_a_request_that_is_not_counted_gets_a_warning(place, given, warning):
    assert place([A], [given, pod()])["p"] == "a"
    assert warning in place.result.err


def test_files_that_were_saved_on_windows_can_be_joined(tmp_path):
    texts = (yaml.safe_dump(pod(name), explicit_start=True, line_break="\r\n") for name in "pq")
    (tmp_path / "all.yaml").write_bytes(b"".join(text.encode("utf-8-sig") for text in texts))
    assert [workload.name for workload in read_workloads(tmp_path / "all.yaml")] == ["p", "q"]


def test_a_controller_that_is_listed_with_its_pods_adds_none(file):
    deployment = item("Deployment", "web", spec={"template": {"spec": {"containers": [{}]}}})
    deployment["metadata"]["uid"] = "1"
    objects = "\n".join(map(json.dumps, [deployment, pod()]))  # as `jq '.items[]'` prints them
    assert [workload.name for workload in read_workloads(file("all.json", objects))] == ["p"]


@pytest.mark.parametrize("flags", [[], ["--whole"], ["--unlinked", "--whole"]])
def test_a_listing_with_pod_rules_is_imported_into_a_server(
    serve, moorage, file, monkeypatch, flags
):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    bound = pod(nodeName="a", containers=PORT_80, affinity=avoids(namespaceSelector={}), **CLAIM)
    items = [node("a", {"amd.com/gpu": "2"}), bound, *storage("ReadWriteOncePod")]
    listing = file("cluster.json", json.dumps({"kind": "List", "items": items}))
    assert moorage("node", "add", "--file", listing, *flags).status == 0
    imported = server.admin.node("a").node
    assert (imported.resources["gpu"], imported.labels["gpu_vendor"]) == (2_000, "amd")


def near(**more):
    return {"affinity": {"podAffinity": {REQUIRED: [term(**more)]}}}


ON_ONE_ADDRESS = [{"ports": [{"containerPort": 80, "hostPort": 80, "hostIP": "10.0.0.1"}]}]


@pytest.mark.parametrize(
    ("running", "wanted", "sentence"),
    [
        (PORT_80, {"containers": PORT_80}, "needs host port 80/TCP, which is in use on every"),
        (PORT_80, {"containers": ON_ONE_ADDRESS}, "needs host port 80/TCP, which is in use"),
        (ON_ONE_ADDRESS, {"containers": ON_ONE_ADDRESS}, "host port 80/TCP on 10.0.0.1, which"),
        ([], near(labelSelector=None), "its pod affinity can match no pod"),
        ([], near(namespaces=["x", "y"]), "with app=x in the namespace x or y, and no"),
        ([], {"affinity": avoids(namespaceSelector={})}, "with app=x in any namespace, and every"),
    ],
)
def test_a_refusal_is_in_a_kubernetes_users_words(place, running, wanted, sentence):
    assert place([A, pod("old", nodeName="a", containers=running)], [pod(**wanted)]) == {"p": None}
    assert sentence in place.result.out


SERVICE = item("Service", "web", apiVersion="v1", spec={"ports": [{"port": 80}]})


def hook(when, given):
    return given | {"metadata": given["metadata"] | {"annotations": {"helm.sh/hook": when}}}


@pytest.mark.parametrize("chart", [[SERVICE], [hook("test", pod())]])
def test_a_chart_that_makes_no_pods_fits(place, chart):
    assert (place([A], chart), place.result.err) == ({}, "")


@pytest.mark.parametrize("uncounted", [controller("Rollout", "r"), pod() | {"kind": "pod"}])
def test_a_chart_whose_only_pods_are_not_counted_does_not_pass(moorage, file, uncounted):
    chart = file("chart.yaml", yaml.safe_dump_all([SERVICE, uncounted]))
    result = moorage("place", file("cluster.json", json.dumps(A)), chart)
    assert (result.status, "its pods are not counted" in result.err) == (2, True)


def test_only_the_hooks_of_an_install_or_upgrade_count(place):
    chart = [
        hook("test", pod("test")),
        hook("test-success", pod("old-test")),
        hook("pre-delete", controller("Job", "cleanup")),
        hook("test, pre-upgrade", controller("Job", "migrate")),
    ]
    assert place([A], chart) == {"migrate": "a"}


def test_a_test_hook_that_runs_in_the_cluster_takes_its_room(place):
    running = hook("test", pod("test", wants={"cpu": 4}, nodeName="a"))
    running["metadata"]["uid"] = "1"
    assert place([A, running], [pod(wants={"cpu": 1})]) == {"p": None}


@pytest.mark.parametrize(
    "given", ["", "Chart.yaml", "templates", "templates/bare.yaml", "templates/quoted.yaml"]
)
def test_a_chart_that_is_not_rendered_gets_a_hint(file, tmp_path, given):
    (tmp_path / "templates").mkdir()
    file("Chart.yaml", "apiVersion: v2\nname: shop\n")
    file("templates/bare.yaml", "kind: Pod\nmetadata:\n  name: {{ .Release.Name }}-web\n")
    file("templates/quoted.yaml", yaml.safe_dump(pod(wants={"cpu": "{{ .Values.cpu }}"})))
    with pytest.raises(InvalidInput, match="render it with helm template"):
        read_workloads(tmp_path / given)


def test_a_rendered_chart_may_quote_a_template(place):
    quoting = item("ConfigMap", "c", data={"template": "{{ .Values.name }}"})
    assert place([A], [quoting, pod()]) == {"p": "a"}


@pytest.mark.parametrize(
    ("resources", "warning"),
    [
        (
            {"requests": {"memory": "512m"}},
            "memory: 512m, which is 0.512 bytes; did you mean 512Mi",
        ),
        ({"limits": {"ephemeral-storage": 2048}}, "2048, which is 2,048 bytes"),
        ({"requests": {"memory": "1288490188800m", "cpu": "512m"}}, None),
        ({"requests": {"memory": 0}, "limits": {"memory": "512Ki"}}, None),
    ],
)
def test_a_size_that_lacks_its_unit_gets_one_warning(place, resources, warning):
    chart = [controller("StatefulSet", "db", {"resources": resources}, replicas=2)]
    assert len(place([A], chart)) == 2
    assert [warning in line for line in place.result.err.splitlines()] == [True] * bool(warning)
