"""A seeded load of GPU jobs for a full cluster of nodes with 8 GPUs.

The jobs that fill the cluster at the start and those that arrive come from one mix of shapes and
priorities. Most of the first never end. The others end as arrivals do, and free enough room that the
arrivals would use `LOAD` of it.
"""

import math
import random
from typing import NamedTuple

from kube_loads import PRIORITIES, item, pod, zoned_nodes

GPU, NODE_GPUS = "nvidia.com/gpu", 8
GROUP = "scheduling.x-k8s.io"
SHAPES = {
    (1, 1): 40,
    (1, 2): 20,
    (1, 4): 15,
    (1, 8): 15,
    (4, 8): 10,
}  # (pods, GPUs of each): % of jobs
PRIORITY_SHARES = (50, 35, 15)  # % of jobs, from low to high
ARRIVAL_SECONDS = 45
MEAN_SECONDS = 15  # of a job; durations are exponential, so what is left of a running one is too
LOAD = 0.9


class Job(NamedTuple):
    name: str
    size: int
    gpus: int  # of each pod
    priority: str
    seconds: float
    arrival: float | None = None
    nodes: tuple = ()  # if it is there at the start

    def pod(self, serial, **spec):
        labels = {"job": self.name} | ({f"{GROUP}/pod-group": self.name} if self.size > 1 else {})
        wanted = {"cpu": str(6 * self.gpus), "memory": f"{48 * self.gpus}Gi", GPU: str(self.gpus)}
        return pod(f"{self.name}-{serial}", wanted, labels, priorityClassName=self.priority, **spec)

    def groups(self):
        group = item(f"{GROUP}/v1alpha1", "PodGroup", self.name, spec={"minMember": self.size})
        return [group] if self.size > 1 else []


def gpu_nodes(count):
    return zoned_nodes(count, {"cpu": "64", "memory": "512Gi", GPU: str(NODE_GPUS)})


def jobs(nodes, pods):
    """Those that are there at the start, and then arrivals with about `pods` pods, in order."""
    draw = random.Random(0)

    def job(name):
        (shape,) = draw.choices(list(SHAPES), SHAPES.values())
        (priority,) = draw.choices(list(PRIORITIES), PRIORITY_SHARES)
        return Job(name, *shape, priority, draw.expovariate(1 / MEAN_SECONDS))

    arrivals = []
    while sum(arrival.size for arrival in arrivals) < pods:
        arrivals.append(
            job(f"new{len(arrivals)}")._replace(arrival=draw.uniform(0, ARRIVAL_SECONDS))
        )
    present = _fill(nodes, job)
    draw.shuffle(present)
    to_free = sum(j.size * j.gpus * j.seconds for j in arrivals) / ARRIVAL_SECONDS / LOAD
    for index, old in enumerate(present):
        if to_free <= 0:
            present[index] = old._replace(seconds=math.inf)
        to_free -= old.size * old.gpus
    return present + sorted(arrivals, key=lambda arrival: arrival.arrival)


def _fill(nodes, job):
    """By first fit, until no GPU is free."""
    free, placed = {f"n{i}": NODE_GPUS for i in range(nodes)}, []
    while free:
        new = job(f"old{len(placed)}")
        fitting = (name for name, gpus in free.items() if gpus >= new.gpus)
        chosen = tuple(name for _, name in zip(range(new.size), fitting, strict=False))
        if len(chosen) == new.size:
            placed.append(new._replace(nodes=chosen))
            for name in chosen:
                free[name] -= new.gpus
                if not free[name]:
                    del free[name]
    return placed
