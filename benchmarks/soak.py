"""A server, agents and gateways under load, of which some are killed again and again.

    python benchmarks/soak.py [--minutes 20]

One server, one agent and one gateway are never killed: their memory and descriptors must stay flat.
The server's turn comes in the last quarter.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from statistics import median

import proxying
import psutil
import uvloop
from harness import TOKEN, drive

from moorage import Node, Unplaceable, Workload
from moorage.client import AsyncClient, Client


class Program:
    def __init__(self, stack, folder, *arguments, **variables):
        self.command = [sys.executable, "-m", "moorage", *map(str, arguments)]
        own = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_STATE_HOME"), folder)
        self.variables, self.samples = os.environ | own | variables, []
        self.log = Path(folder, f"{id(self)}.log")
        self.start()
        stack.callback(self.kill)

    def start(self):
        with self.log.open("a") as log:
            self.process = psutil.Popen(self.command, env=self.variables, stderr=log)

    def kill(self):
        assert self.process.poll() is None, f"{self.command} has exited"
        self.process.kill()
        self.process.wait()


async def churn(client, counts, name):
    """Nothing repeats, so whatever is kept for each name, label or tenant shows as growth."""
    for number in count():
        own = {"labels": {"run": f"{name}{number}"}, "tenant": f"t{number}", "node": "bulk"}
        await client.place(Workload(name, cpu=1, ttl=60, **own))
        await client.release(name, tenant=own["tenant"])
        counts["placements"] += 1
        await asyncio.sleep(0.02)


def history():
    """Enough calls to fill what a server keeps, up to its bounds: events, answers and ended workloads."""
    for number in range(60_000):
        workload = {"ttl": 60, "labels": {"run": number}, "node": "bulk"}
        yield 201, "PUT", f"/v1/workloads/e{number}?tenant=e{number}", workload, f"put{number}"
        if (old := number - 500) >= 0:
            yield 200, "DELETE", f"/v1/workloads/e{old}?tenant=e{old}", None, f"delete{old}"


async def run_on_agents(client, counts):
    for number in count():
        with suppress(Unplaceable):
            await client.place(Workload(f"job{number}", cpu=1, time_limit=3, selector="arch"))
            counts["processes"] += 1
        await asyncio.sleep(2)


async def call(port, counts):
    for seed in count():
        try:
            await proxying.drive(port, proxying.chats(4, 4_000, stream=seed % 2 == 0, seed=seed), 2)
            counts[port] += 4
        except (OSError, RuntimeError):
            counts[f"failed at {port}"] += 1
        await asyncio.sleep(0.1)


async def soak(url, seconds, steady, victims, gateways):
    counts, started = Counter(), time.monotonic()
    async with AsyncClient(url, TOKEN, retry_for=60) as client, asyncio.TaskGroup() as group:
        loads = [*(churn(client, counts, name) for name in "abcd"), run_on_agents(client, counts)]
        tasks = [group.create_task(each) for each in loads + [call(p, counts) for p in gateways]]
        while (elapsed := time.monotonic() - started) < seconds:
            await asyncio.sleep(10)
            is_late = elapsed > 0.75 * seconds
            for name, each in steady.items():
                if not (is_late and name == "server"):
                    each.samples.append(
                        (each.process.memory_info().rss / 2**20, each.process.num_fds())
                    )
            victim = random.choice([*victims, *[steady["server"]] * is_late])
            victim.kill()
            victim.start()
            counts["kills"] += 1
        for task in tasks:
            task.cancel()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes
    port, worker, *gateways = proxying.free_ports(4)
    url = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start(*arguments, token=TOKEN):
            return Program(stack, folder, *arguments, MOORAGE_URL=url, MOORAGE_TOKEN=token)

        def agent(name):
            (there := Path(folder, f"{name}-runs")).mkdir()
            script = {
                "start": f'touch "{there}/$MOORAGE_HANDLE"',
                "stop": f'rm -f "{there}/$MOORAGE_HANDLE"',
            }
            flags = [
                part for verb, text in script.items() for part in (f"--{verb}", f"sh -c '{text}'")
            ]
            flags += ["--list", f"ls {there}", "--cpu", 2, "--state", f"{folder}/{name}"]
            return start("agent", "--name", name, *flags, token=admin.create_token("join").secret)

        server = start("serve", "--db", f"{folder}/fleet.db", "--listen", f"127.0.0.1:{port}")
        admin = stack.enter_context(Client(url, TOKEN, retry_for=60))
        stack.enter_context(proxying.workers([worker], 0.005))
        admin.put_node(Node("bulk", cpu=1_000, address="127.0.0.1", heartbeat=False))
        admin.adopt(Workload("worker", service="chat", port=worker), "bulk")
        uvloop.run(drive(port, history()))
        agents = [agent(name) for name in ("steady", "killed")]
        flags = "--service", "chat", "--policy", "prefix-aware"
        proxies = [start("gateway", "--listen", f"127.0.0.1:{each}", *flags) for each in gateways]
        time.sleep(10)
        steady = {"server": server, "agent": agents[0], "gateway": proxies[0]}
        counts = uvloop.run(soak(url, seconds, steady, [agents[1], proxies[1]], gateways))

        for name in ("steady", "killed"):
            command = [
                sys.executable,
                "-m",
                "moorage",
                "node",
                "drain",
                name,
                "--wait",
                "--timeout",
                "60",
            ]
            subprocess.run(command, env=server.variables, check=True, stdout=subprocess.DEVNULL)
            assert not list(Path(folder, f"{name}-runs").iterdir())
        for each in (server, *agents, *proxies):
            assert "Traceback" not in each.log.read_text()
    print({key: counts[key] for key in ("kills", "placements", "processes")})
    served, failed = counts[gateways[0]], counts[f"failed at {gateways[0]}"]
    print(f"the steady gateway served {served:,}, and failed {failed}")
    for name, each in steady.items():
        size = len(each.samples) // 5
        fifths = [list(zip(*each.samples[i * size :][:size], strict=True)) for i in range(5)]
        memory, descriptors = (
            ", ".join(f"{median(part[i]):.0f}" for part in fifths) for i in (0, 1)
        )
        print(f"| {name} | {memory} | {descriptors} |")


if __name__ == "__main__":
    main()
