"""Every plan is replayed through `place`, which knows nothing of plans."""

import itertools
import json
import random
import threading

import pytest

from moorage import Conflict, Fleet, Node, Traffic, Workload
from moorage.fleet.copying import copy_of
from moorage.formats import read_fleet, write_fleet
from moorage.model.selectors import selector
from moorage.planning import consolidating, losing, plans, room


def never():
    return False


def fleet_of(*loads, cpu=8):
    """A node for each list of sizes. A negative size cannot move."""
    fleet = Fleet(Node(f"n{i}", cpu=cpu, labels={"zone": i % 2}) for i in range(len(loads)))
    for index, sizes in enumerate(loads):
        for at, size in enumerate(sizes):
            fleet.adopt(Workload(f"w{index}{at}", cpu=abs(size), movable=size > 0), f"n{index}")
    return fleet


def replayed(fleet, plan):
    copy = copy_of(fleet)
    for step in plan.steps:
        old = copy.placement(step.workload)
        assert (old.node, old.request.to_dict()["movable"]) == (step.source, True)
        assert copy.explain(old.request).verdicts[step.to] == "fits"
        copy.release(step.workload)
        copy.adopt(old.request, step.to, gpus=step.gpus or None)
        assert not copy.node(step.to).overbooked
    return copy


def in_use(fleet):
    return sum(bool(each.workloads) for each in fleet.nodes())


def random_fleet(seed):
    draw = random.Random(seed)
    nodes = [
        Node(f"n{i}", cpu=draw.choice([8, 16]), gpu=draw.choice([0, 2, 4]), labels={"zone": i % 3})
        for i in range(draw.randint(2, 12))
    ]
    fleet = Fleet(nodes, strategy="spread")
    extras = [{}] * 4 + [
        {"selector": "zone!=0"},
        {"anti_affinity": {}},
        {"spread": {"topology": "zone"}},
    ]
    for index in range(draw.randint(1, 30)):
        wanted = {
            "cpu": draw.randint(1, 5),
            "gpu": draw.choice([0, 0, 0.3, 0.5, 1]),
            **draw.choice(extras),
        }
        workload = Workload(
            f"w{index}", labels={"app": index % 3}, movable=draw.random() < 0.9, **wanted
        )
        if fleet.capacity(workload, limit=1):
            fleet.place(workload)
    return fleet


@pytest.mark.parametrize("seed", range(60))
def test_plans_are_valid_change_nothing_and_respect_their_bound(seed):
    fleet = random_fleet(seed)
    before, clock = fleet.last_change(), itertools.count()
    for is_late in (never, lambda: next(clock) > seed):
        plan = consolidating.plan(fleet, is_late)
        assert plan.lower_bound <= plan.result == in_use(replayed(fleet, plan)) <= plan.before
        plans.take(copy_of(fleet), plan.steps)
    wanted = Workload("big", cpu=7, gpu=2)
    plan = room.plan(fleet, [wanted], never)
    assert plan.met == bool(replayed(fleet, plan).capacity(wanted))
    assert plan.lower_bound <= len(plan.steps)
    lost = losing.plan(fleet, selector("zone=1"), never)
    assert lost.lower_bound <= lost.result == len(lost.outcomes)
    assert fleet.last_change() == before


def test_the_emptiest_nodes_are_emptied_onto_those_that_must_stay():
    plan = consolidating.plan(fleet_of([1, 1, 1, 1], [-2], [3], [2, 1], []), never)
    assert (plan.before, plan.result, plan.lower_bound, len(plan.steps)) == (4, 2, 2, 3)
    assert plan.emptied == ("n2", "n3")


def test_a_workload_is_moved_aside_to_empty_a_node():
    fleet = fleet_of([-4, 2], [-4, 2], [4])
    assert consolidating.plan(fleet, never).emptied == ("n2",)


def test_one_large_node_is_brought_in_for_several_small_ones():
    fleet = fleet_of([7], [7], [7])
    fleet.put_node(Node("large", cpu=32))
    assert {step.to for step in consolidating.plan(fleet, never).steps} == {"large"}


def test_a_search_that_is_cut_short_says_so():
    fleet, clock = fleet_of(*[[1]] * 8), itertools.count()
    late = consolidating.plan(fleet, lambda: next(clock) > 14)
    assert (late.timed_out, 1 < late.result < 8) == (True, True)
    capped = consolidating.plan(fleet, never, max_moves=2)
    assert (capped.capped, capped.timed_out, capped.result) == (True, False, 6)


