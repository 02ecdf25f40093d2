"""The gateway beside Dynamo's `kv` router, on Dynamo's own simulated workers and Mooncake's trace.

    python -m venv dynamo && dynamo/bin/pip install --only-binary :all: ai-dynamo==1.6.0
    unshare -n python benchmarks/dynamo.py TRACE --python dynamo/bin/python --model SmolLM2-135M-Instruct

Those workers speak Dynamo's protocol, so for the gateway each gets a frontend of its own, as an engine
has its HTTP server. Dynamo's router is inside its frontend. So the frontend is also run with no
router, and the difference is what its routing costs.
"""

import argparse
import asyncio
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import engine_rig
import proxying
from engine_rig import http, started, wait_for

from moorage.formats.requests_file import read_requests
from moorage.replay import routing

MODEL = routing.Model(workers=4)
REQUESTS, SPEED = 3_000, 12


class Cluster(ExitStack):
    def __init__(self, given):
        super().__init__()
        self._given, self.folder = given, Path(self.enter_context(tempfile.TemporaryDirectory()))

    def _start(self, group, module, *flags):
        variables = {"HF_HUB_OFFLINE": "1", "DYN_FILE_KV": str(self.folder / group)}
        variables |= dict.fromkeys(
            ["DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST"], "127.0.0.1"
        )
        command = [self._given.python, "-m", module, "--discovery-backend", "file", *flags]
        return self.enter_context(
            started(command, self.folder / "log", DYN_LOG="warn", **variables)
        )

    def worker(self, group, *flags):
        model = ["--model-path", self._given.model, "--model-name", "m", "--block-size", 16]
        size = ["--num-gpu-blocks-override", MODEL.cache_blocks]
        self._start(group, "dynamo.mocker", *model, *size, *flags)

    def frontend(self, group, mode):
        (port,) = proxying.free_ports(1)
        where = ["--http-host", "127.0.0.1", "--http-port", port]
        return self._start(group, "dynamo.frontend", "--router-mode", mode, *where), port


def wait_for_workers(url, count):
    def are_there():
        instances = http.get(f"{url}/health").json().get("instances", [])
        found = sum(each["endpoint"] == "generate" for each in instances)
        return found >= count and http.get(f"{url}/v1/models").json()["data"]

    wait_for(are_there, 120)


def dynamo(cluster, mode):
    for _ in range(MODEL.workers):
        cluster.worker("all")
    process, port = cluster.frontend("all", mode)
    (url,) = proxying.urls([port])
    wait_for_workers(url, MODEL.workers)
    return process, url


def moorage(cluster, policy):
    workers, path = [], cluster.folder / "workers.json"
    for group in map(str, range(MODEL.workers)):
        live, replay = proxying.free_ports(2)
        cluster.worker(group, "--zmq-kv-events-ports", live, "--zmq-replay-ports", replay)
        (url,) = proxying.urls([cluster.frontend(group, "round-robin")[1]])
        workers.append({"url": url, "events_port": live, "replay_port": replay})
    for worker in workers:
        wait_for_workers(worker["url"], 1)
    path.write_text(json.dumps({"workers": workers}))
    (port,) = proxying.free_ports(1)
    command = proxying.gateway_command(port, policy, "--cache-events", "--workers-file", path)
    process, (url,) = (
        cluster.enter_context(started(command, path.with_name("log"))),
        proxying.urls([port]),
    )
    engine_rig.wait_for_sources(url, "cache")
    return process, url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--python", required=True, help="one that has Dynamo")
    parser.add_argument("--model", required=True, help="a folder, for its tokenizer")
    given = parser.parse_args()
    proxying.require_own_network()
    requests = read_requests(given.trace, MODEL.block_tokens)[:REQUESTS]
    bodies = [engine_rig.body_of(request, max_tokens=4) for request in requests]
    print(f"one pooled cache would hit {routing.pooled_hit_rate(requests, MODEL):.1f}%")
    print("| router | hit rate | CPU microseconds for a request |")
    for start, mode in ((moorage, "prefix-aware"), (dynamo, "kv"), (dynamo, "round-robin")):
        with Cluster(given) as cluster:
            process, url = start(cluster, mode)
            before = proxying.cpu_seconds(process)
            answers = asyncio.run(engine_rig.replay(requests, bodies, SPEED, lambda _, u=url: u))
            cost = 1e6 * (proxying.cpu_seconds(process) - before) / len(requests)
        hits = engine_rig.hit_rate(requests, answers)
        print(f"| {start.__name__} {mode} | {hits:.1f}% | {cost:,.0f} |")


if __name__ == "__main__":
    main()
