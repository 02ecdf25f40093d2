import pytest

from moorage import Conflict, Fleet, Node, NotFound, Unplaceable, Workload


@pytest.fixture
def fleet(clock):
    return Fleet([Node("n", cpu=4)], clock=clock)


def test_a_confirm_that_comes_after_the_lease_is_refused(fleet, clock):
    fleet.place(Workload("a", cpu=3, ttl=30))
    clock.now += 30
    fleet.place(Workload("b", cpu=3))
    with pytest.raises(Conflict, match=r"it is ended \(expired\)"):
        fleet.confirm("a")
    assert fleet.node("n").charged == {"cpu": 3000}


@pytest.mark.parametrize("verb", ["confirm", "renew"])
def test_a_lease_is_restarted(fleet, clock, verb):
    fleet.place(Workload("w", ttl="1m"))
    for _ in range(5):
        clock.now += 59
        assert getattr(fleet, verb)("w").expires_at == clock.now + 60
    clock.now += 60
    fleet.tick()
    assert fleet.placement("w").cause == "expired"


def test_a_time_limit_runs_from_the_start_and_only_asks_to_stop(fleet, clock):
    fleet.place(Workload("w", cpu=1, time_limit="1h", ttl="2h"))
    clock.now += 100
    assert fleet.confirm("w").deadline == clock.now + 3600
    clock.now += 3600
    fleet.tick()
    clock.now += 86_400
    fleet.tick()
    assert (fleet.placement("w").state, fleet.node("n").charged) == ("stopping", {"cpu": 1000})
    assert fleet.release("w").cause == "expired"


def test_an_ended_workload_is_kept_for_a_while(fleet, clock):
    fleet.place(Workload("w"))
    fleet.release("w")
    assert fleet.placement("w").state == "ended"
    clock.now += 300
    fleet.tick()
    with pytest.raises(NotFound):
        fleet.placement("w")


@pytest.mark.parametrize("ending", ["released", "expired"])
def test_where_an_agent_runs_it_only_the_agent_frees_the_room(fleet, clock, ending):
    fleet.put_node(Node("n", cpu=4, agent="runs"))
    handle = f"moorage-{fleet.place(Workload('w', cpu=4, ttl=5)).id}"
    seen = fleet.heartbeat("n", workloads=[handle], seen=fleet.last_change()).last_change
    assert fleet.placement("w").state == "running"
    if ending == "released":
        fleet.release("w")
    clock.now += 5
    assert [p.state for p in fleet.heartbeat("n", workloads=[handle], seen=seen).placements] == [
        "stopping"
    ]
    assert fleet.capacity(Workload("next", cpu=1)) == 0
    fleet.heartbeat("n", workloads=[], seen=seen)
    assert (fleet.placement("w").cause, fleet.node("n").charged) == (ending, {"cpu": 0})


def test_a_quota_counts_what_is_on_nodes(fleet):
    fleet.put_tenant("acme", quota={"cpu": 3, "workloads": 2})
    two = Workload("a", cpu=2, tenant="acme")
    fleet.place(two)
    with pytest.raises(
        Unplaceable, match="needs 2 cpu; acme has 1 left of its quota of 3"
    ) as caught:
        fleet.place(two.named("b"))
    assert (caught.value.code, caught.value.retryable) == ("quota_exceeded", True)
    assert not fleet.explain(Workload("big", cpu=4, tenant="acme")).refusal.retryable
    assert fleet.capacity(Workload("w", tenant="acme")) == 1
    with pytest.raises(Unplaceable, match="1 workloads"):
        fleet.place_all(Workload(name, tenant="acme") for name in "xy")


def test_a_quota_of_gpus_counts_shares_asked_for_by_memory():
    fleet = Fleet([Node("n", gpu=4, gpu_memory="80Gi")])
    fleet.put_tenant("acme", quota={"gpu": 1})
    assert fleet.capacity(Workload("w", gpu_memory="30Gi", tenant="acme")) == 2
