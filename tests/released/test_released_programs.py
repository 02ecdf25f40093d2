"""The first release's own client, agent and gateway, against today's server."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from moorage import Node, Workload
from tests.services import ADMIN, Process, eventually, missing, running

RELEASE = "069fa4c"

CLIENT = """
import moorage
from moorage import Node, Unplaceable, Workload
from moorage.client import Client

assert not hasattr(moorage, "Gang"), "this must be the release's code"
with Client() as client:
    client.put_node(Node("n", cpu=4, gpu=1, heartbeat=False))
    client.put_tenant("acme", quota={"cpu": 3})
    placed = client.place(Workload("w", cpu=2, gpu=0.5, tenant="acme", ttl="10m"))
    assert client.confirm("w", tenant="acme", id=placed.id).state == "running"
    try:
        client.place(Workload("more", cpu=2, tenant="acme"))
    except Unplaceable as refusal:
        assert refusal.code == "quota_exceeded"
    else:
        raise AssertionError
    assert client.drain("n").state == "draining"
    client.release("w", tenant="acme")
    assert client.drain_status("n").state == "drained"
    assert [each.cause for each in client.changes(0)][-2:] == ["held", "released"]
    assert (client.summary().nodes["ready"], len(client.nodes()), client.placements()) == (1, 1, [])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The variables with which Python runs the release's code, which is taken from git."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASE, "src"], capture_output=True)
    if archive.returncode:
        missing(f"this clone lacks the commit {RELEASE}; git fetch --unshallow")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def test_its_client(serve, release):
    variables = release | {"MOORAGE_URL": serve().url, "MOORAGE_TOKEN": ADMIN}
    subprocess.run([sys.executable, "-c", CLIENT], env=variables, check=True)


def test_its_agent_joins_reports_and_confirms_a_drain(serve, release, tmp_path):
    server = serve(heartbeat_interval="0.2s")
    listed = tmp_path / "listed"
    listed.write_text("")
    variables = {
        "MOORAGE_URL": server.url,
        "MOORAGE_TOKEN": server.admin.create_token("join").secret,
    }
    arguments = "agent", "--name", "old", "--state", tmp_path / "state", "--list", f"cat {listed}"
    with ExitStack() as stack:
        stack.enter_context(running(Process(tmp_path, arguments, **release, **variables)))
        eventually(lambda: server.admin.nodes(), 30)
        listed.write_text("stray\n")
        eventually(lambda: server.admin.node("old").orphans == ("stray",))
        assert server.admin.drain("old").state == "draining"
        listed.write_text("")
        eventually(lambda: server.admin.drain_status("old").state == "drained", 30)


def test_its_gateway_follows_a_service_and_lets_a_drain_end(serve, release, gateway, workers):
    server, (worker,) = serve(), workers(1)
    server.admin.put_node(Node("a", address="127.0.0.1", heartbeat=False))
    server.admin.adopt(Workload("w", service="chat", port=worker.port), "a")
    old = gateway([], "--service", "chat", MOORAGE_URL=server.url, MOORAGE_TOKEN=ADMIN, **release)
    assert old.http.get("/").headers["x-moorage-worker"] == "w"
    assert "sources" not in old.http.get("/-/workers").text, "this must be the release's code"
    server.admin.drain("a")
    server.admin.release("w")
    eventually(lambda: server.admin.drain_status("a").state == "drained")
    assert old.http.get("/").status_code == 503
