import contextlib
import random

import pytest

from moorage import Conflict, Fleet, InvalidInput, Node, Unplaceable, Workload
from tests.invariants import snapshot


@pytest.mark.parametrize(
    "strategy", ["binpack", "spread", "manual", "least-loaded", "score", "tight"]
)
def test_ties_go_to_the_node_that_joined_first(strategy):
    fleet = Fleet([Node(name, cpu=4, memory="8Gi") for name in "zya"], strategy=strategy)
    fleet.remove_node("z")
    fleet.put_node(Node("z", cpu=4, memory="8Gi"))
    assert fleet.place(Workload("w", cpu=1)).node == "y"


@pytest.mark.parametrize(
    ("profile", "node"), [("strict", "busy"), ("shared-cpu", "busy"), ("sandbox", "idle")]
)
def test_the_default_strategy_follows_the_profile(profile, node):
    nodes = [
        Node("busy", cpu=32, memory="64Gi", used={"memory": "8Gi"}),
        Node("idle", cpu=32, memory="64Gi"),
    ]
    assert Fleet(nodes, profile=profile).place(Workload("w", cpu=1)).node == node


def test_least_loaded_takes_a_negative_best():
    nodes = [Node("worse", cpu=8, used={"cpu": 30}), Node("bad", cpu=8, used={"cpu": 20})]
    assert Fleet(nodes, profile="sandbox").place(Workload("w", cpu=1)).node == "bad"


def test_rank_scores_every_ready_node_whether_or_not_it_fits():
    fleet = Fleet(
        [
            Node("small", cpu=4, memory="8Gi", used={"memory": "6Gi"}),
            Node("late", cpu=8, memory="8Gi", missed_beats=2),
            Node("silent", cpu=2, memory="8Gi", missed_beats=99),
            Node("down", cpu=8, memory="8Gi", status="down"),
        ]
    )
    ranked = [(each.node, each.score, each.fits) for each in fleet.rank(Workload("w", cpu=4))]
    assert ranked == [("late", 90, True), ("small", 37.5, True), ("silent", 0, False)]


def test_a_users_function_sees_only_the_candidates_and_cannot_write_to_them():
    def most_cpu(nodes, workload):
        assert (len(nodes), nodes.workloads().tolist(), workload.name) == (2, [0, 0], "w")
        with pytest.raises(ValueError, match="read-only"):
            nodes.free("cpu")[0] = 0
        return nodes.free("cpu") / nodes.allocatable("cpu").max()

    nodes = [Node("a", cpu=2), Node("b", cpu=4), Node("c", cpu=8, taints="x")]
    assert Fleet(nodes, strategy=most_cpu).place(Workload("w", cpu=1)).node == "b"


@pytest.mark.parametrize("scores", [1.0, [1.0], [1.0, float("nan")], ["a", "b"], None])
def test_a_users_function_must_score_each_candidate(scores):
    fleet = Fleet([Node("a"), Node("b")], strategy=lambda nodes, workload: scores)
    with pytest.raises(InvalidInput, match="for each of the 2 candidates"):
        fleet.place(Workload("w"))


def test_a_users_function_that_fails_in_mid_gang_leaves_no_trace():
    fleet = Fleet([Node("n", cpu=4)], strategy=lambda nodes, workload: [1 / len(workload.labels)])
    before = snapshot(fleet)
    with pytest.raises(ZeroDivisionError):
        fleet.place_all([Workload("a", cpu=1, labels={"a": 1}), Workload("b", cpu=1)])
    assert snapshot(fleet) == before


def mixed_nodes():
    return [
        Node(f"n{i}", cpu=cpu, memory=f"{memory}Gi", gpu=gpu)
        for i, (cpu, memory, gpu) in enumerate([(32, 128, 4), (48, 384, 2), (96, 256, 8)] * 12)
    ]


def stream(shapes, length=900):
    rng = random.Random(0)
    return [Workload(f"w{i}", **rng.choice(shapes)) for i in range(length)]


def fill(fleet, workloads):
    for workload in workloads:
        with contextlib.suppress(Unplaceable):
            fleet.place(workload)
    return fleet


GPU_SHAPES = [
    {"cpu": 2, "memory": "8Gi", "gpu": 0.3},
    {"cpu": 3, "memory": "8Gi", "gpu": 0.7},
    {"cpu": 8, "memory": "24Gi", "gpu": 1},
    {"cpu": 12, "memory": "48Gi"},
]


@pytest.mark.parametrize(
    ("shapes", "resource"),
    [(GPU_SHAPES, "gpu"), ([{"cpu": 6, "memory": "4Gi"}, {"cpu": 1, "memory": "30Gi"}], "memory")],
)
def test_tight_wastes_less_than_the_other_packers(shapes, resource):
    def left_over(strategy):
        fleet = fill(Fleet(mixed_nodes(), strategy=strategy), stream(shapes, 520))
        return sum(node.free[resource] for node in fleet.nodes())

    assert left_over("tight") < min(left_over("binpack"), left_over("manual"))


def test_tight_keeps_workloads_that_can_go_anywhere_off_a_scarce_model():
    nodes = [
        Node(f"n{i}", gpu=8, labels={"gpu_model": "rare" if i == 0 else "common"}) for i in range(5)
    ]
    fleet = Fleet(nodes, strategy="tight")
    fleet.place_all(Workload(f"picky{i}", gpu=1, selector="gpu_model=rare") for i in range(2))
    assert fleet.place(Workload("easy", gpu=1)).node != "n0"


def test_tight_learns_nothing_from_questions_and_refusals():
    asked, quiet = (Fleet(mixed_nodes(), strategy="tight") for _ in range(2))
    probe, too_big = Workload("probe", cpu=1, gpu=0.05), Workload("big", cpu=999)
    for workload in stream(GPU_SHAPES, 150):
        asked.peek(probe), asked.explain(probe), asked.rank(probe), asked.capacity(probe)
        with pytest.raises(Unplaceable):
            asked.place_all([probe, too_big])
        assert asked.place(workload) == quiet.place(workload)


def test_a_users_function_cannot_change_the_fleet_even_in_mid_move():
    fleet = Fleet(
        [Node("a", cpu=1), Node("b", cpu=1)],
        strategy=lambda nodes, workload: fleet.place(Workload("inner", cpu=1)),
        paused_weight={"cpu": 0.5},
    )
    fleet.adopt(Workload("w", cpu=1), "a", state="paused")
    fleet.adopt(Workload("squatter", cpu=0.5), "a")
    before = snapshot(fleet)
    with pytest.raises(Conflict, match="cannot change the fleet"):
        fleet.resume("w", elsewhere=True)
    assert snapshot(fleet) == before
