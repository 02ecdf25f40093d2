"""Who is preempted. `test_random_clusters.py` checks the same against an exhaustive search."""

import pytest

from moorage.fleet.queue.victims import VictimSearch
from moorage.kube.settings import SettingsFile
from tests.kube import objects as the
from tests.kube.in_memory import InMemory, node, pod
from tests.kube.test_groups import member

WEB = {"labels": {"app": "web"}}


def budget(allowed, pods=4, **spec):
    status = {"disruptionsAllowed": allowed, "expectedPods": pods}
    return the.disruption_budget("b", WEB["labels"], **spec or {"maxUnavailable": 2}) | {
        "status": status
    }


def full(*items, nodes="a", **settings):
    return InMemory(*map(node, nodes), *items, preempt=True, **settings)


def configure(cluster, file, text):
    settings = SettingsFile(str(file("settings.yaml", text)), preempt=True)
    cluster.cache.placements.tenants.apply(settings.current)


def test_a_priority_preempts_in_any_namespace_and_keeps_the_room():
    others = {"namespace": "other"}
    cluster = full(
        *(pod(name, 2, others, nodeName="a") for name in "xy"), pod("p", 4, priority=10**9)
    )
    assert cluster.evictions() == {"x", "y"}
    assert cluster.why("p") == "waits for 2 preempted workloads to stop"
    cluster.remove("x")
    cluster.put(pod("small"))
    assert (cluster.binds(), cluster.evictions(1)) == ({}, set())
    cluster.remove("y")
    assert cluster.binds() == {"p": "a"}


@pytest.mark.parametrize(
    ("victim", "preemptor", "others"),
    [
        ({"schedulerName": "default-scheduler"}, {}, []),
        ({"metadata": {"annotations": {"moorage/preemptible": "false"}}}, {}, []),
        ({"priority": 1}, {}, []),
        ({}, {"preemptionPolicy": "Never"}, []),
        ({"metadata": WEB}, {}, [budget(0)]),
        ({"metadata": WEB}, {}, [budget(1), budget(1) | {"metadata": {"name": "second"}}]),
    ],
)
def test_who_is_left_alone(victim, preemptor, others):
    cluster = full(*others, pod("x", 4, nodeName="a", **victim), pod("p", priority=1, **preemptor))
    assert cluster.evictions() == cluster.evictions(1) == set()


def test_nothing_is_preempted_without_the_flag():
    cluster = InMemory(node(), pod("x", 4, nodeName="a"), pod("p", priority=1))
    assert cluster.evictions(1) == set()


def test_a_budget_is_checked_for_all_victims_together_and_across_preemptors():
    web = [pod(f"{on}{i}", 2, WEB, nodeName=on) for on in "ab" for i in (1, 2)]
    cluster = full(budget(1), *web, pod("p", 4, priority=1), pod("q", 4, priority=1), nodes="ab")
    assert cluster.evictions(1) == set()
    cluster.put(budget(3, maxUnavailable=3))
    cluster.schedule()
    cluster.put(budget(3, maxUnavailable=3) | {"metadata": {"name": "b", "labels": {"a": "b"}}})
    assert cluster.evictions(1) in ({"a1", "a2"}, {"b1", "b2"})


@pytest.mark.parametrize(
    ("spec", "borrows"),
    [({"maxUnavailable": 0}, False), ({"minAvailable": "100%"}, False), ({"minAvailable": 4}, False),
     ({"minAvailable": 3}, True), ({"maxUnavailable": "1%"}, True)],
)  # fmt: skip
def test_a_pod_that_could_never_be_evicted_cannot_borrow(file, spec, borrows):
    cluster = full(budget(0, **spec))
    configure(cluster, file, "tenants: [{name: other, guarantee: {cpu: 4}}]")
    cluster.put(pod("p", 1, WEB))
    assert bool(cluster.binds()) == borrows
    assert borrows or "guaranteed to other tenants" in cluster.why("p")
    assert borrows or cluster.why("p").endswith("and its disruption budget")


def test_a_claim_names_the_budget_that_keeps_it_waiting(file):
    web = [pod(f"w{i}", 2, WEB | {"namespace": "default"}, nodeName="a") for i in (1, 2)]
    cluster = full(budget(0, maxUnavailable=2), *web)
    configure(cluster, file, "tenants: [{name: other, guarantee: {cpu: 4}}]")
    cluster.put(pod("p", 4, {"namespace": "other"}))
    assert "is kept by a disruption budget" in cluster.why("p")


