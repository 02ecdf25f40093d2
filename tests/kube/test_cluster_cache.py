"""The order of events that a real API server cannot be made to give."""

import pytest

from tests.kube.in_memory import InMemory, node, pod


@pytest.fixture
def cluster():
    return InMemory(node())


def test_freed_room_goes_by_priority_and_then_by_age(cluster):
    cluster.put(pod("running", 4, nodeName="a"))
    for name, priority, day in (("new", 10**9, 2), ("low", 10**9 - 1, 1), ("old", 10**9, 1)):
        created = {"creationTimestamp": f"2026-01-0{day}T00:00:00Z"}
        cluster.put(pod(name, 3, created, priority=priority))
    assert cluster.binds() == {}
    assert cluster.why("old").startswith("needs 3 cpu")
    places = [cluster.explainer.why_pending(uid).message[-16:] for uid in ("old", "new", "low")]
    assert places == [f"Place in line: {place}" for place in (1, 2, 3)]
    cluster.remove("running")
    assert (cluster.binds(), cluster.why("old")) == ({"old": "a"}, None)


def test_room_that_is_freed_and_taken_between_two_cycles_is_not_given_out(cluster):
    cluster.put(pod("first", 4, nodeName="a"), pod("waits", 1))
    assert cluster.binds() == {}
    cluster.remove("first")
    cluster.catch_up()
    cluster.put(pod("second", 4, nodeName="a"))
    cluster.catch_up()
    cluster.patch("second", {"metadata": {"labels": {"new": "label"}}})
    assert cluster.binds() == {}


@pytest.mark.parametrize(
    "change",
    [
        lambda cluster: cluster.put(node(unschedulable=True)),
        lambda cluster: cluster.remove("a", kind="Node"),
        lambda cluster: cluster.put(pod("theirs", 3, nodeName="a")),
        lambda cluster: cluster.put(pod("unreadable", "lots", nodeName="a")),
    ],
)
def test_a_pod_whose_node_changes_before_its_bind_is_placed_afresh(cluster, change):
    cluster.put(pod("p", 2))
    cluster.schedule()
    change(cluster)
    assert cluster.binds() == {"p": None}
    cluster.put(node("b"))
    assert cluster.binds() == {"p": "b"}


def test_room_is_reserved_for_a_pod_that_small_ones_would_starve(cluster):
    cluster.put(*(pod(name, 2, nodeName="a") for name in "xy"), pod("large", 4), pod("small", 1))
    cluster.schedule()
    cluster.schedule(61)
    cluster.remove("x")
    assert cluster.binds() == {}
    cluster.remove("y")
    assert cluster.binds() == {"large": "a"}


def test_a_pod_that_another_scheduler_has_nominated_counts_as_present(cluster):
    nominated = {"nominatedNodeName": "a"}
    cluster.put(pod("theirs", 3, status=nominated, schedulerName="default-scheduler"), pod("p", 2))
    assert cluster.binds() == {}
    cluster.patch("theirs", {"status": {"nominatedNodeName": None}})
    assert cluster.binds() == {"p": "a"}


def test_a_deadline_gives_a_start_time_and_lets_a_short_pod_go_first(cluster):
    started = {"phase": "Running", "startTime": "2027-01-15T08:00:00Z"}  # now
    cluster.put(pod("x", 3, status=started, nodeName="a", activeDeadlineSeconds=3_600))
    cluster.put(pod("large", 4))
    cluster.schedule()
    message = cluster.explainer.why_pending("large").message
    assert message.endswith("Place in line: 1. Should start by 2027-01-15T09:00:00Z")
    cluster.put(pod("long", activeDeadlineSeconds=4_000), pod("short", activeDeadlineSeconds=60))
    assert cluster.binds() == {"short": "a"}


def test_a_node_that_comes_back_has_its_pods_again(cluster):
    cluster.put(pod("x", 3, nodeName="a"), pod("p", 2))
    cluster.schedule()
    cluster.remove("a", kind="Node")
    cluster.schedule()
    cluster.put(node())
    assert (cluster.binds(), cluster.fleet.node("a").free["cpu"]) == ({}, 1_000)