@pytest.mark.parametrize(
    ("loads", "cpu", "moves", "cause"),
    [
        (([1, 1, 1], [3], [-4]), 8, 1, ""),
        (([1], [1]), 4, 0, ""),
        (([1], [1]), 9, 0, "even an empty one"),
        (([5], [5]), 7, 0, "All the free cpu"),
        (([-2], [-2]), 7, 0, "even without all of its movable"),
        (([5], [5], [5]), 8, 0, "No place was found"),
    ],
)
def test_room_is_made_in_the_fewest_moves_or_the_reason_is_given(loads, cpu, moves, cause):
    plan = room.plan(fleet_of(*loads), [Workload("big", cpu=cpu)], never)
    assert (plan.met, len(plan.steps), cause in plan.reason) == (not cause, moves, True)


def test_losing_a_zone():
    zone = selector("zone=1")
    assert losing.plan(fleet_of([2], [-5], [2]), zone, never).met
    assert len(losing.plan(fleet_of([3], [7], [3]), zone, never).steps) == 2
    plan = losing.plan(fleet_of([6], [3, 1, 1], [7]), zone, never)
    assert (plan.met, plan.lower_bound, "too little free cpu" in plan.reason) == (False, 1, True)


def test_what_would_fool_a_plan():
    nodes = [
        Node(n, gpu=1, gpu_memory=m, labels={"is": n})
        for n, m in zip("abc", ("16Gi", "80Gi", "16Gi"), strict=True)
    ]
    fleet = Fleet(nodes)
    fleet.adopt(Workload("shrinks", gpu_memory="12Gi", movable=True), "a")
    fleet.adopt(Workload("half", gpu=0.5), "b")
    fleet.adopt(Workload("whole", gpu=1), "c")
    assert losing.plan(fleet, selector("is=c"), never).met
    assert room.plan(fleet, [Workload("w", gpu=1)], never).met

    fleet = fleet_of([], [])
    fleet.adopt(Workload("db", cpu=1, labels={"app": "db"}), "n1")
    fleet.adopt(Workload("web", cpu=2, affinity="app=db"), "n1")
    fleet.report("n1", used={"cpu": 8})
    plan = losing.plan(fleet, selector("zone=1"), never)
    assert (plan.met, "nobody booked" in plan.note) == (True, True)

    fleet = Fleet([Node(name, cpu=8) for name in "ab"], admission={"cpu": "soft"})
    for name in "ab":
        fleet.adopt(Workload(name, cpu=6, movable=True), name)
    assert not consolidating.plan(fleet, never).steps


def test_a_move_books_the_replacement_first_and_waits_for_the_gateways():
    fleet = Fleet([Node(name, cpu=2) for name in "abc"])
    fleet.adopt(Workload("other", cpu=1, service="s", port=1), "a")
    fleet.adopt(Workload("w", cpu=1, service="s", port=1, movable=True), "a")
    fleet.adopt(Workload("full", cpu=2), "c")
    for name, to, why in (
        ("w", "c", "insufficient_cpu"),
        ("w", "a", "already"),
        ("other", "b", "not movable"),
    ):
        with pytest.raises(Conflict, match=why):
            fleet.move(name, to)

    def beat(*workers, healthy=True):
        traffic = [Traffic(each, "b" if "~" in each else "a", 1, healthy) for each in workers]
        return fleet.gateway_heartbeat("g", "s", traffic=traffic, seen=fleet.last_change()).workers

    beat()
    new = fleet.confirm(fleet.move("w", "b").workload)
    assert len(beat("other", "w")) == len(beat("other", "w", new.workload, healthy=False)) == 3
    assert [each.workload for each in beat("other", "w", new.workload)] == ["other", new.workload]
    assert fleet.placement("w").state == "running"
    beat("other", new.workload)
    assert fleet.placement("w").state == "stopping"


def test_of_two_nodes_that_could_go_the_one_with_fewer_workloads_does():
    fleet = fleet_of([0.1] * 40, cpu=15)
    fleet.put_node(Node("larger", cpu=16))
    fleet.adopt(Workload("one", cpu=1, movable=True), "larger")
    assert [each.workload for each in consolidating.plan(fleet, never).steps] == ["one"]


