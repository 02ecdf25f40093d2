import random

import pytest

from moorage import Fleet, Gang, InvalidInput, Node, Unplaceable, Workload
from moorage.fleet.copying import copy_of
from tests import invariants


@pytest.fixture
def fleet(clock):
    return Fleet([Node("n", cpu=8, gpu=4, gpu_memory="10Gi")], clock=clock)


def run(fleet, name, **fields):
    fleet.place(Workload(name, **fields))
    return fleet.confirm(name, tenant=fields.get("tenant"))


def state_of_gpus(fleet, *gpus):
    return fleet.drain_status("n", gpus=gpus).state


@pytest.mark.parametrize("strategy", ["binpack", "tight"])
@pytest.mark.parametrize(
    ("fields", "count"), [({"gpu": 1}, 3), ({"gpu": 0.4}, 6), ({"gpu_memory": "5Gi"}, 6)]
)
def test_a_held_gpu_is_given_to_nobody_and_the_others_are(strategy, fields, count):
    fleet = Fleet([Node("n", gpu=4, gpu_memory="10Gi")], strategy=strategy)
    assert fleet.drain("n", gpus=[1], reason="Xid 79").state == "drained"
    assert fleet.capacity(Workload("w", **fields)) == count
    assert {fleet.place(Workload(f"w{i}", **fields)).gpus[0] for i in range(count)} == {0, 2, 3}
    with pytest.raises(Unplaceable):
        fleet.place(Workload("more", **fields))


def test_room_that_comes_free_on_a_held_gpu_stays_taken_until_it_is_lifted(fleet):
    run(fleet, "w", gpu=0.5)
    assert [blocker.name for blocker in fleet.drain("n", gpus=[0]).blockers] == ["w"]
    assert fleet.place(Workload("all", gpu=4, wait=True)).state == "queued"
    fleet.release("w")
    node = fleet.node("n")
    assert (node.devices, node.free["gpu"]) == ((0, 1_000, 1_000, 1_000), 3_000)
    assert not node.overbooked
    fleet.undrain("n", gpus=[0])
    assert fleet.placement("all").state == "reserved"


def test_a_refusal_for_a_held_gpu_is_not_for_ever(fleet):
    fleet.drain("n", gpus=[0])
    with pytest.raises(Unplaceable) as refused:
        fleet.place(Workload("w", gpu=4))
    assert refused.value.refusal.retryable


def test_holds_add_up_and_are_apart_from_the_nodes(fleet):
    fleet.drain("n", gpus=[1])
    fleet.drain("n", gpus=[2])
    fleet.drain("n", gpus=[2], owner="ops")
    assert (state_of_gpus(fleet, 1, 2), state_of_gpus(fleet, 1, 3)) == ("drained", "active")
    assert (fleet.drain_status("n").state, fleet.node("n").holds) == ("active", ())
    assert fleet.summary().drains == {"draining": 0, "drained": 0}
    fleet.drain("n")
    fleet.undrain("n", force=True)
    fleet.undrain("n", gpus=[2])
    assert [(h.gpu, h.owner) for h in fleet.node("n").gpu_holds] == [(1, "admin"), (2, "ops")]
    fleet.drain("n")
    fleet.undrain("n", gpus=[1, 2], force=True)
    assert (fleet.node("n").gpu_holds, fleet.drain_status("n").state) == ((), "drained")


def test_each_deadline_stops_only_what_uses_its_gpu(fleet, clock):
    for name in "abc":
        run(fleet, name, gpu=1)
    fleet.drain("n", gpus=[0], deadline="10s")
    fleet.drain("n", gpus=[1], deadline="20s")
    for expected in (["deadline", None, None], ["deadline", "deadline", None]):
        clock.now += 10
        fleet.tick()
        assert [placement.cause for placement in fleet.placements()] == expected
    fleet.release("a")
    assert (state_of_gpus(fleet, 0), state_of_gpus(fleet, 1)) == ("drained", "draining")