def test_a_guarantee_takes_back_what_was_borrowed_whatever_its_priority(file):
    team = the.item("v1", "Namespace", "dev", labels={"moorage/tenant": "vision"})
    cluster = full(team, *(pod(on, 4, nodeName=on, priority=9) for on in "ab"), nodes="ab")
    cluster.put(*(pod(name, 4, {"namespace": "dev"}) for name in "pq"))
    assert cluster.evictions() == set()
    configure(cluster, file, "tenants: [{name: vision, guarantee: {cpu: 4}}]")
    (victim,) = cluster.evictions()
    cluster.remove(victim)
    assert cluster.binds().keys() == {"p"}
    cluster.put(pod("again", 4, priority=9))
    assert cluster.evictions(1) == set()


def test_a_guarantee_does_not_count_on_a_cordoned_node(file):
    cluster = full(node("b", unschedulable=True))
    configure(cluster, file, "tenants: [{name: vision, guarantee: {cpu: 8}}]")
    cluster.schedule()
    assert cluster.fleet.shares()[0].guaranteed == {"cpu": 4_000}


def test_a_gang_is_taken_whole_and_comes_back_whole():
    gang = [member(on, nodeName=on) for on in "ab"]
    cluster = full(the.pod_group("g", 2), *gang, pod("p", 4, priority=1), nodes="ab")
    assert cluster.evictions() == {"a", "b"}
    cluster.put(member("a2"), member("b2"))
    cluster.remove("a", "b")
    assert cluster.binds().keys() == {"p"}
    cluster.remove("p")
    assert cluster.binds().keys() == {"a2", "b2"}


def test_a_gang_with_one_protected_member_is_not_taken():
    protected = member("b", annotations={"moorage/preemptible": "false"}, nodeName="b")
    cluster = full(the.pod_group("g", 2), member("a", nodeName="a"), protected, nodes="ab")
    cluster.put(pod("p", 4, priority=1))
    assert cluster.evictions(1) == set()


def test_a_victim_whose_eviction_is_refused_is_put_back_and_another_is_tried():
    cluster = full(*(pod(on, 4, nodeName=on) for on in "ab"), pod("p", 4, priority=1), nodes="ab")
    cluster.schedule()
    [(_, [first], _)], cluster.preemptions = cluster.preemptions, []
    cluster.victims.put_back(first.metadata.uid, is_refused=True)
    assert cluster.evictions() == {"a", "b"} - {first.metadata.uid}
    assert [own.free["cpu"] for own in cluster.fleet.nodes()] == [0, 0]


def test_a_pod_that_is_not_bound_yet_loses_only_its_booking():
    cluster = full(pod("x", 4))
    cluster.schedule()
    cluster.put(pod("p", 4, priority=1))
    assert (cluster.evictions(), cluster.binds(), cluster.binds()) == (
        set(),
        {"x": None},
        {"p": "a"},
    )


def test_a_new_leader_takes_the_victims_that_were_marked_or_else_puts_them_back():
    mark = {"type": "DisruptionTarget", "status": "True", "message": "moorage: preempted by p"}
    marked = pod("x", 4, status={"conditions": [mark]}, nodeName="a", priority=1)
    easier = pod("y", 4, nodeName="b")
    assert full(marked, easier, pod("p", 4, priority=2), nodes="ab").evictions() == {"x"}
    cluster = full(marked, easier, nodes="ab")
    assert (cluster.evictions(), cluster.put_back) == (set(), ["x"])
    assert {own.state for own in cluster.fleet.placements()} == {"running"}


def test_a_burst_of_preemptors_does_not_try_the_room_that_is_promised_to_each_other(monkeypatch):
    nodes = [f"n{index}" for index in range(40)]
    cluster = full(*(pod(f"{on}-{i}", 2, nodeName=on) for on in nodes for i in (1, 2)), nodes=nodes)
    cluster.put(*(pod(f"p{index}", 4 if index % 2 else 2, priority=1) for index in range(40)))
    tries, needed = [], VictimSearch._needed
    monkeypatch.setattr(VictimSearch, "_needed", lambda *given: tries.append(1) or needed(*given))
    assert (len(cluster.evictions()), len(tries)) == (60, 40)
