"""Deployments in the library, where the test is the runtime."""

import pytest

from moorage import (
    Conflict,
    Deployment,
    DeploymentRecord,
    Exit,
    Fleet,
    Gang,
    InvalidInput,
    Node,
    Traffic,
    Workload,
)
from tests.fleet.test_tenants import restarted

WORKER = {"cpu": 1, "service": "chat", "port": "auto"}


@pytest.fixture
def fleet(clock):
    return Fleet(
        [Node(name, cpu=4, address=f"10.0.0.{i}") for i, name in enumerate("abc")], clock=clock
    )


def apply(fleet, replicas=2, version=1, update=None, **fields):
    workload = WORKER | {"env": {"VERSION": version}} | fields
    return fleet.apply(
        deployments=[Deployment("d", workload=workload, replicas=replicas, update=update)]
    )


def in_state(fleet, state):
    return [placement for placement in fleet.placements() if placement.state == state]


def step(fleet):
    """Starts what is reserved, and stops what is asked to stop. False if there was nothing to do."""
    starting, stopping = (
        in_state(fleet, "reserved"),
        [p for p in in_state(fleet, "stopping") if not p.finishing],
    )
    for placement in starting:
        fleet.confirm(placement.workload, tenant=placement.tenant)
    for placement in stopping:
        fleet.release(placement.workload, tenant=placement.tenant)
    return bool(starting or stopping)


def settle(fleet):
    while step(fleet):
        pass
    return fleet.deployments()[0]


def versions(fleet):
    return sorted(p.request.to_dict()["env"]["VERSION"] for p in in_state(fleet, "running"))


class Gateway:
    def __init__(self, fleet):
        self.fleet, self.workers, self.open, self.seen = fleet, [], [], 0

    def beat(self, times=3, **queued):
        for _ in range(times):
            known = dict.fromkeys(self.workers + self.open)
            traffic = [Traffic(*worker, self.open.count(worker)) for worker in known]
            told = self.fleet.gateway_heartbeat(
                "g", "chat", traffic=traffic, seen=self.seen, queued=queued
            )
            self.workers, self.seen = [(w.workload, w.node) for w in told.workers], told.last_change
        return [name for name, _ in self.workers]


def test_replicas_have_steady_names_and_keep_apart_and_a_repeat_changes_nothing(fleet):
    assert [own.action for own in apply(fleet, 3)] == ["add"]
    assert [(p.workload, p.node) for p in fleet.placements()] == [
        ("d-0", "a"),
        ("d-1", "b"),
        ("d-2", "c"),
    ]
    assert (fleet.deployment("d").state, settle(fleet).state) == ("starting", "ready")
    fleet.drain("a")
    settle(fleet)
    last = fleet.last_change()
    assert (apply(fleet, 3), fleet.last_change()) == ([], last)
    assert [replica.name for replica in fleet.deployment("d").replicas] == ["d-0", "d-1", "d-2"]


@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (0, 1), (2, 1), (3, 0)])
def test_an_update_uses_all_of_surge_and_unavailable_and_no_more(fleet, surge, unavailable):
    apply(fleet, 4), settle(fleet)
    (difference,) = apply(fleet, 4, 2, {"surge": surge, "unavailable": unavailable})
    assert (difference.restarts, "workload.env.VERSION: changed" in difference.changes) == (
        True,
        True,
    )
    counts = [(len(fleet.placements()), len(versions(fleet)))]
    while step(fleet):
        counts.append((len(fleet.placements()), len(versions(fleet))))
    assert (max(total for total, _ in counts), min(up for _, up in counts)) == (
        4 + surge,
        4 - unavailable,
    )
    assert versions(fleet) == ["2"] * 4
    fleet.rollback("d"), settle(fleet)
    assert (versions(fleet), fleet.deployment("d").revision) == (["1"] * 4, 1)


def test_an_update_that_does_not_start_stalls_and_the_old_revision_is_kept_up(fleet, clock):
    apply(fleet), settle(fleet), apply(fleet, version=2)
    for _ in range(3):
        (new,) = in_state(fleet, "reserved")
        clock.now += 901
        fleet.tick()
        fleet.release(new.workload)
        clock.now += 5
        fleet.tick()
    shown = fleet.deployment("d")
    assert (shown.state, shown.ready, in_state(fleet, "reserved")) == ("stalled", 2, [])
    assert shown.cause.startswith("d-0 was not ready within 900s; revision 1 goes on")
    fleet.release("d-1", cause="failed"), settle(fleet)
    assert versions(fleet) == ["1", "1"]
    ids = [placement.id for placement in fleet.placements()]
    assert (fleet.rollback("d").state, [p.id for p in fleet.placements()]) == ("ready", ids)
    with pytest.raises(Conflict, match="no earlier revision"):
        fleet.rollback("d")


