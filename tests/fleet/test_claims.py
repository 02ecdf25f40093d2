"""A guarantee is won back, and a team's large job starts, whatever else is going on."""

import pytest

from moorage import Fleet, Gang, InvalidInput, Node, Workload
from tests.fleet.test_tenants import fill, restarted, submit, victims

HOUR = 3_600


def fleet_of(clock, nodes, **options):
    nodes = [Node(f"n{i}", gpu=8, cpu=64) for i in range(nodes)]
    return Fleet(nodes, clock=clock, strategy="manual", **options)


def gang(name, count, **fields):
    members = [Workload(f"{name}.{i}", gpu=8, tenant=name[0], **fields) for i in range(count)]
    return Gang(name, members, wait=True)


def test_a_claim_does_not_wait_for_a_long_grace(clock):
    fleet = fleet_of(clock, 2)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    submit(fleet, "b-saving", 8, preemptible=False, time_limit=1, grace="2h")
    submit(fleet, "b-plain", 8)
    clock.now += 2
    submit(fleet, "a", 8)
    assert victims(fleet) == ["b-plain"]
    assert fleet.waiting()[0].expected_start == clock.now + 30


def test_a_claim_takes_no_victim_beside_one_that_is_about_to_stop(clock):
    fleet = fleet_of(clock, 2)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    submit(fleet, "b-saving", 8, time_limit=1, grace="1m"), submit(fleet, "b-plain", 8)
    clock.now += 2
    submit(fleet, "a", 8)
    assert (victims(fleet), fleet.waiting()[0].message) == ([], "waits for 1 workload to stop")


def test_borrowed_room_cannot_be_kept_by_a_long_grace(clock):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    submit(fleet, "b", 8, time_limit=1, grace="30d")
    clock.now += 1
    submit(fleet, "a", 8)
    (waiting,) = fleet.waiting()
    assert waiting.expected_start == clock.now + 600
    assert waiting.message.endswith("or has yet to stop")


def test_a_guarantee_of_cpu_does_not_protect_borrowed_gpus(clock):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    fleet.put_tenant("b", guarantee={"cpu": 32})
    submit(fleet, "b", 8, cpu=4)
    submit(fleet, "a", 8, cpu=4)
    assert victims(fleet) == ["b"]
    fleet.release("b", tenant="b", cause="preempted")
    fleet.tick()
    assert victims(fleet) == []  # it does not claim them back for its CPU


@pytest.mark.parametrize(("victim", "asked"), [("b", 100), ("a-low", 5)])
def test_a_cap_does_not_hide_a_victim(clock, victim, asked):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", max_priority=1)
    fleet.put_tenant("b", max_priority=0)
    submit(fleet, victim, 8, priority=asked)
    submit(fleet, "a", 8, priority=9)
    assert victims(fleet) == [victim]


def test_the_newest_is_still_the_victim_after_a_restart(clock):
    fleet = fleet_of(clock, 2)
    submit(fleet, "a-first", 8, preemptible=False), submit(fleet, "a-half", 4, preemptible=False)
    submit(fleet, "a-late", 8), submit(fleet, "a-early", 4)
    clock.now += HOUR
    fleet.release("a-first", tenant="a")
    again = restarted(fleet, clock)
    submit(again, "a-urgent", 4, priority=1)
    assert victims(again) == ["a-late"]


def test_work_on_a_down_node_does_not_use_up_a_guarantee(clock):
    fleet = fleet_of(clock, 4)
    for tenant in "ab":
        fleet.put_tenant(tenant, guarantee={"gpu": 16})
    fill(fleet, clock, "a", 2, 8), fill(fleet, clock, "b", 2, 8)
    fleet.report("n2", status="down"), fleet.report("n3", status="down")
    submit(fleet, "b-again", 8)
    assert victims(fleet) == ["a1"]


def test_a_quota_names_the_down_node_that_uses_it(clock):
    fleet = fleet_of(clock, 2)
    fleet.put_tenant("a", quota={"gpu": 8})
    submit(fleet, "a0", 8)
    fleet.report("n0", status="down")
    submit(fleet, "a1", 8)
    assert fleet.waiting()[0].message.endswith("on n0, which is down, counts until that is fenced")


def test_a_refusal_says_that_the_guarantee_has_shrunk(clock):
    fleet = fleet_of(clock, 2)
    for tenant in "ab":
        fleet.put_tenant(tenant, guarantee={"gpu": 8})
    fleet.drain("n0", gpus=[3])
    submit(fleet, "a", 8, preemptible=False)
    assert "Its own guarantee has shrunk to 7.5" in fleet.waiting()[0].message


