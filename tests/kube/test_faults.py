"""The scheduler is killed, or loses its watches and an answer, after each write of each scenario.

A run with no fault tells the writes. Then one copy of the scenario for each write runs in one cluster.

MOORAGE_TEST_EVERY_WRITE=1 runs every scenario with both faults after every write. By default:
- there is no fault after a dry run, which changes nothing;
- of a scenario with a slow twin, the twin loses its watches, and the scenario itself is killed;
- the scenarios of `ONLY_IN_FULL` are left out.
"""

import asyncio
import os
from copy import deepcopy
from types import SimpleNamespace

import pytest

from moorage.formats.kubernetes import objects as kube
from moorage.kube.informer import Informer
from tests.kube import objects as new
from tests.kube.faults.invariants import WITHIN, Objects, violations
from tests.kube.faults.scenarios import SCENARIOS, Case, gang
from tests.kube.faults.trial import Trial, allocated
from tests.kube.proxy import meddling
from tests.services import eventually

EVERY_WRITE = bool(os.environ.get("MOORAGE_TEST_EVERY_WRITE"))
ONLY_IN_FULL = ("one-victim", "preemption-under-budget")


def is_chosen(scenario, fault):
    if scenario.startswith(ONLY_IN_FULL):
        return False
    if fault == "kill":
        return not scenario.endswith("-slow")
    return f"{scenario}-slow" not in SCENARIOS


TRIALS = [
    (scenario, fault)
    for scenario in SCENARIOS
    for fault in ("kill", "cut")
    if EVERY_WRITE or is_chosen(scenario, fault)
]


@pytest.fixture(scope="module")
def writes(full_kubernetes, tmp_path_factory):
    """By scenario, when nothing fails."""
    folder = tmp_path_factory.mktemp("writes")
    cases = [Case(name, name) for name in dict(TRIALS)]
    with full_kubernetes.for_one_test(folder):
        return Trial(full_kubernetes, folder, cases).without_fault()


@pytest.mark.parametrize(("scenario", "fault"), TRIALS)
def test_a_fault_after_a_write_breaks_nothing(writes, full_cluster, tmp_path, scenario, fault):
    stops = {
        f"{scenario}-{fault}-{position}": position
        for position, write in enumerate(writes[scenario], 1)
        if EVERY_WRITE or not write.endswith("dryRun")
    }
    assert stops
    print(len(stops), "cases, of", writes[scenario])
    trial = Trial(full_cluster, tmp_path, [Case(scenario, name) for name in stops])
    getattr(trial, fault)(stops)


def test_a_victim_whose_eviction_is_refused_costs_no_other_pod(full_cluster):
    cluster = full_cluster
    cluster.add(new.priority_class("high", 10))
    cluster.node("a")
    for name in ("refused", "one", "two"):
        cluster.pod(name, cpu=2, nodeName="a")
    cluster.pod("main", cpu=8, priorityClassName="high")
    refusals = []

    def meddle(path, _):
        if "/refused/eviction" in path:
            refusals.append(path)
            return 429, {"message": "a DisruptionBudget forbids it"}
        return None

    def evicted():
        return [pod for pod in cluster.items("Pod") if pod["metadata"].get("deletionTimestamp")]

    with meddling(cluster, meddle) as url:
        cluster.schedule("--preempt", url=url)
        eventually(lambda: refusals, 40)
        eventually(
            lambda: evicted() or "nominatedNodeName" not in cluster.read("main")["status"], 40
        )
        assert not evicted()


def test_a_listing_does_not_undo_a_write_that_was_answered_meanwhile():
    def pod(version):
        return kube.Pod(kube.Metadata("p", uid="u", resource_version=str(version)))

    async def versions_after(listed, answered):
        informer = Informer("/pods", kube.Pod, lambda *_: None)
        informer.items[pod(5).key] = pod(5)

        async def list_pods(*_):
            informer.assume(pod(answered))
            return [pod(listed)], str(listed)

        async def watch(*_):
            yield None, False, str(listed)
            await asyncio.Event().wait()

        following = asyncio.create_task(
            informer.follow(SimpleNamespace(list=list_pods, watch=watch))
        )
        await informer.is_current.wait()
        following.cancel()
        return [int(own.metadata.resource_version) for own in informer.items.values()]

    assert asyncio.run(versions_after(listed=6, answered=7)) == [7]
    assert asyncio.run(versions_after(listed=8, answered=7)) == [8]
    assert asyncio.run(versions_after(listed=2, answered=5)) == [2]  # etcd was restored


