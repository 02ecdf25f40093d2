import pytest

from moorage import Fleet, Gang, InvalidInput, Node, Unplaceable, Workload
from moorage.formats import read_fleet, wire, write_fleet
from tests.fleet.test_tenants import restarted


def two_at_one_address(**fields):
    return Fleet([Node(name, cpu=4, address="10.0.0.1", **fields) for name in "ab"])


def test_two_nodes_at_one_address_share_their_ports():
    fleet = two_at_one_address()
    first = fleet.place(Workload("one", port=8000))
    assert (first.address, first.port) == ("10.0.0.1", 8000)
    with pytest.raises(Unplaceable, match="needs the port 8000, which is booked") as refused:
        fleet.place(Workload("two", port=8000))
    assert (refused.value.refusal.reasons, refused.value.refusal.retryable) == ({"port": 2}, True)
    assert fleet.place(Workload("two", port=8000, wait=True, node="b")).state == "queued"
    fleet.release("one")
    assert fleet.placement("two").node == "b"


def test_nodes_with_no_address_each_have_their_own():
    fleet = Fleet([Node("a"), Node("b")])
    assert fleet.capacity(Workload("w", port=80)) == 2
    members = [Workload(name, port=80) for name in "xy"]
    assert {member.node for member in fleet.place_gang(Gang("g", members)).placements} == {"a", "b"}


def test_auto_gives_a_freed_port_last_even_after_a_restart():
    fleet, auto = two_at_one_address(ports="9000-9002"), Workload("w", port="auto")
    assert [fleet.place(auto.named(name)).port for name in "xy"] == [9000, 9001]
    assert fleet.place(auto.named("x")).port == 9000  # a repeat
    fleet.release("y"), fleet.release("x")
    assert [fleet.place(auto.named(name)).port for name in "pqr"] == [9002, 9001, 9000]
    with pytest.raises(Unplaceable, match="all of the range are booked"):
        fleet.place(auto)
    fleet.release("r")
    assert restarted(fleet, None).place(auto).port == 9000


def test_a_drains_replacement_never_takes_the_port_that_its_original_still_has():
    fleet = two_at_one_address()
    for name, port in (("fixed", 8000), ("auto", "auto")):
        fleet.place(Workload(name, port=port, movable=True, selector="!x"))
        fleet.confirm(name)
    blockers = {blocker.name: blocker.reason for blocker in fleet.drain("a").blockers}
    assert "nowhere to go: needs the port 8000" in blockers["fixed"]
    assert fleet.placement(fleet.placement("auto").replaced_by).port == 20_001


def test_a_preemptor_takes_the_workload_that_has_its_port():
    fleet = two_at_one_address()
    fleet.place(Workload("low", port=80, preemptible=True, node="a"))
    fleet.place(Workload("high", port=80, priority=1, wait=True, node="b"))
    fleet.release("low", cause="preempted")
    assert fleet.placement("high").port == 80


def test_a_clash_that_is_adopted_shows_until_it_ends():
    fleet = two_at_one_address()
    for node in "ab":
        fleet.adopt(Workload(node, port=80), node)
    assert [(node.port_clashes, node.overbooked) for node in restarted(fleet, None).nodes()] == [
        ((80,), True)
    ] * 2
    fleet.update_node("b", address="10.0.0.2")
    assert [node.port_clashes for node in fleet.nodes()] == [(), ()]
    assert fleet.placement("b").address == "10.0.0.2"


def test_on_the_wire_the_port_is_always_a_number(tmp_path):
    fleet = two_at_one_address()
    fleet.place(Workload("first", port="auto"))
    placement = fleet.place(Workload("w", port="auto", service="chat"))
    fleet.release("first")
    text = wire.encode(placement)
    assert b'"port":20001,"auto_port":true' in text
    assert wire.encode(wire.decode_whole(text, type(placement))) == text
    write_fleet(fleet, tmp_path / "fleet.yaml")
    assert read_fleet(tmp_path / "fleet.yaml").placement("w").port == 20_001


@pytest.mark.parametrize("ports", ["0-5", "9-1", "1-70000", "a"])
def test_a_range_must_be_of_ports(ports):
    with pytest.raises(InvalidInput, match="ports"):
        Node("a", ports=ports)
