import pytest

from moorage import Conflict, Deployment, Fleet, InvalidInput, Node, Tenant, Workload
from moorage.formats import read_applied
from tests.invariants import snapshot

FILE = """
tenants:
  - {name: nlp, parent: lab, guarantee: {gpu: 2}}
  - {name: lab, guarantee: {gpu: 4}}
nodes:
  - {name: n, count: 2, gpu: 4}
deployments:
  - {name: d, tenant: nlp, replicas: 2, workload: {gpu: 1, env: {TOKEN: s3cret}}}
"""


def summary(differences):
    return [(own.action, own.name, *own.changes) for own in differences]


@pytest.fixture
def fleet(file):
    fleet = Fleet(declared_tenants_only=True)
    added = fleet.apply(**read_applied(file("all.yaml", FILE)))
    assert [own.name for own in added] == ["n-1", "n-2", "lab", "nlp", "d"]
    return fleet


def test_a_dry_run_shows_the_difference_and_no_secret(fleet, file):
    edited = (
        FILE.replace("gpu: 4}\ndep", "gpu: 8}\ndep")
        .replace("s3cret", "other")
        .replace("cas: 2", "cas: 3")
    )
    sections, before = read_applied(file("all.yaml", edited)), snapshot(fleet)
    differences = fleet.apply(**sections, dry_run=True)
    assert summary(differences)[1:] == [
        ("change", "n-2", "gpu: 4 -> 8"),
        ("change", "d", "replicas: 2 -> 3", "workload.env.TOKEN: changed"),
    ]
    assert (snapshot(fleet), fleet.apply(**sections), fleet.apply(**sections)) == (
        before,
        differences,
        [],
    )
    assert "other" not in repr((fleet.deployments(), fleet.placements()))


@pytest.mark.parametrize(
    ("error", "sections"),
    [
        (InvalidInput, {"deployments": [Deployment("e", workload={}, tenant="unknown")]}),
        (InvalidInput, {"tenants": [Tenant("lab", parent="nlp")]}),
        (InvalidInput, {"tenants": [Tenant("lab", guarantee={"gpu": 1})]}),
        (InvalidInput, {"deployments": [Deployment("e", workload={})] * 2}),
        (Conflict, {"prune": True}),
    ],
)
def test_one_thing_that_is_refused_changes_nothing(fleet, error, sections):
    before = snapshot(fleet)
    with pytest.raises(error):
        fleet.apply(nodes=[Node("new")], **sections)
    assert snapshot(fleet) == before


def test_prune_removes_only_of_the_kinds_and_tenants_that_are_given(fleet):
    mine = [Deployment(name, workload={}) for name in "xy"]
    fleet.apply(deployments=mine)
    assert fleet.apply(deployments=[]) == []
    assert summary(fleet.apply(deployments=mine[:1], prune=True)) == [("remove", "y")]
    assert summary(fleet.apply(deployments=[], tenant="nlp", prune=True)) == [("remove", "d")]
    assert summary(fleet.apply(tenants=[], prune=True)) == [("remove", "nlp"), ("remove", "lab")]
    assert (fleet.tenants(), len(fleet.nodes())) == ([], 2)


def test_what_an_agent_has_said_of_its_node_stays():
    fleet = Fleet([Node("a", cpu=8, labels={"arch": "x"}, agent="runs", runner="process")])
    assert summary(fleet.apply(nodes=[Node("a", labels={"zone": "1"})])) == [
        ("change", "a", "labels.zone: none -> '1'")
    ]
    assert fleet.place(Workload("w", cpu=8, command="x", selector="arch=x,zone=1")).node == "a"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("deployments:\n- name: d\n  workload:\n    cpu: lots", r"line 4.*workload.cpu"),
        ("deployments:\n- name: d\n  replicas:\n  workload: {}", r"line 3.*replicas"),
        ("workloads: []", "expected deployments:"),
        ("nodes: []\nworkloads: []", r"line 2.*unknown field 'workloads'"),
        ("deployments: {name: d}", "expected a list"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(file, text, said):
    with pytest.raises(InvalidInput, match=said):
        read_applied(file("bad.yaml", text))


def test_a_node_and_its_replicas_are_changed_by_one_file():
    def apply(memory, within):
        own = Deployment("d", workload={"gpu_memory": "20Gi"}, ready={"within": within})
        fleet.apply(nodes=[Node("n", gpu=1, gpu_memory=memory)], deployments=[own])

    fleet = Fleet()
    apply("80Gi", 60), apply("40Gi", 90)
    assert fleet.placement("d-0").gpu_share == 500


def test_a_tenant_is_not_pruned_from_under_its_deployment(fleet):
    with pytest.raises(Conflict, match="has the deployment 'd'"):
        fleet.apply(tenants=[Tenant("lab")], prune=True)


@pytest.mark.parametrize("value", ["*s3cret", "!s3cret"])
def test_a_value_of_env_that_yaml_misreads_is_not_shown(file, value):
    with pytest.raises(InvalidInput, match="put it in quotes") as raised:
        read_applied(file("all.yaml", FILE.replace("s3cret", f"{value} ")))
    assert "s3cret" not in str(raised.value).partition("all.yaml")[2]
