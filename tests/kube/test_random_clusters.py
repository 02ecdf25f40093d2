"""Gangs, shares of GPUs and victims, which kube-scheduler cannot judge, against an exhaustive search."""

import os
import random
from collections import Counter
from itertools import combinations, count, product
from typing import NamedTuple

import pytest

from tests.kube import objects as the
from tests.kube.in_memory import InMemory, node, pod

SEEDS = range(int(os.environ.get("MOORAGE_TEST_SEEDS", 80)))
CPU, MEMORY = 4, 6  # of a node, and of a GPU
MODEL = f"device.attributes['{the.GPU_DRIVER}'].model"


class Job(NamedTuple):
    """Each of its pods has `cpu`, and `memory` of one GPU, of the `model` if it names one."""

    name: str
    size: int
    cpu: int
    memory: int
    model: str | None
    priority: int
    is_in_a_rack: bool
    has_budget: bool
    is_protected: bool

    @property
    def pods(self):
        return [f"{self.name}-{index}" for index in range(self.size)]


class World:
    def __init__(self, seed):
        self.draw, self.jobs, self._numbers = random.Random(seed), {}, count()
        self.racks = {name: self.draw.choice("12") for name in "abc"}
        self.gpus = {(on, f"{on}{i}"): self.draw.choice("AB") for on in "abc" for i in range(2)}
        self.allowed = self.draw.randrange(3)
        shared = {"capacity": {"memory": str(MEMORY)}, "allowMultipleAllocations": True}
        items = [the.device_class()]
        for name, rack in self.racks.items():
            own = [
                the.device(d, {"model": m}, **shared)
                for (on, d), m in self.gpus.items()
                if on == name
            ]
            items += node(name, {"rack": rack}), the.resource_slice(name, own, name)
        self.strategy = self.draw.choice(["tight", "binpack", "least-loaded"])
        self.restart(items)
        self.renew_budget()

    def restart(self, items):
        self.cluster = InMemory(*items, preempt=True, strategy=self.strategy)

    def renew_budget(self):
        status = {"status": {"disruptionsAllowed": self.allowed, "expectedPods": 9}}
        self.cluster.put(the.disruption_budget("b", {"budget": "True"}, maxUnavailable=9) | status)

    def add_job(self, priority):
        choice = self.draw.choice
        job = Job(
            f"j{next(self._numbers)}", choice([1, 1, 2, 3]), choice([1, 1, 2, 3]), choice([0, 2, 3, 4, 6]),
            choice([None, None, "A", "B"]), priority, choice([True, False]), choice([True, False, False]),
            self.draw.random() < 0.15,
        )  # fmt: skip
        self.jobs[job.name] = job
        labels = {"budget": str(job.has_budget)}
        annotations = {"moorage/preemptible": str(not job.is_protected).lower()}
        if job.size > 1:
            self.cluster.put(the.pod_group(job.name, job.size))
            labels["scheduling.x-k8s.io/pod-group"] = job.name
            if job.is_in_a_rack:
                annotations["kueue.x-k8s.io/podset-required-topology"] = "rack"
        selectors = [f"{MODEL} == '{job.model}'"] if job.model else []
        request = the.request(
            "gpu", "gpu", *selectors, capacity={"requests": {"memory": str(job.memory)}}
        )
        for name in job.pods:
            claims = the.claims(name) if job.memory else []
            own = {"labels": labels, "annotations": annotations, "namespace": "default"}
            self.cluster.put(*[the.resource_claim(name, request)] * len(claims))
            self.cluster.put(pod(name, job.cpu, own, priority=priority, resourceClaims=claims))
        return job

    def end(self, job):
        self.cluster.end(*self.jobs.pop(job.name).pods)

    def spots(self, job):
        """The node and the GPU of each of its pods that is bound."""
        nodes = {
            name: self.cluster.objects["Pod", name]["spec"].get("nodeName") for name in job.pods
        }
        return [
            (on, job.memory and self.cluster.devices(name)[0]) for name, on in nodes.items() if on
        ]

    def is_valid(self, placed):
        """`placed` has jobs, each with its spots."""
        cpu, memory = Counter(), Counter()
        for job, spots in placed:
            if job.is_in_a_rack and len({self.racks[on] for on, _ in spots}) > 1:
                return False
            for spot in spots:
                cpu[spot[0]] += job.cpu
                memory[spot] += job.memory
                if job.memory and (
                    spot not in self.gpus or job.model not in (None, self.gpus[spot])
                ):
                    return False
        return max(cpu.values(), default=0) <= CPU and max(memory.values(), default=0) <= MEMORY

    def fits(self, job, without=()):
        others = [
            (own, self.spots(own)) for own in self.jobs.values() if own not in (job, *without)
        ]
        choices = product(self.gpus, repeat=job.size)
        return any(
            self.is_valid([*others, (job, spots)])
            for spots in choices
            if sorted(spots) == list(spots)
        )

    def may_take(self, job, victims):
        lost = sum(victim.size for victim in victims if victim.has_budget)
        are_lower = all(own.priority < job.priority and not own.is_protected for own in victims)
        return are_lower and lost <= self.allowed

    def check(self):
        placed = [(job, self.spots(job)) for job in self.jobs.values()]
        assert self.is_valid(placed)
        assert all(len(spots) in (0, job.size) for job, spots in placed)


