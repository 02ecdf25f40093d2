"""Plans keep a gang in one domain."""

import json

import pytest

from moorage import Fleet, Gang, Node, Unplaceable, Workload
from moorage.model.selectors import selector
from moorage.planning import losing, plans, room
from tests.planning.test_plans import never

GANG = Gang("train", [Workload(f"m{rank}", gpu=8) for rank in range(3)], within="rack")


def fill(fleet, **racks):
    """Each rack has the number of small workloads on each node. A negative one cannot move."""
    for rack, counts in racks.items():
        for index, count in enumerate(counts):
            fleet.put_node(
                Node(node := f"{rack}{index}", gpu=8, labels={"rack": rack}, heartbeat=False)
            )
            for number in range(abs(count)):
                fleet.adopt(Workload(f"{node}-{number}", gpu=1, movable=count > 0), node)
    return fleet


def test_a_gang_that_fits_only_in_a_rare_arrangement_needs_no_moves():
    fleet = Fleet([Node("a", cpu=7), Node("b", cpu=10)])
    gang = Gang("g", [Workload(f"m{n}", cpu=cpu) for n, cpu in enumerate([2, 3, 6, 4, 2])])
    plan = room.plan(fleet, [gang], never)
    assert (plan.met, plan.steps) == (True, ())


def test_a_label_that_no_node_has_is_named():
    plan = room.plan(fill(Fleet(), a=[0, 0, 0]), [Gang("g", GANG.members, within="rak")], never)
    assert plan.reason == "g has no room. No node has the label rak"


def test_the_rack_that_takes_the_fewest_moves_is_freed():
    fleet = fill(Fleet(), a=[0, 0, -1], b=[3, 2, 3], c=[1, 2, 1], d=[0, 5])
    with pytest.raises(Unplaceable):
        fleet.peek_gang(GANG)
    plan = room.plan(fleet, [GANG], never)
    assert (plan.met, plan.result, plan.lower_bound) == (True, 4, 4)
    plans.take(fleet, plan.steps)
    assert {member.node for member in fleet.place_gang(GANG).placements} == {"c0", "c1", "c2"}


def test_free_nodes_in_several_racks_are_no_room():
    plan = room.plan(fill(Fleet(), a=[0, 0, -1], b=[0, 0, -1]), [GANG], never)
    assert (plan.met, plan.steps) == (False, ())
    assert "No rack would have room" in plan.reason


@pytest.mark.parametrize(("other", "nodes"), [([0, 0, 1], {"b0", "b1", "b2"}), ([0, 0, -1], None)])
def test_a_gang_that_loses_a_member_must_fit_again_in_one_rack(other, nodes):
    fleet = fill(Fleet(), a=[0, 0, 0])
    fleet.place_gang(GANG)
    fill(fleet, b=other).update_node("a0", labels={"lost": "yes"})
    plan = losing.plan(fleet, selector("lost=yes"), never)
    assert plan.met == bool(nodes)
    assert {step.to for step in plan.steps if step.workload.startswith("m")} == (nodes or set())


def test_a_gang_that_waits_on_a_server(serve, moorage, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    fill(server.admin, a=[1, 0, 1], b=[4, 4])
    assert server.admin.place_gang(Gang("train", GANG.members, "rack", wait=True)).state == "queued"
    plan = json.loads(moorage("plan", "consolidate", "--gang", "train", "--json").out)
    assert sorted(step["from"] for step in plan["steps"]) == ["a0", "a2"]
    for step in plan["steps"]:
        server.admin.confirm(server.admin.move(step["workload"], step["to"]).workload)
        server.admin.release(step["workload"])
    assert server.admin.gang("train").state == "reserved"
    assert "does not wait" in moorage("plan", "consolidate", "--gang", "train").err


def test_it_says_so_if_the_gang_gets_its_room_and_still_waits(serve, moorage, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    fill(server.admin, a=[0, 0, 0, 0]).put_tenant("acme", quota={"gpu": 24})
    server.admin.place(Workload("first", gpu=1, tenant="acme"))
    members = [Workload(f"m{rank}", gpu=8, tenant="acme") for rank in range(3)]
    server.admin.place_gang(Gang("train", members, "rack", wait=True))
    result = moorage("plan", "consolidate", "--gang", "train", "--tenant", "acme", "--apply")
    assert result.status == 1
    assert "acme/train still waits" in result.err
    assert "quota" in result.err
