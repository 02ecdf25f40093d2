"""A listing's pending pods get the answers of the live scheduler. The differential test has many more."""

import json

import pytest

from moorage import InvalidInput
from moorage.formats import read_fleet, read_workloads, wire
from tests.kube import objects as the
from tests.kube.in_memory import InMemory, merged, node, pod
from tests.kube.test_devices import claiming, gpus
from tests.kube.test_groups import IN_A_RACK, member, racks, replica

GROUP, CLASS = the.pod_group("g", 2), the.device_class()
IN_ONE = [member(name, annotations=IN_A_RACK) for name in "pq"]
MOUNTING = pod("p", volumes=the.mounts("v"))


@pytest.fixture
def listing(file):
    def write(*items, name="cluster.json"):
        listed = [merged({"metadata": {"uid": item["metadata"]["name"]}}, item) for item in items]
        return file(name, json.dumps({"kind": "List", "items": listed}))

    return write


@pytest.fixture
def place(moorage):
    def run(cluster, manifests=None, *flags):
        result = moorage("place", cluster, manifests or cluster, "--json", *flags)
        answer = json.loads(result.out or '{"placements": [], "unplaced": []}')
        run.said = result.err + " ".join(why["message"] for why in answer["unplaced"])
        return {own["workload"]: own["node"] for own in answer["placements"]}

    return run


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([*racks(r1="a", r2="bc"), GROUP, *IN_ONE], {"p": "b", "q": "c"}),
        ([*racks(r1="a", r2="b"), GROUP, *IN_ONE], {}),
        ([node(), GROUP, *IN_ONE, pod("other")], {"other": "a"}),
        ([node(), GROUP, member("p"), pod("other")], {"other": "a"}),
        ([*racks(r1="a", r2="bc"), GROUP, member("x", nodeName="b"), IN_ONE[0]], {"p": "c"}),
        ([node(), GROUP, member("x", status={"phase": "Succeeded"}), member("p")], {"p": "a"}),
        ([node("a"), node("b"), replica(0)], {}),
        ([node("a"), node("b"), CLASS, gpus("b", 1), *claiming("p"), *claiming("q")], {"p": "b"}),
        ([node(), CLASS, gpus("a"), pod("plugin", gpu=1), *claiming("p")], {"p": "a"}),
        (
            [
                node("a"),
                node("b"),
                the.storage_class("c", only={the.HOST: ["b"]}),
                the.volume_claim("v", "c"),
                MOUNTING,
            ],
            {"p": "b"},
        ),
        ([node(), the.volume_claim("v"), MOUNTING, pod("other")], {"other": "a"}),
    ],
)
def test_a_listing_and_the_live_scheduler_agree(listing, place, items, expected):
    assert place(listing(*items)) == InMemory(*items).binds() == expected


@pytest.mark.parametrize(
    ("items", "kind", "is_placed"),
    [
        ([member("p")], "podgroups", True),
        ([the.volume_claim("v", "c"), MOUNTING], "storageclasses", True),
        ([pod("p", resourceClaims=the.claims("c"))], "resourceclaims", False),
        ([*claiming("p")], "deviceclasses", False),
        ([CLASS, *claiming("p")], "resourceslices", False),
    ],
)
def test_what_the_listing_lacks_is_named_with_its_pod(listing, place, items, kind, is_placed):
    placed = place(listing(node(room={"cpu": "8"}), *items, pod("other")))
    assert ("p" in placed, "other" in placed) == (is_placed, True)
    assert ("default/p" in place.said, f"add {kind} to the kubectl get" in place.said) == (
        True,
        True,
    )


def test_each_replica_of_a_chart_gets_devices_of_its_own(listing, place, file, tmp_path):
    template = {"spec": pod("", resourceClaims=the.claims(templates=["t"]))["spec"]}
    chart = the.item("apps/v1", "Deployment", "web", spec={"replicas": 3, "template": template})
    manifests = file(
        "chart.json", json.dumps({"kind": "List", "items": [the.claim_template("t"), chart]})
    )
    placed = place(listing(node(), CLASS, gpus("a")), manifests, "--out", tmp_path / "saved.yaml")
    assert placed == {"web-1": "a", "web-2": "a"}
    assert read_fleet(tmp_path / "saved.yaml").node("a").devices == (0, 0)


def test_a_resource_claim_is_not_sent_to_a_server_that_would_ignore_it(listing):
    (workload,) = read_workloads(listing(node(), CLASS, gpus("a"), *claiming("p")))
    with pytest.raises(InvalidInput, match="cannot allocate resource claims"):
        wire.encode(workload)


def test_a_malformed_slice_is_left_out_and_the_rest_is_read(listing, place):
    bad = gpus("a", capacity={"memory": "lots"})
    assert place(listing(node("a"), node("b"), CLASS, bad, gpus("b"), *claiming("p"))) == {"p": "b"}
    assert "ResourceSlice a is left out" in place.said
