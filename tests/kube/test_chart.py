"""The Helm chart, rendered by Helm and applied to a real API server."""

import json
import subprocess
import tomllib
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.kube import objects as new
from tests.kube.cluster import MANIFESTS, PROGRAMS, SCRIPT, container
from tests.services import Process, eventually, free_port, require, running

CHART = MANIFESTS.with_name("helm") / "moorage"
GUARANTEED = {"tenants": [{"name": "other", "guarantee": {"cpu": 8}}], "default_quota": {"gpu": 4}}

pytestmark = pytest.mark.service


def helm_template(release="moorage", **values):
    require("Helm", SCRIPT)
    command = [PROGRAMS / "helm", "template", release, CHART, "--namespace=moorage", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def by_kind(text):
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def render(*release, **values):
    done = helm_template(*release, **values)
    assert done.returncode == 0, done.stderr
    return by_kind(done.stdout)


def test_the_manifest_is_the_default_chart_with_the_right_to_evict():
    plain, evicting = render(), render(preempt=True)["ClusterRole"]
    assert by_kind((MANIFESTS / "scheduler.yaml").read_text()) == plain | {"ClusterRole": evicting}
    added = [rule for rule in evicting["rules"] if rule not in plain["ClusterRole"]["rules"]]
    assert added == [{"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}]


def test_a_secret_turns_the_dashboard_on():
    (scheduler,) = render(dashboardSecret="pages")["Deployment"]["spec"]["template"]["spec"][
        "containers"
    ]
    source = {"secretKeyRef": {"name": "pages", "key": "token"}}
    assert scheduler["env"] == [{"name": "MOORAGE_DASHBOARD_TOKEN", "valueFrom": source}]


def test_the_chart_has_the_version_of_the_package():
    project = tomllib.loads((CHART.parents[2] / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"settings": GUARANTEED}, "the tenant other has a guarantee"),
        ({"settings": {"tenant": []}}, "tenant"),
        ({"preempt": "false"}, "preempt"),
        ({"queueOrder": "random"}, "queueOrder"),
        ({"schedulerName": "Not A Name"}, "schedulerName"),
        ({"replica": 1}, "replica"),
    ],
)
def test_values_that_cannot_work_are_refused_when_it_is_rendered(values, said):
    done = helm_template(**values)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


@pytest.fixture
def install(full_cluster, tmp_path):
    """Applies a release, and returns a function that starts one replica here, under its account."""
    cluster, ending = full_cluster, full_cluster.until_the_end

    def apply(**values):
        items = render("charted", schedulerName="charted", **values)
        for item in items.values():
            ending.callback(cluster.remove, cluster.add(item))
        pod = items["Deployment"]["spec"]["template"]["spec"]
        (scheduler,) = pod["containers"]
        for name, text in items["ConfigMap"]["data"].items():
            (tmp_path / name).write_text(text)
        config = cluster.kubeconfig(pod["serviceAccountName"])

        def start():
            here = f"127.0.0.1:{free_port()}"
            listening = f"0.0.0.0:{scheduler['ports'][0]['containerPort']}"
            assert f"--listen={listening}" in scheduler["args"]
            mounted = scheduler["volumeMounts"][0]["mountPath"]
            arguments = [
                argument.replace(listening, here).replace(mounted, str(tmp_path))
                for argument in scheduler["args"]
            ]
            process = ending.enter_context(running(Process(tmp_path, arguments, KUBECONFIG=config)))
            probes = [scheduler[f"{kind}Probe"]["httpGet"] for kind in ("liveness", "readiness")]
            for path in (*(probe["path"] for probe in probes), "/metrics"):
                eventually(lambda path=path: answers(process, f"http://{here}{path}"), 60)
            return process

        return start

    return apply


def answers(process, url):
    assert process.process.poll() is None, process.log.read_text()
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def assert_nothing_was_forbidden(process):
    log = process.log.read_text()
    assert "forbidden" not in log.lower(), log


def test_its_account_can_bind_volumes_devices_and_a_gang(full_cluster, install):
    cluster = full_cluster
    cluster.run_provisioner()
    cluster.node("a")
    start = install()
    process = start()
    start()  # a standby must pass the probes too, or no rollout would ever end
    cluster.add(
        new.storage_class("fast"),
        new.storage_class("local", new.NO_PROVISIONER),
        new.volume("disk", "local", on={new.HOST: "a"}),
        new.volume_claim("data", "local"),
        new.device_class(),
        new.resource_slice("a", [new.device("gpu-0")], "a"),
        new.claim_template("gpu"),
        new.pod_group("g", 2),
    )
    member = {"schedulerName": "charted", "labels": {"scheduling.x-k8s.io/pod-group": "g"}}
    cluster.pod("p", volumes=[new.ephemeral("scratch", "fast"), *new.mounts("data")], **member)
    cluster.pod("q", resourceClaims=new.claims(templates=["gpu"]), **member)
    eventually(lambda: all(cluster.read(name)["spec"].get("nodeName") for name in "pq"), 60)
    eventually(lambda: cluster.get("PodGroup", "g").get("status"))
    cluster.pod("large", cpu=100, schedulerName="charted")
    assert "needs 100 cpu" in cluster.fate("large")
    assert_nothing_was_forbidden(process)


def test_with_preempt_its_account_can_evict_for_a_guarantee_in_its_settings(full_cluster, install):
    cluster = full_cluster
    cluster.run_kubelet()
    cluster.node("a")
    cluster.add(new.priority_class("high", 1_000))
    where = {"nodeSelector": {"pool": "system"}, "tolerations": [{"operator": "Exists"}]}
    start = install(preempt=True, settings=GUARANTEED, priorityClassName="high", **where)
    process = start()
    whole = {"schedulerName": "charted", "containers": [container(cpu=8)]}
    cluster.pod("borrower", **whole)
    assert cluster.fate("borrower") == "a"
    cluster.pod("owner", namespace="other", **whole)
    eventually(lambda: cluster.read("owner", "other")["spec"].get("nodeName"), 60)
    assert_nothing_was_forbidden(process)
    # The namespace enforces the restricted Pod Security Standard, and has admitted the replicas.
    replicas = cluster.items("Pod", labelSelector="app=charted-scheduler")
    assert [pod["spec"]["nodeSelector"] for pod in replicas] == [where["nodeSelector"]] * 2
