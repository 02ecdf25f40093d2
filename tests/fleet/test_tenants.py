"""Guarantees, the fair order and preemption."""

from itertools import chain

import pytest

from moorage import Conflict, Fleet, Gang, InvalidInput, Node, Tenant, Unplaceable, Workload
from moorage.fleet.fleet import state_of
from moorage.fleet.kinds import KINDS
from moorage.fleet.loading import restore


def cluster(clock, nodes=2, **options):
    fleet = Fleet(
        [Node(f"n{i}", gpu=8) for i in range(nodes)], clock=clock, strategy="manual", **options
    )
    for tenant in "ab":
        fleet.put_tenant(tenant, guarantee={"gpu": 4 * nodes})
    return fleet


def submit(fleet, name, gpu, **fields):
    fields = {"tenant": name[0], "wait": True, "preemptible": True} | fields
    placement = fleet.place(Workload(name, gpu=gpu, **fields))
    return fleet.confirm(name, tenant=placement.tenant) if placement.node else placement


def fill(fleet, clock, tenant, count, gpu, **fields):
    for index in range(count):
        clock.now += 1
        submit(fleet, f"{tenant}{index}", gpu, **fields)


def victims(fleet):
    return [
        placement.workload for placement in fleet.placements() if placement.cause == "preempted"
    ]


def restarted(fleet, clock):
    """As a server loads it: from the last value of each thing."""
    stored = (state_of(fleet).table(kind.type).values() for kind in KINDS)
    copy = Fleet(clock=clock, strategy="manual")
    restore(
        state_of(copy),
        chain(fleet.nodes(), state_of(fleet).ended.values(), *stored),
        fleet.last_change(),
    )
    return copy


def stop_victims(fleet):
    for name in victims(fleet):
        fleet.release(name, tenant=name[0], cause="preempted")


def state(fleet, name):
    return fleet.placement(name, tenant=name[0]).state


def test_a_claim_takes_the_newest_borrowed_work_and_is_booked_once_that_is_gone(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4, grace="1h")
    assert [v.workload for v in fleet.victims(Workload("a0", gpu=4, tenant="a"))] == ["b3"]
    assert submit(fleet, "a0", 4).state == "queued"
    victim = fleet.placement("b3", tenant="b")
    assert (victims(fleet), victim.preempted_by, victim.stop_by) == (
        ["b3"],
        "a/a0",
        clock.now + 600,
    )
    (waiting,) = fleet.waiting()
    assert (waiting.reason, waiting.waits_for) == ("victims", (("b", "b3"),))
    again = fleet.release("b3", tenant="b", cause="preempted")
    assert (state(fleet, "a0"), again.state, again.since) == (
        "reserved",
        "queued",
        victim.booked_at,
    )
    assert again.id != victim.id


def test_the_longest_running_can_be_taken_first(clock):
    fleet = cluster(clock, victim_order="longest")
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 4)
    assert victims(fleet) == ["b0"]


def test_victims_are_on_one_node_and_each_is_needed(clock):
    fleet = cluster(clock)
    for index in range(8):
        clock.now += 1
        submit(fleet, f"b{index}", 2, node=f"n{index % 2}")
    submit(fleet, "a0", 4)
    assert victims(fleet) == ["b5", "b7"]


def test_claims_that_are_alike_act_at_once_and_stop_at_the_guarantee(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4)
    fill(fleet, clock, "a", 3, 4)
    assert victims(fleet) == ["b2", "b3"]
    stop_victims(fleet)
    fleet.tick()
    assert ([state(fleet, f"a{i}") for i in range(3)], victims(fleet)) == (
        ["reserved"] * 2 + ["queued"],
        [],
    )


def test_promised_room_goes_to_nobody_else(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 8)
    fleet.release("b3", tenant="b", cause="preempted")
    with pytest.raises(Unplaceable, match="promised"):
        fleet.place(Workload("urgent", gpu=1, priority=99, preemptible=True))
    fleet.release("a0", tenant="a")
    assert state(fleet, "b3") == "reserved"


