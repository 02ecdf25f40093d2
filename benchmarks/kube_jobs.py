"""Plays a load of jobs against one scheduler, in place of the kubelets and the job controller.

A job runs only while all its pods are bound, and then its pods are deleted. An evicted pod goes at once and
is made again; its job keeps the work that it has done. Every time is read from the API server's watch.
"""

import asyncio
import math
import statistics
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

import uvloop
import yaml
from kube_cluster import PODS, Pod, is_deletion, new_cluster
from kube_job_load import ARRIVAL_SECONDS, gpu_nodes
from kube_loads import SMALL, pod, priority_classes

CRDS = Path(__file__).parents[1] / "tests" / "kube" / "crds.yaml"
SETTLE_SECONDS = 3  # between the scheduler's first bind and the first arrival
AFTER_SECONDS = 20  # from the end of the arrivals to the end of the run


class Waits(NamedTuple):
    """From arrival to first start. A job that never started counts with its wait up to the end."""

    jobs: int
    mean: float
    p95: float
    never_started: int


class Result(NamedTuple):
    partial_gpu_seconds: float
    longest_partial: float
    evicted: int
    still_stopped: int  # jobs that lost a pod, and did not run at the end
    gangs: Waits
    others: Waits


class Run:
    """One job in the cluster."""

    def __init__(self, cluster, job):
        self.job, self._cluster, self._serials = job, cluster, count()
        self.arrived_at = self.started_at = None
        self.evicted, self.is_finished = 0, False
        self.partial_gpu_seconds, self.partial_spells = 0.0, []
        self._bound, self._stopping = set(), set()  # a pod that is stopping still holds its GPUs
        self._left, self._timer = job.seconds, None
        self._running_since = self._partial_since = self._counted_at = None

    @property
    def is_stopped(self):
        return bool(self.evicted) and not self.is_finished and self._running_since is None

    def new_pod(self, **spec):
        return self.job.pod(next(self._serials), **spec)

    async def arrive(self):
        self.arrived_at = time.monotonic()
        pods = [self.new_pod() for _ in range(self.job.size)]
        await self._cluster.create([*self.job.groups(), *pods])

    def changed(self, old, new):
        if self.is_finished:
            return
        name, now = (new or old).metadata.name, time.monotonic()
        self._count_partial(now)
        if is_deletion(old, new):
            self.evicted += 1
            self._stopping.add(name)
            self._cluster.start(self._cluster.end_pod(name))
        if new is None:
            self._bound.discard(name)
            self._stopping.discard(name)
            self._cluster.start(self._cluster.create([self.new_pod()]))
        elif new.spec.node_name:
            self._bound.add(name)
        if self._counted_at is not None:
            self.update(now)

    def update(self, now):
        """The first call starts the job's clocks."""
        self._counted_at = now
        if not 0 < len(self._bound) < self.job.size:
            self._end_spell(now)
        elif self._partial_since is None:
            self._partial_since = now
        can_run = len(self._bound) == self.job.size and not self._stopping
        if can_run and self._running_since is None:
            self._running_since, self.started_at = now, self.started_at or now
            if self._left < math.inf:
                self._timer = self._cluster.start(self._finish())
        elif not can_run and self._running_since is not None:
            self._left -= now - self._running_since
            self._running_since = None
            if self._timer:
                self._timer.cancel()

    def close(self, now):
        self._count_partial(now)
        self._end_spell(now)

    def _count_partial(self, now):
        if self._partial_since is not None:
            self.partial_gpu_seconds += len(self._bound) * self.job.gpus * (now - self._counted_at)

    def _end_spell(self, now):
        if self._partial_since is not None:
            self.partial_spells.append(now - self._partial_since)
            self._partial_since = None

    async def _finish(self):
        await asyncio.sleep(self._left)
        self.is_finished = True
        await asyncio.gather(*map(self._cluster.end_pod, self._bound))


def play(nodes, jobs, scheduler, setting, name):
    return uvloop.run(_play(nodes, jobs, scheduler, setting, name))


async def _play(nodes, jobs, scheduler, setting, name):
    async with new_cluster(name) as cluster:
        runs = {job.name: Run(cluster, job) for job in jobs}

        def changed(old, new):
            if run := runs.get((new or old).metadata.labels.get("job")):
                run.changed(old, new)

        await _set_up(cluster, nodes, [run for run in runs.values() if run.job.nodes])
        pods, _ = await cluster.watch(PODS, Pod, changed)

        async def probe(name):
            """A pod that wants no GPU always fits, so its bind shows that the scheduler works."""
            await cluster.create([pod(name, SMALL, priorityClassName="high")])
            await cluster.wait_until(
                lambda: (seen := pods.items.get(("default", name))) and seen.spec.node_name,
                f"the bind of the pod {name}",
            )

        with cluster.running(scheduler, setting):
            await probe("first")
            await asyncio.sleep(SETTLE_SECONDS)
            start = time.monotonic()
            for run in runs.values():
                run.update(start)
            cluster.start(_arrive(cluster, runs.values(), start))
            end = start + ARRIVAL_SECONDS + AFTER_SECONDS
            await cluster.wait_until(lambda: time.monotonic() > end, "the end", time.monotonic)
            result = _result(list(runs.values()), time.monotonic())
            await probe("last")
            cluster.cancel_tasks()
            return result


async def _set_up(cluster, nodes, present):
    """The nodes come between the definitions and their use, which gives those time to take effect."""
    definition = next(yaml.safe_load_all(CRDS.read_text()))
    await cluster.create([definition, *priority_classes(), *gpu_nodes(nodes)])
    await cluster.create(run.new_pod(nodeName=node) for run in present for node in run.job.nodes)
    await cluster.create(group for run in present for group in run.job.groups())


async def _arrive(cluster, runs, start):
    for run in runs:
        if run.job.arrival is not None:
            await asyncio.sleep(max(start + run.job.arrival - time.monotonic(), 0))
            cluster.start(run.arrive())


def _result(runs, end):
    for run in runs:
        run.close(end)
    arrived = [run for run in runs if run.arrived_at]
    return Result(
        sum(run.partial_gpu_seconds for run in runs),
        max((spell for run in runs for spell in run.partial_spells), default=0),
        sum(run.evicted for run in runs),
        sum(run.is_stopped for run in runs),
        _waits([run for run in arrived if run.job.size > 1], end),
        _waits([run for run in arrived if run.job.size == 1], end),
    )


def _waits(runs, end):
    waits = sorted((run.started_at or end) - run.arrived_at for run in runs) or [math.nan]
    p95 = waits[math.ceil(0.95 * len(waits)) - 1]
    return Waits(len(runs), statistics.fmean(waits), p95, sum(not run.started_at for run in runs))
