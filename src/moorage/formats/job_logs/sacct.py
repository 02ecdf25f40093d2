"""Slurm's accounting, as `sacct -P` and `sacct --json` print it.

A job's steps run inside its allocation, and are passed over. Each task of an array is a job, and so is each
run of a job that was requeued. The components of a heterogeneous job make one job. A job arrives when it
becomes eligible, since no scheduler could have started it while it was held or waited for another.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from moorage.formats.job_logs import values
from moorage.formats.job_logs.log import Allocation, JobLog
from moorage.formats.job_logs.sacct_cells import IDS, SIZES, Layout, find_layout
from moorage.formats.slurm import slurm_gres, slurm_nodes
from moorage.formats.text.document import blame_line, file_error, file_warning
from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.quantities import DEVICE, MIB

COMMAND = (
    "sacct -aDXP -S now-30days -o "
    "JobID,User,Account,Partition,Submit,Eligible,Start,End,Elapsed,Timelimit,AllocTRES,State"
)
YEAR = 365 * 86_400  # the time limit that Slurm records for a job that has none

_NEEDED = (IDS, ("Submit", "Eligible"), ("Start",), ("Elapsed", "ElapsedRaw", "End"), SIZES)
_UNSET = ("", "unknown", "none", "unlimited", "partition_limit", "invalid")
_ALIGNED = re.compile(r"^.*\bJobID(Raw)?\b.*\n-+ -", re.MULTILINE)
_HEADLESS = re.compile(r"\d[\d_+]*\|.*\|\d{4}-\d\d-\d\dT")


class _Record(Struct, gc=False, kw_only=True):
    """A job, or one component of a heterogeneous job. `start` is None if it never started."""

    id: str
    line: int | None
    arrival: float | None
    start: float | None
    elapsed: float | None
    time_limit: float | None
    is_running: bool
    allocation: Allocation
    user: str | None
    account: str | None


def is_text(text: str) -> bool:
    start = text[: 2**14]
    return bool(find_layout(start) or _ALIGNED.search(start) or _HEADLESS.match(start))


def read_text(log: JobLog, text: str) -> None:
    if (layout := find_layout(text)) is None:
        lacks = "its headings" if _HEADLESS.match(text) else "-P, which cuts long values short"
        raise file_error(log.name, 1, f"is from sacct without {lacks}; save {COMMAND}")
    first = layout.line
    columns = {title.lower(): index for index, title in enumerate(layout.titles)}
    for names in _NEEDED:
        if not any(name.lower() in columns for name in names):
            raise file_error(log.name, first, f"has no column {names[0]}; save {COMMAND}")
    if columns.keys().isdisjoint(("timelimit", "timelimitraw")):
        file_warning(log.name, first, "has no column Timelimit, so no job can be backfilled")
    _add_all(log, _text_records(log, text.split("\n")[first:], layout, columns))


def _text_records(
    log: JobLog, lines: list[str], layout: Layout, columns: dict[str, int]
) -> Iterator[_Record]:
    id_column = columns.get("jobid", columns.get("jobidraw", 0))
    name_column = columns.get("jobname")
    titles, last_id = layout.titles, None
    limit_column = columns.get("timelimit", columns.get("timelimitraw"))
    for line, content in enumerate(lines, layout.line + 1):
        with blame_line(log.name, line):
            cells = layout.cells(content)
        if not any(cells) or cells == titles or cells[0].startswith("sacct: "):
            continue
        extra = len(cells) - len(titles)
        if extra > 0 and name_column is not None and "submitline" not in columns:
            del cells[name_column : name_column + extra]  # sacct does not quote a | in a job's name
        elif extra < 0:
            cause = (
                f"has {len(cells)} of {len(titles)} cells; it is cut off, or a value has a newline"
            )
            raise file_error(log.name, line, cause)
        elif extra:
            log.skip(f"line {line}", "with the delimiter inside a value")
            continue
        # A spreadsheet saves the step 7.0 as 7. It follows its job, and has no time limit.
        id = cells[id_column]
        if "." not in id and not (
            id == last_id and limit_column is not None and not cells[limit_column]
        ):
            last_id = id
            with blame_line(log.name, line):
                yield _from_cells(line, id, cells, titles, columns)


def _from_cells(
    line: int, id: str, cells: list[str], titles: list[str], columns: dict[str, int]
) -> _Record:
    def value(parse: Callable[[str], Any], *names: str) -> Any:
        """Of the first of these columns that is set."""
        for name in names:
            if (index := columns.get(name)) is not None and cells[index].lower() not in _UNSET:
                return fields.field(titles[index], parse, cells[index])
        return None

    start, end = value(values.moment, "start"), value(values.moment, "end")
    elapsed = value(values.duration, "elapsedraw", "elapsed")
    if elapsed is None and None not in (start, end):
        elapsed = end - start - (value(values.duration, "suspended") or 0)
    tres = value(_tres, "alloctres", "reqtres") or {}
    tres.setdefault("cpu", value(_count, "alloccpus", "ncpus") or 0)
    tres.setdefault("node", value(_count, "allocnodes", "nnodes") or 0)
    # A job that was cancelled as it waited may have that time as its start.
    is_unallocated = elapsed == 0 and not (
        value(_tres, "alloctres") or value(_count, "alloccpus", "ncpus")
    )
    return _Record(
        id=fields.field("JobID", fields.name, id),
        line=line,
        arrival=value(values.moment, "eligible", "submit"),
        start=None if is_unallocated else start,
        elapsed=elapsed,
        time_limit=value(_time_limit, "timelimitraw", "timelimit"),
        is_running="end" in columns and end is None,
        allocation=_allocation(tres, value(str, "partition")),
        user=value(fields.name, "user"),
        account=value(fields.name, "account"),
    )


def _time_limit(text: str) -> float:
    """A bare number is minutes, as in `TimelimitRaw` and in the `Timelimit` of `sacct -c`."""
    return values.duration(text) if ":" in text else 60 * values.number(text)


def _count(text: str) -> int:
    """sacct writes 2,048 nodes as `2K`."""
    return _tres(f"count={text}")["count"]


def _tres(text: str) -> dict[str, int]:
    """By name, and a typed GRES by `name:type`. Memory is in bytes."""
    listed, found = slurm_gres.parse(text), {}
    unclear = [*listed.unreadable, *(item.text for item in listed.items if not item.has_count)]
    for item in unclear:
        if "=" not in item or item.startswith(("cpu=", "mem=", "node=", "gres/gpu=", "count=")):
            raise InvalidInput(f"{fields.quote(item.removeprefix('count='))} is not an amount")
    for gres in listed.items:
        is_bare_memory = gres.name == "mem" and gres.text[-1].isdigit()
        key = f"{gres.name}:{gres.type}" if gres.type else gres.name
        found[key] = gres.amount * (MIB if is_bare_memory else 1)
    return found


def _allocation(tres: dict[str, int], partition: str | None) -> Allocation:
    """TRES count a GPU under its name and again under its type, and a site may track only one of them."""
    typed = sum(count for name, count in tres.items() if name.startswith("gpu:"))
    return Allocation(
        cpu=tres.get("cpu", 0) * 1_000,
        memory=tres.get("mem", 0),
        gpu=tres.get("gpu", typed) * DEVICE,
        nodes=fields.field("node", fields.whole, tres.get("node", 0), 0, limits.NODES) or None,
        partition=partition,
    )


Number = int | dict[str, Any] | None  # as `slurm_nodes.number` takes it


class _Times(Struct):
    submission: Number = None
    eligible: Number = None
    start: Number = None
    end: Number = None
    elapsed: Number = None
    limit: Number = None  # minutes


class _Resource(Struct):
    type: str
    name: str | None = None
    count: int | None = None


class _Resources(Struct):
    allocated: list[_Resource] = []


class _Het(Struct):
    job_id: Number = None
    job_offset: Number = None


class _Array(Struct):
    job_id: Number = None
    task_id: Number = None


class _Job(Struct):
    job_id: int
    time: _Times
    tres: _Resources
    het: _Het | None = None
    array: _Array | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None


class _Listing(Struct):
    jobs: list[_Job]
    errors: list[Any] = []


def read_json(log: JobLog, text: str) -> None:
    try:
        listing = msgspec.json.decode(text, type=_Listing)
    except (msgspec.DecodeError, RecursionError) as error:
        cause = str(error).replace("`", "").replace("$.", "")
        raise file_error(log.name, None, f"is not the whole of sacct --json: {cause}") from None
    if listing.errors:
        file_warning(log.name, None, "Slurm gave errors with this listing, so jobs may be missing")
    with blame_line(log.name, None):
        _add_all(log, (fields.field(f"job {job.job_id}", _from_json, job) for job in listing.jobs))


def _from_json(job: _Job) -> _Record:
    def when(value: Number) -> int | None:
        """A time that is not set is 0, or one of the two highest numbers of 32 bits."""
        seconds = slurm_nodes.number(value)
        return seconds if seconds and seconds < 2**32 - 2 else None

    id, time = str(job.job_id), job.time
    if job.het and (leader := slurm_nodes.number(job.het.job_id)):
        id = f"{leader}+{slurm_nodes.number(job.het.job_offset) or 0}"
    elif job.array and (task := slurm_nodes.number(job.array.task_id)) is not None:
        id = f"{slurm_nodes.number(job.array.job_id)}_{task}"
    tres = {
        (item.name or "" if item.type == "gres" else item.type): item.count or 0
        for item in job.tres.allocated
    }
    tres["mem"] = tres.get("mem", 0) * MIB
    minutes = when(time.limit)
    return _Record(
        id=id,
        line=None,
        arrival=when(time.eligible) or when(time.submission),
        start=when(time.start) if job.tres.allocated else None,
        elapsed=slurm_nodes.number(time.elapsed),
        time_limit=minutes and 60 * minutes,
        is_running=when(time.end) is None,
        allocation=_allocation(tres, job.partition),
        user=fields.optional("user", fields.name, job.user or None),
        account=fields.optional("account", fields.name, job.account or None),
    )


def _add_all(log: JobLog, records: Iterable[_Record]) -> None:
    """A record that comes twice, as where two periods of a log overlap, counts once."""
    jobs: dict[tuple[str, float | None], dict[object, _Record]] = {}
    for record in records:
        own = jobs.setdefault((record.id.partition("+")[0], record.start), {})
        own[record.id] = record
    for (id, start), own in jobs.items():
        components = sorted(own.values(), key=lambda record: record.id)
        if start is None:
            log.skip(id, "that never started")
            continue
        first = components[0]
        arrival = max((c.arrival for c in components if c.arrival is not None), default=None)
        time_limit = max(c.time_limit or YEAR for c in components)
        before = len(log.jobs)
        with blame_line(log.name, first.line):
            log.add(
                id,
                submit=arrival,
                run_time=max(
                    (c.elapsed for c in components if c.elapsed is not None), default=None
                ),
                parts=tuple(component.allocation for component in components),
                time_limit=None if time_limit == YEAR else time_limit,
                wait=None if arrival is None else start - arrival,
                user=first.user,
                account=first.account,
            )
        if len(log.jobs) > before and any(component.is_running for component in components):
            log.adjusted["still running, with the time so far"].append(id)
