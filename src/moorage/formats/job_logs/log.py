"""What every reader of job logs gives: the jobs, and those that were left out, with why."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from moorage.model import limits
from moorage.model.errors import InvalidInput

LATEST = 1e11  # seconds since 1970: a larger number is in milliseconds

Causes = defaultdict[str, list[str]]  # the ids of jobs, by a phrase that follows "3 jobs"


class Allocation(Struct, frozen=True, gc=False):
    """Totals over all `nodes`, in millicores, bytes and thousandths of a GPU.

    `nodes` is None where the log does not say how many there were.
    """

    cpu: int = 0
    memory: int = 0
    gpu: int = 0
    nodes: int | None = None
    partition: str | None = None


class LoggedJob(Struct, frozen=True, gc=False, kw_only=True):
    """Times are in seconds. `wait` is what the log recorded. A heterogeneous job has several `parts`."""

    id: str
    submit: float
    run_time: float
    parts: tuple[Allocation, ...]
    time_limit: float | None = None
    wait: float | None = None
    user: str | None = None
    account: str | None = None
    priority: int = 0
    preemptible: bool = False


@dataclass
class JobLog:
    """`skipped` has the jobs that are not in `jobs`, and `adjusted` those that differ from their record."""

    name: str
    jobs: list[LoggedJob] = field(default_factory=list)
    skipped: Causes = field(default_factory=lambda: defaultdict(list))
    adjusted: Causes = field(default_factory=lambda: defaultdict(list))

    def add(
        self,
        id: str,
        *,
        submit: float | None,
        run_time: float | None,
        parts: tuple[Allocation, ...],
        time_limit: float | None = None,
        wait: float | None = None,
        user: str | None = None,
        account: str | None = None,
        priority: int = 0,
        preemptible: bool = False,
    ) -> None:
        """Add a job, or count it as skipped if a value that a replay needs is None or negative."""
        amounts = [amount for part in parts for amount in (part.cpu, part.memory, part.gpu)]
        if submit is None or submit < 0:
            return self.skip(id, "with a missing or negative submit time")
        if run_time is None or run_time < 0:
            return self.skip(id, "with a missing or negative run time")
        if min(amounts) < 0 or not all(part.cpu or part.memory or part.gpu for part in parts):
            return self.skip(id, "with a missing or negative size")
        if submit >= LATEST or run_time > limits.SECONDS:
            raise InvalidInput("has a time that is too large to be in seconds")
        if time_limit is not None and not 0 < time_limit <= limits.SECONDS:
            if time_limit < 0:
                self.adjusted["with a negative time limit, taken as none"].append(id)
            time_limit = None
        if wait is not None and wait < 0:
            self.adjusted["with a negative recorded wait, taken as unknown"].append(id)
            wait = None
        if time_limit is not None and run_time > time_limit:
            self.adjusted["cut short at the time limit"].append(id)
        job = LoggedJob(
            id=id,
            submit=submit,
            run_time=min(run_time, time_limit or math.inf),
            parts=parts,
            time_limit=time_limit,
            wait=wait,
            user=user or None,
            account=account or None,
            priority=priority,
            preemptible=preemptible,
        )
        return self.jobs.append(job)

    def skip(self, id: str, cause: str) -> None:
        self.skipped[cause].append(id)
