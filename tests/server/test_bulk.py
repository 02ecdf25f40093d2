import json

import pytest

from moorage import Conflict, Denied, Fleet, Node, NotFound, Unplaceable, Workload


@pytest.fixture(params=["library", "server"])
def fleet(request):
    own = Fleet() if request.param == "library" else request.getfixturevalue("serve")().admin
    own.put_node(Node("n", cpu=4, heartbeat=False))
    return own


def test_each_has_its_own_result(fleet):
    asked = [("a", 2), ("large", 3), ("a", 1), ("b", 2), ("a", 2)]
    a, large, other, b, again = fleet.place_each(Workload(name, cpu=cpu) for name, cpu in asked)
    assert (type(large), type(other), again) == (Unplaceable, Conflict, a)
    assert (large.workload, large.retryable, large.reasons) == (
        "large",
        True,
        {"insufficient_cpu": 1},
    )

    running, missing = fleet.confirm_each([a, "nobody"])
    assert (running.state, type(missing)) == ("running", NotFound)
    fleet.release("b")
    fleet.place(Workload("b", cpu=1))
    ended, superseded, gone = fleet.release_each(["a", b, "nobody"], cause="failed")
    assert (ended.cause, isinstance(superseded, Conflict), gone) == ("failed", True, None)
    assert [each.workload for each in fleet.placements()] == ["b"]


def test_a_call_is_one_commit_and_a_repeat_does_nothing_again(serve):
    server = serve()
    server.admin.put_node(Node("n", cpu=100, heartbeat=False))
    body = {"workloads": [{"name": f"w{number}", "cpu": 1} for number in range(50)]}
    keyed = {"json": body, "headers": {"idempotency-key": "once"}}
    server.http.post("/v1/bulk/place", **keyed)
    events = server.http.get("/v1/events?after=1&follow=false").text.splitlines()
    assert len({json.loads(line[6:])["at"] for line in events if line.startswith("data")}) == 1
    server.admin.release("w0")
    items = server.http.post("/v1/bulk/place", **keyed).json()["items"]
    assert [item["placement"]["state"] for item in items[:2]] == ["ended", "reserved"]
    assert len(server.admin.placements()) == 49


def test_a_tenant_reaches_only_its_own(serve):
    server = serve()
    server.admin.put_node(Node("n", cpu=4, heartbeat=False))
    theirs = server.admin.place(Workload("w", cpu=1, tenant="rival"))
    acme = server.client_of("tenant", tenant="acme")
    assert acme.release_each(["w"]) == [None]
    with pytest.raises(Denied):
        acme.release_each([theirs])
    assert acme.place_each([Workload("w", cpu=1)])[0].tenant == "acme"


def test_a_client_cuts_a_long_list_into_calls(serve):
    server = serve()
    server.admin.put_node(Node("n", cpu=4, heartbeat=False))
    many = [Workload(f"w{n}", metadata={"note": "x" * 1_000}) for n in range(1_100)]
    assert [each.request for each in server.admin.place_each(many)] == many


def test_a_later_call_that_fails_whole_loses_no_earlier_results(serve):
    server = serve()
    server.admin.put_node(Node("n", cpu=2_000, heartbeat=False))
    own = [Workload(f"w{number}", cpu=1) for number in range(1_001)]
    acme = server.client_of("tenant", tenant="acme")
    results = acme.place_each([*own, Workload("theirs", cpu=1, tenant="other")])
    assert [type(result).__name__ for result in results] == ["Placement"] * 1_000 + ["Denied"] * 2


def test_the_command_line(serve, moorage, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    server.admin.put_node(Node("n", cpu=4, heartbeat=False))
    server.admin.place_each([Workload("a"), Workload("b", tenant="acme")])
    confirmed = moorage("workload", "confirm", "a", "acme/b", "c")
    assert (confirmed.status, confirmed.out.count("running")) == (1, 2)
    assert "no workload 'c'" in confirmed.err
    assert moorage("workload", "release", "a", "acme/b", "c").status == 0
    assert server.admin.placements() == []
