import json
import re
import shlex
from datetime import datetime
from threading import Timer

import pytest

from moorage import Node, Workload
from moorage.cli import remote
from tests.services import free_port


@pytest.fixture
def server(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    return server


TOUR = [
    ("node add a --cpu 4 --gpu 2 --label zone=x", 0, "a"),
    ("node add b --cpu 2", 0, "b"),
    ("tenant set acme --quota cpu=3 --quota gpu=1", 0, "3 cpu, 1 gpu"),
    ("tenant set acme --tenancy either --quota gpu=", 0, "either"),
    ("tenant list", 0, "3 cpu"),
    ("workload place w --cpu 3 --gpu 1 --ttl 1h --tenant acme", 0, "reserved"),
    ("workload place x --cpu 1 --tenant acme", 1, "quota_exceeded"),
    ("workload place q --cpu 4 --queue", 0, "queued"),
    ("workload place q --cpu 4 --wait --timeout 1ms", 1, "queued"),
    ("workload queue", 0, "needs 4 cpu"),
    ("workload show q", 0, "insufficient_cpu"),
    ("workload explain --cpu 1", 0, "would go to"),
    *(
        (f"workload {verb} w --tenant acme", 0, "acme")
        for verb in ("confirm", "renew", "pause", "resume", "show")
    ),
    ("workload list --state running", 0, "acme"),
    ("node list", 0, "a"),
    ("node show a", 0, "zone"),
    ("node summary", 0, "queued"),
    ("node pick", 0, "b"),
    ("node drain a --reason 'bad fan'", 0, "draining"),
    ("node drained a", 1, "acme"),
    ("node drain a --wait --timeout 1ms", 1, "unbounded"),
    ("node fence a", 0, "admin"),
    ("node drained a", 0, "drained"),
    ("node undrain a", 0, "a"),
    ("node roll a b", 0, "roll"),
    ("token list", 0, "admin"),
]


@pytest.mark.parametrize("flags", ["", "--json"])
def test_a_tour_of_every_group(server, moorage, flags):
    for command, status, words in TOUR:
        result = moorage(*shlex.split(f"{command} {flags}"))
        assert (result.status, result.err if not flags else "") == (status, ""), command
        if flags:
            assert json.loads(result.out)
        else:
            assert words in " ".join(result.out.split()), command
            assert max(map(len, result.out.splitlines())) <= 80


def test_drain_wait_shows_the_blockers_and_exits_0_when_they_are_gone(server, moorage):
    server.admin.put_node(Node("a", heartbeat=False))
    server.admin.place(Workload("last-one"))
    Timer(1, server.admin.release, ["last-one"]).start()
    result = moorage("node", "drain", "a", "--wait")
    assert (result.status, "last-one" in result.out) == (0, True)
    assert result.out.endswith("a is drained, and may be switched off\n")


def test_an_event_has_the_time_at_which_it_was_stored(server, moorage):
    for tenant in ("acme", "other"):
        server.admin.place(Workload("w", cpu=1, tenant=tenant, wait=True))
    (stored,) = server.admin.history(tenant="acme")
    assert moorage("events", "--no-follow", "--kind", "workload", "--tenant", "acme").out == (
        f"{datetime.fromtimestamp(stored.at):%m-%d %H:%M:%S} {stored.number} "
        "workload acme/w queued: queued\n"
    )


def test_a_token_is_printed_alone_and_can_be_revoked(server, moorage):
    token = server.client(moorage("token", "create", "read-only").out.strip()).whoami()
    assert moorage("token", "revoke", token.id).status == 0
    assert [each.role for each in server.admin.tokens()] == ["admin"]


def test_exit_statuses(server, moorage, monkeypatch):
    assert moorage("node", "show", "nosuch").status == 1
    assert moorage("workload", "place", "w", "--memory", "512").status == 2
    monkeypatch.setenv("MOORAGE_TOKEN", "wrong")
    assert moorage("node", "list").status == 2
    monkeypatch.setenv("MOORAGE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0)
    result = moorage("node", "drained", "a")
    assert (result.status, "is the server running" in result.err) == (3, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("db: a.db\nlisten: nowhere", "line 2: listen: expected HOST:PORT"),
        ("stratgy: tight", "line 1: .*did you mean 'strategy'"),
        ("db: a.db\nheartbeat_interval: soon", "line 2: heartbeat_interval"),
        ("tls_cert: nosuch.pem", "line 1: tls_cert: there is no file"),
    ],
)
def test_bad_settings_name_their_line(moorage, file, settings, message):
    result = moorage("serve", "--settings", file("s.yaml", settings))
    assert result.status == 2
    assert re.search(rf"s\.yaml, {message}", result.err)


def test_a_live_fleet_moves_from_sqlite_to_postgres(serve, server, postgres, moorage, tmp_path):
    server.admin.put_node(Node("a", cpu=4, gpu=1, heartbeat=False))
    server.admin.place(Workload("w", cpu=1, gpu=0.5))
    backup, db = tmp_path / "fleet.backup", postgres.new_database()
    assert moorage("backup", backup, "--db", server.db).status == 0
    assert moorage("restore", backup, "--db", db, "--keep-numbers").status == 0
    moved = serve(db).admin
    for look in ("nodes", "placements", "tokens", "changes"):
        assert getattr(moved, look)() == getattr(server.admin, look)()
    refused = moorage("restore", backup, "--db", db)
    assert (refused.status, "in use" in refused.err, db.split(":")[2][:20] in refused.err) == (
        3,
        True,
        False,
    )
