"""Usage, history and tenants' metrics, on a real server."""

import csv
import io
import json

import pytest
from msgspec import structs
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from moorage import Denied, Fleet, Node, UsageMeter, Workload
from moorage.formats.bodies import HIDDEN
from moorage.server.leadership.history import HistoryWriter
from moorage.tenant_metrics import OTHERS, TenantMetrics
from tests.services import eventually, execute


def add_node(server, name="n", **fields):
    server.admin.put_node(Node(name, **{"cpu": 4, "heartbeat": False} | fields))


def assert_exact(server, **query):
    report, meter = server.admin.usage(**query), UsageMeter()
    meter.add(server.admin.changes(0))
    assert report == meter.usage(report.at, **query)
    return report


def test_usage_and_history_outlive_a_crash_and_a_restore(serve, db, moorage, tmp_path):
    server = serve(db)
    add_node(server, memory="8Gi", labels={"model": "é"})
    for tenant in ("a", "a", "b%'", None):
        server.admin.place(Workload("w", cpu=1, memory="1Gi", tenant=tenant))
        server.admin.release("w", tenant=tenant)
    server.admin.place(Workload("runs", cpu=2, tenant="a"))
    server.kill()
    server.launch()
    report = assert_exact(server.ready(), by="tenant,model")
    assert [tuple(row.group.values()) for row in report.rows] == [
        ("a", "é"),
        ("b%'", "é"),
        (None, "é"),
    ]
    assert len(assert_exact(server, tenant="b%'", since="1d").rows) == 1
    server.admin.remove_node("n", force=True)
    report, history = assert_exact(server, by="day,model"), server.admin.history()
    assert len(history) == 10
    assert moorage("backup", tmp_path / "b", "--db", db).status == 0
    assert moorage("restore", tmp_path / "b", "--db", tmp_path / "new.db").status == 0
    restored = serve(str(tmp_path / "new.db")).admin
    assert (restored.usage(by="day,model").rows, restored.history()) == (report.rows, history)


def test_a_standby_carries_on_the_count(serve, postgres):
    db = postgres.new_database()
    leader, standby = serve(db), serve(db)
    add_node(leader)
    for name in ("ends", "ends later", "runs"):
        leader.admin.place(Workload(name, cpu=1))
    leader.admin.release("ends")
    leader.process.terminate()
    eventually(lambda: standby.readiness() == "leading")
    standby.admin.release("ends later")
    assert assert_exact(standby).rows


def test_a_life_says_who_asked_and_what_the_server_decided(serve):
    server = serve()
    add_node(server)
    server.admin.put_tenant("owner", guarantee={"cpu": 4})
    guest, owner = (server.client_of("tenant", tenant=t, name=f"{t}'s") for t in ("guest", "owner"))
    request = Workload("job", cpu=4, tenant="guest", preemptible=True, wait=True, ttl="1h")
    guest.place(request)
    guest.confirm("job")
    guest.renew("job")
    owner.place(Workload("claim", cpu=4, wait=True))
    guest.release("job", cause="preempted")
    server.admin.release("claim", tenant="owner")
    life = guest.history("job")
    assert [(step.event, step.node, step.by and step.by.split()[0]) for step in life] == [
        ("placed", "n", "guest's"),
        ("confirmed", "n", "guest's"),
        ("stopping", "n", None),
        ("preempted", "n", "guest's"),
        ("requeued", None, None),
        ("placed", "n", None),
    ]
    assert (life[0].request, life[1].request, life[2].preempted_by) == (
        request,
        None,
        HIDDEN,
    )
    assert server.admin.history("job")[2].preempted_by == "owner/claim"
    assert guest.history() == life
    assert {step.tenant for step in guest.history(node="n")} == {"guest"}
    assert [row.group for row in guest.usage().rows] == [{"tenant": "guest"}]
    for verb in (guest.history, guest.usage):
        with pytest.raises(Denied):
            verb(tenant="owner")


def test_history_follows_a_move_and_comes_in_pages(serve, db):
    server = serve(db)
    admin = server.admin
    add_node(server, "a")
    admin.place(Workload("web", cpu=1, movable=True))
    add_node(server, "b")
    copy = admin.move("web", "b").workload
    assert [(step.workload, bool(step.by)) for step in admin.history("web")] == [
        ("web", True), (copy, True), ("web", True),
    ]  # fmt: skip
    assert [step.workload for step in admin.history("web", node="b")] == [copy]
    names = [f"w{index}" for index in range(1_200)]
    for half in (names[:600], names[600:]):
        admin.place_all(map(Workload, half))
    assert sorted(step.workload for step in admin.history(limit=None)[3:]) == sorted(names)
    assert admin.history(limit=1_100) == admin.history(limit=None)[-1_100:]
    assert server.http.get("/v1/history?after=x").status_code == 400


