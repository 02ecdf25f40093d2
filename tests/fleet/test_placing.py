import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage import Conflict, Fleet, InvalidInput, Node, NotFound, Unplaceable, Workload
from moorage.model import limits
from tests.invariants import snapshot


@pytest.fixture
def fleet():
    return Fleet([Node("a", cpu=8, gpu=2), Node("b", cpu=4), Node("own", cpu=2, tenant="acme")])


def test_the_same_request_gets_the_first_placement_and_another_is_a_conflict(fleet):
    first = fleet.place(Workload("w", cpu=1))
    assert fleet.place(Workload("w", cpu="1000m")) == fleet.peek(Workload("w", cpu=1)) == first
    with pytest.raises(Conflict):
        fleet.place(Workload("w", cpu=2))


def test_names_are_unique_within_a_tenant(fleet):
    fleet.place_all([Workload("w", cpu=1), Workload("w", cpu=2, tenant="acme")])
    assert fleet.release("w", tenant="bolt") is None
    assert fleet.release("w").request.resources == {"cpu": 1000}
    assert fleet.placement("w", tenant="acme").request.resources == {"cpu": 2000}


@pytest.mark.parametrize("verb", ["confirm", "pause", "resume", "stop", "release"])
def test_a_late_call_cannot_hit_a_new_workload_with_an_old_name(fleet, verb):
    old = fleet.place(Workload("w", cpu=1))
    fleet.release("w", id=old.id)
    new = fleet.place(Workload("w", cpu=1))
    with pytest.raises(Conflict, match=f"is now placement {new.id}"):
        getattr(fleet, verb)("w", id=old.id)
    assert fleet.placement("w") == new


def test_a_look_up_reads_names_as_the_constructors_do(fleet):
    placed = fleet.place(Workload(7, tenant=42))
    assert fleet.release(7, tenant=42, id=str(placed.id)).state == "ended"


def test_either_fills_a_tenants_own_nodes_first(fleet):
    fleet.put_tenant("acme", tenancy="either")
    nodes = [
        fleet.place(Workload(f"w{i}", cpu=2, tenant="acme", prefer="!x")).node for i in range(2)
    ]
    assert nodes == ["own", "a"]


def test_a_locked_tenant_cannot_choose_its_tenancy(fleet):
    fleet.put_tenant("acme", tenancy="dedicated", locked=True)
    assert fleet.place(Workload("w", tenant="acme", tenancy="shared")).node == "own"


def test_a_gang_is_tried_again_with_its_largest_member_first(fleet):
    placed = fleet.place_all([Workload("small", cpu=3), Workload("large", cpu=7)])
    assert [(each.workload, each.node) for each in placed] == [("small", "b"), ("large", "a")]
    assert fleet.place_all(each.request for each in placed) == placed


def test_adopting_charges_as_given_even_past_what_the_node_has(fleet):
    assert fleet.adopt(Workload("w", cpu=9, gpu=3, disk="1Gi"), "a").gpus == (0, 1, 2)
    state = fleet.node("a")
    assert (state.overbooked, state.free) == (True, {"cpu": -1000, "gpu": -1000, "disk": -(2**30)})


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda f: f.place("w"), InvalidInput),
        (lambda f: f.place_all([Workload("x"), "y"]), InvalidInput),
        (lambda f: f.place_all([Workload("x"), Workload("x")]), InvalidInput),
        (lambda f: f.place_all([Workload("x"), Workload("there", cpu=2)]), Conflict),
        (lambda f: f.adopt(Workload("x", gpu=2), "a", gpus=[1, 1]), InvalidInput),
        (lambda f: f.adopt(Workload("x"), "a", state="ended"), InvalidInput),
        (lambda f: f.adopt(Workload("x", node="b"), "a"), InvalidInput),
        (lambda f: f.adopt(Workload("x", gpu_memory="1Gi"), "a"), InvalidInput),
        (lambda f: f.adopt(Workload("there"), "a"), Conflict),
        (lambda f: f.adopt(Workload("x"), "nosuch"), NotFound),
        (lambda f: f.adopt(Workload("x", tenant="bolt"), "own"), Conflict),
        (lambda f: f.release(f.placement("there")), InvalidInput),
        (lambda f: f.place_all(Workload("x")), InvalidInput),
        (lambda f: f.changes("soon"), InvalidInput),
        (lambda f: f.stranded([], "gpus"), InvalidInput),
        (lambda f: f.confirm("nosuch"), NotFound),
        (lambda f: f.pause("there"), Conflict),
        (lambda f: f.release("there", cause="bored"), InvalidInput),
        (lambda f: f.remove_node("a"), Conflict),
        (lambda f: f.put_node(Node("a", tenant="acme")), Conflict),
        (lambda f: f.put_node(Node("x", extended={f"r{i}": 1 for i in range(256)})), InvalidInput),
        (lambda f: f.report("a", status="down", used={"cpus": 1}), InvalidInput),
        (lambda f: f.drain("a", reason="two\nlines"), InvalidInput),
        (lambda f: f.put_tenant("acme", tenancy="mine"), InvalidInput),
    ],
)
def test_a_call_that_raises_changes_nothing(fleet, call, error):
    fleet.place(Workload("there", cpu=5))
    before = snapshot(fleet)
    with pytest.raises(error):
        call(fleet)
    assert snapshot(fleet) == before


def test_a_fleet_is_refused_past_its_limits(fleet, monkeypatch):
    monkeypatch.setattr(limits, "WORKLOADS", 1)
    monkeypatch.setattr(limits, "NODES", 3)
    fleet.place(Workload("one"))
    with pytest.raises(InvalidInput, match="limited to 1 workloads"):
        fleet.place(Workload("two"))
    with pytest.raises(InvalidInput, match="limited to 3 nodes"):
        fleet.put_node(Node("fourth"))


def test_a_node_given_twice_is_refused():
    with pytest.raises(InvalidInput, match=r"nodes\[1\].name: 'a' is given twice"):
        Fleet([Node("a"), Node("a")])


@pytest.mark.usefixtures("busy_threads")
def test_threads_that_place_and_release_never_overbook():
    fleet = Fleet([Node(f"n{i}", cpu=8, gpu=2) for i in range(3)], strategy="tight")
    before = fleet.nodes()

    def work(seed):
        rng, overbooked = random.Random(seed), False
        for i in range(80):
            gang = [Workload(f"{seed}-{i}-{j}", cpu=3, gpu=rng.choice((0.4, 1))) for j in range(2)]
            with contextlib.suppress(Unplaceable):
                fleet.place_all(gang)
            overbooked |= any(node.overbooked for node in fleet.nodes())
            for member in gang:
                fleet.release(member.name)
        return overbooked

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(work, range(8)))
    assert fleet.nodes() == before
