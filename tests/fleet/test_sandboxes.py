"""The verbs that a sandbox service needs, who may run what, and each GPU's use."""

import threading

import pytest

from moorage import Fleet, GpuUse, Node, Unplaceable, Workload


def test_a_lease_can_be_renewed_for_longer_and_is_longer_while_paused(clock):
    fleet = Fleet([Node("a")], clock=clock)
    fleet.place(Workload("box", ttl=60, paused_ttl="1d"))
    steps = (
        fleet.confirm,
        lambda name: fleet.renew(name, ttl="1h"),
        fleet.pause,
        fleet.renew,
        fleet.resume,
    )
    assert [step("box").expires_at - clock.now for step in steps] == [60, 3_600, 86_400, 86_400, 60]


def test_wait_blocks_until_it_runs():
    fleet = Fleet([Node("a")])
    fleet.place(Workload("box"))
    assert fleet.wait("box", until="running", timeout=0.01).state == "reserved"
    threading.Timer(0.05, fleet.confirm, ["box"]).start()
    assert fleet.wait("box", until="running", timeout=20).state == "running"


def test_listing_by_label_can_include_those_that_ended():
    fleet = Fleet([Node("a")])
    for name, user in ("xa", "yb", "za"):
        fleet.place(Workload(name, labels={"user": user}))
    fleet.release("x")
    listed = (fleet.placements(labels="user=a", ended=ended) for ended in (False, True))
    assert [[p.workload for p in own] for own in listed] == [["z"], ["x", "z"]]


def test_a_placement_says_when_a_drain_will_stop_it(clock):
    fleet = Fleet([Node("a")], clock=clock)
    fleet.place(Workload("box"))
    steps = (
        lambda: fleet.drain("a", at="1h", deadline="1h"),
        lambda: fleet.roll(["a"], owner="roll", deadline="10m"),
        lambda: fleet.undrain("a", force=True),
    )
    assert [step() and fleet.placement("box").drain_at for step in steps] == [8_200, 1_600, None]


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"command": "x"}, "process"),
        ({"command": "x", "tenant": "friend"}, "process"),
        ({"command": "x", "tenant": "stranger"}, "give an agent --allow-tenant"),
        ({"image": "x", "command": "x", "tenant": "stranger"}, "container"),
        ({}, "plain"),
        ({"node": "process"}, "has no command or image"),
        (
            {"image": "x", "node": "plain"},
            "has an image, and no matching node has an agent with --run container",
        ),
    ],
)
def test_a_workload_goes_only_where_it_can_be_run(fields, outcome):
    runners = (
        Node("process", runner="process", allow_tenants="friend"),
        Node("container", runner="container"),
    )
    try:
        assert Fleet([*runners, Node("plain")]).place(Workload("w", **fields)).node == outcome
    except Unplaceable as refusal:
        assert outcome in refusal.refusal.message.removeprefix("w: ")  # noqa: PT017
        assert " " in outcome


def test_a_gpu_that_is_faulty_or_that_a_foreign_process_fills_is_not_given_out():
    fleet = Fleet([Node("a", gpu=4)])
    assert fleet.place(Workload("ours", gpu=0.5)).gpus == (0,)

    def free(*memory, fault=None):
        gpus = [GpuUse(index, used) for index, used in enumerate(memory)]
        fleet.heartbeat("a", gpus=[*gpus, GpuUse(3, fault=fault)])
        return fleet.node("a").devices

    assert free(480, 20, 910, fault="is lost") == (500, 1_000, 50, 0)
    fleet.release("ours")
    assert free(480, 20, 0) == (
        1_000,
        1_000,
        1_000,
        1_000,
    )  # that reading may be from before its end
    assert free(480, 20, 0) == (500, 1_000, 1_000, 1_000)
