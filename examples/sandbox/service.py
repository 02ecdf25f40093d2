"""A small sandbox service: a server, two agents, and real processes that pause and resume.

    python examples/sandbox/service.py

It runs on loopback, in a temporary folder, and cleans up after itself.
"""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import runtime

from moorage import Unplaceable, Workload
from moorage.client import Client

SETTINGS = "{profile: sandbox, reserved: {cpu: 0, memory: 0}, heartbeat_interval: 2}"


class Sandboxes:
    """All that the service needs of Moorage. The agents start and stop the processes."""

    def __init__(self, client):
        self.client = client

    def create(self, name):
        # If this service dies, the lease ends and the sandbox is stopped. `renew` keeps it.
        self.client.place(Workload(name, cpu=1, memory="1Gi", ttl="10m"))
        return self._until(name, "running")

    def pause(self, name):
        self.client.pause(name)
        wait_for(lambda: self.client.placement(name).cause is None)  # `asked`, until it is done

    def resume(self, name):
        self.client.resume(name)

    def destroy(self, name):
        self.client.release(name)
        self._until(name, "ended")

    def _until(self, name, state):
        wait_for(lambda: self.client.placement(name).state == state)
        return self.client.placement(name)


def wait_for(condition):
    end = time.monotonic() + 30
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError
        time.sleep(0.05)


def tour(sandboxes, admin, folder):
    placed = {name: sandboxes.create(name) for name in ("ant", "bee", "cat", "dog")}
    for name, placement in placed.items():
        print(f"{name} runs on {placement.node}")
    try:
        sandboxes.create("elk")
    except Unplaceable as refusal:
        print(f"refused: {refusal}")

    count = folder / placed["ant"].node / f"moorage-{placed['ant'].id}.count"

    def is_counting():
        before = count.stat().st_size
        time.sleep(0.5)
        return count.stat().st_size > before

    wait_for(count.exists)
    sandboxes.pause("ant")
    wait_for(lambda: not is_counting())
    free = admin.node(placed["ant"].node).free["memory"]
    print(f"ant is paused: it has stopped counting, and its node has {free >> 20}Mi free")
    sandboxes.resume("ant")
    wait_for(is_counting)
    print("ant is resumed, and counts again")

    for name in placed:
        sandboxes.destroy(name)
    print(f"all released; {len(processes(folder))} processes are left")


def processes(folder):
    found = (runtime.find(path.parent, path.stem) for path in folder.glob("*/*.pid"))
    return [process for process in found if process is not None]


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(lambda: [process.kill() for process in processes(folder)])
        with socket.create_server(("127.0.0.1", 0)) as spare:
            address = f"127.0.0.1:{spare.getsockname()[1]}"

        def moorage(token, *arguments):
            variables = {
                "MOORAGE_URL": f"http://{address}",
                "MOORAGE_TOKEN": token,
                "XDG_CONFIG_HOME": str(folder),
            }
            command = [sys.executable, "-m", "moorage", *arguments]
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | variables, cwd=folder)
            )
            stack.callback(process.terminate)

        secret = secrets.token_hex(16)
        (folder / "settings.yaml").write_text(SETTINGS)
        moorage(
            secret,
            "serve",
            "--db",
            "sandbox.db",
            "--listen",
            address,
            "--settings",
            "settings.yaml",
        )
        admin = stack.enter_context(Client(f"http://{address}", secret))

        join = admin.create_token("join").secret
        for name in ("left", "right"):
            (folder / name).mkdir()
            commands = [
                f"--{verb}={shlex.join([sys.executable, runtime.__file__, str(folder / name), verb])}"
                for verb in ("start", "stop", "pause", "resume", "list")
            ]
            share = "--cpu=2", "--memory=2Gi", "--disk=100Gi"
            moorage(join, "agent", f"--name={name}", f"--state={name}", *share, *commands)
            wait_for(lambda name=name: name in [node.name for node in admin.nodes()])

        tenant = admin.create_token("tenant", tenant="playground").secret
        tour(Sandboxes(stack.enter_context(Client(f"http://{address}", tenant))), admin, folder)


if __name__ == "__main__":
    main()
