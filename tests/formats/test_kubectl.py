import json

import pytest
import yaml

from moorage import InvalidInput, Workload
from moorage.formats import read_fleet, read_workloads, write_fleet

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


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([pod()], "lists no nodes"),
        ([node(), node()], r"items\[1\]: .*'n' is given twice"),
        (
            [node(), pod(containers=[container(memory="8GB")])],
            r"items\[1\].memory: .*not a Kubernetes quantity",
        ),
        ([node(), pod(containers="none")], r"items\[1\]: not a Pod.*spec.containers"),
    ],
)
def test_an_error_names_the_item(listing, items, message):
    with pytest.raises(InvalidInput, match=rf"cluster\.\w+, line \d+: .*{message}"):
        read_fleet(listing(*items))


def test_a_daemon_sets_pod_is_pinned_and_a_gated_one_does_not_wait(listing):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    daemon = pod(nodeName=None, affinity={"nodeAffinity": required})
    gated = pod("gated", nodeName=None, schedulingGates=[{"name": "x"}])
    assert [each.to_dict()["node"] for each in read_workloads(listing(daemon, gated))] == ["n"]


def test_a_rule_about_another_namespace_does_not_bind_the_pods_own(listing):
    term = {"topologyKey": "host", "labelSelector": {}, "namespaces": ["other"]}
    rule = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    fleet = read_fleet(listing(node(), pod(affinity=rule)))
    assert fleet.peek(Workload("w", tenant="default")).node == "n"
