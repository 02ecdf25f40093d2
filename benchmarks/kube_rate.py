"""Times one scheduler on a new cluster, in which the pods already wait.

The clock and the count of CPU run from the scheduler's first write to a pod, a claim or a volume, to its
last bind. A scheduler may decide much before it writes, so both are also given from its start.
"""

import time
from typing import NamedTuple

import uvloop
from kube_cluster import PODS, Pod, cpu_seconds, is_deletion, new_cluster, path_of

from moorage.formats.kubernetes import objects

CLAIMED = {"ResourceClaim", "PersistentVolume", "PersistentVolumeClaim"}  # written before a bind


class Result(NamedTuple):
    bound: dict  # the node of each pod
    evicted: int
    pods_per_second: float
    cpu_ms: float
    total_pods_per_second: float  # from its start
    total_cpu_ms: float
    mib: float


class Mark(NamedTuple):
    at: float
    cpu: float


class Status(objects.Object):
    phase: str = ""


class Claimed(objects.Resource):
    status: Status | None = None


class Observer:
    """Follows the watches, and ends each deletion at once in place of a kubelet."""

    def __init__(self, cluster):
        self._cluster, self._claim_watches = cluster, []
        self.bound, self.evicted = {}, 0
        self.first_write = self.last_bind = None

    async def follow(self, items):
        """Returns once nothing but a scheduler has anything to write."""
        for kind, path in {i["kind"]: path_of(i) for i in items if i["kind"] in CLAIMED}.items():
            informer, task = await self._cluster.watch(path, Claimed, self._changed)
            self._claim_watches.append(task)
            if kind == "PersistentVolume":
                await self._wait_for_volumes(informer.items.values())
        await self._cluster.watch(PODS, Pod, self._pod_changed)

    async def _wait_for_volumes(self, volumes):
        def unavailable():
            return sum(volume.status.phase != "Available" for volume in volumes)

        await self._cluster.start_controllers()
        await self._cluster.wait_until(lambda: not unavailable(), "the volumes", unavailable)

    def _mark(self):
        return Mark(time.monotonic(), cpu_seconds(self._cluster.scheduler))

    def _changed(self, old, new):
        if self._cluster.scheduler and not self.first_write and old != new:
            self.first_write = self._mark()
            for task in self._claim_watches:  # they would only take CPU from here on
                task.cancel()

    def _pod_changed(self, old, new):
        self._changed(old, new)
        if is_deletion(old, new):
            self.evicted += 1
            self._cluster.start(self._cluster.end_pod(old.metadata.name))
        elif old and new and new.spec.node_name and not old.spec.node_name:
            self.bound[new.metadata.name], self.last_bind = new.spec.node_name, self._mark()


def schedule(items, pods, scheduler, setting, name="scheduler", seconds=None, quiet=None):
    """Until every pod is bound, or `seconds` after the first write, or `quiet` after the last bind."""

    async def run():
        async with new_cluster(name) as cluster:
            await cluster.create([*items, *pods])
            seen = Observer(cluster)
            await seen.follow(items)

            def is_done():
                now = time.monotonic()
                return len(seen.bound) > 1 and (
                    len(seen.bound) == len(pods)
                    or (seconds and now > seen.first_write.at + seconds)
                    or (quiet and now > seen.last_bind.at + quiet)
                )

            def progress():
                return f"{len(seen.bound)} of {len(pods)} bound, {seen.evicted} evicted"

            start = Mark(time.monotonic(), 0)
            with cluster.running(scheduler, setting) as process:
                await cluster.wait_until(is_done, "the binds", progress)
                cluster.cancel_tasks()
                figures = _since(seen.first_write, seen) + _since(start, seen)
                return Result(seen.bound, seen.evicted, *figures, process.memory_info().rss / 2**20)

    return uvloop.run(run())


def _since(mark, seen):
    count, end = len(seen.bound), seen.last_bind
    return count / (end.at - mark.at), 1e3 * (end.cpu - mark.cpu) / count