def test_a_restart_makes_the_same_promise_and_preempts_nobody_else(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 8)
    fleet.release("b3", tenant="b", cause="preempted")
    copy = restarted(fleet, clock)
    copy.tick()
    assert (victims(copy), state(copy, "b3"), copy.waiting()[0].reason) == (
        ["b2"],
        "queued",
        "victims",
    )


def test_a_restart_keeps_a_promise_from_an_entry_that_is_earlier_in_line(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 2, 8)
    submit(fleet, "a0", 8), submit(fleet, "a1", 8, priority=1)
    copy = restarted(fleet, clock)
    copy.release("b1", tenant="b", cause="preempted")
    assert [p.workload for p in copy.placements() if p.queued_at] == ["a0"]


def test_a_restart_does_not_give_one_whose_promise_was_dropped_the_victims_of_another(clock):
    fleet = cluster(clock)
    submit(fleet, "a0", 8), submit(fleet, "a1", 8, priority=1)
    submit(fleet, "a2", 8, priority=1), fleet.drain("n0"), submit(fleet, "a3", 8, priority=2)
    assert victims(fleet) == ["a0", "a1"]
    copy = restarted(fleet, clock)
    copy.release("a1", tenant="a", cause="preempted")
    assert (state(copy, "a2"), state(copy, "a3")) == ("queued", "reserved")


def test_a_restart_does_not_give_one_preemptor_the_free_room_that_another_counts_on(clock):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(3)], clock=clock, strategy="manual")
    submit(fleet, "a0", 8, node="n1"), submit(fleet, "b0", 8, node="n2")
    members = [Workload(f"a1.{i}", gpu=8, tenant="a", priority=1) for i in range(2)]
    fleet.place_gang(Gang("a1", members, wait=True))
    submit(fleet, "b1", 8, priority=1)
    copy = restarted(fleet, clock)
    copy.tick()
    assert [entry.waits_for for entry in copy.waiting()] == [(("a", "a0"),), (("b", "b0"),)]


def test_a_restart_keeps_the_promise_of_one_that_would_fit_in_room_reserved_for_another(clock):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(2)], clock=clock, strategy="manual")
    submit(fleet, "c0", 4, node="n0", time_limit=10), submit(fleet, "a0", 8)
    submit(fleet, "b0", 8, priority=2), submit(fleet, "a1", 4, priority=1)
    copy = restarted(fleet, clock)
    copy.tick()
    assert copy.waiting("a1", tenant="a")[0].waits_for == (("a", "a0"),)


def test_no_promise_is_left_stored_on_a_node_that_was_removed(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 2, 8)
    submit(fleet, "a0", 4)
    fleet.remove_node("n1", force=True)
    assert restarted(fleet, clock).waiting("a0", tenant="a") == fleet.waiting("a0", tenant="a")


def test_a_claim_that_gets_a_new_priority_still_has_its_victims_room(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 2, 8)
    submit(fleet, "a0", 8, priority=1), submit(fleet, "c0", 8, priority=5)
    fleet.set_priority("a0", 0, tenant="a")
    stop_victims(fleet)
    assert (state(fleet, "a0"), state(fleet, "c0")) == ("reserved", "queued")


def test_a_victim_that_never_stops_is_shown_and_others_are_tried(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 4)
    clock.now += 91
    fleet.tick()
    assert victims(fleet) == ["b2", "b3"]
    fleet.release("b2", tenant="b", cause="preempted")
    assert state(fleet, "a0") == "reserved"


def test_a_promise_is_dropped_when_its_node_is_held(clock):
    fleet = cluster(clock, nodes=4)
    fill(fleet, clock, "b", 4, 8)
    submit(fleet, "a0", 8)
    fleet.drain("n3")
    assert victims(fleet) == ["b2", "b3"]


def test_a_plain_release_or_stop_ends_a_victim_for_good(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 8)
    with pytest.raises(Conflict, match="was not preempted"):
        fleet.release("b0", tenant="b", cause="preempted")
    fleet.stop("b2", tenant="b")
    assert [fleet.release(name, tenant="b").state for name in ("b2", "b3")] == ["ended"] * 2


