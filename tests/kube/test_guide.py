"""The guide's commands, with the real helm and kubectl. The test plays the kubelet."""

import doctest
import re
import shlex
import subprocess
import time

import yaml

from tests.kube import stand_ins
from tests.kube.cluster import MANIFESTS, PROGRAMS, address, collection
from tests.services import Process, running
from tests.test_docs import ROOT, blocks


def test_the_guide_goes_from_two_teams_to_a_preempted_job(full_cluster, tmp_path):
    cluster = full_cluster
    for name in ("a1", "a2", "b1", "b2"):
        cluster.node(name, {"rack": name[0]}, room={"nvidia.com/gpu": "8"})
    for item in yaml.safe_load_all((MANIFESTS / "scheduler.yaml").read_text()):
        if item["kind"].startswith("Cluster"):  # the chart's have the same names
            cluster.call("DELETE", address(item))
            cluster.until_the_end.callback(cluster.call, "POST", collection(item), item)
    cluster.run_kubelet(ends_deletions=False)
    cluster.until_the_end.enter_context(
        stand_ins.watching(cluster, "/api/v1/pods", lambda *change: stop_pod(cluster, *change))
    )

    def run(command):
        program, *arguments = shlex.split(command)
        own = {"KUBECONFIG": str(cluster.folder / "kubeconfig"), "HOME": str(tmp_path)}
        command = [PROGRAMS / program, *arguments]
        return subprocess.run(command, cwd=ROOT, env=own, capture_output=True, text=True)

    text = "".join(blocks(ROOT / "docs/guides/gpu-cluster.md", "console kubernetes"))
    for example in re.split(r"^\$ ", text, flags=re.M)[1:]:
        command, _, shown = example.partition("\n")
        deadline = time.monotonic() + 40 * command.startswith("kubectl get")
        while not shows(done := run(command), shown):
            assert time.monotonic() < deadline, (command, done.stdout, done.stderr)
            time.sleep(0.3)
        if command.startswith("helm install"):
            cluster.until_the_end.callback(run, "helm uninstall moorage -n scheduling")
            start_scheduler(
                cluster, tmp_path, run("helm get manifest moorage -n scheduling").stdout
            )


def shows(done, shown):
    printed = re.sub(r" +\n", "\n", done.stdout)
    return not done.returncode and doctest.OutputChecker().check_output(
        shown.lstrip("\n"), printed.lstrip("\n"), doctest.ELLIPSIS
    )


def stop_pod(cluster, pod, is_gone):
    """A Job makes a pod again only once the kubelet has said that the old one has failed."""
    if not is_gone and pod["metadata"].get("deletionGracePeriodSeconds"):
        stand_ins.end_pod(cluster, pod, phase="Failed")


def start_scheduler(cluster, folder, manifest):
    items = {item["kind"]: item for item in yaml.safe_load_all(manifest) if item}
    pod = items["Deployment"]["spec"]["template"]["spec"]
    for name, text in items["ConfigMap"]["data"].items():
        (folder / name).write_text(text)
    mounted = pod["containers"][0]["volumeMounts"][0]["mountPath"]
    arguments = [
        argument.replace(mounted, str(folder))
        for argument in pod["containers"][0]["args"]
        if not argument.startswith("--listen")
    ]
    config = cluster.kubeconfig(pod["serviceAccountName"], "scheduling")
    cluster.until_the_end.enter_context(running(Process(folder, arguments, KUBECONFIG=config)))
