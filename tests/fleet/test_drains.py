import pytest

from moorage import UNBOUNDED, Blocker, Conflict, Fleet, Node, Workload
from moorage.fleet.fleet import state_of


@pytest.fixture
def fleet(clock):
    return Fleet(
        [Node("a", cpu=4, heartbeat=True), Node("b", cpu=4)], clock=clock, strategy="manual"
    )


def run(fleet, name, **fields):
    fleet.place(Workload(name, **fields))
    return fleet.confirm(name)


def test_a_drain_names_its_blockers_and_their_latest_deadline(fleet, clock):
    run(fleet, "short", time_limit=10), run(fleet, "long", time_limit=50), run(fleet, "endless")
    status = fleet.drain("a")
    assert [each.name for each in status.blockers] == ["short", "long", "endless"]
    assert (status.state, status.expected_end) == ("draining", UNBOUNDED)
    fleet.release("endless")
    assert fleet.drain_status("a").expected_end == clock.now + 50
    fleet.release("long"), fleet.release("short")
    assert (fleet.drain_status("a").state, fleet.undrain("a").state) == ("drained", "active")


def test_a_movable_workload_is_asked_to_stop_only_once_its_replacement_runs(fleet):
    run(fleet, "web", cpu=1, movable=True)
    fleet.drain("a")
    replacement = fleet.placement(fleet.placement("web").replaced_by)
    assert (replacement.node, replacement.replaces, fleet.placement("web").state) == (
        "b",
        "web",
        "running",
    )
    fleet.confirm(replacement.workload)
    assert (fleet.placement("web").state, fleet.drain_status("a").state) == ("stopping", "draining")
    fleet.release("web")
    assert fleet.drain_status("a").state == "drained"


def test_a_workload_with_nowhere_to_go_is_named_at_once_and_moved_when_it_can_be(fleet):
    run(fleet, "web", cpu=3, movable=True), run(fleet, "other", cpu=3)
    (blocker,) = fleet.drain("a").blockers
    assert blocker.name == "web"
    assert (
        "has nowhere to go: needs 3 cpu; the most free on an eligible node is 1 (b)"
        in blocker.reason
    )
    fleet.release("other")
    fleet.tick()
    assert fleet.placement("web").replaced_by


def test_a_replacement_that_fails_is_made_again(fleet):
    run(fleet, "web", movable=True)
    fleet.drain("a")
    first = fleet.placement("web").replaced_by
    fleet.release(first, cause="failed")
    fleet.tick()
    assert fleet.placement("web").replaced_by not in (None, first)


@pytest.mark.parametrize("change_of_mind", [lambda f: f.undrain("a"), lambda f: f.release("web")])
def test_a_replacement_that_is_no_longer_wanted_is_asked_to_stop(fleet, change_of_mind):
    run(fleet, "web", movable=True)
    fleet.drain("a")
    replacement = fleet.placement("web").replaced_by
    change_of_mind(fleet)
    assert (fleet.placement(replacement).state, fleet.placement(replacement).cause) == (
        "stopping",
        "cancelled",
    )


def test_at_the_deadline_all_is_asked_to_stop_and_asked_is_not_stopped(fleet, clock):
    run(fleet, "w", ttl=20)
    fleet.drain("a", deadline=clock.now + 10)
    for _ in range(3):
        clock.now += 10
        fleet.heartbeat("a")
        fleet.tick()
    assert [each.reason for each in fleet.drain_status("a").blockers] == ["stopping (deadline)"]


@pytest.mark.parametrize("ttl", [None, 200])
def test_a_node_that_is_cut_off_is_draining_until_it_reports_or_is_fenced(fleet, clock, ttl):
    run(fleet, "w", ttl=ttl)
    for _ in range(10):
        clock.now += 100
        fleet.tick()
    assert fleet.drain("a").state == "draining"
    assert fleet.fence("a", by="ann").fenced_by == "ann"
    assert (fleet.drain_status("a").state, fleet.placement("w").cause) == ("drained", "fenced")


def test_an_agent_that_lists_must_confirm_after_the_hold_and_keep_confirming(fleet, clock):
    seen = fleet.heartbeat("a", workloads=[]).last_change
    fleet.drain("a")
    verdicts = []
    for listing in ([], [], ["stray"], None, []):
        seen = fleet.heartbeat("a", workloads=listing, seen=seen).last_change
        verdicts.append(fleet.drain_status("a").state)
    assert verdicts == ["draining", "drained", "draining", "draining", "drained"]
    clock.now += 10
    fleet.tick()
    assert fleet.drain_status("a").state == "draining"


