"""One odd object, or one write that fails, must not stop the scheduler or hold up other pods."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from moorage.formats.kubernetes import objects as kube
from moorage.kube import binder
from moorage.kube.api import Refused, decode
from moorage.kube.cluster import Cluster
from moorage.kube.metrics import Metrics
from moorage.model.errors import Unavailable
from tests.kube import objects as the
from tests.kube.in_memory import InMemory, node, pod
from tests.kube.test_devices import claiming, cluster_of, gpus
from tests.kube.test_groups import member


@pytest.mark.parametrize("name", ["job\n", " job", "a\tb"])
def test_a_groups_name_may_be_any_text(name):
    cluster = InMemory(
        node(), pod("x", 1, {"annotations": {"scheduling.k8s.io/group-name": name}}, nodeName="a")
    )
    cluster.put(pod("p"))
    assert cluster.binds() == {"p": "a"}


def test_a_huge_grace_gives_no_date_out_of_range():
    running = {"phase": "Running", "startTime": "2027-01-15T08:00:00Z"}
    times = {"activeDeadlineSeconds": 3_600, "terminationGracePeriodSeconds": 10**12}
    cluster = InMemory(node(), pod("x", 4, status=running, nodeName="a", **times), pod("p", 4))
    assert "needs 4 cpu" in cluster.why("p")


def test_an_empty_field_beside_a_null_is_read():
    odd = pod(
        "p", status={"conditions": [{"type": "gate", "status": "", "lastTransitionTime": None}]}
    )
    assert decode(json.dumps(odd).encode(), kube.Pod).status.conditions[0].status == ""


def test_a_selector_of_an_odd_type_or_too_many_requests_leave_only_that_pod_pending():
    cluster = cluster_of(gpus("a", 1, capacity={"memory": "80Gi"}, allowMultipleAllocations=True))
    small = [the.request(f"r{n}", capacity={"requests": {"memory": "1Mi"}}) for n in range(32)]
    names = [f"c{n}" for n in range(16)]
    cluster.put(
        *(the.resource_claim(name, *small) for name in names),
        pod("many", resourceClaims=the.claims(*names)),
    )
    cluster.put(
        *claiming(
            "odd", the.request("gpu", "gpu", "dyn(device.attributes['gpu.example.com'].?model)")
        )
    )
    cluster.put(pod("plain"))
    assert cluster.binds() == {"plain": "a"}
    assert ("limit of 128" in cluster.why("many"), "gives no boolean" in cluster.why("odd")) == (
        True,
        True,
    )


def test_resources_that_only_past_pods_had_do_not_count_towards_the_limit():
    cluster = InMemory(node())
    for index in range(260):
        odd = pod("p", nodeName="a")
        odd["spec"]["containers"][0]["resources"]["requests"][f"example.com/r{index}"] = 1
        cluster.put(odd), cluster.schedule(), cluster.remove("p"), cluster.schedule()
    cluster.put(node("b", room={"nvidia.com/gpu": "8", "rdma/x": "1"}), pod("g", gpu=1))
    assert cluster.binds() == {"g": "b"}


def test_a_booking_whose_node_is_gone_keeps_its_device_while_it_may_write():
    everywhere = the.resource_slice("net", [the.device("d")], allNodes=True)
    cluster = InMemory(
        node("a"), node("b"), the.device_class(), everywhere, *claiming("p"), *claiming("q")
    )
    cluster.schedule()
    booking = cluster.bookings.pop()
    cluster.remove(booking.placements["p"].node, kind="Node")
    assert cluster.binds() == {}
    cluster.pending.finish(booking, ["p"])
    assert list(cluster.binds()) == ["q"]


def bind_all(cluster, call, timeout):
    """Runs the real binder for each booking, with `call` as the API server."""

    async def run():
        api = SimpleNamespace(
            call=call, get=lambda path, _: asyncio.sleep(0, cluster.cache.pods[path.split("/")[-1]])
        )
        live = Cluster(api, SimpleNamespace(is_held=True), cluster.cache, cluster.pending)
        for informer in live._informers.values():
            informer.is_current.set()
        for item in cluster._decoded.values():
            live._informers[type(item)].items[item.key] = item
        writer = binder.Binder(live, SimpleNamespace(record=lambda *_: None), Metrics(), timeout)
        await asyncio.wait_for(asyncio.gather(*map(writer.bind, cluster.bookings)), 30)

    asyncio.run(run())


@pytest.mark.parametrize("error", [Unavailable("a webhook has failed"), Refused(409, "conflict")])
def test_writes_that_keep_failing_hold_up_no_other_pod_and_are_given_up(error, monkeypatch):
    monkeypatch.setattr(binder, "LANDS_WITHIN", 0)
    cluster, calls = InMemory(node(room={"cpu": "100"}), the.storage_class("s")), []
    for index in range(binder.AT_ONCE):
        cluster.put(
            the.volume_claim(f"v{index}", "s"), pod(f"p{index}", volumes=the.mounts(f"v{index}"))
        )
    cluster.schedule(), cluster.put(pod("plain")), cluster.schedule()

    async def call(_, path, body):
        await asyncio.sleep(0)
        calls.append(path)
        if not path.endswith("/binding"):
            raise error

    bind_all(cluster, call, 0.2)
    assert calls[binder.AT_ONCE].endswith("/plain/binding")
    assert [placement.workload for placement in cluster.fleet.placements()] == ["plain"]


def test_a_gang_whose_volumes_took_all_the_time_still_retries_a_bind(monkeypatch):
    monkeypatch.setattr(binder.Binder, "_prepare", lambda *_: asyncio.sleep(1))
    cluster, tried = (
        InMemory(node("a"), node("b"), the.pod_group("g", 2), member("p"), member("q")),
        [],
    )
    cluster.schedule()

    async def call(_, path, body):
        tried.append(body["metadata"]["name"])
        if tried == ["p", "q"]:
            raise Refused(409, "conflict")

    bind_all(cluster, call, 1)
    assert tried == ["p", "q", "q"]
