import pytest

from moorage import Fleet, Node, NotFound, Traffic, Workload
from moorage.fleet.fleet import state_of
from moorage.fleet.loading import restore


@pytest.fixture
def fleet(clock):
    fleet = Fleet([Node(name, cpu=1, address=f"{name}.example") for name in "ab"], clock=clock)
    fleet.place(Workload("w", cpu=1, service="chat", port=80, movable=True))
    fleet.confirm("w")
    return fleet


def beat(fleet, seen=None, **in_flight):
    traffic = [Traffic("w", node, count) for node, count in in_flight.items()]
    seen = fleet.last_change() if seen is None else seen
    return [
        each.node
        for each in fleet.gateway_heartbeat("g", "chat", traffic=traffic, seen=seen).workers
    ]


def why(fleet):
    return [each.reason for each in fleet.drain_status("a").blockers if each.source == "gateway"]


def test_one_that_cannot_move_is_a_worker_only_while_it_runs_on_a_node_with_no_hold(fleet):
    fleet.release("w")
    fleet.place(Workload("w", cpu=1, service="chat", port=80, node="a"))
    fleet.confirm("w")
    (worker,) = fleet.service("chat").workers
    assert (worker.workload, worker.address, worker.port) == ("w", "a.example", 80)
    assert fleet.service("chat", tenant="acme").workers == ()
    for away, back in (
        (fleet.pause, fleet.resume),
        (lambda _: fleet.drain("a"), lambda _: fleet.undrain("a")),
    ):
        away("w")
        assert beat(fleet) == []
        back("w")
        assert beat(fleet) == ["a"]


def test_an_original_is_stopped_only_when_every_gateway_has_let_go(fleet):
    beat(fleet)
    fleet.drain("a")
    assert why(fleet) == ["has yet to confirm that it sends nothing"]
    assert beat(fleet) == ["a"]
    fleet.confirm(fleet.placement("w").replaced_by)
    assert beat(fleet, a=2) == ["a", "b"]
    fleet.tick()
    assert (fleet.placement("w").state, why(fleet)) == ("running", ["has 2 requests in flight"])
    for healthy, state in ((False, "running"), (True, "stopping")):
        traffic = [Traffic(fleet.placement("w").replaced_by, "b", 1, healthy)]
        fleet.gateway_heartbeat("g", "chat", traffic=traffic, seen=fleet.last_change())
        assert (fleet.placement("w").state, not why(fleet)) == (state, healthy)


@pytest.mark.parametrize(
    "step", [lambda fleet: fleet.release("w"), lambda fleet: fleet.undrain("a")]
)
def test_a_replacement_that_runs_is_kept_while_the_gateways_are_awaited(fleet, step):
    beat(fleet)
    fleet.drain("a")
    replacement = fleet.confirm(fleet.placement("w").replaced_by)
    step(fleet)
    assert [each for each in fleet.placements() if each.state == "running"] == [replacement]


@pytest.mark.parametrize(
    "settle",
    [beat, lambda fleet: fleet.sign_off_gateway("g"), lambda fleet: fleet.fence_gateway("g")],
)
def test_a_silent_gateway_blocks_even_after_the_workload_and_a_restart(fleet, clock, settle):
    beat(fleet)
    fleet.release("w")
    fleet.drain("a")
    clock.now += 11
    restarted = Fleet(clock=clock)
    last = {getattr(each.value, "name", "w"): each.value for each in fleet.changes()}
    restore(state_of(restarted), last.values(), fleet.last_change())
    for each in (fleet, restarted):
        assert why(each) == ["is silent; fence it if it is off"]
        assert each.drain("b").state == "drained"
        settle(each)
        assert each.drain_status("a").state == "drained"


def test_a_report_that_arrives_late_frees_nothing(fleet):
    beat(fleet)
    fleet.pause("w")
    beat(fleet, a=0)
    made_at = fleet.last_change()  # of a report with no traffic, which is held up
    fleet.resume("w")
    assert beat(fleet, seen=made_at) == ["a"]
    fleet.drain("a")
    for seen in (made_at, fleet.last_change() + 99):
        beat(fleet, seen=seen)
        assert why(fleet)


def test_a_fence_is_recorded_and_does_not_outlast_the_truth(fleet):
    beat(fleet)
    fleet.drain("a")
    fleet.fence_gateway("g", by="ada")
    assert (fleet.changes()[-1].value.fenced_by, why(fleet)) == ("ada", [])
    with pytest.raises(NotFound):
        fleet.fence_gateway("g")
    beat(fleet, a=1)
    assert why(fleet) == ["has 1 request in flight"]


def test_steady_reports_write_nothing(fleet):
    beat(fleet)
    before = fleet.last_change()
    for count in range(3):
        beat(fleet, a=count)
    assert (fleet.last_change(), fleet.service("chat").workers[0].in_flight) == (before, 2)


def test_removing_a_node_and_adding_it_again_hides_no_request(fleet):
    beat(fleet)
    fleet.release("w")
    fleet.remove_node("a")
    beat(fleet, a=1)
    fleet.put_node(Node("a"))
    assert (fleet.drain("a").state, why(fleet)) == ("draining", ["has 1 request in flight"])