def test_a_gang_on_a_held_gpu_is_stopped_at_the_deadline_and_starts_on_others(fleet):
    fleet.place_gang(Gang("g", [Workload("a", gpu=1), Workload("b", gpu=1)]))
    fleet.drain("n", gpus=[1], deadline=0)
    for name in "ab":
        fleet.release(name)
    assert [member.gpus for member in fleet.gang("g").placements] == [(0,), (2,)]


def test_a_movable_workload_goes_to_other_gpus_and_its_neighbours_stay(fleet):
    run(fleet, "w", gpu=1, movable=True)
    run(fleet, "other", gpu=1, movable=True)
    fleet.drain("n", gpus=[0])
    new = fleet.confirm(fleet.placement("w").replaced_by)
    assert (new.gpus, fleet.placement("w").cause) == ((2,), "replaced")
    assert fleet.placement("other").replaced_by is None


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"gpu": 1, "cpu": 5}, "cannot hold the two at once"),
        ({"gpu": 3}, "cannot hold the two at once"),
        ({"gpu": 1, "service": "s", "port": 80}, "needs the port 80"),
    ],
)
def test_a_replacement_never_takes_what_its_original_still_has(fleet, fields, why):
    run(fleet, "w", movable=True, **fields)
    (blocker,) = fleet.drain("n", gpus=[0]).blockers
    assert why in blocker.reason
    fleet.put_node(Node("m", cpu=8, gpu=4))
    assert fleet.placement(fleet.placement("w").replaced_by).node == "m"


def test_a_move_is_cancelled_only_once_nothing_holds_the_workload(fleet):
    fleet.put_node(Node("m", gpu=4))
    fleet.adopt(Workload("w", gpu=1, movable=True), "n", gpus=[0])
    fleet.drain("n")
    fleet.drain("n", gpus=[0])
    new = fleet.placement("w").replaced_by
    fleet.undrain("n")
    assert fleet.placement(new).state == "reserved"
    fleet.undrain("n", gpus=[0])
    assert fleet.placement(new).cause == "cancelled"


def test_a_worker_on_a_held_gpu_gets_no_new_requests(fleet):
    for port in (80, 81):
        run(fleet, f"w{port}", gpu=1, service="s", port=port)
    fleet.drain("n", gpus=[0])
    assert [worker.workload for worker in fleet.service("s").workers] == ["w81"]


def test_no_start_is_promised_on_a_held_gpu(fleet, clock):
    run(fleet, "short", gpu=2, time_limit=10)
    run(fleet, "long", gpu=2, time_limit=100)
    fleet.place(Workload("next", gpu=2, wait=True))
    assert fleet.waiting()[0].expected_start == clock.now + 10
    fleet.drain("n", gpus=[0])
    assert fleet.waiting()[0].expected_start == clock.now + 100