def test_one_with_an_affinity_follows_what_it_is_drawn_to():
    fleet = fleet_of([], [-1])
    fleet.adopt(Workload("db", cpu=1, labels={"app": "db"}, movable=True), "n0")
    fleet.adopt(Workload("web", cpu=2, affinity="app=db", movable=True), "n0")
    assert in_use(replayed(fleet, consolidating.plan(fleet, never))) == 1


def test_room_is_made_by_a_chain_of_moves():
    fleet = Fleet(Node(name, cpu=cpu) for name, cpu in (("a", 8), ("b", 6), ("c", 4)))
    fleet.adopt(Workload("x", cpu=5, movable=True), "a")
    fleet.adopt(Workload("y", cpu=3, movable=True), "b")
    plan = room.plan(fleet, [Workload("big", cpu=8)], never)
    assert [(each.workload, each.to) for each in plan.steps] == [("y", "c"), ("x", "b")]
    assert replayed(fleet, plan).place(Workload("big", cpu=8)).node == "a"


def test_a_plan_does_not_move_a_newcomer_of_the_same_name():
    fleet = fleet_of([1], [-1])
    (step,) = consolidating.plan(fleet, never).steps
    fleet.release(step.workload)
    fleet.adopt(Workload(step.workload, cpu=5, movable=True), step.source)
    with pytest.raises(Conflict, match="another placement"):
        plans.take(fleet, [step])


def test_a_saved_plan_is_applied_to_a_file_unless_it_is_stale(moorage, file, tmp_path):
    fleet, path, out = fleet_of([1], [1], [4]), tmp_path / "fleet.yaml", tmp_path / "out.yaml"
    write_fleet(fleet, path)
    assert (
        "nodes in use: 1 of 3, the least possible; moves: 2"
        in moorage("plan", "consolidate", path).out
    )
    saved = file("plan.json", moorage("plan", "consolidate", path, "--json").out)
    assert moorage("plan", "consolidate", path, "--apply").status == 2
    assert moorage("plan", "apply", saved, path, "--out", out).status == 0
    assert (in_use(read_fleet(out)), in_use(read_fleet(path))) == (1, 3)

    steps = json.loads(saved.read_text())["steps"]
    fleet.adopt(
        Workload("new", cpu=fleet.node(steps[0]["to"]).free["cpu"] / 1_000 - 1), steps[0]["to"]
    )
    write_fleet(fleet, path)
    before = path.read_text()
    stale = moorage("plan", "apply", saved, path, "--out", path)
    assert (stale.status, "stale at step 2" in stale.err, path.read_text()) == (1, True, before)
    assert "is not a plan" in moorage("plan", "apply", path, path, "--out", out).err
    assert [
        moorage("plan", "lose", each, path).status for each in ("zone=1", "zone", "zone=9")
    ] == [0, 1, 2]


def test_a_plan_is_applied_to_a_server_step_by_step(serve, moorage, monkeypatch):
    server = serve(overcommit={"cpu": 2})
    admin = server.admin
    monkeypatch.setenv("MOORAGE_URL", server.url)
    for name, cpu in (("a", 1), ("b", 1), ("c", 5), ("d", 1)):
        admin.put_node(Node(name, cpu=4, heartbeat=False))
        admin.adopt(Workload(name, cpu=cpu, movable=name != "c"), name)
    start = admin.last_change()
    assert json.loads(moorage("plan", "consolidate", "--json").out)["result"] == 1
    assert admin.last_change() == start

    def be_the_runtime():
        """After one move, something else takes the rest of the room."""
        for change in admin.follow(start):
            if change.value.state == "reserved":
                admin.confirm(change.value.workload)
            elif change.value.state == "stopping":
                admin.adopt(Workload("newcomer", cpu=2), "c")
                return admin.release(change.value.workload)
        return None

    (runtime := threading.Thread(target=be_the_runtime)).start()
    result = moorage("plan", "consolidate", "--apply")
    runtime.join()
    assert (result.status, "stale at step 2" in result.err) == (1, True)
    assert sorted(each.node for each in admin.placements()) == ["b", "c", "c", "c", "d"]
    assert not admin.node("c").overbooked
    assert "has not started" in moorage("plan", "consolidate", "--apply", "--timeout", "0.2").err
