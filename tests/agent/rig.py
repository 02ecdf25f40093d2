"""A server with agents that really run things, for the tests and the benchmarks."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from moorage import NotFound
from tests.services import eventually, free_ports

WORKER = [
    sys.executable,
    "-S",
    str(Path(__file__).parents[2] / "examples" / "worker.py"),
    "${MOORAGE_PORT}",
]


def python(script):
    return [sys.executable, "-S", "-u", "-c", script]


def processes_under(folder):
    """By handle, those that the agents with their state in this folder have started."""
    tokens = {path.read_text().split(" ")[0] for path in folder.glob("**/moorage-*/identity")}
    found = {}
    for process in psutil.process_iter(["environ"]):
        if (own := process.info["environ"] or {}).get("MOORAGE_RUN") in tokens:
            found.setdefault(own["MOORAGE_HANDLE"], []).append(process)
    return found


def kill_all_under(folder):
    for processes in processes_under(folder).values():
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


class Rig:
    def __init__(self, server, start_agent, folder):
        self.server, self.admin, self._start_agent, self.folder = (
            server,
            server.admin,
            start_agent,
            folder,
        )
        self.first_port, self.agents = free_ports(40), []

    def join(self, name="a", *flags, runner="process"):
        token, ports = (
            self.admin.create_token("join").secret,
            f"{self.first_port}-{self.first_port + 39}",
        )
        own = (
            "--name",
            name,
            "--address",
            "127.0.0.1",
            "--ports",
            ports,
            "--cpu",
            8,
            "--run",
            runner,
        )
        self.agents.append(self._start_agent(self.server, token, *own, *flags))
        eventually(lambda: name in [node.name for node in self.admin.nodes()])
        return self.agents[-1]

    def run(self, workload, until="ended"):
        self.admin.place(workload)
        return self.admin.wait(workload.name, tenant=workload.tenant, until=until, timeout=30)

    def log(self, name):
        with suppress(NotFound):
            return self.admin.logs(name).text
        return ""

    def processes(self):
        return processes_under(self.folder)

    def until(self, name, state):
        return eventually(
            lambda: (found := self.admin.deployment(name)).state == state and found, 40
        )


@pytest.fixture
def rig(serve, agent, tmp_path, monkeypatch):
    rig = Rig(
        serve(heartbeat_interval=2, down_after=60, allowed_networks=["127.0.0.0/8"]),
        agent,
        tmp_path,
    )
    monkeypatch.setenv("MOORAGE_URL", rig.server.url)
    yield rig
    for own in rig.agents:
        own.kill()
    kill_all_under(tmp_path)
