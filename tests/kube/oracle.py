"""Asks the real kube-scheduler which nodes it would accept for a pod, and lets it change nothing.

It calls an extender with the nodes that pass all of its own filters. Ours notes them and refuses them
all, so no volume, claim or binding is ever written. Preemption, and every other PostFilter, is off.
"""

import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.kube.cluster import PROGRAMS

NAMES = {False: "oracle", True: "oracle-of-shares"}  # by whether consumable capacity is on


def _configuration(cluster, name, port):
    plugins = {
        "postFilter": {"disabled": [{"name": "*"}]},
        "filter": {
            "enabled": [{"name": "NodeAffinity"}]
        },  # first, to rule out other small clusters
    }
    extender = {"urlPrefix": f"http://127.0.0.1:{port}", "filterVerb": "filter"}
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "percentageOfNodesToScore": 100,
        "parallelism": 1,
        "clientConnection": {"kubeconfig": str(cluster.folder / "kubeconfig"), "qps": -1},
        "profiles": [{"schedulerName": name, "plugins": plugins}],
        "extenders": [extender | {"nodeCacheCapable": True, "httpTimeout": "60s"}],
    }


@contextmanager
def _kube_scheduler(cluster, has_shares, port):
    name = NAMES[has_shares]
    file, log = cluster.folder / f"{name}.json", cluster.folder / f"{name}.log"
    file.write_text(json.dumps(_configuration(cluster, name, port)))
    gate = f"--feature-gates=DRAConsumableCapacity={json.dumps(has_shares)}"
    command = [PROGRAMS / "kube-scheduler", f"--config={file}", "--secure-port=0", gate]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            yield
            assert process.poll() is None, log.read_text()[:5_000]
        finally:
            process.kill()


@contextmanager
def asking(cluster):
    """Yields the accepted nodes by a pod's uid. They are there once the pod has its condition.

    Each use starts a new kube-scheduler, which lists everything before it judges a pod. So none of
    its caches can lag behind a write that came before.
    """
    accepted = {}

    class Extender(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
            accepted.setdefault(asked["Pod"]["metadata"]["uid"], set(asked["NodeNames"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Extender) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        for has_shares in NAMES:
            stack.enter_context(_kube_scheduler(cluster, has_shares, server.server_port))
        yield accepted