def test_a_server_drops_only_what_is_older_than_it_keeps(serve):
    server = serve()
    add_node(server)
    for name in ("old", "new"):
        server.admin.place(Workload(name, cpu=1, labels={"age": name}))
        server.admin.release(name)
    server.kill()
    for name, days in (("old", 3), ("new", 1)):
        execute(server.db, f"UPDATE history SET at = at - {days * 86_400} WHERE name = '{name}'")
        execute(server.db, f"UPDATE usage SET day = day - {days} WHERE labels LIKE '%{name}%'")
    admin = serve(server.db, keep_history="2d", keep_usage="2d").admin
    eventually(lambda: {step.workload for step in admin.history()} == {"new"})
    assert [row.group for row in admin.usage(by="age").rows] == [{"age": "new"}]


def test_users_text_stays_text_in_a_spreadsheet(serve, moorage, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    add_node(server, cpu=9)
    tenants = ["+1", "-1", '=HYPERLINK("x")', "@SUM(1)", 'a,"b";=1']
    for tenant in tenants:
        server.admin.place(Workload("w", cpu=1, tenant=tenant))
    result = moorage("usage", "--by", "tenant,@key", "--csv")
    heading, *rows = csv.reader(io.StringIO(result.out))
    assert heading[:3] == ["tenant", "'@key", "cpu_hours"]
    assert [row[0] for row in rows] == [*(f"'{tenant}" for tenant in tenants[:4]), tenants[4]]
    assert "has the label @key" in result.err
    shown = json.loads(moorage("usage", "--json").out)["rows"]
    assert [row["group"]["tenant"] for row in shown] == tenants
    assert moorage("usage", "--since", "yesterday").status == 2
    assert json.loads(moorage("history", "--limit", 4, "--json").out)["has_older"]


def samples(metrics):
    registry = CollectorRegistry()
    registry.register(metrics)
    return {
        (
            sample.name.removeprefix("moorage_tenant_"),
            *dict(sorted(sample.labels.items())).values(),
        ): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_metrics_have_each_tenants_use_guarantee_queue_and_waits(clock):
    fleet = Fleet([Node("n", cpu=4)], clock=clock)
    fleet.put_tenant("a", guarantee={"cpu": 1})
    for name in ("first", "second", "third"):
        fleet.place(Workload(name, cpu=3, tenant="a", wait=True))
        clock.now += 50
    metrics, seen = TenantMetrics(fleet, 10), fleet.last_change()
    fleet.release("first", tenant="a")
    metrics.add(fleet.changes(seen))
    expected = {
        ("used", "cpu", "a"): 3,
        ("guaranteed", "cpu", "a"): 1,
        ("borrowed", "cpu", "a"): 2,
        ("queued", "a"): 1,
        ("longest_wait_seconds", "a"): 50,
        ("wait_seconds_sum", "a"): 100,
        ("wait_seconds_bucket", "60.0", "a"): 0,
        ("wait_seconds_bucket", "600.0", "a"): 1,
    }
    assert expected.items() <= samples(metrics).items()


def test_tenants_past_the_bound_share_their_series():
    fleet = Fleet([Node("n", cpu=99)])
    fleet.put_tenant("first")
    fleet.put_tenant("paying", guarantee={"cpu": 1})
    metrics = TenantMetrics(fleet, 1)
    fleet.put_tenant("t0", parent="first")
    for index in range(30):
        fleet.place(Workload("w", cpu=1, tenant=f"t{index}"))
    metrics.add(fleet.changes())
    found = samples(metrics)
    assert {key[-1] for key in found} == {"paying", OTHERS}
    assert found["used", "cpu", OTHERS] == found["wait_seconds_count", OTHERS] == 30


def test_the_change_that_shares_a_gangs_deadline_is_no_step():
    fleet = Fleet([Node("n")])
    fleet.place(Workload("w"))
    fleet.confirm("w")
    *_, last = changes = fleet.changes()
    shared = structs.replace(last, number=last.number + 1, cause="deadline_shared")
    entries, _ = HistoryWriter([], None).rows([*changes, shared], 0)
    assert [entry.number for entry in entries] == [last.number - 1, last.number]
