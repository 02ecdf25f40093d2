"""`moorage workload` and `moorage tenant`, against a server."""

import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage import Node, Workload
from tests.services import eventually


@pytest.fixture
def server(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("MOORAGE_URL", server.url)
    return server


@pytest.fixture
def run(server, moorage):
    return lambda command: moorage(*shlex.split(command))


def words(result):
    return " ".join(result.out.split())


def test_a_workload_that_can_never_start_is_queued_with_a_warning(server, run, file):
    server.admin.put_node(Node("a", gpu=8, labels={"zone": "x"}, heartbeat=False))
    server.admin.put_tenant("rl", quota={"gpu": 4})
    server.admin.place(Workload("busy", gpu=6))
    for command, warning in {
        "large --gpu 9 --queue": "large cannot start until the nodes change: no eligible node has 9",
        "far --selector zone=y --queue --json": "far cannot start until the nodes change: needs zone",
        "rl/over --gpu 5 --wait --timeout 1ms": "rl/over cannot start until the quota is raised",
    }.items():
        assert run(f"workload place {command}").err.startswith(f"warning: {warning}")
    assert run("workload place later --gpu 8 --queue").err == ""
    many = file("w.yaml", "workloads: [{name: m, gpu: 16, wait: true, count: 3}]")
    (line,) = run(f"workload place --file {many}").err.splitlines()
    assert "and 2 like it cannot start" in line
    assert len(server.admin.placements(state="queued")) == 7
    assert "even on an empty fleet" in words(run("workload queue --tenant rl"))


def test_every_command_takes_the_name_that_a_listing_prints(server, run):
    server.admin.put_node(Node("a", heartbeat=False))
    server.admin.place(Workload("tl"))
    for tenant in ("rl", "org/team"):
        assert run(f"workload place {tenant}/tl --ttl 1h").status == 0
        assert f"{tenant}/tl" in run("workload list").out.split()
        for verb in ("show", "confirm", "renew", "pause", "resume", "stop", "release"):
            answer = json.loads(run(f"workload {verb} {tenant}/tl --json").out)
            assert (answer["tenant"], answer["workload"]) == (tenant, "tl")
    mismatch = run("workload release rl/tl --tenant other")
    assert (mismatch.status, "--tenant: differs" in mismatch.err) == (2, True)
    assert [run(f"workload release {name}").status for name in ("/tl", "tl/")] == [2, 2]
    assert [p.tenant for p in server.admin.placements()] == [None]


def test_show_has_every_field_of_the_request(server, run):
    request = Workload(
        ">w", cpu=2, gpu_memory="8Gi", extended={"hugepages-2Mi": "1Gi"}, labels={"app": "chat"},
        tenancy="shared", node="n7", selector="zone=x", tolerations="spot", affinity="app=db",
        anti_affinity="app=batch", spread="rack", prefer="tier=fast", warm="llama", ttl=90,
        time_limit="36h", wait=True, priority=-3, movable=True, service="chat", port=8000,
        metadata={"note": "[red]Zürich", "image": "vllm"}, soft_affinity="app=cache",
        soft_anti_affinity={"selector": "app=noisy", "weight": 7}, soft_spread="shard",
    )  # fmt: skip
    server.admin.place(request)
    shown = words(run("workload show >w"))
    for part in (
        *("workload >w", "2 cpu", "8Gi gpu_memory", "1Gi hugepages-2Mi", "labels app=chat"),
        *("tenancy shared", "pinned to n7", "selector zone=x", "tolerations spot", "app=db"),
        *("app=batch", "rack", "tier=fast", "warm llama", "ttl 90s", "time limit 36h", "wait true"),
        *("priority -3", "movable true", "service chat", "port 8000"),
        *("note=[red]Zürich", "image=vllm", "app=cache", "app=noisy", "shard"),
    ):
        assert part in shown


def test_ended_workloads_are_listed_on_request_oldest_first(server, run):
    admin = server.admin
    admin.put_node(Node("a", heartbeat=False))
    for name, tenant in (("x", "rl"), ("y", None), ("z", "rl"), ("alive", "rl")):
        admin.place(Workload(name, tenant=tenant))
    for name, tenant in (("z", "rl"), ("x", "rl"), ("y", None)):
        admin.release(name, tenant=tenant)
    assert [p.workload for p in admin.placements()] == ["alive"]
    assert [p.workload for p in admin.placements(state="ended")] == ["x", "y", "z"]
    tenant = server.client(admin.create_token("tenant", tenant="rl").secret)
    assert [p.workload for p in tenant.placements(state="ended")] == ["x", "z"]
    first = server.http.get("/v1/workloads?state=ended&limit=2").json()
    rest = server.http.get(f"/v1/workloads?state=ended&after={first['next']}").json()
    assert [item["workload"] for item in rest["items"]] == ["z"]
    assert "rl/x ended (released)" in words(run("workload list --state ended"))


def test_tenant_set_changes_only_what_is_named(server, run):
    server.admin.put_node(Node("a", extended={"hugepages-2Mi": "4Gi"}, heartbeat=False))
    quota = "--quota gpu=0 --quota memory=100G --quota hugepages-2Mi=1Gi"
    assert run(f"tenant set rl --tenancy dedicated --locked {quota}").err == ""
    changed = run("tenant set rl --quota fgpa=2")
    assert words(changed).endswith(
        "dedicated, locked 0 gpu, 100G memory, 1Gi hugepages-2Mi, 2 fgpa"
    )
    assert changed.err == "warning: no node has fgpa, so its quota limits nothing yet\n"
    lifted = run("tenant set rl --unlocked --quota fgpa=")
    assert words(lifted).endswith("dedicated 0 gpu, 100G memory, 1Gi hugepages-2Mi")


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_variable_counts_as_not_set(blank, server, run, monkeypatch):
    monkeypatch.delenv("MOORAGE_TOKEN", raising=False)
    unset = run("token list --json")
    monkeypatch.setenv("MOORAGE_TOKEN", blank)
    monkeypatch.setenv("MOORAGE_CA", blank)
    assert (run("token list --json"), unset.status) == (unset, 0)


@pytest.fixture
def beat(server):
    """The heartbeat of an agent that runs the workload `w`. Each keyword gives its news of it."""
    admin = server.admin
    admin.put_node(Node("a", agent="runs"))
    admin.heartbeat("a", workloads=[])
    handle = f"moorage-{admin.place(Workload('w')).id}"

    def send(*, paused=False, fault=None, gone=False):
        admin.heartbeat(
            "a",
            workloads=[] if gone else [handle],
            paused=[handle] if paused else [],
            faults={handle: fault} if fault else {},
            seen=admin.last_change(),
        )

    send()
    return send


def test_pause_and_resume_say_no_more_than_the_agent_has(server, run, beat):
    def outcome(command):
        result = run(f"workload {command}")
        return result.status, words(result)

    def wait_for(verb, cause, **news):
        def answer():
            eventually(lambda: server.admin.placement("w").cause == cause)
            beat(**news)

        with ThreadPoolExecutor() as agent:
            agent.submit(answer)
            return outcome(f"{verb} w --wait --timeout 30s")

    assert wait_for("pause", "asked", paused=True) == (0, "w is paused")
    failure = "resume exited with 1"
    failed = wait_for("resume", "resuming", paused=True, fault=failure)
    assert failed == (1, f"w is asked to resume, but {failure}")
    assert f"asked to resume, but {failure}" in outcome("list")[1]
    assert server.admin.pause("w").fault is None  # that was the resume's
    assert wait_for("pause", "asked", paused=True) == (0, "w is paused")
    assert wait_for("resume", "resuming") == (0, "w is running")
    assert outcome("pause w") == (0, "w is asked to pause")
    assert outcome("pause w --wait --timeout 1ms") == (1, "w is asked to pause")
    assert wait_for("resume", "resuming", gone=True) == (1, "w is ended (failed)")


def test_a_resume_elsewhere_is_done_when_it_runs_there(server, run):
    admin = server.admin
    admin.put_node(Node("old", heartbeat=False))
    admin.adopt(Workload("w"), "old", state="paused")
    admin.put_node(Node("new", agent="runs"))
    admin.heartbeat("new", workloads=[])
    admin.report("old", status="unresponsive")

    def start():
        eventually(lambda: admin.placement("w").state == "reserved")
        handle = f"moorage-{admin.placement('w').id}"
        admin.heartbeat("new", workloads=[handle], seen=admin.last_change())

    with ThreadPoolExecutor() as agent:
        agent.submit(start)
        result = run("workload resume w --elsewhere --wait --timeout 30s")
    assert (result.status, words(result)) == (0, "w is running")


def test_an_ended_workload_shows_why_it_was_stopped(server, run, beat):
    server.admin.drain("a", deadline=time.time() - 1)
    eventually(lambda: server.admin.placement("w").state == "stopping")
    beat(gone=True)
    assert "state ended (expired; stopped: deadline)" in words(run("workload show w"))
