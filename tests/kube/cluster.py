"""A real etcd and API server. Our programs get only the rights that the manifests give them."""

import json
import os
import re
import ssl
import subprocess
import tempfile
import threading
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from tests.services import POSTGRES, Process, eventually, free_ports, require, running

SCRIPT = POSTGRES.with_name("kube.sh")
MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"
PROGRAMS = Path(os.environ.get("KUBE_PREFIX", "/var/tmp/kube-1.34")) / "bin"
PATCH = {"content-type": "application/strategic-merge-patch+json"}


def path_to(version, kind, namespace=None):
    group = "api" if version == "v1" else "apis"
    within = f"/namespaces/{namespace}" if namespace else ""
    plural = re.sub("ys$", "ies", re.sub("ss$", "ses", f"{kind.lower()}s"))
    return f"/{group}/{version}{within}/{plural}"


def collection(item):
    return path_to(item["apiVersion"], item["kind"], item["metadata"].get("namespace"))


def address(item):
    return f"{collection(item)}/{item['metadata']['name']}"


def container(name="c", ports=(), restartPolicy=None, **amounts):  # noqa: N803
    limits = {"nvidia.com/gpu" if key == "gpu" else key: str(n) for key, n in amounts.items()}
    resources = {"resources": {"limits": limits}, "restartPolicy": restartPolicy}
    return {"name": name, "image": "none", "ports": list(ports), **resources}


class PerThread(httpx.BaseTransport):
    """A shared pool may close a connection as idle just when another thread has begun to use it.

    Nor is a TLS context shared: each connect writes to it, while another thread may be reading it.
    """

    def __init__(self, certificate):
        self._certificate, self._own = certificate, weakref.WeakKeyDictionary()

    def handle_request(self, request):
        if (thread := threading.current_thread()) not in self._own:
            self._own[thread] = httpx.HTTPTransport(
                ssl.create_default_context(cafile=self._certificate)
            )
            weakref.finalize(thread, self._own[thread].close)
        return self._own[thread].handle_request(request)

    def close(self):
        """Only this thread's: a read of a socket that was closed can take the bytes of a new one."""
        if own := self._own.get(threading.current_thread()):
            own.close()


class Cluster:
    FEATURE_GATES = ""

    @classmethod
    @contextmanager
    def started(cls):
        require("Kubernetes", SCRIPT)
        port = free_ports(5)
        with tempfile.TemporaryDirectory() as folder:
            knobs = {"KUBE_BASE_PORT": str(port), "KUBE_FEATURE_GATES": cls.FEATURE_GATES}

            def script(verb):
                subprocess.run([SCRIPT, verb, folder], env=os.environ | knobs, check=True)

            script("start")
            try:
                started = cls(Path(folder), port, script)
                with started.http:
                    started.install()
                    yield started
            finally:
                script("stop")

    def __init__(self, folder, port, script):
        self.script = script  # runs a command of kube.sh on this cluster
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        self.certificate = folder / "tls.crt"
        token = {"authorization": f"Bearer {(folder / 'token').read_text().strip()}"}
        self.http = httpx.Client(
            base_url=self.url, transport=PerThread(self.certificate), headers=token, timeout=30
        )

    def call(self, method, path, body=None, **query):
        headers = PATCH if method == "PATCH" else {}
        answer = self.http.request(method, path, json=body, headers=headers, params=query)
        assert answer.is_success, answer.text
        assert "Warning" not in answer.headers or "PodSecurity" not in answer.headers["Warning"]
        return answer.json()

    def create(self, kind, name, version="v1", metadata=None, **fields):
        item = {"apiVersion": version, "kind": kind, "metadata": {"name": name} | (metadata or {})}
        return self.call("POST", collection(item), item | fields)

    def install(self):
        for name in ("slurm", "other"):
            self.create("Namespace", name, metadata={"labels": {"team": name}})
        for file in sorted(MANIFESTS.glob("*.yaml"), key=lambda entry: entry.stem != "namespace"):
            for item in yaml.safe_load_all(file.read_text()):
                self.call("POST", collection(item), item, fieldValidation="Strict")

    def kubeconfig(self, account, namespace="moorage", url=None):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        config = json.loads((self.folder / "kubeconfig").read_text())
        config["users"][0]["user"]["token"] = self.call("POST", path, {})["status"]["token"]
        config["contexts"][0]["context"]["namespace"] = namespace
        config["clusters"][0]["cluster"]["server"] = url or self.url
        (file := self.folder / f"{account}-{bool(url)}").write_text(json.dumps(config))
        return str(file)

    def node(self, name, labels=None, ready="True", room=None, annotations=None, **spec):
        room = {"cpu": "8", "memory": "32Gi", "pods": "110"} | (room or {})
        status = {"allocatable": room, "conditions": [{"type": "Ready", "status": ready}]}
        labels = {"kubernetes.io/hostname": name} | (labels or {})
        metadata = {"labels": labels, "annotations": annotations}
        return self.create("Node", name, metadata=metadata, spec=spec, status=status)

    def pod(self, name, cpu="100m", labels=None, namespace="default", metadata=None, **spec):
        metadata = {"namespace": namespace, "labels": labels} | (metadata or {})
        spec = {"schedulerName": "moorage", "containers": [container(cpu=cpu)]} | spec
        return self.create("Pod", name, metadata=metadata, spec=spec)

    def read(self, pod, namespace="default"):
        return self.call("GET", f"/api/v1/namespaces/{namespace}/pods/{pod}")

    def delete(self, pod, namespace="default"):
        self.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{pod}", gracePeriodSeconds=0)

    def fate(self, pod, namespace="default"):
        """Its node, or why it has none."""

        def look():
            now = self.read(pod, namespace)
            said = (c for c in now["status"].get("conditions", ()) if c["type"] == "PodScheduled")
            refusals = (c["message"] for c in said if c.get("reason") == "Unschedulable")
            return now["spec"].get("nodeName") or next(refusals, None)

        return eventually(look, 30)

    def clear(self):
        for space in ("default", "other", "slurm"):
            for kind in ("pods", "events"):
                self.call("DELETE", f"/api/v1/namespaces/{space}/{kind}", gracePeriodSeconds=0)
        self.call("DELETE", "/api/v1/nodes")
        self.call("DELETE", "/apis/policy/v1/namespaces/default/poddisruptionbudgets")
        self.call("DELETE", "/apis/coordination.k8s.io/v1/namespaces/moorage/leases")

    def start_moorage(self, folder, *flags, url=None, **variables):
        config = self.kubeconfig("moorage-scheduler", url=url)
        return running(
            Process(folder, ["kube", "schedule", *flags], KUBECONFIG=config, **variables)
        )

    @contextmanager
    def for_one_test(self, folder):
        """Empty, with `schedule(*flags)` to start Moorage until the test ends."""
        self.clear()
        with ExitStack() as self.until_the_end:
            self.schedule = lambda *flags, url=None: self.until_the_end.enter_context(
                self.start_moorage(folder, *flags, url=url)
            )
            yield self


@pytest.fixture(scope="session")
def kubernetes():
    with Cluster.started() as started:
        yield started


@pytest.fixture
def cluster(kubernetes, tmp_path):
    with kubernetes.for_one_test(tmp_path):
        yield kubernetes
