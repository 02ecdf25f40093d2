"""The Standard Workload Format of the Parallel Workloads Archive: 18 numbers a job, -1 if unknown."""

import re

from moorage.formats.job_logs import values
from moorage.formats.job_logs.log import Allocation, JobLog
from moorage.formats.text.document import blame_line
from moorage.model.errors import InvalidInput
from moorage.model.fields import field

FIELDS = 18
_UNKNOWN = -1
_CANCELLED = 5
_PARTIAL = (2, 3, 4)  # statuses of a line that is one stretch of a job, which has a line of its own
_READ = {
    2: "submit time", 3: "wait time", 4: "run time", 5: "allocated processors",
    8: "requested processors", 9: "requested time", 11: "status",
}  # fmt: skip
_FIRST_JOB = re.compile(r"(\s*;.*\n)*+\s*(-?[\d.]+[ \t]+){17}-?[\d.]+\s")


def is_swf(text: str) -> bool:
    return bool(_FIRST_JOB.match(text[: 2**16] + "\n"))


def read(log: JobLog, text: str) -> None:
    for line, content in enumerate(text.split("\n"), 1):
        if cells := content.partition(";")[0].split():
            with blame_line(log.name, line):
                _add(log, cells)


def _add(log: JobLog, cells: list[str]) -> None:
    if len(cells) != FIELDS:
        raise InvalidInput(
            f"has {len(cells)} fields, and the Standard Workload Format has {FIELDS}"
        )
    submit, wait, run_time, allocated, requested, time_limit, status = (
        field(name, values.number, cells[position - 1]) for position, name in _READ.items()
    )
    if status in _PARTIAL:
        return None
    if status == _CANCELLED and run_time <= 0:
        return log.skip(cells[0], "that never started")
    user, group, partition = (None if cells[n - 1] == "-1" else cells[n - 1] for n in (12, 13, 16))
    processors = requested if requested > 0 else allocated
    return log.add(
        cells[0],
        submit=submit,
        run_time=run_time,
        parts=(Allocation(cpu=round(processors * 1_000), partition=partition),),
        time_limit=None if time_limit == _UNKNOWN else time_limit,
        wait=None if wait == _UNKNOWN else wait,
        user=user,
        account=group,
    )
