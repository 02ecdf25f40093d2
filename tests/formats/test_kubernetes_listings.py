import codecs
import json

import pytest
import yaml

from moorage import InvalidInput, Workload
from moorage.formats import read_fleet, read_workloads, write_fleet
from moorage.formats.kubernetes import reading
from moorage.formats.text import disk

ROOM = {
    "cpu": "7900m",
    "memory": "16Gi",
    "ephemeral-storage": "100G",
    "pods": "3",
    "nvidia.com/gpu": "8",
}


def node(name="n", ready="True", **spec):
    labels = {"host": name, "nvidia.com/gpu.product": "L4", "nvidia.com/gpu.memory": "23034"}
    return {
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "creationTimestamp": None},
        "spec": spec,
        "status": {"allocatable": ROOM, "conditions": [{"type": "Ready", "status": ready}]},
    }


def container(sidecar=False, **requests):
    requests = {
        name.replace("gpu", "nvidia.com/gpu"): str(amount) for name, amount in requests.items()
    }
    return {"resources": {"requests": requests}, "restartPolicy": "Always" if sidecar else None}


def pod(name="p", namespace="default", phase="Running", **spec):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": {"app": name}},
        "spec": {"nodeName": "n", **spec},
        "status": {"phase": phase},
    }


@pytest.fixture(params=[("json", json.dumps), ("yaml", yaml.safe_dump)], ids=["json", "yaml"])
def listing(request, file):
    suffix, dump = request.param
    return lambda *items: file(
        f"cluster.{suffix}", dump({"apiVersion": "v1", "kind": "List", "items": list(items)})
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            {
                "initContainers": [
                    container(cpu=4),
                    container(sidecar=True, cpu=1),
                    container(cpu=2),
                ],
                "containers": [container(cpu=2)],
                "overhead": {"cpu": "250m"},
            },
            {"cpu": 4250},
        ),
        ({"initContainers": [container(sidecar=True, cpu=1), container(cpu=4)]}, {"cpu": 5000}),
        (
            {"initContainers": [container(sidecar=True, gpu=8)], "containers": [container(gpu=8)]},
            {"gpu": 16000},
        ),
        (
            {
                "containers": [container(cpu=1, memory="1Gi")],
                "resources": {"requests": {"cpu": "3"}},
            },
            {"cpu": 3000, "memory": 2**30},
        ),
        ({"containers": [container(memory="1288490188800m")]}, {"memory": 1_288_490_189}),
        ({"containers": [container(memory="400m", cpu="100u")]}, {"memory": 1, "cpu": 1}),
        ({"containers": [{"resources": {"limits": {"cpu": "2"}}}]}, {"cpu": 2000}),
    ],
)
def test_a_pods_request_follows_kubernetes(listing, spec, expected, tmp_path):
    fleet = read_fleet(listing(node(), pod(**spec)))
    assert fleet.placement("p", tenant="default").request.resources == expected
    write_fleet(fleet, tmp_path / "out.yaml")
    assert read_fleet(tmp_path / "out.yaml").nodes() == fleet.nodes()


def test_nodes_bring_their_room_health_cordons_and_taints(listing):
    taints = [{"key": "spot", "effect": "NoSchedule", "timeAdded": "2026-01-01T00:00:00Z"}]
    fleet = read_fleet(
        listing(
            node(),
            node("lost", "Unknown"),
            node("cordoned", unschedulable=True),
            node("spot", taints=taints),
        )
    )
    assert fleet.node("n").allocatable == {
        "cpu": 7900,
        "memory": 2**34,
        "disk": 10**11,
        "gpu": 8000,
    }
    assert fleet.explain(Workload("w", gpu_memory="20Gi", selector="gpu_model=L4")).verdicts == {
        "n": "fits",
        "lost": "health",
        "cordoned": "health",
        "spot": "taint",
    }


def test_bound_pods_that_have_not_ended_count_against_the_pod_limit(listing):
    pods = [
        pod(),
        pod(namespace="other"),
        pod("done", phase="Succeeded"),
        pod("waiting", nodeName=None),
    ]
    assert read_fleet(listing(node(), *pods)).capacity(Workload("w")) == 1


