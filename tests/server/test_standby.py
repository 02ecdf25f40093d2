"""A standby that follows the leader, and the settings that both take from the store."""

import pytest

from moorage import Denied, InvalidInput, Node, Workload
from moorage.server.leadership.stored_state import Diverged, StoredState
from moorage.server.settings import Settings
from moorage.store.base import Snapshot, StoredEvent
from tests.services import eventually


def warm(server):
    eventually(lambda: "moorage_standby 1.0" in server.http.get("/metrics").text, 20)
    return server


def test_a_standby_takes_over_with_all_that_was_acknowledged_and_loads_nothing(serve, postgres):
    db = postgres.new_database()
    leader, standby = serve(db), warm(serve(db))
    leader.admin.put_node(Node("n", cpu=5_000, heartbeat=False))
    kept, revoked = (leader.admin.create_token("tenant", tenant=name) for name in "ab")
    leader.admin.revoke_token(revoked.id)
    placed = leader.admin.place_each(Workload(f"w{n}", cpu=1) for n in range(2_500))
    keyed = {"json": {"cpu": 1}, "headers": {"idempotency-key": "once"}}
    leader.http.put("/v1/workloads/gone", **keyed)
    leader.admin.release("gone")
    leader.process.terminate()
    eventually(lambda: standby.readiness() == "leading", 20)

    assert "loading the fleet again" not in standby.log.read_text()
    assert standby.admin.placements() == placed
    assert standby.http.put("/v1/workloads/gone", **keyed).json()["state"] == "ended"
    assert standby.client(kept.secret).whoami().tenant == "a"
    with pytest.raises(Denied):
        standby.client(revoked.secret).whoami()
    assert len(standby.admin.changes(0)) == 2_503


def test_settings_are_stored_and_change_while_the_server_runs(serve, moorage, monkeypatch):
    server = serve(strategy="binpack")
    for name in "ab":
        server.admin.put_node(Node(name, cpu=8, heartbeat=False))
    assert [server.admin.place(Workload(name, cpu=1)).node for name in "xy"] == ["a", "a"]
    monkeypatch.setenv("MOORAGE_URL", server.url)
    changed = moorage("settings", "set", "strategy=least-loaded", "default_quota={cpu: 2}")
    assert '{"cpu": "2"}' in changed.out
    assert server.admin.place(Workload("z", cpu=1)).node == "b"
    with pytest.raises(InvalidInput, match="strategy"):
        server.admin.update_settings(strategy="best")
    with pytest.raises(InvalidInput, match="db"):
        server.admin.update_settings(db="other.db")

    server.process.terminate()
    server.process.wait(10)
    again = serve(server.db, queue_order="fair")
    assert again.admin.update_settings(default_quota=None)["default_quota"] is None
    now = again.admin.settings()
    assert (now["strategy"], now["queue_order"], now["max_grace"]) == (
        "least-loaded",
        "fair",
        "10m",
    )


def test_a_standby_that_differs_warns_and_has_its_way_when_it_leads(serve, postgres):
    db = postgres.new_database()
    leader = serve(db, strategy="binpack")
    standby = warm(serve(db, strategy="least-loaded"))
    eventually(lambda: "settings differ" in standby.log.read_text())
    assert standby.admin.settings()["strategy"] == "binpack"
    leader.admin.update_settings(max_grace="1m")
    eventually(lambda: "settings have changed" in standby.log.read_text())
    leader.process.terminate()
    eventually(lambda: standby.readiness() == "leading", 20)
    now = standby.admin.settings()
    assert (now["strategy"], now["max_grace"]) == ("least-loaded", "1m")


def test_a_takeover_does_not_undo_a_change_to_what_both_had_as_a_flag(serve, postgres):
    leader = serve(db := postgres.new_database(), strategy="binpack")
    standby = warm(serve(db, strategy="binpack"))
    leader.admin.update_settings(strategy="tight")
    leader.process.terminate()
    eventually(lambda: standby.readiness() == "leading", 20)
    assert standby.admin.settings()["strategy"] == "tight"


@pytest.mark.parametrize(
    ("last", "events"),
    [(1, []), (9, [StoredEvent(5, None, "")]), (3, [StoredEvent(2, None, "another")]), (3, [])],
    ids=["rewound", "pruned", "rewritten", "missing"],
)
def test_a_standby_whose_changes_are_not_the_stores_loads_again(last, events):
    stored = StoredState(Settings(), Snapshot(2, [], [StoredEvent(2, None, "ours")]))
    stored.follow_events(2, [StoredEvent(2, None, "ours")])
    with pytest.raises(Diverged):
        stored.follow_events(last, events)