# The invariants themselves


def sound_cluster():
    """By name, before and after `main` has preempted `victim`."""
    case, members = Case("existing-volume", "c"), gang("g", 2, **{WITHIN: "rack"})
    case.first.clear()
    for node, rack in (("a", "r1"), ("b", "r1"), ("c", "r2")):
        case.node(node, 4, gpus=2, shared_memory="80", rack=rack)
    case.disks("a")
    case.pod("member-0", 1, on="a", group=members, disk="local", gpu=new.request(), priority=0)
    case.pod("member-1", 1, on="a", group=members, gpu=new.request(), priority=0)
    case.pod("bystander", 1, on="c", priority=0)
    case.pod("waiting", 1, disk="local", gpu=new.request(), priority=0)
    case.pod("victim", 4, on="b", priority=0)
    case.pod("main", 4, on="b", priority=10)
    before, now = Objects(deepcopy(case.first)), Objects(case.first)
    del before.bound["main"], before.pods["main"]["spec"]["nodeName"]
    remove(now, "victim")
    now.volumes["c.disk-a"]["spec"]["claimRef"] = {"name": "member-0"}
    now.volume_claims["member-0"]["spec"]["volumeName"] = "c.disk-a"
    give(now, "member-0", "gpu-0", memory="40")
    give(now, "member-1", "gpu-0", memory="40")
    return before, now


def remove(now, pod):
    del now.pods[pod], now.bound[pod]


def give(now, pod, device, **share):
    status = allocated(now.pods[pod] | {"spec": {"nodeName": "c.a"}}, device)
    status["allocation"]["devices"]["results"][0] |= {"consumedCapacity": share} if share else {}
    now.claims[pod]["status"] = status


def change(items, name, **spec):
    items[name]["spec"] |= spec


MARK = {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}
PLANTED = [
    ("node c.b is booked twice", lambda now: change(now.pods, "bystander", nodeName="c.b")),
    (
        "c.disk-a is booked twice",
        lambda now: change(now.volume_claims, "waiting", volumeName="c.disk-a"),
    ),
    ("has two volumes", lambda now: now.volumes.update(other=now.volumes["c.disk-a"])),
    ("without its volume", lambda now: change(now.volume_claims, "member-0", volumeName=None)),
    ("gpu-0 is booked twice", lambda now: give(now, "member-1", "gpu-0")),
    ("gpu-0 is booked twice", lambda now: give(now, "member-1", "gpu-0", memory="41")),
    ("without its device", lambda now: now.claims["member-1"].pop("status")),
    ("without its device", lambda now: change(now.pods, "member-1", nodeName="c.c")),
    ("keeps a device", lambda now: give(now, "waiting", "gpu-1")),
    ("g is partly bound", lambda now: now.bound.pop("member-1")),
    ("g is in two domains", lambda now: change(now.pods, "member-1", nodeName="c.c")),
    ("bystander was evicted for nothing", lambda now: remove(now, "bystander")),
    ("victim was evicted for nothing", lambda now: now.bound.pop("main")),
    ("victim was evicted for nothing", lambda now: change(now.pods, "main", priority=0)),
    ("still marked", lambda now: now.pods["bystander"].update(status=MARK)),
]


@pytest.mark.parametrize(("said", "plant"), PLANTED, ids=[said for said, _ in PLANTED])
def test_each_violation_is_found(said, plant):
    before, now = sound_cluster()
    assert violations(before, now) == []
    plant(now)
    assert any(said in violation for violation in violations(before, now))