def test_any_source_can_block_a_drain(fleet):
    state_of(fleet).sources.append(
        lambda _, book: [Blocker(source="other", name=book.name, reason="away")]
    )
    assert [each.source for each in fleet.drain("b").blockers] == ["other"]


def test_pick_takes_the_unhealthy_then_the_idle_then_the_soonest_done(clock):
    names = ["endless", "late", "soon", "idle", "sick"]
    fleet = Fleet([Node(name, labels={"pool": name != "idle"}) for name in names], clock=clock)
    for name, limit in (("endless", None), ("late", 99), ("soon", 9), ("sick", None)):
        fleet.adopt(Workload(name, time_limit=limit), name)
    fleet.report("sick", status="unresponsive")
    assert fleet.pick(9) == names[::-1]
    assert fleet.pick(2, selector="pool=true") == ["sick", "soon"]


def in_service(fleet):
    fleet.tick()
    return "".join(node.name for node in fleet.nodes() if node.status == "ready" and not node.holds)


def test_a_rolling_drain_stops_at_a_node_that_never_comes_back():
    fleet = Fleet([Node(name) for name in "abc"])
    fleet.roll(["a", "b", "c"], owner="upgrade")
    fleet.report("a", status="down")
    fleet.undrain("a", owner="upgrade")
    assert in_service(fleet) == "bc"
    fleet.report("a", status="ready")
    assert in_service(fleet) == "ac"


def test_a_rolling_drain_counts_nodes_that_are_out_for_any_reason():
    fleet = Fleet([Node(name) for name in "abcd"])
    fleet.drain("d", reason="bad gpu")
    assert fleet.roll(list("abcd"), owner="upgrade", max_unavailable=2).held == ("a", "d")
    with pytest.raises(Conflict):
        fleet.roll(["a"], owner="upgrade")
    story = []
    for name in "adbc":
        fleet.undrain(name, owner="upgrade")
        story.append(in_service(fleet))
    assert (story, fleet.rollouts()) == (["ac", "ac", "ab", "abc"], [])


def test_what_an_agent_last_listed_blocks_until_a_list_leaves_it_out(fleet, clock):
    run(fleet, "job", ttl=5)
    fleet.drain("a")
    fleet.heartbeat("a", workloads=["job"], seen=fleet.last_change())
    clock.now += 5
    fleet.tick()
    assert (fleet.placement("job").state, fleet.drain_status("a").state) == ("ended", "draining")


def test_a_lease_that_ends_after_a_missed_beat_keeps_its_room_until_the_next(fleet, clock):
    run(fleet, "job", ttl=25)
    fleet.drain("a")
    for _ in range(5):
        clock.now += 5
        fleet.tick()
    assert fleet.drain_status("a").state == "draining"
    fleet.heartbeat("a")
    assert fleet.drain_status("a").state == "drained"


def test_a_list_cannot_end_what_another_runtime_may_still_be_starting(fleet):
    fleet.place(Workload("booting"))
    fleet.drain("a", deadline=0)
    fleet.heartbeat("a", workloads=[], seen=fleet.last_change())
    assert fleet.placement("booting").state == "stopping"


@pytest.mark.parametrize(
    "mishap",
    [
        lambda f, name: f.report("b", status="down"),
        lambda f, name: f.release(name, cause="failed"),
        lambda f, name: (f.fence("a"), f.drain("b")),
    ],
)
def test_a_replacement_that_comes_to_nothing_is_made_on_another_node(fleet, mishap):
    fleet.put_node(Node("c", cpu=4))
    run(fleet, "web", movable=True)
    fleet.drain("a")
    mishap(fleet, fleet.placement("web").replaced_by)
    fleet.tick()
    assert [each.state for each in fleet.placements() if each.node == "c"] == ["reserved"]


def test_a_drain_gets_freed_room_before_the_queue(fleet):
    run(fleet, "web", cpu=4, movable=True), run(fleet, "other", cpu=4)
    fleet.place(Workload("waiter", cpu=4, wait=True))
    fleet.drain("a")
    fleet.release("other")
    assert (bool(fleet.placement("web").replaced_by), fleet.placement("waiter").state) == (
        True,
        "queued",
    )