def test_a_waiter_that_cannot_preempt_is_told_that_its_guarantee_has_shrunk(clock):
    fleet = fleet_of(clock, 2)
    for tenant in "ab":
        fleet.put_tenant(tenant, guarantee={"gpu": 8})
    fleet.drain("n0")
    submit(fleet, "b", 8), submit(fleet, "a", 8)
    assert "Its own guarantee has shrunk to 4 gpu" in fleet.waiting()[0].message


def test_a_promise_is_dropped_when_a_gpu_of_its_node_is_held(clock):
    fleet = fleet_of(clock, 3)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    fill(fleet, clock, "b", 3, 8)
    submit(fleet, "a", 8)
    fleet.drain("n2", gpus=[3])
    assert fleet.waiting()[0].waits_for == (("b", "b1"),)


def test_a_claim_is_not_called_fragmented_when_nothing_may_be_taken(clock):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", guarantee={"gpu": 8})
    fleet.put_tenant("b", min_run_time="1h")
    submit(fleet, "b", 8), submit(fleet, "a", 8)
    message = fleet.waiting()[0].message
    assert "too little can be preempted now" in message
    assert "fragmented" not in message


def test_a_preemptor_is_not_said_to_be_over_the_quota_that_is_kept_for_it(clock):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", guarantee={"gpu": 8}, quota={"gpu": 8})
    submit(fleet, "b", 8), submit(fleet, "a", 8)
    assert fleet.queue()[0].refusal.code == "insufficient_resources"


def hours_until_it_starts(fleet, clock, name):
    """Its tenant submits a one-node job each hour, and ends the one before."""
    for hour in range(1, 100):
        clock.now += HOUR
        fleet.tick()
        submit(fleet, f"b{hour}", 8, preemptible=False)
        fleet.release(f"b{hour - 1}", tenant="b")
        if not fleet.waiting(name, tenant="b"):
            return hour
    return None


@pytest.mark.parametrize("order", ["arrival", "fair"])
@pytest.mark.parametrize("limit", ["quota", "guarantee"])
def test_a_tenants_small_jobs_do_not_starve_its_gang(clock, order, limit):
    fleet = fleet_of(clock, 4, queue_order=order, queue_aging="5h")
    fleet.put_tenant("a", guarantee={"gpu": 16})
    fleet.put_tenant("b", **{limit: {"gpu": 16}})
    submit(fleet, "b0", 8, preemptible=False)
    fleet.place_gang(gang("big", 2))
    assert hours_until_it_starts(fleet, clock, "big") == 5
    fleet.release_gang("big", tenant="b")
    assert fleet.waiting() == []


@pytest.mark.parametrize(("order", "hours"), [("arrival", None), ("fair", 5)])
def test_quota_is_set_aside_for_a_single_workload_only_under_fair(clock, order, hours):
    fleet = Fleet([Node("n", gpu=32)], clock=clock, queue_order=order, queue_aging="5h")
    fleet.put_tenant("b", quota={"gpu": 16})
    submit(fleet, "b0", 8), submit(fleet, "big", 16)
    assert hours_until_it_starts(fleet, clock, "big") == hours


@pytest.mark.parametrize("change", ["released", "quota lowered", "nodes held"])
def test_quota_is_not_set_aside_for_what_cannot_start(clock, change):
    fleet = fleet_of(clock, 3, queue_aging="1h")
    fleet.put_tenant("b", quota={"gpu": 16})
    submit(fleet, "b0", 8)
    fleet.place_gang(gang("big", 2))
    clock.now += HOUR
    fleet.tick()
    assert submit(fleet, "b1", 1).state == "queued"
    assert fleet.waiting("b1", tenant="b")[0].message.endswith("for an older workload of its own")
    assert submit(fleet, "b-urgent", 1, priority=1).state == "running"
    if change == "released":
        fleet.release_gang("big", tenant="b")
    elif change == "quota lowered":
        fleet.put_tenant("b", quota={"gpu": 15})
    else:
        fleet.drain("n0"), fleet.drain("n2")
    fleet.tick()
    assert fleet.placement("b1", tenant="b").state == "reserved"


def test_what_aging_holds_back_is_no_longer_given_a_start(clock):
    fleet = fleet_of(clock, 2, queue_aging="1h")
    fleet.put_tenant("b", quota={"gpu": 16})
    submit(fleet, "a", 8, preemptible=False, time_limit="9h")
    submit(fleet, "b0", 8, preemptible=False)
    fleet.place_gang(gang("big", 2))
    submit(fleet, "b1", 8)
    clock.now += HOUR - 1
    fleet.tick()
    assert fleet.waiting("b1", tenant="b")[0].expected_start is not None
    clock.now += 1
    fleet.tick()
    assert fleet.waiting("b1", tenant="b")[0].expected_start is None


