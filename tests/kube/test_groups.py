"""Gangs, as the four kinds of chart ask for them."""

import pytest

from tests.kube import objects as the
from tests.kube.in_memory import InMemory, node, pod

KUEUE, LWS = "kueue.x-k8s.io/", "leaderworkerset.sigs.k8s.io/"
IN_A_RACK = {f"{KUEUE}podset-required-topology": "rack"}


def member(name, cpu=4, annotations=None, group="g", **spec):
    labels = {"scheduling.x-k8s.io/pod-group": group}
    return pod(name, cpu, {"labels": labels, "annotations": annotations}, **spec)


def replica(index, cpu=4, size=3, **spec):
    labels = {f"{LWS}group-key": "k", f"{LWS}name": "set", f"{LWS}worker-index": str(index)}
    return pod(
        f"w{index}", cpu, {"labels": labels, "annotations": {f"{LWS}size": str(size)}}, **spec
    )


def racks(**nodes):
    return [node(name, {"rack": rack}) for rack, names in nodes.items() for name in names]


KINDS = {
    "scheduler-plugins": (
        [the.pod_group("g", 3)],
        {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
    ),
    "volcano": (
        [the.pod_group("g", 3, the.VOLCANO)],
        {"annotations": {"scheduling.k8s.io/group-name": "g"}},
    ),
    "kueue": (
        [],
        {
            "labels": {f"{KUEUE}pod-group-name": "g"},
            "annotations": {f"{KUEUE}pod-group-total-count": "3"},
        },
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_no_member_is_bound_until_all_are_there_and_have_room(kind):
    objects, metadata = KINDS[kind]
    cluster = InMemory(node("a"), node("b"), *objects, pod("p", 4, metadata), pod("q", 4, metadata))
    assert cluster.why("p") == "waits for its group g, which has 2 of its 3 pods"
    cluster.put(pod("r", 4, metadata), pod("s", 4, metadata))
    assert cluster.why("q").startswith("its gang needs 4 cpu")
    assert cluster.why("s") == "waits for the first pods of its group g to be bound"
    cluster.put(pod("other", 1))
    assert cluster.binds() == {"other": "a"}
    cluster.put(node("c"), node("d"))
    assert cluster.binds().keys() == set("pqr")
    cluster.remove("other")
    assert cluster.binds() == {"s": "a"}


def test_a_replacement_joins_singly_in_the_domain_and_stops_no_peer():
    cluster = InMemory(*racks(r1="a", r2="bc"), the.pod_group("g", 2), preempt=True)
    cluster.put(member("p", annotations=IN_A_RACK), member("q", annotations=IN_A_RACK))
    assert cluster.binds() == {"p": "b", "q": "c"}
    cluster.patch("q", {"status": {"phase": "Failed"}})
    cluster.remove("c", kind="Node")
    cluster.put(member("q2", annotations=IN_A_RACK))
    assert (cluster.binds(), cluster.evictions()) == ({}, set())
    assert cluster.why("q2").startswith("joins its gang in rack=r2, and needs 4 cpu")
    cluster.put(*racks(r2="d"))
    assert cluster.binds() == {"q2": "d"}


def test_a_preferred_topology_is_kept_where_it_can_be():
    near = {f"{KUEUE}podset-preferred-topology": "rack"}
    for nodes, expected in (
        (racks(r1="a", r2="bc"), "bc"),
        (racks(r1="a", r2="b"), "ab"),
        (map(node, "ab"), "ab"),
    ):
        cluster = InMemory(
            *nodes, the.pod_group("g", 2), *(member(n, annotations=near) for n in "pq")
        )
        assert set(cluster.binds().values()) == set(expected)


def test_pods_that_have_succeeded_count_towards_the_group():
    done = [member(name, nodeName="a", status={"phase": "Succeeded"}) for name in "pq"]
    assert InMemory(node(), the.pod_group("g", 3), *done, member("last")).binds() == {"last": "a"}


def test_the_rest_of_a_gang_that_was_partly_bound_go_first_and_together():
    nodes = node("a"), node("b"), node("c", room={"cpu": "1"})
    rest = member("q", 1), member("r", 4)
    cluster = InMemory(
        *nodes, the.pod_group("g", 3), pod("rival", priority=9), member("p", nodeName="a"), *rest
    )
    assert cluster.binds() == {"q": "c", "r": "b"}


def test_each_role_has_its_least_number():
    group = the.pod_group("g", 2, the.VOLCANO, minTaskMember={"ps": 1})
    roles = {"w1": "worker", "w2": "worker", "z": "ps"}
    pods = [
        pod(
            name,
            2,
            {"annotations": {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": role}},
        )
        for name, role in roles.items()
    ]
    cluster = InMemory(node(), group, *pods[:2])
    assert cluster.why("w1") == "waits for its group g, which lacks 1 of the role ps"
    cluster.put(pods[2])
    assert cluster.binds().keys() == {"w1", "z"}


def test_a_leader_is_bound_with_room_held_for_its_workers_until_the_timeout():
    worker = pod("", 4)["spec"]
    cluster = InMemory(node("a"), node("b"), the.leader_worker_set("set", 3, worker), replica(0, 1))
    assert cluster.binds() == {}
    cluster.put(node("c"))
    assert cluster.binds().keys() == {"w0"}
    bound = {"type": "PodScheduled", "status": "True", "lastTransitionTime": "2027-01-15T08:00:00Z"}
    cluster.patch("w0", {"status": {"conditions": [bound]}})
    cluster.put(pod("rival", 4, priority=9))
    assert cluster.binds() == cluster.binds(61) == {}
    cluster.put(replica(1))
    assert cluster.binds().keys() == {"w1"}
    cluster = InMemory(*cluster.objects.values(), now=cluster.now)  # a new leader
    assert cluster.binds(500) == {}
    assert cluster.binds(100).keys() == {"rival"}


def test_room_for_workers_is_freed_with_their_leader():
    cluster = InMemory(*map(node, "abc"), replica(0))
    cluster.binds()
    cluster.put(*(pod(name, 4) for name in "pqr"))
    cluster.remove("w0")
    assert cluster.binds().keys() == set("pqr")


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([member("p")], "needs the PodGroup g, which is missing"),
        (
            [
                replica(0, size="many")
                | {"metadata": replica(0, size="many")["metadata"] | {"name": "p", "uid": "p"}}
            ],
            "size: expected a whole number",
        ),
        ([pod("p", 1, {"labels": {f"{KUEUE}pod-group-name": "g"}})], "its group has no size"),
        ([the.pod_group("g", 10**6), member("p")], "minMember"),
        ([the.pod_group("g", 1, subGroupPolicy=[{}]), member("p")], "has subGroupPolicy"),
        ([the.pod_group("g", 1), member("p", annotations=IN_A_RACK)], "has the label rack"),
        ([pod("p", 1, {"annotations": IN_A_RACK})], "is in no pod group"),
        ([pod("p", schedulingGroup={"podGroupName": "g"})], "scheduling.k8s.io"),
        (
            [pod("p", 1, {"annotations": {"moorage/preemptible": "no"}})],
            'expected "true" or "false"',
        ),
        (
            [the.pod_group("g", 2), member("p", 1), member("q", 1, volumes=the.mounts("v"))],
            "in which q needs the PersistentVolumeClaim v",
        ),
        (
            [
                the.pod_group("g", 2),
                member("p", 1, IN_A_RACK),
                member("q", 1, dict.fromkeys(IN_A_RACK, "zone")),
            ],
            "disagree on",
        ),
    ],
)
def test_what_cannot_be_scheduled_has_its_cause_and_the_others_go_on(items, cause):
    cluster = InMemory(node(), *items, pod("other"))
    assert cause in cluster.why("p")
    assert cluster.binds(61) == {"other": "a"}


def test_a_replacement_is_not_bound_alone_behind_a_burst_of_other_pods(monkeypatch):
    cluster = InMemory(node("a"), node("b"), the.pod_group("g", 2), member("p"), member("q"))
    cluster.binds(), cluster.remove("q"), cluster.put(pod("other", 4)), cluster.binds()
    cluster.put(member("q2")), cluster.binds()
    monkeypatch.setattr("moorage.kube.pending_pods.SLICE_SECONDS", 0)
    cluster.put(*(pod(f"z{index}", 8, priority=1) for index in range(3))), cluster.remove("p")
    assert cluster.binds() == {}


def test_a_leader_is_not_bound_once_the_room_for_its_workers_is_gone():
    cluster = InMemory(*map(node, "abc"), replica(0))
    cluster.schedule()
    cluster.remove(*{*"abc"} - {cluster.bookings[0].placements["w0"].node}, kind="Node")
    assert cluster.binds() == {"w0": None}


@pytest.mark.parametrize("never", "pq")
def test_a_gang_does_not_preempt_if_any_member_may_not(never):
    policies = {name: "Never" if name == never else "PreemptLowerPriority" for name in "pq"}
    members = [member(name, priority=5, preemptionPolicy=policies[name]) for name in "pq"]
    lower = [pod(f"on-{name}", 4, nodeName=name) for name in "ab"]
    assert (
        InMemory(*map(node, "ab"), *lower, the.pod_group("g", 2), *members, preempt=True).evictions(
            1
        )
        == set()
    )


@pytest.mark.parametrize(("nodes", "evicted"), [("ab", set()), ("abc", {"on-b", "on-c"})])
def test_the_rest_of_a_gang_evicts_only_if_all_of_it_would_then_fit(nodes, evicted):
    members = (
        member("p", nodeName="a", priority=5),
        member("q", priority=5),
        member("r", priority=5),
    )
    lower = [pod(f"on-{name}", 4, nodeName=name) for name in nodes[1:]]
    cluster = InMemory(*map(node, nodes), *lower, the.pod_group("g", 3), *members, preempt=True)
    assert cluster.evictions() == evicted


def test_a_member_that_a_drain_evicted_is_no_reason_to_evict_the_rest():
    members = [member(name, nodeName=name) for name in "abc"]
    cluster = InMemory(*map(node, "abc"), the.pod_group("g", 2), *members, preempt=True)
    (
        cluster.schedule(),
        cluster.evict([cluster.cache.pods["c"]]),
        cluster.put(node("c", unschedulable=True)),
    )
    cluster.put(pod("p", 4, priority=5)), cluster.schedule()
    cluster.remove("p")
    cluster.victims.evicting.clear()  # as the preemptor does, once it finds them unneeded
    cluster.schedule()
    assert sorted(cluster.put_back) == ["a", "b"]