def test_a_replica_that_keeps_failing_waits_longer_each_time_even_across_a_restart(fleet, clock):
    apply(fleet, 1)
    waits, nodes = [], []
    for _ in range(11):
        nodes.append(fleet.release("d-0", cause="failed").node)
        fleet, began = restarted(fleet, clock), clock.now
        while fleet.tick() or not fleet.placements():
            clock.now += 1
        waits.append(clock.now - began)
    assert waits == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300]
    assert nodes[:4] == ["a", "a", "b", "a"]
    assert fleet.deployment("d").cause == "d-0 is gone from its node, 11 times in a row"


def test_with_no_room_for_surge_the_status_names_the_remedy(fleet):
    apply(fleet, 3, cpu=4), settle(fleet), apply(fleet, 3, 2, cpu=4)
    shown = fleet.deployment("d")
    assert (shown.state, "needs 4 cpu" in shown.cause, "unavailable: 1" in shown.cause) == (
        "waiting",
        True,
        True,
    )
    apply(fleet, 3, 2, {"unavailable": 1}, cpu=4), settle(fleet)
    assert versions(fleet) == ["2"] * 3


def test_what_only_gateways_read_changes_with_no_restart(fleet):
    apply(fleet), settle(fleet)
    before = [(p.id, p.port) for p in fleet.placements()]
    assert not apply(fleet, metadata={"gateway/cap": 7})[0].restarts
    assert [(p.id, p.port) for p in fleet.placements()] == before
    assert [worker.metadata for worker in fleet.service("chat").workers] == [
        {"gateway/cap": "7"}
    ] * 2


def test_a_victim_is_replaced_once_and_never_by_its_own_deployment(fleet):
    apply(fleet, 3, cpu=4, preemptible=True), settle(fleet)
    apply(fleet, 3, 2, cpu=4, preemptible=True, priority=5)
    fleet.tick()
    assert (in_state(fleet, "stopping"), len(in_state(fleet, "queued"))) == ([], 1)
    fleet.rollback("d")
    fleet.place(Workload("urgent", cpu=4, priority=9, wait=True))
    (victim,) = in_state(fleet, "stopping")
    fleet.release(victim.workload, cause="preempted")
    assert (fleet.placement("urgent").state, len(in_state(fleet, "queued"))) == ("reserved", 1)


def test_a_lost_replica_leaves_its_quota_to_its_replacement(fleet):
    fleet.put_tenant("t", quota={"cpu": 2})
    apply(fleet, tenant="t"), settle(fleet)
    fleet.report("a", status="down")
    assert [p.state for p in fleet.placements()] == ["lost", "running", "reserved"]
    fleet.report("a", status="ready")  # it is back before its replacement runs
    assert [p.state for p in fleet.placements()] == ["running", "running", "stopping"]


def test_a_gang_is_replaced_whole_and_is_told_how_to_meet():
    fleet = Fleet([Node(name, gpu=8, address=name, runner="process") for name in "abcd"])
    members = [{"name": "w", "count": 2, "gpu": 8, "command": "train"}]
    fleet.apply(deployments=[Deployment("d", gang={"members": members})])
    ranks = [
        (p.workload, p.rank.index, p.rank.address, p.rank.port)
        for p in settle(fleet).replicas[0].placements
    ]
    assert ranks == [("d-0-w-1", 0, "a", 20_000), ("d-0-w-2", 1, "a", 20_000)]
    fleet.drain("b")
    assert [p.state for p in fleet.placements()] == ["running", "running", "reserved", "reserved"]
    settle(fleet), fleet.undrain("b")
    fleet.release(fleet.placements()[0].workload)
    assert [p.node for p in in_state(fleet, "stopping")] == ["d"]
    assert settle(fleet).state == "ready"


CAUSES = {
    "asked": lambda fleet: fleet.stop("d-0"),
    "scaled_down": lambda fleet: fleet.scale("d", 0),
    "removed": lambda fleet: fleet.remove_deployment("d"),
    "updated": lambda fleet: fleet.restart("d"),
    "replaced": lambda fleet: fleet.move("d-0", "b"),
    "deadline": lambda fleet: fleet.drain("a", deadline=0),
    "preempted": lambda fleet: fleet.place(Workload("x", cpu=4, node="a", priority=1, wait=True)),
}


@pytest.mark.parametrize("is_silent", [False, True])
@pytest.mark.parametrize("cause", CAUSES)
def test_a_worker_leaves_the_gateways_first_but_only_within_its_grace(
    fleet, clock, cause, is_silent
):
    apply(fleet, 1, preemptible=True, grace=60), settle(fleet)
    gateway = Gateway(fleet)
    gateway.beat()
    gateway.open = gateway.workers[:]
    CAUSES[cause](fleet), step(fleet)
    assert "d-0" not in gateway.beat()
    fleet.update_node("a", agent="runs")
    worker, told = fleet.placement("d-0"), fleet.heartbeat("a").placements[0]
    assert (worker.cause, worker.finishing, told.state) == (cause, True, "running")
    fleet.update_node("a", heartbeat=False)
    if is_silent:
        clock.now += 60
        fleet.tick()
    else:
        gateway.open = []
        gateway.beat()
    assert fleet.heartbeat("a").placements[0].state == "stopping"


