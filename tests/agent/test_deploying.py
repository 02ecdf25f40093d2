"""Deployments from end to end: a file, a server, agents, real processes and a gateway."""

import json
import threading
from contextlib import contextmanager

import httpx
import pytest

from moorage import Denied, Deployment, Node, NotFound
from tests.agent.rig import WORKER, python
from tests.gateway.rig import Gateway
from tests.services import ADMIN, eventually, running


@pytest.fixture
def apply(rig, moorage, file):
    def run(*flags, replicas=1, ready="/health", **fields):
        workload = {
            "service": "chat",
            "port": "auto",
            "command": WORKER,
            "metadata": {"gateway/models": "m"},
        }
        own = {"name": "d", "replicas": replicas, "ready": ready, "workload": workload | fields}
        return moorage("apply", file("d.json", json.dumps({"deployments": [own]})), *flags)

    return run


@pytest.fixture
def chat(rig):
    server = {"MOORAGE_URL": rig.server.url, "MOORAGE_TOKEN": ADMIN}
    with (
        running(Gateway(rig.folder, ["--service", "chat"], **server)) as gateway,
        httpx.Client(base_url=gateway.ready().url, trust_env=False, timeout=30) as http,
    ):

        def ask(words=3, model="m"):
            return http.post("/v1/chat/completions", json={"model": model, "max_tokens": words})

        ask.http = http
        yield ask


@contextmanager
def streams(chat):
    """Yields the answers so far, as a set of the words that were streamed and of any failures."""
    seen, stop = set(), threading.Event()

    def stream():
        while not stop.is_set():
            answer = chat(10)
            is_whole = answer.text.endswith("[DONE]\n\n")
            seen.add(
                answer.text.split('"content": "')[1].split()[0]
                if is_whole
                else f"failed: {answer.text}"
            )

    threads = [threading.Thread(target=stream) for _ in range(4)]
    [thread.start() for thread in threads]
    try:
        yield seen
    finally:
        stop.set()
        [thread.join() for thread in threads]


def test_no_request_fails_through_an_update_a_bad_one_a_drain_and_a_stop(rig, apply, chat, moorage):
    rig.join("a"), rig.join("b")
    assert apply("--wait", env={"WORD": "one"}).out.endswith("d is ready: 1 of 1 ready\n")
    with streams(chat) as seen:
        eventually(lambda: seen)
        assert apply("--wait", env={"WORD": "two"}).status == 0
        bad = apply("--wait", command=python("raise SystemExit('no such model')"))
        assert (bad.status, bad.out.splitlines()[-1]) == (1, "  | no such model")
        assert "d-0 exited with 1; revision 2 goes on" in " ".join(
            moorage("deployment", "show", "d").out.split()
        )
        assert moorage("workload", "logs", "d-0", "--failed").out == "no such model\n"
        back = moorage("deployment", "rollback", "d", "--wait")
        assert (back.status, back.out.splitlines()[0]) == (0, "returning to revision 2")
        (serving,) = (
            r.placements[0] for r in rig.admin.deployment("d").replicas if r.state == "ready"
        )
        assert moorage("node", "drain", serving.node, "--wait", "--timeout", 30).status == 0
        assert apply(env={"WORD": "two"}).out == "nothing to change\n"
        assert moorage("workload", "logs", "d-0").out.startswith("listening on")
        rig.admin.stop(rig.admin.placements()[0].workload)
        rig.until("d", "ready")
    assert seen == {"one", "two"}
    moorage("deployment", "remove", "d")
    eventually(lambda: not rig.processes())
    events = moorage(
        "events", "--no-follow", "--name", "d", "--kind", "deployment"
    ).out.splitlines()
    assert [line.split()[5] for line in (events[0], events[-1])] == ["created:", "removed:"]


def test_at_zero_a_request_is_held_until_it_has_woken_a_replica(rig, apply, chat):
    rig.join()
    apply(replicas={"min": 0, "max": 2, "in_flight": 4, "quiet": 1})
    eventually(lambda: not rig.admin.placements())
    assert [model["id"] for model in chat.http.get("/v1/models").json()["data"]] == ["m"]
    assert (chat(model="other").status_code, chat.http.get("/-/readyz").status_code) == (503, 200)
    assert rig.admin.deployment("d").wanted == 0
    assert chat().text.endswith("[DONE]\n\n")


def test_a_killed_replica_is_replaced_and_all_survives_a_restart_of_the_server(rig, apply):
    rig.join()
    apply("--wait", replicas=2)
    rig.server.kill(), rig.server.launch(), rig.server.ready()
    (kept, _), (_, (killed,)) = sorted(rig.processes().items())
    killed.kill()
    eventually(
        lambda: (
            len(rig.admin.placements(ended=True, state="running")) == 2 and not killed.is_running()
        )
    )
    eventually(lambda: len(rig.processes()) == 2 and rig.admin.deployment("d").state == "ready")
    assert kept in rig.processes()


def test_a_tenant_applies_and_sees_only_its_own_deployments(serve):
    server = serve()
    acme, bolt = (server.client_of("tenant", tenant=name) for name in ("acme", "bolt"))
    assert acme.apply(deployments=[Deployment("d", workload={"cpu": 1})])[0].tenant == "acme"
    assert (bolt.apply(deployments=[], prune=True), bolt.deployments()) == ([], [])
    with pytest.raises(NotFound):
        bolt.scale("d", 0)
    for refused in (
        {"deployments": [Deployment("d", workload={}, tenant="acme")]},
        {"nodes": [Node("n")]},
    ):
        with pytest.raises(Denied):
            bolt.apply(**refused)
    assert [(own.tenant, own.state) for own in server.admin.deployments()] == [("acme", "waiting")]
