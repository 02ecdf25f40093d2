"""Deployments on a real server, with real agents, processes and gateways.

    python benchmarks/deployments.py churn       # updates, drains, scalings and restarts under 100 streams
    python benchmarks/deployments.py recovery    # after a replica is killed, and from zero
    python benchmarks/deployments.py idle        # the server's CPU with 10,000 replicas that need nothing

The worker is `examples/worker.py`.
"""

import argparse
import asyncio
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import aiohttp
import harness
import httpx
import proxying
import psutil

from moorage import Deployment, Node
from moorage.client import Client

WORKER = [sys.executable, "-S", str(Path(__file__).parents[1] / "examples" / "worker.py")]
STREAMS, ROUNDS, RESTARTS = 100, 20, 5
HEARTBEAT_SECONDS = 10


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not come true in time"
        time.sleep(0.01)
    return result


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = Path(folder), stack
        (self._port,) = proxying.free_ports(1)
        (self._folder / "settings.yaml").write_text("allowed_networks: [127.0.0.0/8]")
        url = f"http://127.0.0.1:{self._port}"
        self._env = os.environ | {
            "MOORAGE_URL": url,
            "MOORAGE_TOKEN": harness.TOKEN,
            "XDG_CONFIG_HOME": folder,
        }
        self.admin = stack.enter_context(Client(url, harness.TOKEN, retry_for=60))
        self.serve()

    def _start(self, *arguments, **variables):
        command = [sys.executable, "-m", "moorage", *map(str, arguments)]
        process = psutil.Popen(
            command, env=self._env | variables, cwd=self._folder, stderr=subprocess.DEVNULL
        )
        self._stack.callback(_kill, process)
        return process

    def serve(self):
        listen = f"127.0.0.1:{self._port}"
        self.server = self._start(
            "serve", "--db", "db", "--listen", listen, "--settings", "settings.yaml"
        )
        self.admin.whoami()

    def join(self, *names):
        for name in names:
            flags = (
                "--name",
                name,
                "--address",
                "127.0.0.1",
                "--cpu",
                8,
                "--run",
                "process",
                "--state",
                "state",
            )
            self._start("agent", *flags, MOORAGE_TOKEN=self.admin.create_token("join").secret)
        until(lambda: len(self.admin.nodes()) == len(names))

    def gateways(self, count):
        ports = proxying.free_ports(count)
        for port in ports:
            self._start(
                "gateway", "--service", "chat", "--listen", f"127.0.0.1:{port}", "--name", port
            )
        until(lambda: len(self.admin.gateways()) == count)
        return [f"http://127.0.0.1:{port}/v1/chat/completions" for port in ports]

    def deploy(self, name, replicas, load_seconds=0, word="hello"):
        command, metadata = [*WORKER, "${MOORAGE_PORT}", load_seconds], {"gateway/models": name}
        workload = {
            "command": command,
            "env": {"WORD": word},
            "service": "chat",
            "port": "auto",
            "metadata": metadata,
        }
        self.admin.apply(
            deployments=[Deployment(name, workload=workload, replicas=replicas, ready="/health")]
        )

    def settle(self):
        def is_settled():
            time.sleep(0.1)
            return all(
                d.state == "ready" and len(d.replicas) == d.wanted for d in self.admin.deployments()
            )

        until(is_settled)

    def workers(self):
        own = (
            p for p in psutil.process_iter(["environ", "cwd"]) if p.info["cwd"] == str(self._folder)
        )
        return {
            int(env["MOORAGE_HANDLE"][8:]): p
            for p in own
            if "MOORAGE_HANDLE" in (env := p.info["environ"] or {})
        }


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
        process.wait()


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        own = Cluster(folder, stack)
        try:
            yield own
        finally:
            stack.close()
            for process in own.workers().values():
                process.kill()
            time.sleep(0.5)  # for their supervisors to write that down


