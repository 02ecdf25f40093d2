"""Stores that releases have written open whole. Those files never change.

For a new format: python -m tests.released.test_released tests/released/format-N
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from moorage import Deployment, Exit, Gang, GpuUse, Node, Traffic, Workload
from moorage.model.access import new_secret
from moorage.store import backup, open_store
from moorage.store.base import FORMAT
from tests.services import ADMIN, Postgres, Server, running

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
LISTS = (
    "nodes",
    "workloads",
    "tenants",
    "tokens",
    "rollouts",
    "gateways",
    "services",
    "gangs",
    "deployments",
)
LONG = "3000d"


def fill(server):
    """Every kind of thing that is stored, with every field that it can have."""
    admin, room = server.admin, {"cpu": 64, "memory": "512Gi", "heartbeat": False}
    admin.put_tenant("acme", tenancy="either", locked=True, quota={"gpu": 4, "workloads": 9})
    admin.put_node(
        Node(
            "gpu-é", disk="1Ti", gpu=8, gpu_memory="80Gi", extended={"fpga": 2},
            labels={"zone": "a b"}, taints="spot=yes:PreferNoSchedule",
            reserved={"cpu": 1}, overcommit={"cpu": "3/2"},
            max_starting=20, max_workloads=99, address="10.0.0.5", metadata={"note": "x"},
            used={"memory": "3Gi"}, cached=["image"], **room,
        )
    )  # fmt: skip
    for name in ("held", "down", "fenced", "spare"):
        admin.put_node(Node(name, labels={"zone": name}, **room))
    admin.put_node(Node("shared", slurm="n1", kubernetes="k1", share={"cpu": 8}, **room))
    admin.put_node(Node("acme.own", tenant="acme", **room))
    server.client_of("join", ttl=LONG).join(Node("agent", cpu=4, agent="runs"), new_secret())
    stuck = f"moorage-{admin.place(Workload('stuck', cpu=1, node='agent')).id}"
    admin.confirm("stuck")
    admin.pause("stuck")
    admin.heartbeat("agent", workloads=["orphan", stuck], faults={stuck: "pause exited with 1"})
    rule = {"selector": "app=web", "topology": "zone"}
    admin.place(
        Workload(
            "web", cpu="500m", memory="1Gi", disk="1Gi", gpu=0.5, extended={"fpga": 1},
            labels={"app": "web"},
            selector="zone,!old", tolerations="spot", affinity=rule, anti_affinity="app=db",
            spread=rule | {"max_skew": 2, "strict": True}, prefer={"selector": "fast", "weight": 3},
            warm="image", ttl=LONG, time_limit=LONG, priority=5, service="chat", port=80,
            metadata={"k": "v"},
        )
    )  # fmt: skip
    admin.confirm("web")
    admin.place(Workload("share", gpu_memory="20Gi", tenant="acme", tenancy="shared"))
    admin.place(Workload("waiter", cpu=999, wait=True))
    for state, node in (("paused", "spare"), ("stopping", "spare"), ("running", "down")):
        admin.adopt(Workload(state, cpu=1, node=node), node, state=state)
    admin.adopt(Workload("mover", cpu=1, movable=True), "held")
    admin.gateway_heartbeat("g", "chat", traffic=[Traffic("web", "gpu-é", 1)], instance="abc")
    admin.drain("held", reason="new kernel", deadline=4e9)
    admin.roll(["held", "spare"], owner="roll", reason="upgrade")
    admin.report("down", status="down", missed_beats=13)
    admin.roll(["down", "spare"], owner="waiting")
    admin.undrain("down", owner="waiting")
    admin.roll(["down", "spare"], owner="waiting")
    admin.fence("fenced")
    admin.create_token("tenant", tenant="acme", name="for acme", ttl=LONG)
    fill_shared_cluster(admin)
    fill_deployments(admin)


def fill_deployments(admin):
    """One whose update is under way, and has failed once."""
    own = {
        "runner": "process",
        "allow_tenants": "acme",
        "ports": "9000-9009",
        "address": "10.0.0.9",
    }
    admin.put_node(Node("runner", cpu=8, gpu=1, agent="runs", heartbeat=False, **own))
    admin.heartbeat("runner", gpus=[GpuUse(0, 500, 10)])
    head = {
        "name": "head",
        "command": "serve",
        "port": "auto",
        "service": "llm",
        "env": {"KEY": "v"},
    }
    settings = {
        "replicas": {"min": 1, "max": 2, "in_flight": 4},
        "ready": {"path": "/", "within": LONG},
    }

    def apply(**more):
        admin.apply(deployments=[Deployment("llm", gang={"members": [head | more]}, **settings)])

    apply(), admin.confirm("llm-0-head"), apply(cpu=1)
    old, new = (f"moorage-{p.id}" for p in admin.placements(node="runner"))
    admin.heartbeat(
        "runner", workloads=[old], exits={new: Exit(1, ("why",))}, seen=admin.last_change()
    )


def fill_shared_cluster(admin):
    for index in range(4):
        links = {"gpu_groups": [[0, 1], [2, 3]], "heartbeat": False}
        admin.put_node(Node(f"r{index}", gpu=4, labels={"rack": index // 2}, **links))
    admin.put_tenant(
        "nlp", guarantee={"gpu": 8}, weight=2, parent="lab", max_priority=3, min_run_time=LONG,
        node_quotas={"rack=0": {"gpu": 8}},
    )  # fmt: skip
    for name in ("runs", "waits"):
        fields = {"tenant": "nlp", "selector": "rack=0", "preemptible": True, "grace": "5m"}
        members = [Workload(f"{name}.{i}", gpu=4, time_limit=LONG, **fields) for i in range(2)]
        admin.place_gang(Gang(name, members, within="rack", near=["rack"], wait=True))
    admin.confirm("runs.0", tenant="nlp"), admin.confirm("runs.1", tenant="nlp")
    for name, priority in (("victim", 0), ("preemptor", 1)):
        fields = {"node": "r2", "preemptible": True, "wait": True}
        admin.place(Workload(name, gpu=4, priority=priority, **fields))
    admin.place(Workload("ended", gpu=1, node="r3", tenant="done", preemptible=True))
    admin.release("ended", tenant="done")
    admin.drain("r3", gpus=[3], reason="Xid 79")
    admin.drain("r3", at=4e9, reason="new kernel")


def shown(server):
    """Less what time alone changes: who is silent, and a node's credential, which lasts a week."""
    found = {name: server.http.get(f"/v1/{name}").json()["items"] for name in LISTS}
    found["tokens"] = [each for each in found["tokens"] if each["role"] != "node"]
    for each in (*found["nodes"], *found["gateways"], *found["services"][0]["workers"]):
        for key in ("credential", "silent", "traffic", "in_flight", "healthy", "gpu_use"):
            each.pop(key, None)
    for node in found["nodes"]:
        for link in node["links"]:
            del link["problem"]  # which changes when the server first polls
    for each in found["gangs"]:
        each.pop("expected_start", None)
    found["settings"] = server.http.get("/v1/settings").json()
    found["usage"] = [
        dict(row.hours) for row in server.admin.usage(since="2020-01-01", tenant="done").rows
    ]
    return found


