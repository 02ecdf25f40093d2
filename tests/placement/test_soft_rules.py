"""Soft affinity, anti-affinity and spread rank the nodes that pass, and never rule one out."""

import pytest
from msgspec import structs

from moorage import Fleet, Gang, InvalidInput, Node, Workload
from moorage.fleet.fleet import state_of
from moorage.formats import read_fleet, read_workloads, write_fleet
from moorage.model.rules import SoftSpread, WeightedTerm
from moorage.model.selectors import CrossTenantSelector, selector
from moorage.model.workload import assemble, spec_of

STRATEGIES = ("binpack", "spread", "manual", "least-loaded", "score", "tight")
BY_ZONE = {"topology": "zone"}
WEB = {"app": "web"}


def fleet_of(names, **options):
    """A node named `a1` is in the zone `a`. One whose name starts with `x` is in none."""
    nodes = [
        Node(name, cpu=16, memory="16Gi", labels={} if name[0] == "x" else {"zone": name[0]})
        for name in names.split()
    ]
    return Fleet(nodes, **options)


def web(name, **fields):
    return Workload(name, cpu=1, memory="1Gi", labels=WEB, **fields)


def replicas(fleet, count, **fields):
    return " ".join(fleet.place(web(f"web-{n}", **fields)).node for n in range(count))


def fill(fleet, nodes, app="web", **fields):
    for node in nodes.split():
        name = f"{app}.{len(fleet.placements())}"
        fleet.place(Workload(name, labels={"app": app}, node=node, **fields))


def first_wins(nodes, workload):
    return 0 * nodes.free("cpu")


@pytest.mark.parametrize("strategy", [*STRATEGIES, first_wins])
@pytest.mark.parametrize("rule", ["soft_anti_affinity", "soft_spread"])
def test_three_replicas_take_three_nodes_and_a_fourth_still_fits(rule, strategy):
    fleet = fleet_of("a1 a2 a3", strategy=strategy)
    assert replicas(fleet, 4, **{rule: {}}) == "a1 a2 a3 a1"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replicas_that_prefer_each_other_fill_one_node_and_then_another(strategy):
    fleet = fleet_of("a1 a2 a3", strategy=strategy)
    assert replicas(fleet, 18, soft_affinity={}).split() == ["a1"] * 16 + ["a2"] * 2


def test_rules_that_no_node_can_meet_refuse_nothing():
    nowhere = {"selector": "app=db", "topology": "rack"}
    rules = {"soft_affinity": nowhere, "soft_anti_affinity": {}, "soft_spread": nowhere}
    fleet = fleet_of("a1")
    assert fleet.capacity(web("w", **rules)) == 16
    assert replicas(fleet, 2, **rules) == "a1 a1"
    assert fleet.explain(web("w", **rules)).verdicts == {"a1": "fits"}
    assert not state_of(fleet).engine.affinity.required_rules


@pytest.mark.parametrize(("weight", "expected"), [(5, "b1"), (7, "c1")])
def test_each_picked_workload_counts_its_weight_in_one_sum_with_prefer(weight, expected):
    fleet = fleet_of("a1 b1 b2 c1")
    fill(fleet, "a1 b2 b2", "db")
    near_db = {"selector": "app=db", "topology": "zone", "weight": 3}
    workload = web("w", soft_affinity=near_db, prefer={"selector": "zone=c", "weight": weight})
    assert fleet.place(workload).node == expected


@pytest.mark.parametrize(
    ("rule", "node", "expected"),
    [("soft_anti_affinity", "a1", "b1"), ("soft_affinity", "b2", "b1")],
)
def test_a_placed_workloads_rule_weighs_on_a_newcomer_until_it_is_released(rule, node, expected):
    fleet = fleet_of("a1 a2 b1 b2", strategy="manual")
    fleet.place(Workload("db", node=node, **{rule: {"selector": "app=web", **BY_ZONE}}))
    assert fleet.peek(web("w")).node == expected
    assert fleet.peek(Workload("unpicked")).node == "a1"
    assert fleet.peek(web("w", tenant="other")).node == "a1"
    fleet.release("db")
    assert fleet.peek(web("w")).node == "a1"