def test_under_a_drain_the_only_replica_serves_until_its_replacement_does(fleet, clock):
    apply(fleet, 1), settle(fleet)
    gateway = Gateway(fleet)
    gateway.beat(), fleet.drain("a")
    assert gateway.beat() == ["d-0"]
    gateway.open = gateway.workers[:]
    step(fleet)
    assert gateway.beat() == [fleet.placement("d-0").replaced_by]
    clock.now += 10_000
    fleet.tick()
    assert fleet.placement("d-0").state == "running"  # the drain has no deadline
    gateway.open = []
    gateway.beat(), settle(fleet)
    assert fleet.drain_status("a").state == "drained"


def test_replicas_follow_requests_up_at_once_and_down_after_a_quiet_time(fleet, clock):
    apply(
        fleet, {"min": 0, "max": 5, "in_flight": 4, "quiet": 30}, metadata={"gateway/models": "m"}
    )
    gateway = Gateway(fleet)

    def after(seconds, is_reporting=True, **queued):
        for _ in range(seconds):
            clock.now += 1
            fleet.tick(), step(fleet), is_reporting and gateway.beat(**queued)
        return fleet.deployment("d").wanted

    assert [after(20), after(1, m=6), after(1, m=9), after(1, other=99)] == [1, 1, 3, 3]
    assert [after(1, m=99), after(25)] == [5, 5]
    assert [after(600, is_reporting=False), after(25), after(10)] == [5, 5, 0]
    assert fleet.service("chat").expected[0].models == ("m",)
    assert after(1, m=1) == 1


def test_a_workload_that_stops_passing_its_check_fails_in_time(clock):
    fleet = Fleet([Node("a", agent="runs", heartbeat=False)], clock=clock)
    handle = f"moorage-{fleet.place(Workload('w', port=80, ready={'path': '/', 'within': 60})).id}"

    def beat(**news):
        fleet.heartbeat("a", **{"workloads": [handle], "seen": fleet.last_change()} | news)
        return fleet.placement("w")

    assert [beat(seen=0).state, beat(unready={handle: "is loading"}).state, beat().state] == [
        "reserved", "reserved", "running",
    ]  # fmt: skip
    beat(unready={handle: "answers 500"})
    clock.now += 60
    assert (beat().state, beat().fault) == (
        "stopping",
        "failed its ready check for 60s: answers 500",
    )
    ended = beat(workloads=[], exits={handle: Exit(0, ("\x1b[31mred\x07",))})
    assert (ended.cause, ended.exit.last_lines) == ("failed", ("red\\x07",))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"update": {"surge": 0}}, "update: surge and unavailable are both 0"),
        ({"workload": {}, "gang": {}}, "either a workload or a gang"),
        ({"workload": {"cpu": 1}, "ready": "/health"}, "ready.path: needs the port"),
        ({"workload": {"cpu": 1}, "replicas": {"max": 2, "in_flight": 1}}, "add service"),
        ({"replicas": {"min": 3, "max": 2, "in_flight": 1}}, "replicas.max: is below"),
        ({"replicas": 1_001}, "the limits are 0 to 1,000"),
        ({"workload": {"ttl": 5}}, "workload.ttl: is not for a replica"),
        ({"workload": {"comand": "x"}}, "did you mean 'command'"),
        ({"workload": {"image": "--privileged"}}, "expected an image"),
        ({"workload": {"image": "dir:/etc"}}, "expected an image"),
        ({"workload": {"env": {"A": "secret\0"}}}, r"env.A: has a character"),
        ({"workload": {"env": {"MOORAGE_PORT": 1}}}, "the agent's own"),
    ],
)
def test_a_deployment_that_cannot_work_is_refused(fields, said):
    with pytest.raises(InvalidInput, match=said) as refused:
        Deployment("d", **{"workload": WORKER} | fields)
    assert "secret" not in str(refused.value)


def test_replicas_that_fail_their_gateways_check_can_all_be_updated(fleet):
    in_place = {"surge": 0, "unavailable": 1}
    apply(fleet, 3, update=in_place), settle(fleet)
    broken = {p.workload: p.id for p in fleet.placements()}
    for turn in range(12):
        traffic = [
            Traffic(p.workload, p.node, 0, broken.get(p.workload) != p.id)
            for p in in_state(fleet, "running")
        ]
        fleet.gateway_heartbeat("g", "chat", traffic=traffic, seen=fleet.last_change())
        if not turn:
            apply(fleet, 3, version=2, update=in_place)
            assert len(in_state(fleet, "stopping")) == 1
        step(fleet)
    assert versions(fleet) == ["2"] * 3