def within(old, new):
    """`new`, without any field that a later release has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(value, new.get(key)) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


@pytest.mark.parametrize("folder", FORMATS, ids=lambda each: each.name)
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "backup"])
def test_a_released_store_opens_whole_and_carries_on(
    folder, kind, serve, request, tmp_path, moorage
):
    db = str(tmp_path / "copy.db")
    if kind == "postgres":
        db = request.getfixturevalue("postgres").new_database()
        with psycopg.connect(db) as connection:
            connection.execute((folder / "postgres.sql").read_text())
    elif kind == "sqlite":
        shutil.copy(folder / "sqlite.db", db)
    else:
        assert (
            moorage("restore", folder / "sqlite.backup", "--db", db, "--keep-numbers").status == 0
        )
    server = serve(db, keep_usage=LONG)
    expected = json.loads(
        (folder / f"{'postgres' if kind == 'postgres' else 'sqlite'}.json").read_text()
    )
    assert within(expected, shown(server)) == expected
    with closing(open_store(db)) as store:
        assert store.load().format == FORMAT
    changes = server.admin.changes(0)
    assert [each.number for each in changes] == list(range(1, len(changes) + 1))
    assert server.admin.place(Workload("new", cpu=1)).id > len(changes) > 20


def test_what_the_first_release_placed_counts_from_the_upgrade(
    serve, tmp_path, moorage, monkeypatch
):
    started = time.time()
    server = serve(str(shutil.copy(FORMATS[0] / "sqlite.db", tmp_path / "copy.db")))
    upgraded_at = server.admin.usage().upgraded_at
    server.kill()
    server.launch()
    ended = server.ready().admin.release("share", tenant="acme")
    report = server.admin.usage(tenant="acme")
    assert started < upgraded_at == report.upgraded_at
    hours = (ended.since - upgraded_at) / 3_600
    assert report.rows[0].hours["gpu"] == pytest.approx(hours / 4, abs=1e-7)
    assert [step.event for step in server.admin.history("share")] == ["released"]
    assert server.admin.usage(since="2200-01-01").upgraded_at is None
    monkeypatch.setenv("MOORAGE_URL", server.url)
    monkeypatch.setenv("MOORAGE_TOKEN", ADMIN)
    assert "counted from the upgrade" in moorage("usage").err


def write(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as data:
        postgres = Postgres(data)
        stores = {"sqlite": f"{home}/fleet.db", "postgres": postgres.new_database()}
        for kind, db in stores.items():
            with running(Server(Path(home), db, max_grace="20m")) as server:
                fill(server.ready())
                (folder / f"{kind}.json").write_text(
                    json.dumps(shown(server), ensure_ascii=False) + "\n"
                )
                server.process.terminate()
                server.process.wait()
        shutil.copy(stores["sqlite"], folder / "sqlite.db")
        with closing(open_store(stores["sqlite"])) as store:
            backup.back_up(store, folder / "sqlite.backup")
        dump = subprocess.check_output(
            ["pg_dump", "--inserts", "--no-owner", stores["postgres"]], text=True
        )
        lines = (line for line in dump.split("\n") if line and not line.startswith(("--", "\\")))
        (folder / "postgres.sql").write_text("\n".join(lines) + "\n")
        postgres.run("stop")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