@contextmanager
def streaming(urls, models):
    """Each client opens its next stream of 2 s as soon as one ends. Yields how they have ended so far."""
    outcomes, stop = Counter(), Event()

    async def client(http, url, model):
        while not stop.is_set():
            try:
                async with http.post(url, json={"model": model, "max_tokens": 20}) as answer:
                    text = await answer.text()
                    is_whole = text.count("data: ") == 21
                    outcomes["whole" if is_whole else f"{answer.status} {text[-100:]}"] += 1
            except aiohttp.ClientError as error:
                outcomes[repr(error)] += 1

    async def load():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(
                *(client(http, urls[n % 2], models[n // 2 % 2]) for n in range(STREAMS))
            )

    thread = Thread(target=asyncio.run, args=[load()])
    thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        thread.join()


def churn():
    """The model `lone` has one replica, and `pair` two or three. Each restart interrupts an update."""
    with cluster() as own:
        own.join("a", "b", "c")
        urls, admin, began = own.gateways(2), own.admin, time.monotonic()
        own.deploy("lone", 1, 0.5), own.deploy("pair", 2, 0.5), own.settle()
        with streaming(urls, ["lone", "pair"]) as outcomes:
            for turn in range(ROUNDS):
                name, replicas = (("lone", 1), ("pair", 2))[turn % 2]
                own.deploy(name, replicas, 0.5, word=str(turn))
                if not turn % (ROUNDS // RESTARTS):
                    time.sleep(turn / 10)
                    _kill(own.server), own.serve()
                own.settle()
                node = admin.deployment(name).replicas[0].placements[0].node
                admin.drain(node), admin.scale("pair", 3)
                until(
                    lambda node=node: time.sleep(0.1) or admin.drain_status(node).state == "drained"
                )
                admin.undrain(node), own.settle()
                until(
                    lambda: (
                        time.sleep(0.1)
                        or all(worker.in_flight for worker in admin.service("chat").workers)
                    )
                )
                admin.scale("pair", 2), own.settle()
        print(
            f"{ROUNDS} updates, drains and scalings down, and {RESTARTS} kills of the server,",
            end=" ",
        )
        print(f"in {time.monotonic() - began:.0f} s under {STREAMS} streams: {dict(outcomes)}")


def _own_start():
    (port,), began = proxying.free_ports(1), time.monotonic()
    with (
        subprocess.Popen([*WORKER, str(port)], stdout=subprocess.DEVNULL) as process,
        socket.socket() as probe,
    ):
        while probe.connect_ex(("127.0.0.1", port)):
            time.sleep(0.002)
        process.kill()
        return time.monotonic() - began


def recovery():
    with cluster() as own, httpx.Client(trust_env=False, timeout=30) as http:
        own.join("a", "b")
        (url,), replaced, woken = own.gateways(1), [], []
        own.deploy("many", 10), own.settle()
        for process in own.workers().values():
            known, began = own.workers().keys(), time.monotonic()
            process.kill()
            until(lambda known=known: own.workers().keys() - known)
            replaced.append(time.monotonic() - began)
            own.settle()
        own.admin.remove_deployment("many")
        own.deploy("zero", {"min": 0, "max": 1, "in_flight": 8, "quiet": 1})
        for turn in range(10):
            until(lambda: time.sleep(0.1) or not own.admin.placements())
            time.sleep(turn / 5)  # at another moment between the gateway's reports each time
            began = time.monotonic()
            assert (
                http.post(url, json={"model": "zero", "max_tokens": 0}).text == "data: [DONE]\n\n"
            )
            woken.append(time.monotonic() - began)
    start = statistics.median(_own_start() for _ in range(10))
    rows = {
        f"from a kill to its replacement's process (heartbeats every {HEARTBEAT_SECONDS} s)": replaced,
        f"from zero to an answer, less the worker's own start of {start:.2f} s": [
            s - start for s in woken
        ],
    }
    for title, seconds in rows.items():
        print(f"{title}: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")


def idle():
    """Nodes have no agents, so that the cost of their heartbeats is left out."""

    def percent_of_a_core(server):
        time.sleep(5)
        before = harness.cpu_seconds(server)
        time.sleep(30)
        return (harness.cpu_seconds(server) - before) / 30 * 100

    with cluster() as own:
        own.admin.apply(
            nodes=[
                Node(f"n{i}", cpu=64, address=f"10.0.{i // 250}.{i % 250}", heartbeat=False)
                for i in range(500)
            ]
        )
        empty, began = percent_of_a_core(own.server), time.monotonic()
        for first in range(0, 1_000, 100):
            workloads = {
                f"d{n}": {"cpu": 1, "service": f"s{n}", "port": "auto"}
                for n in range(first, first + 100)
            }
            own.admin.apply(
                deployments=[Deployment(n, workload=w, replicas=10) for n, w in workloads.items()]
            )
        applied = time.monotonic() - began
        confirms = [
            (200, "POST", f"/v1/workloads/{p.workload}/confirm") for p in own.admin.placements()
        ]
        asyncio.run(harness.drive(own._port, confirms))
        assert Counter(d.ready for d in own.admin.deployments()) == {10: 1_000}
        print(
            f"applied in {applied:.1f} s; idle: {percent_of_a_core(own.server):.2f}% of a core,",
            end=" ",
        )
        print(f"and {empty:.2f}% with no deployments")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (churn, recovery, idle)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=cases)
    cases[parser.parse_args().what]()