def test_a_revision_that_fails_soon_after_it_is_ready_stalls_too(fleet, clock):
    apply(fleet, 8), settle(fleet), apply(fleet, 8, version=2)
    for _ in range(20):
        clock.now += 2
        fleet.tick(), step(fleet)
        for own in in_state(fleet, "running"):
            if own.request.labels["moorage/revision"] == "2":
                fleet.release(own.workload, cause="failed")
    assert (settle(fleet).state, versions(fleet)) == ("stalled", ["1"] * 8)


def test_only_the_latest_failures_keep_their_lines(clock):
    fleet = Fleet([Node("a", cpu=8, agent="runs")], clock=clock)
    apply(fleet, 8)
    exits = {f"moorage-{p.id}": Exit(1, ("why",)) for p in fleet.placements()}
    fleet.heartbeat("a", workloads=[], exits=exits, seen=(seen := fleet.last_change()))
    assert [bool(own.last_lines) for own in fleet.deployment("d").failures].count(True) == 3
    assert [type(own.value) for own in fleet.changes(seen)].count(DeploymentRecord) == 1


def test_no_other_workload_can_pass_for_a_replica(fleet):
    apply(fleet, 1)
    copy = Workload("debug", labels=fleet.placement("d-0").request.labels)
    for place in (fleet.place, lambda own: fleet.place_gang(Gang("g", [own]))):
        with pytest.raises(InvalidInput, match="is set only by a deployment"):
            place(copy)


def test_what_could_not_be_stored_or_queued_is_refused(fleet):
    with pytest.raises(InvalidInput, match="at most 63"):
        Deployment("d", gang={"members": [{"name": "w" * 62, "count": 2}]})
    gang = {"members": [{"name": "w", "count": 256}]}
    fleet.apply(deployments=[Deployment("d", gang=gang, replicas=0)])
    with pytest.raises(InvalidInput, match="limited to 100,000 workloads"):
        fleet.scale("d", 400)
    many = [Deployment(f"d{n}", workload={}, replicas=0, tenant="t") for n in range(1_001)]
    with pytest.raises(InvalidInput, match="limited to 1,000 deployments"):
        fleet.apply(deployments=many)


def test_a_drain_that_a_replica_blocks_shows_in_its_deployment(fleet):
    apply(fleet, 3, cpu=4), settle(fleet), fleet.drain("a")
    assert fleet.deployment("d").cause.startswith(
        "d-0 must leave a, and has nowhere to go: needs 4"
    )


def test_an_update_leaves_the_replicas_apart(clock):
    fleet = Fleet([Node(name, cpu=4) for name in "ab"], clock=clock, strategy="tight")
    for version in range(4):
        apply(fleet, version=version), settle(fleet)
        assert sorted(placement.node for placement in fleet.placements()) == ["a", "b"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_worker_that_is_lost_or_was_asked_to_pause_still_finishes_its_requests(fleet, is_lost):
    apply(fleet, 1), settle(fleet)
    gateway = Gateway(fleet)
    gateway.beat(), fleet.update_node("a", agent="runs")
    fleet.report("a", status="down") if is_lost else fleet.pause("d-0")
    fleet.stop("d-0")
    assert fleet.placement("d-0").finishing


@pytest.mark.parametrize("has_restarted", [False, True])
def test_a_late_report_frees_no_worker_that_the_gateway_was_told_of_since(clock, has_restarted):
    fleet = Fleet([Node("a", cpu=4, address="10.0.0.1")], clock=clock)
    apply(fleet, 1), settle(fleet)
    gateway = Gateway(fleet)
    gateway.beat()
    late = {"traffic": [Traffic("d-0", "a", 0)], "seen": gateway.seen}
    fleet.scale("d", 2), settle(fleet)
    assert gateway.beat() == ["d-0", "d-1"]
    fleet.scale("d", 1)
    gateway.fleet = fleet = restarted(fleet, clock) if has_restarted else fleet
    fleet.gateway_heartbeat("g", "chat", **late)
    assert fleet.placement("d-1").finishing
    gateway.beat()
    assert not fleet.placement("d-1").finishing


def test_new_metadata_keeps_the_priority_that_a_replica_was_given(fleet):
    fleet.drain("a"), fleet.drain("b"), fleet.drain("c")
    apply(fleet, 1, preemptible=True)
    fleet.set_priority("d-0", 4), fleet.undrain("a"), settle(fleet)
    apply(fleet, 1, preemptible=True, metadata={"gateway/cap": 2})
    now = fleet.placement("d-0").request.to_dict()
    assert (now["priority"], now["metadata"]) == (4, {"gateway/cap": "2"})
