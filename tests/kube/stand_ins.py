"""What a test cluster lacks: a kubelet, and a CSI provisioner. Each follows a watch in a thread."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import httpx

from tests.kube import objects
from tests.kube.cluster import PATCH, address


@contextmanager
def watching(cluster, path, on_change):
    """Calls `on_change(item, is_gone)` for what is there, and then for every change."""
    listed = cluster.call("GET", path)
    kind = {"apiVersion": listed["apiVersion"], "kind": listed["kind"].removesuffix("List")}
    query = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
    is_ending = threading.Event()

    def follow(answer):
        for item in listed["items"]:
            on_change(kind | item, False)
        with suppress(httpx.TransportError):
            for event in map(json.loads, answer.iter_lines()):
                assert event["type"] != "ERROR", event
                on_change(event["object"], event["type"] == "DELETED")
        assert is_ending.is_set(), f"the watch of {path} ended early"

    query["timeoutSeconds"] = 24 * 3_600
    with (
        cluster.http.stream("GET", path, params=query, timeout=None) as answer,
        ThreadPoolExecutor(1) as thread,
    ):
        connection = answer.extensions["network_stream"].get_extra_info("socket")
        following = thread.submit(follow, answer)
        try:
            yield
        finally:
            is_ending.set()
            with suppress(OSError):  # beneath TLS, whose state the other thread is using
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            following.result()


def _write(cluster, method, path, body):
    """The object may have gone, or have been replaced, since the watch showed it."""
    headers = PATCH if method == "PATCH" else {}
    answer = cluster.http.request(method, path, json=body, headers=headers)
    is_replaced = answer.status_code == 422 and "metadata.uid" in answer.text
    assert answer.is_success or answer.status_code in (404, 409) or is_replaced, answer.text


def start_pod(cluster, pod):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": now}
    status = {"phase": "Running", "startTime": now, "conditions": [ready]}
    patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}
    _write(cluster, "PATCH", f"{address(pod)}/status", patch)


def end_pod(cluster, pod, phase=None):
    if phase:
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": {"phase": phase}}
        _write(cluster, "PATCH", f"{address(pod)}/status", patch)
    options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
    _write(cluster, "DELETE", address(pod), options)


def kubelet(cluster, ends_deletions=True):
    """Marks bound pods Running and Ready, and lets deleted ones go at once."""

    def on_change(pod, is_gone):
        if is_gone or not pod["spec"].get("nodeName"):
            return
        if pod["metadata"].get("deletionTimestamp"):
            if ends_deletions and pod["metadata"].get("deletionGracePeriodSeconds"):
                end_pod(cluster, pod)
        elif pod["status"]["phase"] == "Pending":
            start_pod(cluster, pod)

    return watching(cluster, "/api/v1/pods", on_change)


def provision(cluster, claim, topology=objects.HOST):
    """Makes the claim's volume, within reach of the nodes that share the selected node's `topology`."""
    own, spec = claim["metadata"], claim["spec"]
    node = cluster.get("Node", own["annotations"][objects.SELECTED_NODE])
    domain = node["metadata"]["labels"].get(topology)
    volume = objects.volume(
        f"pvc-{own['uid']}",
        spec["storageClassName"],
        spec["resources"]["requests"]["storage"],
        on=domain and {topology: domain},
        modes=spec["accessModes"],
        driver=cluster.get("StorageClass", spec["storageClassName"])["provisioner"],
        volumeMode=spec["volumeMode"],
        claimRef={key: own[key] for key in ("namespace", "name", "uid")},
    )
    _write(cluster, "POST", "/api/v1/persistentvolumes", volume)


def give_up(cluster, claim):
    """As a provisioner does when the selected node has no room: the scheduler must choose again."""
    patch = {"metadata": {"annotations": {objects.SELECTED_NODE: None}}}
    _write(cluster, "PATCH", address(claim), patch)


def provisioner(cluster, act=provision, **options):
    """Calls `act(cluster, claim, **options)` once each time that a node is selected for a claim."""
    selected = {}

    def on_change(claim, is_gone):
        own = claim["metadata"]
        node = own.get("annotations", {}).get(objects.SELECTED_NODE)
        if is_gone or not node or claim["spec"].get("volumeName"):
            selected.pop(own["uid"], None)
        elif selected.get(own["uid"]) != node:
            selected[own["uid"]] = node
            act(cluster, claim, **options)

    return watching(cluster, "/api/v1/persistentvolumeclaims", on_change)