def test_a_gang_that_guarantees_kept_out_for_long_still_gets_a_reservation(clock):
    fleet = fleet_of(clock, 3, queue_aging="1h")
    fleet.put_tenant("a", guarantee={"gpu": 8})
    submit(fleet, "c", 8, preemptible=False)
    submit(fleet, "d0", 8, time_limit="3h"), submit(fleet, "d1", 8, time_limit="3h")
    start = clock.now + 3 * HOUR
    fleet.place_gang(gang("big", 2))
    clock.now += HOUR
    fleet.tick()
    assert fleet.waiting()[0].reason == "guarantee"
    fleet.release("c", tenant="c")
    assert fleet.waiting()[0].expected_start == start
    assert submit(fleet, "d2", 8).state == "queued"


def test_any_stop_gives_the_grace_that_was_asked_for(clock):
    fleet = fleet_of(clock, 4)
    fleet.place_gang(gang("b", 2, grace="5m"))
    fleet.release("b.0", tenant="b", cause="failed")
    assert fleet.placement("b.1", tenant="b").stop_by == clock.now + 300
    fleet.drain(submit(fleet, "a-drained", 8, grace="1h").node, deadline=clock.now)
    assert fleet.placement("a-drained", tenant="a").stop_by == clock.now + 600
    assert fleet.stop(submit(fleet, "a-plain", 8).workload, tenant="a").stop_by is None


def test_a_gang_that_runs_again_is_no_longer_preempted(clock):
    fleet = fleet_of(clock, 2)
    fleet.place_gang(gang("b", 2, preemptible=True))
    submit(fleet, "b-urgent", 8, priority=1)
    fleet.release_gang("b", tenant="b", cause="preempted")
    fleet.release("b-urgent", tenant="b")
    again = fleet.gang("b", tenant="b")
    assert (again.state, again.cause) == ("reserved", None)


def test_members_share_a_deadline_when_the_last_unconfirmed_is_released(clock):
    fleet = fleet_of(clock, 3)
    fleet.place_gang(gang("b", 3, time_limit=100))
    fleet.confirm("b.0", tenant="b")
    clock.now += 50
    fleet.confirm("b.1", tenant="b"), fleet.release("b.2", tenant="b")
    assert [placement.deadline for placement in fleet.placements()] == [clock.now + 100] * 2


def test_a_dry_run_refuses_a_label_that_no_node_has(clock):
    with pytest.raises(InvalidInput, match="within: no node has the label 'rak'"):
        fleet_of(clock, 1).victims(Gang("g", [Workload("m", gpu=1)], within="rak"))


@pytest.mark.parametrize(("order", "victims"), [("newest", ["g-1", "g-2"]), ("fewest", ["single"])])
def test_under_fewest_a_single_job_spares_a_newer_gang(clock, order, victims):
    fleet = Fleet([Node(name, gpu=8) for name in "abc"], victim_order=order, clock=clock)
    low = Workload("single", gpu=8, preemptible=True)
    fleet.place(low)
    fleet.place_gang(Gang("g", [low.named("g-1"), low.named("g-2")]))
    found = fleet.victims(Workload("urgent", gpu=8, priority=1))
    assert sorted(victim.workload for victim in found) == victims


def test_a_waiter_that_needs_no_resource_takes_no_node_from_the_others(clock):
    fleet = fleet_of(clock, 2)
    fleet.place(Workload("idle", selector="zone=nowhere", wait=True))
    clock.now += 90
    fleet.tick()
    assert fleet.place(Workload("next", gpu=1, selector="!zone")).node == "n0"


def test_cpu_that_comes_along_with_a_guarantee_of_gpus_is_not_borrowed(clock):
    fleet = fleet_of(clock, 1)
    fleet.put_tenant("a", guarantee={"gpu": 4}), fleet.put_tenant("b", guarantee={"cpu": 4})
    submit(fleet, "a", 1, cpu=3), submit(fleet, "b", 1, cpu=3), submit(fleet, "c", 1, cpu=3)
    borrowed = {share.name: share.borrowed for share in fleet.shares()}
    assert borrowed == {"a": {}, "b": {"gpu": 1_000}, "c": {"cpu": 3_000, "gpu": 1_000}}


def test_backfill_starts_once_more_will_be_free_at_the_reserved_time(clock):
    fleet = fleet_of(clock, 1)
    submit(fleet, "x", 4, preemptible=False, time_limit=HOUR)
    submit(fleet, "y", 2, preemptible=False, grace=60)
    submit(fleet, "head", 6), submit(fleet, "small", 2)
    assert fleet.placement("small", tenant="s").state == "queued"
    fleet.stop("y", tenant="y")  # which will be gone by then, and has not left yet
    assert fleet.placement("small", tenant="s").state == "reserved"
