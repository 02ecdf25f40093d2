"""The order of arrivals and departures in a replay: by the trace's own times, or inflated."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moorage.formats.workloads_file import Job
from moorage.model import limits
from moorage.model.errors import InvalidInput
from moorage.model.workload import Workload


class Step(NamedTuple):
    arrives: bool  # or else departs
    workloads: list[Workload]
    position: float  # seconds, or the demand that has arrived as a percentage of capacity


def by_time(jobs: Sequence[Job]) -> list[Step]:
    """At one instant, departures go first, but never before the job's own arrival."""
    events = []
    for number, job in enumerate(jobs):
        workloads, arrival = _renamed(job, number), job.arrival or 0.0
        events.append(((arrival, 1, number, 0), Step(True, workloads, arrival)))
        if job.departure is not None:
            order = job.departure, int(job.departure == arrival), number, 1
            events.append((order, Step(False, workloads, job.departure)))
    return [step for _, step in sorted(events, key=lambda event: event[0])]


def inflated(
    jobs: Sequence[Job],
    share: Callable[[Job], float],
    start: float,
    load: float,
    rng: random.Random,
) -> list[Step]:
    """The method of Weng et al.: shuffle, then draw more jobs or drop some, to reach `load`.

    `share` is a job's demand and `start` what is there already, as percentages of capacity.
    """
    shares = [(job, share(job)) for job in jobs]
    demand = sum(share for _, share in shares)
    if (load - start) / demand * sum(len(job.workloads) for job in jobs) > limits.WORKLOADS:
        raise InvalidInput(
            f"reaching {load:g}% takes over the limit of {limits.WORKLOADS:,} workloads; "
            "use a smaller fleet or a lower load"
        )
    drawn = rng.sample(shares, len(shares))
    total = start + demand
    while total < load:
        drawn.append(rng.choice(shares))
        total += drawn[-1][1]
    if len(drawn) == len(shares):
        while drawn and total - drawn[-1][1] >= load:  # the order is random, so the last one is too
            total -= drawn.pop()[1]
    steps, arrived = [], start
    for number, (job, percent) in enumerate(drawn):
        arrived += percent
        steps.append(Step(True, _renamed(job, number), arrived))
    return steps


def _renamed(job: Job, number: int) -> list[Workload]:
    """A job may be drawn twice, or share a name with what is in the fleet already."""
    return [
        workload.named(f"replay/{number}/{member}") for member, workload in enumerate(job.workloads)
    ]
