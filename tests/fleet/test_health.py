import pytest

from moorage import Fleet, InvalidInput, Node, Workload


def running_fleet(clock, size, **fields):
    """Each node runs one workload of its own name."""
    fleet = Fleet(
        [Node(f"n{i}", cpu=4, memory="8Gi", heartbeat=True, **fields) for i in range(size)],
        clock=clock,
    )
    for i in range(size):
        fleet.adopt(Workload(f"n{i}", cpu=1), f"n{i}")
    return fleet


def wait(fleet, clock, seconds, beating=()):
    for _ in range(seconds // 5):
        clock.now += 5
        for index in beating:
            fleet.heartbeat(f"n{index}")
        fleet.tick()


def states(fleet):
    return " ".join(each.state for each in fleet.placements())


def test_silence_makes_a_node_unresponsive_then_down_and_one_beat_revives_it(clock):
    fleet = running_fleet(clock, 1)
    fleet.drain("n0")
    story = []
    for seconds in (25, 5, 90):
        wait(fleet, clock, seconds)
        node = fleet.node("n0")
        story.append((node.status, node.missed_beats, states(fleet), node.charged["cpu"]))
    assert story == [
        ("ready", 2, "running", 1000),
        ("unresponsive", 3, "running", 1000),
        ("down", 12, "lost", 1000),
    ]
    fleet.heartbeat("n0")
    assert (fleet.node("n0").status, states(fleet), len(fleet.node("n0").holds)) == (
        "ready",
        "running",
        1,
    )


def test_only_a_node_that_sends_heartbeats_is_expected_to(clock):
    fleet = Fleet([Node("n0"), Node("n1", heartbeat=False), Node("n2")], clock=clock)
    wait(fleet, clock, 5, beating=[0, 1])
    wait(fleet, clock, 60)
    assert [node.status for node in fleet.nodes()] == ["unresponsive", "ready", "ready"]


def test_silence_during_our_own_absence_proves_nothing(clock):
    fleet = running_fleet(clock, 100)
    clock.now += 360
    fleet.forgive_silence()
    fleet.tick()
    assert fleet.summary().nodes == {"ready": 100, "unresponsive": 0, "down": 0}


def test_silence_is_timed_by_the_monotonic_clock(clock):
    fleet = Fleet([Node("n", heartbeat=True)], clock=clock, monotonic=lambda: 5.0)
    clock.now += 9_999
    fleet.tick()
    assert fleet.node("n").status == "ready"


def test_mass_silence_loses_nothing_until_an_administrator_says_so(clock):
    fleet = running_fleet(clock, 10)
    wait(fleet, clock, 1_000)
    assert (set(states(fleet).split()), fleet.summary().braked) == ({"running"}, (None,))
    fleet.release_brake()
    assert (set(states(fleet).split()), fleet.summary().braked) == ({"lost"}, ())


def test_when_most_return_the_rest_get_a_fresh_grace(clock):
    fleet = running_fleet(clock, 5)
    wait(fleet, clock, 1_000)
    wait(fleet, clock, 100, beating=range(4))
    assert fleet.node("n4").status == "unresponsive"
    wait(fleet, clock, 30, beating=range(4))
    assert fleet.node("n4").status == "down"


@pytest.mark.parametrize(("size", "beating", "down"), [(4, 0, 4), (10, 5, 5), (10, 4, 0)])
def test_the_brake_needs_more_than_half_of_a_pool_of_five(clock, size, beating, down):
    fleet = running_fleet(clock, size)
    wait(fleet, clock, 200, beating=range(beating))
    assert fleet.summary().nodes["down"] == down


def test_each_tenants_nodes_are_a_pool_of_their_own(clock):
    fleet = running_fleet(clock, 20)
    for i in range(5):
        fleet.put_node(Node(f"own{i}", tenant="acme", heartbeat=True))
    wait(fleet, clock, 200, beating=range(20))
    assert (fleet.summary().braked, fleet.summary().nodes["down"]) == (("acme",), 0)


def test_a_report_settles_what_was_lost_and_shows_orphans(clock):
    fleet = running_fleet(clock, 1, agent="lists")
    fleet.adopt(Workload("asleep"), "n0", state="paused")
    seen = fleet.last_change()
    fleet.place(Workload("newer"))
    fleet.confirm("newer")
    wait(fleet, clock, 120)
    fleet.heartbeat("n0", workloads=["asleep", "stranger"], seen=seen)
    assert [(p.workload, p.state) for p in fleet.placements()] == [
        ("asleep", "paused"),
        ("newer", "lost"),
    ]
    assert (fleet.placement("n0").cause, fleet.node("n0").orphans) == ("failed", ("stranger",))


def test_a_report_with_a_number_from_the_future_ends_nothing(clock):
    fleet = running_fleet(clock, 1, agent="lists")
    fleet.heartbeat("n0", workloads=[], seen=10**9)
    assert states(fleet) == "running"


def test_a_heartbeat_that_changes_little_leaves_no_record(clock):
    fleet = running_fleet(clock, 1)
    before = fleet.last_change()
    fleet.heartbeat("n0", used={"memory": "100Mi"})
    assert (fleet.last_change(), fleet.node("n0").untracked) == (before, {"memory": 100 * 2**20})
    fleet.heartbeat("n0", used={"memory": "1Gi"})
    assert fleet.last_change() == before + 1


def test_nodes_that_are_down_already_do_not_dilute_the_brake(clock):
    fleet = running_fleet(clock, 12)
    for i in range(6):
        fleet.fence(f"n{i}")
    wait(fleet, clock, 200)
    assert states(fleet).split() == ["running"] * 6


def test_a_grace_too_short_for_the_brake_is_refused():
    with pytest.raises(InvalidInput, match="down_after: must be at least five"):
        Fleet(heartbeat_interval=60, down_after=120)


def test_a_stranger_with_a_workloads_name_does_not_pass_for_it(clock):
    fleet = running_fleet(clock, 1, agent="runs")
    fleet.place(Workload("redis"))
    fleet.heartbeat("n0", workloads=["redis"])
    assert (fleet.placement("redis").state, fleet.node("n0").orphans) == ("reserved", ("redis",))


def test_an_agents_word_of_an_earlier_pause_frees_nothing():
    fleet = Fleet([Node("a", cpu=4, agent="runs")], paused_weight={"cpu": 0})
    there = [f"moorage-{fleet.place(Workload('w', cpu=4)).id}"]

    def free_after_word(seen):
        fleet.heartbeat("a", workloads=there, paused=there, seen=seen)
        return fleet.node("a").free["cpu"]

    assert free_after_word(fleet.last_change()) == 0
    assert (fleet.pause("w").cause, fleet.node("a").free["cpu"]) == ("asked", 0)
    first = fleet.last_change()
    assert (free_after_word(first), fleet.pause("w").cause) == (4_000, None)
    fleet.resume("w")
    fleet.pause("w")
    assert (free_after_word(first), free_after_word(fleet.last_change())) == (0, 4_000)