def test_a_gang_is_taken_whole_and_goes_back_when_its_last_member_is_gone(clock):
    fleet = cluster(clock)
    members = [Workload(f"b.{i}", gpu=8, tenant="b", preemptible=True) for i in range(2)]
    fleet.place_gang(Gang("g", members, wait=True))
    submit(fleet, "a0", 1)
    assert victims(fleet) == ["b.0", "b.1"]
    fleet.release("b.0", tenant="b", cause="preempted")
    assert fleet.gang("g", tenant="b").state == "stopping"
    fleet.release("b.1", tenant="b", cause="preempted")
    assert (fleet.gang("g", tenant="b").state, state(fleet, "a0")) == ("queued", "reserved")


def test_a_gang_preempts_only_in_one_rack(clock):
    nodes = [Node(f"{rack}{i}", gpu=8, labels={"rack": rack}) for i in range(2) for rack in "xy"]
    fleet = Fleet(nodes, clock=clock, strategy="manual")
    fleet.put_tenant("a", guarantee={"gpu": 16})
    fill(fleet, clock, "b", 4, 8)
    members = [Workload(f"a.{i}", gpu=8, tenant="a") for i in range(2)]
    fleet.place_gang(Gang("g", members, "rack", wait=True))
    assert victims(fleet) == ["b1", "b3"]


def test_a_minimum_run_time_protects_young_work(clock):
    fleet = cluster(clock)
    fleet.put_tenant("b", min_run_time=100)
    fill(fleet, clock, "b", 4, 4)
    submit(fleet, "a0", 4)
    assert victims(fleet) == []
    clock.now += 97
    fleet.tick()
    assert victims(fleet) == ["b0"]


@pytest.mark.parametrize(("cap", "taken"), [(None, []), (9, ["b1"]), (0, [])])
def test_a_priority_takes_from_others_only_under_a_cap(clock, cap, taken):
    fleet = Fleet([Node("n", gpu=8)], clock=clock)
    fleet.put_tenant("a", max_priority=cap)
    fill(fleet, clock, "b", 2, 4)
    submit(fleet, "a0", 4, priority=5)
    assert victims(fleet) == taken


def test_a_priority_takes_its_own_tenants_quota_from_a_lower_one(clock):
    fleet = Fleet([Node("n", gpu=8), Node("m", gpu=8)], clock=clock)
    fleet.put_tenant("a", quota={"gpu": 4})
    submit(fleet, "a0", 2, preemptible=False), submit(fleet, "a1", 2)
    submit(fleet, "a2", 2, priority=1)
    assert victims(fleet) == ["a1"]
    stop_victims(fleet)
    assert (state(fleet, "a2"), state(fleet, "a1")) == ("reserved", "queued")


def test_work_that_is_not_preemptible_cannot_borrow_what_is_guaranteed(clock):
    fleet = cluster(clock)
    assert submit(fleet, "b0", 8, preemptible=False).state == "running"
    assert submit(fleet, "b1", 1, preemptible=False).state == "queued"
    assert fleet.waiting()[0].reason == "guarantee"
    with pytest.raises(Unplaceable, match="guaranteed to other tenants"):
        fleet.place(Workload("w", gpu=1))
    fleet.put_node(Node("new", gpu=1))
    assert state(fleet, "b1") == "reserved"


def test_guarantees_shrink_in_proportion_and_that_is_shown(clock):
    fleet = cluster(clock)
    submit(fleet, "a0", 6)
    fleet.report("n1", status="down")
    share = fleet.shares(tenant="a")[0]
    assert (share.guaranteed, share.is_shrunk, share.borrowed) == (
        {"gpu": 4_000},
        True,
        {"gpu": 2_000},
    )


def test_room_is_lent_to_siblings_first_and_a_parents_quota_bounds_its_children(clock):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(3)], clock=clock)
    fleet.put_tenant("lab", guarantee={"gpu": 16}, quota={"gpu": 16})
    for name in "ab":
        fleet.put_tenant(name, guarantee={"gpu": 8}, parent="lab")
    fill(fleet, clock, "c", 3, 8)
    fill(fleet, clock, "a", 3, 8)
    assert victims(fleet) == ["c1", "c2"]
    stop_victims(fleet)
    assert [(w.name, w.reason) for w in fleet.waiting(tenant="a")] == [("a2", "quota")]
    fleet.release("a0", tenant="a")
    assert state(fleet, "a2") == "reserved"


