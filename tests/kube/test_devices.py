"""Resource claims. The differential test compares far more of them with kube-scheduler."""

import pytest

from tests.kube import objects as the
from tests.kube.in_memory import InMemory, node, pod

MODEL = f"device.attributes['{the.GPU_DRIVER}'].model"


def gpus(on, count=2, attributes=None, **fields):
    devices = [the.device(f"{on}{i}", attributes or {"model": "A"}, **fields) for i in range(count)]
    return the.resource_slice(on, devices, on)


def claiming(name, *requests, priority=0, **devices):
    claim = the.resource_claim(name, *requests, **devices)
    return claim, pod(name, "1m", resourceClaims=the.claims(name), priority=priority)


def share(name, memory):
    return claiming(name, the.request(capacity={"requests": {"memory": memory}}))


def cluster_of(*slices, **settings):
    names = {own["spec"]["nodeName"] for own in slices}
    return InMemory(*map(node, sorted(names)), the.device_class(), *slices, **settings)


def test_a_device_is_never_in_two_claims_and_is_free_only_once_its_claim_is():
    cluster = cluster_of(gpus("a"))
    cluster.put(*claiming("p"), *claiming("q"), *claiming("r"))
    assert cluster.binds() == {"p": "a", "q": "a"}
    assert (cluster.devices("p"), cluster.devices("q")) == (["a0"], ["a1"])
    cluster.remove("p")
    assert cluster.binds() == {}
    cluster.patch("p", {"status": {"reservedFor": None}}, "ResourceClaim")
    assert cluster.binds() == {}
    assert cluster.why("r").endswith("as a, too many are in use")
    cluster.patch("p", {"status": None}, "ResourceClaim")
    assert (cluster.binds(), cluster.devices("r")) == ({"r": "a"}, ["a0"])


def test_pods_that_share_a_claim_share_its_one_gpu():
    cluster = cluster_of(gpus("a", 1), gpus("b", 1))
    cluster.put(the.resource_claim("c"), *(pod(n, resourceClaims=the.claims("c")) for n in "pqr"))
    assert cluster.binds() | cluster.binds() == dict.fromkeys("pqr", "a")
    cluster.end("p")
    cluster.put(*claiming("s"), *claiming("t"))
    assert cluster.binds() == {"s": "b"}
    assert [own.free["gpu"] for own in cluster.fleet.nodes()] == [0, 0]


def test_a_gang_that_shares_a_claim_needs_only_its_one_gpu():
    cluster = cluster_of(gpus("a", 1))
    labels = {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}
    cluster.put(the.resource_claim("c"), the.pod_group("g", 2))
    cluster.put(*(pod(name, 1, labels, resourceClaims=the.claims("c")) for name in "pq"))
    assert cluster.binds() == {"p": "a", "q": "a"}


def test_tight_packs_shares_and_leaves_whole_gpus_free():
    shared = {"capacity": {"memory": "90Gi"}, "allowMultipleAllocations": True}
    cluster = cluster_of(gpus("a", **shared), gpus("b", **shared), strategy="tight")
    for name in "pqr":  # thirds, which do not divide into thousandths
        cluster.put(*share(name, "30Gi"))
        assert (cluster.binds(), cluster.devices(name)) == ({name: "a"}, ["a0"])
    cluster.put(*claiming("whole", the.request(count=2)), *share("s", "90Gi"), *share("t", "1Gi"))
    assert cluster.binds() == {"whole": "b", "s": "a"}