@pytest.mark.slow
def test_a_job_starts_or_preempts_exactly_when_it_can_and_takes_no_victim_for_nothing():
    outcomes = Counter()
    for seed in SEEDS:
        world = World(seed)
        for step in range(9):
            if world.draw.random() < 0.2:
                world.restart(world.cluster.objects.values())
            outcomes[one_more_job(world, world.draw.randrange(step // 2 + 1), seed)] += 1
    assert min(outcomes[kind] for kind in ("placed", "preempted", "refused")) > len(SEEDS)


def one_more_job(world, priority, seed):
    others, cluster = list(world.jobs.values()), world.cluster
    job = world.add_job(priority)
    fits, evicted = world.fits(job), cluster.evictions(1)
    victims = [other for other in others if evicted & set(other.pods)]
    assert evicted == {name for victim in victims for name in victim.pods}, seed
    if victims:
        assert not fits and world.may_take(job, victims) and world.fits(job, victims), seed  # noqa: PT018
        assert not any(
            world.fits(job, fewer) for fewer in combinations(victims, len(victims) - 1)
        ), seed
        for victim in victims:
            world.end(victim)
        world.renew_budget()
    elif not fits:
        sets = (some for n in range(len(others)) for some in combinations(others, n + 1))
        assert not any(world.may_take(job, some) and world.fits(job, some) for some in sets), seed
    assert cluster.binds().keys() == set(job.pods if fits or victims else ()), seed
    world.check()
    if not (fits or victims):
        world.end(job)
    return "placed" if fits else "preempted" if victims else "refused"


@pytest.mark.slow
def test_through_changes_and_new_leaders_nothing_is_overbooked_leaked_or_left_waiting_with_room():
    for seed in SEEDS:
        world = World(seed)
        for _ in range(25):
            action = world.draw.random()
            if action < 0.5:
                world.add_job(world.draw.randrange(3))
            elif action < 0.7 and world.jobs:
                world.end(world.draw.choice(list(world.jobs.values())))
            elif action < 0.8:
                world.restart(world.cluster.objects.values())
            elif action < 0.9:
                world.cluster.schedule()  # with its bookings and victims left for later
            else:
                settle(world, is_whole=False)
            world.check()
        settle(world, is_whole=True)
        waiting = [job for job in world.jobs.values() if not world.spots(job)]
        assert not any(map(world.fits, waiting)), seed
        for job in list(world.jobs.values()):
            world.end(job)
        assert world.cluster.binds(1) == {}
        assert world.cluster.fleet.placements() == [], seed
        assert all(own.free == own.allocatable for own in world.cluster.fleet.nodes()), seed
        assert not world.cluster.cache.placements.state.gangs, seed


def settle(world, *, is_whole):
    cluster = world.cluster
    while True:
        has_acted = bool(cluster.evictions(1)) | bool(cluster.binds())
        for job in list(world.jobs.values()) if is_whole else ():
            pods = (cluster.objects["Pod", name] for name in job.pods)
            if any("deletionTimestamp" in own["metadata"] for own in pods):
                has_acted = True
                world.end(job)
        if not (has_acted and is_whole):
            return