def test_opposite_rules_of_placed_workloads_cancel_out():
    fleet = fleet_of("a1 a2", strategy="manual")
    fleet.place(Workload("likes", node="a1", soft_affinity="app=web"))
    fleet.place(Workload("dislikes", node="a1", soft_anti_affinity="app=web"))
    assert fleet.peek(web("w")).node == "a1"
    fleet.release("likes")
    assert fleet.peek(web("w")).node == "a2"


def test_nodes_without_the_label_are_in_no_domain_of_an_affinity():
    fleet = fleet_of("a1 x1 x2", strategy="manual")
    assert replicas(fleet, 3, soft_anti_affinity=BY_ZONE) == "a1 x1 x1"


@pytest.mark.parametrize(
    ("nodes", "rules", "expected"),
    [
        ("a1 a2 b1", BY_ZONE, "a1 b1 a1 b1 a1 b1"),
        ("a1 a2 b1", BY_ZONE | {"max_skew": 2}, "a1 a1 b1 a1 b1 a1"),
        ("a1 a2 b1 b2", [BY_ZONE, {}], "a1 b1 a2 b2 a1 b1"),
        ("x1 x2 a1", BY_ZONE, "x1 a1 x1 a1 x1 a1"),
    ],
    ids=["by zone", "a wider skew", "two rules add up", "the unlabelled are one domain"],
)
def test_a_soft_spread_keeps_within_its_skew(nodes, rules, expected):
    assert replicas(fleet_of(nodes), 6, soft_spread=rules) == expected


def test_a_soft_spread_measures_from_the_domains_that_have_room():
    fleet = fleet_of("a1 b1 c1", strategy="manual")
    fleet.place(Workload("hog", cpu=16, node="c1"))
    fill(fleet, "a1 a1 a1 b1 b1")
    assert fleet.peek(web("w", soft_spread=BY_ZONE)).node == "b1"
    assert fleet.peek(web("w", soft_spread=BY_ZONE | {"max_skew": 2})).node == "a1"


def test_a_soft_spread_leaves_out_a_workload_that_is_stopping():
    fleet = fleet_of("a1 b1", strategy="manual")
    assert replicas(fleet, 2, soft_spread={}) == "a1 b1"
    fleet.stop("web-1")
    assert fleet.peek(web("w", soft_spread={})).node == "b1"


def test_weights_outrank_soft_taints_which_outrank_a_soft_spread():
    fleet = fleet_of("a1")
    fleet.put_node(Node("tainted", cpu=16, memory="16Gi", taints="spot:PreferNoSchedule"))
    fill(fleet, "a1")
    assert fleet.peek(web("w", soft_anti_affinity={})).node == "tainted"
    assert fleet.peek(web("w", soft_spread={})).node == "a1"


def test_a_soft_spread_outranks_linked_gpus():
    fleet = Fleet([Node("linked", gpu=2), Node("split", gpu=2, gpu_groups=[[0], [1]])])
    fill(fleet, "linked")
    assert fleet.peek(Workload("w", gpu=2, labels=WEB)).node == "linked"
    assert fleet.peek(Workload("w", gpu=2, labels=WEB, soft_spread={})).node == "split"


@pytest.mark.parametrize("rule", ["soft_anti_affinity", "soft_spread"])
def test_the_members_of_a_gang_keep_apart_within_their_domain(rule):
    fleet = fleet_of("a1 a2 a3")
    placed = fleet.place_all(web(f"w{n}", **{rule: {}}) for n in range(4))
    assert [placement.node for placement in placed] == ["a1", "a2", "a3", "a1"]

    fleet = fleet_of("a1 a2 b1 b2 b3")
    fleet.place_gang(Gang("g", [web(f"w{n}", **{rule: {}}) for n in range(3)], within="zone"))
    assert [placement.node for placement in fleet.placements()] == ["a1", "a2", "a1"]


@pytest.mark.parametrize("rule", ["soft_anti_affinity", "soft_spread"])
def test_a_drains_replacement_takes_the_zone_that_its_original_leaves(rule):
    fleet = fleet_of("a1 b1 c1 c2")
    assert replicas(fleet, 3, movable=True, **{rule: BY_ZONE}) == "a1 b1 c1"
    fleet.confirm("web-2")
    fleet.drain("c1")
    assert [p.node for p in fleet.placements() if p.replaces == "web-2"] == ["c2"]
    fleet.drain("a1")  # its zone has no other node, and it is replaced all the same
    assert [p.node for p in fleet.placements() if p.replaces == "web-0"] == ["b1"]