def test_a_quota_for_a_class_of_nodes(clock):
    fleet = Fleet(
        [Node(m, gpu=8, labels={"gpu_model": m}) for m in ("H100", "T4")], strategy="manual"
    )
    fleet.put_tenant("a", node_quotas={"gpu_model=H100": {"gpu": 2}})
    assert [submit(fleet, f"a{i}", 2).node for i in range(2)] == ["H100", "T4"]
    submit(fleet, "a2", 1, selector="gpu_model=H100")
    assert "over its quota of 2 gpu on nodes with gpu_model=H100" in fleet.waiting()[0].message
    fleet.release("a0", tenant="a")
    assert state(fleet, "a2") == "reserved"


def test_new_settings_that_are_left_out_keep_their_values(clock):
    fleet = cluster(clock)
    assert fleet.put_tenant("a", quota={"gpu": 9}).guarantee == {"gpu": 8}
    assert fleet.put_tenant("a", guarantee=None).guarantee == {}


@pytest.mark.parametrize(
    ("name", "settings", "error"),
    [
        ("a", {"quota": {"gpu": 1}}, "guarantee.gpu: 8 is above its quota of 1"),
        ("a", {"parent": "a"}, "would make a cycle: a > a"),
        ("a", {"parent": "child"}, "would make a cycle: a > child > a"),
        ("new", {"parent": "new"}, "would make a cycle: new > new"),
        ("a", {"parent": "new", "quota": {"gpu": 1}}, "8 is above its quota of 1"),
        ("child", {"guarantee": {"gpu": 9}}, "children of 'a' would be guaranteed 9"),
        ("a", {"guarantee": {"gpus": 1}}, "did you mean gpu"),
        ("a", {"weight": 0}, "weight: expected a number"),
    ],
)
def test_bad_settings_change_nothing(clock, name, settings, error):
    fleet = cluster(clock)
    fleet.put_tenant("child", parent="a")
    before = fleet.tenants()
    with pytest.raises(InvalidInput, match=error):
        fleet.put_tenant(name, **settings)
    assert fleet.tenants() == before


def test_a_parent_that_was_never_declared_is_declared_with_no_settings():
    fleet = Fleet([Node("n", gpu=128)], declared_tenants_only=True)
    child = fleet.put_tenant("vision", guarantee={"gpu": 64}, quota={"gpu": 128}, parent="research")
    assert fleet.tenants() == [Tenant("research"), child]
    assert fleet.shares(tenant="research")[0].guaranteed == {"gpu": 64_000}


def test_undeclared_tenants_can_be_refused_or_given_a_default_quota():
    with pytest.raises(InvalidInput, match="there is no tenant 'x'"):
        Fleet([Node("n")], declared_tenants_only=True).place(Workload("w", tenant="x"))
    assert (
        Fleet([Node("n", gpu=8)], default_quota={"gpu": 3}).capacity(
            Workload("w", gpu=1, tenant="x")
        )
        == 3
    )


def test_the_fair_order_shares_by_weight_whatever_the_priorities(clock):
    fleet = Fleet([Node("n", gpu=12)], clock=clock, queue_order="fair")
    fleet.put_tenant("a", weight=2)
    fleet.place(Workload("all", gpu=12))
    fill(fleet, clock, "b", 12, 1, priority=100, preemptible=False)
    fill(fleet, clock, "a", 12, 1, preemptible=False)
    fleet.release("all")
    assert {share.name: share.used["gpu"] for share in fleet.shares()} == {"a": 8_000, "b": 4_000}


def test_the_fair_order_counts_recent_use_across_a_restart(clock):
    fleet = Fleet([Node("n", gpu=8)], clock=clock, queue_order="fair", usage_half_life="1h")
    submit(fleet, "a0", 8)
    clock.now += 3_600
    fleet.release("a0", tenant="a"), submit(fleet, "c0", 8), fleet.tick()
    submit(fleet, "a1", 8), submit(fleet, "b0", 8)
    copy = Fleet(clock=clock, queue_order="fair", usage_half_life="1h")
    with state_of(copy).lock:
        for change in fleet.changes():
            state_of(copy).apply(change)
    assert [[entry.name for entry in f.waiting()] for f in (fleet, copy)] == [["b0", "a1"]] * 2


