import pytest

from moorage import Fleet, Node, Unplaceable, Workload


@pytest.fixture
def fleet():
    fleet = Fleet(
        [
            Node("n16", cpu=64, memory="32Gi", gpu=2, labels={"zone": "a"}),
            Node("n17", cpu=4, memory="96Gi", labels={"zone": "b", "ssd": True}),
            Node("off", cpu=4, memory="1Ti", status="down"),
            Node("spot", cpu=4, taints="spot", labels={"zone": "c"}),
            Node("slow", extended={"fpga": 2}, max_starting=1),
            Node("secret", cpu=512, memory="8Ti", tenant="rival", labels={"zone": "vault"}),
        ]
    )
    fleet.adopt(Workload("db", memory="48Gi", labels={"app": "db"}), "n17")
    fleet.adopt(Workload("share", gpu=0.6), "n16")
    fleet.place(Workload("booting", node="slow"))
    return fleet


def refusal(fleet, **fields):
    with pytest.raises(Unplaceable) as caught:
        fleet.place(Workload("w", **fields))
    return caught.value


@pytest.mark.parametrize(
    ("fields", "code", "retryable", "message"),
    [
        (
            {"memory": "64Gi"},
            "insufficient_resources",
            True,
            "needs 64Gi memory; the most free on an eligible node is 48Gi (n17)",
        ),
        ({"memory": "2Ti"}, "insufficient_resources", False, "needs 2Ti memory"),
        ({"memory": 48 * 2**30 + 1}, "insufficient_resources", True, "needs 48.01Gi memory"),
        (
            {"cpu": 8, "memory": "40Gi"},
            "insufficient_resources",
            False,
            "with enough cpu is 32Gi (n16)",
        ),
        (
            {"gpu": 2},
            "insufficient_resources",
            True,
            "as whole devices; the most free on an eligible node is 1 (n16)",
        ),
        ({"extended": {"tpu": 1}}, "insufficient_resources", False, "needs 1 tpu; there is none"),
        ({"extended": {"fpga": 1}}, "throttled", True, "such as slow, is at its max_starting"),
        ({"selector": "zone=vault"}, "no_match", False, "the available nodes have zone: a, b, c"),
        (
            {"selector": "zone=a,ssd"},
            "no_match",
            False,
            "needs zone=a; the available nodes with ssd have zone: b",
        ),
        (
            {"selector": "rack=1"},
            "no_match",
            False,
            "none of the available nodes has the label rack",
        ),
        ({"selector": "zone=c"}, "no_match", False, "such as spot:NoSchedule on spot"),
        ({"node": "off"}, "no_match", True, "is pinned to off, which is down"),
        (
            {"affinity": "app=cache"},
            "no_match",
            True,
            "must share a node with workloads with app=cache",
        ),
        ({"node": "n17", "anti_affinity": "app=db"}, "no_match", True, "must not share a node"),
        (
            {"spread": {"selector": "app", "topology": "row"}},
            "no_match",
            False,
            "needs the label row",
        ),
        (
            {"tenant": "acme", "tenancy": "dedicated"},
            "no_dedicated_nodes",
            False,
            "no node dedicated to acme",
        ),
    ],
)
def test_a_refusal_gives_its_code_and_the_nearest_miss(fleet, fields, code, retryable, message):
    refused = refusal(fleet, **fields)
    assert message in refused.message
    assert (refused.code, refused.retryable) == (code, retryable)
    assert sum(refused.reasons.values()) == refused.checked == 6


def test_each_node_is_counted_under_the_first_filter_that_it_fails(fleet):
    assert list(refusal(fleet, cpu=8, memory="40Gi").reasons.items()) == [
        ("tenancy", 1),
        ("health", 1),
        ("taint", 1),
        ("insufficient_cpu", 2),
        ("insufficient_memory", 1),
    ]


def test_a_fleet_that_is_all_drained_has_no_nodes_for_now():
    fleet = Fleet([Node("n")])
    fleet.drain("n")
    assert (refusal(fleet).code, refusal(fleet).retryable) == ("no_nodes", True)
    assert (refusal(Fleet()).code, refusal(Fleet()).retryable) == ("no_nodes", False)


def test_another_tenants_node_cannot_be_told_from_one_that_does_not_exist(fleet):
    real = refusal(fleet, tenant="acme", tenancy="either", node="secret", tolerations="*")
    made_up = refusal(fleet, tenant="acme", tenancy="either", node="nosuch", tolerations="*")
    assert real.message == made_up.message.replace("nosuch", "secret")
    assert (real.reasons, real.retryable) == (made_up.reasons, made_up.retryable)


def test_another_tenants_node_is_in_no_answer(fleet):
    probe = Workload("w", tenant="acme", cpu=100)
    assert "secret" not in repr((fleet.explain(probe), fleet.rank(probe)))


def test_a_gang_larger_than_the_empty_fleet_is_not_retryable():
    fleet = Fleet([Node("a", gpu=2), Node("b", gpu=2)])
    fleet.place(Workload("there", gpu=2))
    retryable = []
    for size in (4, 5):
        with pytest.raises(Unplaceable) as caught:
            fleet.place_all(Workload(f"w{i}", gpu=0.6) for i in range(size))
        retryable.append(caught.value.retryable)
    assert retryable == [True, False]


@pytest.mark.parametrize(
    ("caps", "gang"),
    [
        ({}, [{"cpu": 3}, {"cpu": 2}]),
        ({}, [{"labels": {"a": "b"}, "anti_affinity": {}}] * 2),
        ({"max_workloads": 0}, [{}]),
        ({"max_starting": 1}, [{"cpu": 1}, {"cpu": 2}]),
    ],
)
def test_what_an_empty_fleet_refuses_is_not_retryable(caps, gang):
    with pytest.raises(Unplaceable) as caught:
        Fleet([Node("a", cpu=4, **caps)]).place_all(
            Workload(f"w{i}", **w) for i, w in enumerate(gang)
        )
    assert not caught.value.retryable