@pytest.mark.parametrize(
    ("policy", "asked", "consumed"),
    [
        ({}, "1500m", "1500m"),
        ({"default": "2", "validValues": ["2", "5"]}, "3", "5"),
        ({"default": "2", "validValues": ["2", "5"]}, "6", None),
        ({"default": "2", "validRange": {"min": "2", "step": "3", "max": "8"}}, "3", "5"),
        ({"default": "2", "validRange": {"min": "2", "max": "8"}}, "1", "2"),
        ({"default": "2", "validRange": {"min": "2", "step": "3", "max": "8"}}, "9", None),
        ({}, "11", None),
    ],
)
def test_a_share_is_rounded_up_to_what_its_device_allows(policy, asked, consumed):
    capacity = {"memory": {"value": "10", "requestPolicy": policy}}
    cluster = cluster_of(gpus("a", 1, capacity=capacity, allowMultipleAllocations=True))
    cluster.put(*share("p", asked))
    assert bool(cluster.binds()) == bool(consumed)
    if consumed:
        allocation = cluster.objects["ResourceClaim", "p"]["status"]["allocation"]
        assert allocation["devices"]["results"][0]["consumedCapacity"] == {"memory": consumed}


@pytest.mark.parametrize(
    ("device", "selector", "cause"),
    [
        (
            {"consumesCounters": [{}]},
            "true",
            "one that matches is a partition with shared counters",
        ),
        ({"bindingConditions": ["x"]}, "true", "one that matches has binding conditions"),
        ({"taints": [{"key": "k", "effect": "NoSchedule"}]}, "true", "no eligible node has enough"),
        ({}, f"{MODEL} == 'B'", "no eligible node has enough that match"),
        ({}, f"{MODEL}x == 'B'", "on a, the selector"),
        ({}, "1 +", "does not compile"),
    ],
)
def test_a_claim_that_cannot_be_met_says_why_and_holds_nobody_up(device, selector, cause):
    cluster = cluster_of(gpus("a", **device))
    cluster.put(*claiming("p", the.request("gpu", "gpu", selector, count=2), priority=9))
    cluster.schedule()
    cluster.schedule(61)
    assert (cause in cluster.why("p"), cluster.fleet.summary().set_aside) == (True, ())


def test_only_the_newest_generation_of_a_pool_counts():
    cluster = cluster_of(gpus("a"))
    pool = {"name": "a", "generation": 2, "resourceSliceCount": 2}
    cluster.put(the.resource_slice("new", [the.device("a1")], "a", pool=pool))
    cluster.put(*claiming("all", the.request(allocationMode="All")))
    assert "the pool a is not wholly published yet" in cluster.why("all")
    cluster.put(the.resource_slice("newer", [the.device("a7")], "a", pool=pool))
    assert (cluster.binds(), cluster.devices("all")) == ({"all": "a"}, ["a1", "a7"])
    cluster.remove("a", "new", "newer", kind="ResourceSlice")
    cluster.schedule()
    assert "gpu" not in cluster.fleet.node("a").allocatable


def test_claimed_gpus_count_in_a_quota_and_are_set_aside_for_a_large_pod():
    cluster = cluster_of(gpus("a"))
    cluster.put(*claiming("x"), *claiming("y"))
    cluster.binds()
    assert cluster.fleet.shares()[0].used["gpu"] == 2_000
    cluster.put(*claiming("large", the.request(count=2)), *claiming("small"))
    cluster.schedule()
    cluster.schedule(61)
    cluster.end("x")
    assert cluster.binds() == {}
    cluster.end("y")
    assert cluster.binds() == {"large": "a"}


def test_the_victim_is_the_one_with_the_device_that_is_needed():
    devices = [the.device(model, {"model": model}) for model in "AB"]
    cluster = cluster_of(the.resource_slice("a", devices, "a"), preempt=True)
    for name in ("has-a", "has-b"):
        cluster.put(*claiming(name))
        cluster.binds(1)
    cluster.put(*claiming("p", the.request("gpu", "gpu", f"{MODEL} == 'A'"), priority=1))
    assert cluster.evictions() == {"has-a"}
    cluster.remove("has-a")  # its claim is freed a moment later
    assert (cluster.evictions(1), cluster.binds()) == (set(), {})
    cluster.patch("has-a", {"status": None}, "ResourceClaim")
    assert (cluster.binds(), cluster.evictions()) == ({"p": "a"}, set())


def test_a_template_that_is_missing_is_named():
    cluster = cluster_of(gpus("a"))
    cluster.put(pod("p", resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one"}]))
    assert cluster.why("p") == "needs the ResourceClaimTemplate one, which is missing"
