"""`moorage agent --run process`, with real processes."""

import json
import socket
import subprocess

import psutil
import pytest

from moorage import Denied, NotFound, Workload
from moorage.agent import launchers, supervisor
from tests.agent.rig import python
from tests.services import eventually

SLEEPS = python("import time; print('up'); time.sleep(600)")
SECRET = "s3cret-value"


def test_a_process_gets_its_own_variables_and_no_shell(rig, monkeypatch):
    monkeypatch.setenv("OF_THE_AGENT", "x")
    rig.join("a", "--gpu", 2)
    script = python("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    arguments = ["${MOORAGE_PORT}", "$(touch pwned); `id`", "${KEY}", "${UNKNOWN}"]
    env = {"KEY": "a b", "AT": "${MOORAGE_ADDRESS}", "CUDA_VISIBLE_DEVICES": "0,1"}
    ended = rig.run(Workload("w", command=script + arguments, env=env, port="auto", gpu=1))
    assert (ended.cause, ended.exit.status) == ("completed", 0)
    given, own = json.loads(rig.log("w"))
    assert given == [str(ended.port), "$(touch pwned); `id`", "a b", "${UNKNOWN}"]
    assert (own["AT"], own["CUDA_VISIBLE_DEVICES"]) == ("127.0.0.1", "0")
    others = {name for name in own if not name.startswith(("MOORAGE_", "CUDA_", "LC_"))}
    assert others - set(launchers.INHERITED) == {"KEY", "AT"}
    assert "MOORAGE_TOKEN" not in own


def test_what_goes_wrong_is_shown_with_its_cause(rig, moorage):
    rig.join()
    failed = rig.run(
        Workload(
            "fails", command=python("print('\\x1b]0;title\\x07out of memory'); raise SystemExit(3)")
        )
    )
    assert (failed.cause, failed.exit.status) == ("failed", 3)
    for command in ("show", "logs"):
        shown = moorage("workload", command, "fails").out
        assert ("\\x1b]0;title\\x07out of memory" in shown, "\x1b" in shown) == (True, False)
    assert "no program 'no-such'" in rig.run(Workload("missing", command="no-such")).fault
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        held = rig.run(Workload("held", command=SLEEPS, port=port))
    assert held.fault == f"start failed: something else holds the port {port}"
    slow = rig.run(Workload("slow", command=SLEEPS, port="auto", ready={"path": "/", "within": 2}))
    assert slow.fault == f"was not ready within 2s: does not listen on port {slow.port}"


def test_one_that_ignores_sigterm_is_killed_after_its_grace_with_all_that_it_started(rig):
    rig.join()
    script = (
        "import os, signal, time; signal.signal(15, lambda *_: print('no'))\n"
        "os.fork() or os.setsid(); print('up'); time.sleep(600)"
    )
    rig.run(Workload("w", command=python(script), grace=1), "running")
    eventually(lambda: rig.log("w").count("up") == 2)
    rig.admin.stop("w")
    ended = rig.admin.wait("w", until="ended", timeout=20)
    assert (ended.exit.status, ended.exit.last_lines[-1], rig.processes()) == (-9, "no", {})


def test_a_process_is_paused_and_resumed(rig, moorage):
    rig.join()
    rig.run(Workload("w", command=SLEEPS), "running")
    ((process,),) = rig.processes().values()
    for verb, status in (("pause", psutil.STATUS_STOPPED), ("resume", psutil.STATUS_SLEEPING)):
        assert moorage("workload", verb, "w", "--wait", "--timeout", 20).status == 0
        eventually(lambda status=status: process.status() == status)


def test_a_log_is_bounded_and_can_be_followed_to_its_end(rig, moorage):
    rig.join()
    rig.run(Workload("loud", command=python("for n in range(30_000): print(n, 'é' * 500)")))
    kept = sum(path.stat().st_size for path in rig.folder.glob("state/*/moorage-*/log.*"))
    assert supervisor.LOG_BYTES < kept < 2.1 * supervisor.LOG_BYTES
    lines = moorage("workload", "logs", "loud", "--all").out.splitlines()[1:]
    assert lines == [f"{n} {'é' * 500}" for n in range(30_000 - len(lines), 30_000)]
    rig.admin.place(
        Workload("slow", command=python("import time\nfor n in 'abc': print(n); time.sleep(0.3)"))
    )
    assert moorage("workload", "logs", "slow", "-f") == (0, "a\nb\nc\n", "")


def test_values_of_env_and_logs_reach_only_their_tenant_and_administrators(rig):
    rig.join("a", "--allow-tenant", "acme")
    owner, other, reader = (
        rig.server.client_of(role, tenant=tenant)
        for role, tenant in (("tenant", "acme"), ("tenant", "bolt"), ("read-only", None))
    )
    rig.run(Workload("w", tenant="acme", env={"KEY": SECRET}, command=["printenv", "KEY"]))
    assert (owner.logs("w").text, owner.placement("w").exit.last_lines) == (
        f"{SECRET}\n",
        (SECRET,),
    )
    with pytest.raises(NotFound):
        other.logs("w")
    for client in (other, reader):
        with pytest.raises(Denied):
            client.logs("w", tenant="acme")
    token = {"authorization": f"Bearer {rig.admin.create_token('read-only').secret}"}
    answers = [
        rig.server.http.get(f"/v1/{path}", headers=token)
        for path in ("workloads?ended=true", "snapshot")
    ]
    answers += [
        rig.server.http.get(f"/v1/{path}") for path in ("events?after=0&follow=false", "history")
    ]
    assert ["KEY" in answer.text for answer in answers] == [True, False, True, True]
    assert not any(
        SECRET in text for text in (*(a.text for a in answers), rig.agents[0].log.read_text())
    )


def test_the_agent_checks_the_tenant_itself(rig):
    rig.join()
    rig.admin.update_node("a", allow_tenants=["acme"])
    assert (
        "runs no processes for its tenant"
        in rig.run(Workload("w", tenant="acme", command="id")).fault
    )


def test_a_process_whose_supervisor_was_killed_is_not_left_behind(rig):
    rig.join()
    rig.run(Workload("w", command=SLEEPS), "running")
    ((process,),) = rig.processes().values()
    process.parent().kill()
    ended = rig.admin.wait("w", until="ended", timeout=20)
    assert (ended.cause, str(ended.exit), rig.processes()) == (
        "failed",
        "ended with no known status",
        {},
    )


# Kills the agent just before its Nth step that touches a workload's folder or starts a process.
DIES = """
import os, sys, threading
left = [int(os.environ["DIES_AT"])]
def hook(event, arguments):
    is_step = event in ("open", "os.mkdir", "shutil.rmtree", "subprocess.Popen") and (
        "moorage-" in str(arguments[0]) or "supervisor" in str(arguments[1:2]))
    is_acting = "(_run)" in threading.current_thread().name
    if is_step and (is_acting or str(arguments[0]).endswith("over")):
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


@pytest.mark.slow
def test_the_agent_can_be_killed_at_each_step_of_starting_and_stopping(rig, file):
    """Each process notes its start and its signal. A bystander has a workload's variables, but no token."""
    agent, notes = rig.join(), rig.folder / "notes"
    script = (
        "import os, signal, sys, time\n"
        "def note(what): open(sys.argv[1], 'a').write(f\"{os.environ['MOORAGE_WORKLOAD']} {what}\\n\")\n"
        "signal.signal(15, lambda *_: sys.exit(note('stopped'))); note('started'); time.sleep(600)"
    )
    hooks, plain, deaths = str(file("sitecustomize.py", DIES).parent), agent.variables, 0

    def relaunch(**variables):
        agent.kill()
        agent.variables = plain | variables
        agent.launch()

    def reach(condition):
        nonlocal deaths
        while not condition():
            if eventually(lambda: condition() or agent.process.poll()) == -9:
                deaths += 1
                relaunch()

    with subprocess.Popen(
        ["sleep", "600"], env={"MOORAGE_HANDLE": "moorage-2", "MOORAGE_RUN": "0"}
    ) as bystander:
        try:
            for step in range(100):
                relaunch(DIES_AT=str(step), PYTHONPATH=f"{hooks}:{plain.get('PYTHONPATH', '')}")
                name = rig.admin.place(
                    Workload(f"w{step}", command=[*python(script), str(notes)])
                ).workload
                reach(lambda name=name: rig.admin.placement(name).state != "reserved")
                eventually(
                    lambda name=name: notes.exists() and f"{name} started" in notes.read_text()
                )
                rig.admin.stop(name)
                reach(lambda name=name: rig.admin.placement(name).state == "ended")
                assert (rig.admin.placement(name).exit.status, rig.processes()) == (0, {})
                if deaths <= step:
                    break
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert 8 <= deaths == step
    assert notes.read_text().split("\n")[:-1] == [
        f"w{n} {what}" for n in range(step + 1) for what in ("started", "stopped")
    ]


def test_one_that_exits_while_the_agent_is_away_keeps_its_status_and_is_not_started_again(rig):
    agent, script = rig.join(), "import time; print('once'); time.sleep(1); raise SystemExit(7)"
    rig.admin.place(Workload("w", command=python(script), port="auto", ready="/"))
    eventually(rig.processes)
    agent.kill()
    eventually(lambda: not rig.processes())
    agent.launch()
    ended = rig.admin.wait("w", until="ended", timeout=20)
    assert (ended.exit.status, ended.exit.last_lines) == (7, ("once",))