def test_waiting_pods_are_workloads_and_meet_the_anti_affinity_of_bound_ones(listing):
    term = {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "new"}}}
    rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    waiting = pod(
        "new", nodeName=None, nodeSelector={"gpu_model": "L4"}, tolerations=[{"operator": "Exists"}]
    )
    path = listing(
        node(), node("m", taints=[{"key": "x", "effect": "NoExecute"}]), pod(affinity=rule), waiting
    )
    (workload,) = read_workloads(path)
    assert read_fleet(path).explain(workload).verdicts == {"n": "anti_affinity", "m": "fits"}


def test_a_listing_with_no_nodes_is_no_fleet(listing):
    with pytest.raises(InvalidInput, match=r"cluster\.\w+: lists no nodes"):
        read_fleet(listing(pod()))


@pytest.mark.parametrize(
    ("odd", "warning", "open_nodes"),
    [
        (node(), "Node n is given twice", ["n", "m"]),
        (node("bad", taints=[{"key": "k", "effect": "Never"}]), "Node bad is left out", ["n", "m"]),
        (node("bad", taints="none"), r"Node bad is left out.*spec.taints", ["n", "m"]),
        ("text", "'text' has no kind", ["n", "m"]),
        (pod(containers=[container(memory="8GB")]), "default/p: memory: .*not a Kubernetes", ["m"]),
        (pod(containers="none"), "default/p: .*spec.containers.*n takes no more work", ["m"]),
        (pod(containers=[container(gpu=1.5)]), "default/p: gpu", ["m"]),
    ],
)
def test_one_odd_object_is_a_warning_and_never_frees_room(listing, odd, warning, open_nodes):
    with pytest.warns(UserWarning, match=rf"cluster\.\w+: .*{warning}"):
        fleet = read_fleet(listing(node(), node("m"), odd))
    assert [state.name for state in fleet.nodes() if not state.holds] == open_nodes


def test_a_time_sliced_card_shares_its_memory_among_its_replicas(listing):
    sliced = node()
    sliced["metadata"]["labels"] |= {
        "nvidia.com/gpu.memory": "16384",
        "nvidia.com/gpu.replicas": "8",
    }
    sliced["status"]["allocatable"] = ROOM | {"pods": "110"}
    fleet = read_fleet(listing(sliced))
    assert [fleet.capacity(Workload("w", gpu_memory=size)) for size in ("2Gi", "12Gi")] == [8, 0]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("kind", ["List", "NodeList"])
def test_a_large_listing_is_streamed_past_the_size_limit(tmp_path, monkeypatch, kind, mark):
    items = [node(), pod(containers=[container(cpu=2)], priority=5)]
    if kind == "NodeList":
        del items[0]["kind"]
    path, text = tmp_path / "cluster.json", json.dumps({"kind": kind, "items": items}, indent=4)
    path.write_bytes(mark + text.encode())
    whole = read_fleet(path).nodes()
    monkeypatch.setattr(reading, "STREAMED_FROM_BYTES", 0)
    monkeypatch.setattr(disk, "MAX_BYTES", 10)
    assert (read_fleet(path).nodes(), whole[0].free["cpu"]) == (whole, 5_900)
    path.write_text(text[:-40])
    with pytest.raises(InvalidInput, match=r"cluster.json: not valid JSON after 1 items"):
        read_fleet(path)


def test_a_daemon_sets_pod_is_pinned_and_a_gated_one_does_not_wait(listing):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    daemon = pod(nodeName=None, affinity={"nodeAffinity": required})
    gated = pod("gated", nodeName=None, schedulingGates=[{"name": "x"}])
    assert [w.to_dict()["node"] for w in read_workloads(listing(daemon, gated))] == ["n"]


def test_a_spread_counts_only_the_node_that_the_pod_names(listing):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    spread = {"topologyKey": "host", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
    new = pod(
        "new",
        nodeName=None,
        affinity={"nodeAffinity": required},
        topologySpreadConstraints=[spread],
    )
    nodes = [node(name) for name in "nm"]
    for own in nodes:
        own["metadata"]["labels"]["kubernetes.io/hostname"] = own["metadata"]["name"]
    path = listing(*nodes, pod(), new)
    assert read_fleet(path).peek(read_workloads(path)[0]).node == "n"


def test_a_rule_about_another_namespace_does_not_bind_the_pods_own(listing):
    term = {"topologyKey": "host", "labelSelector": {}, "namespaces": ["other"]}
    rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    fleet = read_fleet(listing(node(), pod(affinity=rule)))
    assert fleet.peek(Workload("w", tenant="default")).node == "n"