def test_the_fair_order_favours_short_work_until_long_work_has_aged(clock):
    fleet = Fleet([Node("n", gpu=8)], clock=clock, queue_order="fair")
    submit(fleet, "a0", 8), submit(fleet, "along", 8, time_limit="9d")
    clock.now += 1_000
    submit(fleet, "ashort", 8, time_limit="1m")
    clock.now += 60
    assert fleet.waiting()[0].name == "ashort"
    clock.now += 2 * 86_400 - 1_000
    assert fleet.waiting()[0].name == "along"


def test_a_family_within_its_guarantee_loses_nothing_though_one_child_borrows(clock):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(3)], clock=clock)
    fleet.put_tenant("lab")
    for name, parent in (("a", "lab"), ("b", "lab"), ("c", None)):
        fleet.put_tenant(name, guarantee={"gpu": 8}, parent=parent)
    fill(fleet, clock, "d", 1, 8)
    fill(fleet, clock, "a", 2, 8)
    submit(fleet, "c0", 8)
    assert victims(fleet) == ["d0"]


def test_a_child_wins_its_guarantee_back_from_its_parents_own_work(clock):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(2)], clock=clock)
    fleet.put_tenant("p", guarantee={"gpu": 16})
    fleet.put_tenant("a", guarantee={"gpu": 8}, parent="p")
    fill(fleet, clock, "p", 2, 8)
    fill(fleet, clock, "a", 2, 8)
    assert victims(fleet) == ["p1"]


@pytest.mark.parametrize("members", [1, 2])
def test_a_claim_looks_past_much_newer_work_of_a_tenant_that_borrows_little(clock, members):
    fleet = Fleet([Node(f"n{i}", gpu=8) for i in range(62)], clock=clock, strategy="manual")
    fleet.put_tenant("a", guarantee={"gpu": 16})
    fleet.put_tenant("b", guarantee={"gpu": 479})
    fill(fleet, clock, "d", 2, 8)
    fill(fleet, clock, "b", 480, 1)
    claim = Gang("g", [Workload(f"a{i}", gpu=8, tenant="a") for i in range(members)])
    assert {victim.workload for victim in fleet.victims(claim)} == set(["d1", "d0"][:members])


def test_a_priority_takes_its_own_tenants_quota_for_a_class_of_nodes(clock):
    fleet = Fleet([Node("n", gpu=8, labels={"gpu_model": "H100"})], clock=clock)
    fleet.put_tenant("a", node_quotas={"gpu_model=H100": {"gpu": 2}})
    submit(fleet, "a0", 2), submit(fleet, "a1", 2, priority=1)
    assert victims(fleet) == ["a0"]


def test_a_victim_gets_no_longer_than_its_time_limit_gives_it(clock):
    fleet = cluster(clock)
    fill(fleet, clock, "b", 2, 8, time_limit=10)
    submit(fleet, "a0", 8)
    assert fleet.placement("b1", tenant="b").stop_by == clock.now + 10


def test_a_promise_is_dropped_when_a_drain_is_planned_for_its_node(clock):
    fleet = cluster(clock, nodes=4)
    fill(fleet, clock, "b", 4, 8)
    submit(fleet, "a0", 8)
    fleet.drain("n3", at="1h")
    assert victims(fleet) == ["b2", "b3"]


def test_a_victim_that_its_gang_left_on_a_dead_node_is_not_queued_a_second_time(clock):
    fleet = cluster(clock)
    members = [Workload(f"b.{i}", gpu=8, tenant="b", preemptible=True, wait=True) for i in range(2)]
    fleet.place_gang(Gang("g", members))
    submit(fleet, "a0", 1)
    fleet.report("n1", status="down")
    fleet.release("b.0", tenant="b", cause="preempted")
    assert fleet.release("b.1", tenant="b", cause="preempted").state == "ended"
    assert [entry.name for entry in fleet.waiting()] == ["g"]