@pytest.mark.parametrize("members", [1, 2, 4])
def test_no_room_is_set_aside_for_what_a_held_gpu_keeps_out(fleet, clock, members):
    fleet.drain("n", gpus=[0])
    gang = [Workload(f"g{i}", gpu=4 // members) for i in range(members)]
    fleet.place_gang(Gang("g", gang, wait=True))
    clock.now += 1_000
    fleet.tick()
    assert fleet.place(Workload("small", gpu=3)).gpus == (1, 2, 3)


def test_nobody_is_preempted_for_a_held_gpu(fleet):
    for name in "abcd":
        run(fleet, name, gpu=1, preemptible=True)
    fleet.drain("n", gpus=[3])
    assert [victim.workload for victim in fleet.victims(Workload("w", gpu=1, priority=1))] == ["c"]


def test_a_preemptor_takes_another_victim_when_the_gpu_that_it_was_promised_is_held(fleet):
    for name in "abcd":
        run(fleet, name, gpu=1, preemptible=True)
    fleet.place(Workload("w", gpu=1, priority=1, wait=True))
    fleet.drain("n", gpus=fleet.placement("d").gpus)
    fleet.release("d", cause="preempted")
    assert fleet.placement("c").cause == "preempted"


def test_guarantees_shrink_with_held_gpus(fleet):
    fleet.put_tenant("t", guarantee={"gpu": 4})
    fleet.drain("n", gpus=[0])
    assert fleet.shares()[0].guaranteed == {"gpu": 3_000}


def test_an_agent_must_vouch_for_the_gpu(fleet):
    fleet.heartbeat("n", workloads=[])
    assert fleet.drain("n", gpus=[0]).blockers[0].reason == "has yet to confirm what is there"
    fleet.heartbeat("n", workloads=["stray"], seen=fleet.last_change())
    assert state_of_gpus(fleet, 0) == "draining"
    fleet.heartbeat("n", workloads=[], seen=fleet.last_change())
    assert state_of_gpus(fleet, 0) == "drained"


def test_a_gpu_that_slurm_gives_out_is_never_drained():
    fleet = Fleet([Node("n", gpu=4, slurm="n", share={"gpu": 2})])
    assert fleet.drain("n", gpus=[1]).state == "drained"
    assert [blocker.source for blocker in fleet.drain("n", gpus=[2]).blockers] == ["slurm"]
    assert fleet.drain_status("n").holds == ()


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"gpus": [4]}, "gpus: names device 4, and the node has 4"),
        ({"gpus": []}, "gpus: is empty"),
        ({"gpus": [-1]}, "out of range"),
        ({"gpus": [0], "evict": "now"}, "evicts no pods"),
        ({"gpus": [0], "at": "1h"}, "can be planned"),
    ],
)
def test_a_bad_drain_changes_nothing(fleet, fields, error):
    before = invariants.snapshot(fleet)
    with pytest.raises(InvalidInput, match=error):
        fleet.drain("n", **fields)
    assert invariants.snapshot(fleet) == before


def test_a_hold_outlasts_the_device_falling_off_the_bus(fleet):
    fleet.drain("n", gpus=[3])
    assert fleet.update_node("n", gpu=3).free["gpu"] == 3_000
    assert state_of_gpus(fleet, 3) == "drained"
    assert fleet.update_node("n", gpu=4).devices[3] == 0


@pytest.mark.parametrize("seed", range(8))
def test_the_accounts_hold_under_random_drains(seed, clock):
    rng = random.Random(seed)
    nodes = [Node(name, cpu=8, gpu=4, gpu_groups="0-1,2-3") for name in "nm"]
    fleet = Fleet(nodes, clock=clock, strategy=rng.choice(["tight", "binpack"]))
    for step in range(150):
        name, gpus, live = (
            rng.choice("nm"),
            rng.choice([None, [0], [1], [2, 3]]),
            fleet.placements(),
        )
        held = {node.name: {hold.gpu for hold in node.gpu_holds} for node in fleet.nodes()}
        before = fleet.last_change()
        match rng.choice("pppdduurrct"):
            case "p":
                gpu, life = rng.choice([0.3, 1, 2]), rng.choice([None, 50])
                fleet.place(
                    Workload(f"w{step}", cpu=2, gpu=gpu, movable=True, wait=True, time_limit=life)
                )
            case "d":
                fleet.drain(name, gpus=gpus, deadline=rng.choice([None, "20s"]))
            case "u":
                fleet.undrain(name, gpus=gpus)
                held[name] -= set(gpus or ())
            case "r" if live:
                fleet.release(rng.choice(live).workload)
            case "c" if reserved := [p for p in live if p.state == "reserved"]:
                fleet.confirm(rng.choice(reserved).workload)
            case "t":
                clock.now += 10
                fleet.tick()
        new = (p for p in fleet.placements() if p.state == "reserved" and p.booked_change > before)
        assert all(held[placement.node].isdisjoint(placement.gpus) for placement in new)
        assert not any(node.overbooked for node in fleet.nodes())
        invariants.check(fleet)
    assert copy_of(fleet).nodes() == fleet.nodes()