def test_a_workload_from_the_queue_follows_its_soft_rules():
    fleet = fleet_of("a1 a2", strategy="manual")
    fleet.put_tenant("acme", quota={"cpu": 1})
    fill(fleet, "a1", tenant="acme")
    fleet.place(Workload("first", cpu=1, tenant="acme"))
    assert fleet.place(web("w", soft_anti_affinity={}, tenant="acme", wait=True)).node is None
    fleet.release("first", tenant="acme")
    assert fleet.placement("w", tenant="acme").node == "a2"


def test_a_cross_tenant_selector_counts_other_tenants_workloads():
    anywhere = CrossTenantSelector(selector(WEB).requirements)

    def across(name, **rules):
        return assemble(name, structs.replace(spec_of(web(name, tenant="bolt")), **rules))

    apart = {"soft_anti_affinity": (WeightedTerm(anywhere, None, 1),)}
    fleet = fleet_of("a1 a2 a3", strategy="manual")
    fill(fleet, "a1", tenant="acme")
    assert fleet.peek(web("w", tenant="bolt", soft_anti_affinity={})).node == "a1"
    assert fleet.peek(across("w", soft_spread=(SoftSpread(anywhere, None, 1),))).node == "a2"
    assert fleet.place(across("w", **apart)).node == "a2"
    fleet.drain("a1")
    assert fleet.peek(web("w", tenant="acme")).node == "a3"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "w.yaml",
            """- name: w
  labels: {app: web}
  soft_affinity: app=db
  soft_anti_affinity: {weight: 5}
  soft_spread: [{topology: zone, max_skew: 2}]
""",
        ),
        (
            "w.json",
            """[{"name": "w", "labels": {"app": "web"}, "soft_affinity": "app=db",
            "soft_anti_affinity": {"weight": 5}, "soft_spread": {"topology": "zone", "max_skew": 2}}]""",
        ),
        (
            "w.csv",
            "name,label.app,soft_affinity,Soft anti-affinity,soft_spread\n"
            'w,web,app=db,{weight: 5},"[{topology: zone, max_skew: 2}]"\n',
        ),
    ],
    ids=["yaml", "json", "csv"],
)
def test_soft_rules_are_read_from_a_file_and_saved_with_the_fleet(name, text, file, tmp_path):
    (workload,) = read_workloads(file(name, text))
    assert workload.to_dict() == {
        "name": "w",
        "labels": WEB,
        "soft_affinity": [{"selector": "app=db", "weight": 1}],
        "soft_anti_affinity": [{"selector": "app=web", "weight": 5}],
        "soft_spread": [{"selector": "app=web", "topology": "zone", "max_skew": 2}],
    }
    fleet = fleet_of("a1 a2")
    fleet.place(workload)
    write_fleet(fleet, tmp_path / "fleet.yaml")
    saved = read_fleet(tmp_path / "fleet.yaml")
    assert saved.placement("w").request == workload
    assert saved.peek(web("next")).node == "a2"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"soft_affinity": {"selector": "a", "weight": 0}},
            "soft_affinity.weight: 0 is out of range",
        ),
        (
            {"soft_anti_affinity": [{"selector": "a", "weight": -1}]},
            "soft_anti_affinity[0].weight: -1 is out of range",
        ),
        (
            {"soft_affinity": {"selector": "a", "weight": 1_000_001}},
            "the limits are 1 to 1,000,000",
        ),
        ({"soft_affinity": {"selector": "a", "weight": 1.5}}, "expected a whole number, not 1.5"),
        (
            {"soft_spread": {"selector": "a", "max_skew": 0}},
            "soft_spread.max_skew: 0 is out of range",
        ),
        ({"soft_spread": {"selector": "a", "strict": True}}, "soft_spread.strict: unknown field"),
        (
            {"soft_spread": {"selector": "a", "weight": 2}},
            "choose from selector, topology, max_skew",
        ),
        ({"soft_anti_affinity": {}}, "soft_anti_affinity: picks no workloads"),
        ({"affinity": {"selector": "a", "weight": 2}}, "affinity.weight: unknown field"),
    ],
)
def test_a_bad_soft_rule_is_refused_with_its_field(fields, message):
    with pytest.raises(InvalidInput) as caught:
        Workload("w", **fields)
    assert message in str(caught.value)
