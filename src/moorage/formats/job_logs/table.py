"""A job log as CSV or TSV. Exports have many columns, so those that are not known are left unread."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from moorage.formats.job_logs import values
from moorage.formats.job_logs.log import Allocation, JobLog
from moorage.formats.text.document import blame_line, file_error, file_warning
from moorage.formats.text.tables import TITLE_ROWS
from moorage.model import fields, limits, quantities
from moorage.model.errors import InvalidInput

_HEADINGS = {
    "id": ("job", "job_id", "jobid", "name"),
    "submit": ("submit_time", "submitted", "arrival", "timestamp"),
    "start": ("start_time",),
    "end": ("end_time",),
    "wait": ("wait_time",),
    "duration": ("run_time", "runtime", "elapsed"),
    "time_limit": ("timelimit", "limit"),
    "cpu": ("cpus", "num_cpus", "cores", "processors"),
    "memory": ("mem",),
    "gpu": ("gpus", "num_gpu", "num_gpus"),
    "nodes": ("num_nodes",),
    "tenant": ("account", "team", "group", "project", "cluster"),
    "user": (),
    "partition": (),
    "priority": (),
    "preemptible": (),
}
_FIELDS = {word: name for name, others in _HEADINGS.items() for word in (name, *others)}
_UNREAD = ("", "gpu_time", "state", "status")  # known to say nothing more, so they get no warning
_NUMERIC = ("submit", "start", "end", "wait", "duration", "time_limit", "cpu", "memory", "gpu")
_MISSING = ("", "na", "n/a", "nan", "none", "null")
_NEEDED = (("submit",), ("duration", "end"), ("cpu", "gpu"))
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read(log: JobLog, text: str) -> None:
    delimiter, first, titles = _find_headings(log.name, text)
    with blame_line(log.name, first):
        columns = _columns(titles)
    unread = [
        t for i, t in enumerate(titles) if i not in columns.values() and _word(t) not in _UNREAD
    ]
    if unread:
        file_warning(log.name, first, f"these columns are not read: {', '.join(unread)}")
    width = max(columns.values()) + 1
    for line, row in _rows(log.name, text, delimiter):
        if line > first and row != titles and not row[0].startswith("#"):
            with blame_line(log.name, line):
                if len(row) < width or any(row[len(titles) :]):
                    raise InvalidInput(f"has {len(row)} cells under {len(titles)} headings")
                cells = {name: (titles[index], row[index]) for name, index in columns.items()}
                _add(log, line, cells, delimiter)


def _rows(
    name: str, text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise file_error(name, reader.line_num, f"not valid CSV: {error}") from None


def _word(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.lower())


def _find_headings(name: str, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, the line and the cells of the row that has the most headings that we know."""
    candidates = (
        (delimiter, line, row)
        for delimiter in ",;\t|"
        for line, row in islice(_rows(name, text[: 2**16], delimiter, strict=False), TITLE_ROWS)
    )

    def known(candidate: tuple[str, int, list[str]]) -> int:
        return len(_FIELDS.keys() & map(_word, candidate[2]))

    best = max(candidates, key=known, default=None)
    if best is None or not known(best):
        forms = "SWF, sacct -P with its headings, sacct --json, or a table like submit,duration,gpu"
        raise file_error(name, 1, f"is not a job log; give {forms}")
    return best


def _columns(titles: list[str]) -> dict[str, int]:
    """Of several headings for one field, the first in `_HEADINGS` is read."""
    words, columns = [_word(title) for title in titles], dict[str, int]()
    for word, name in _FIELDS.items():
        if words.count(word) > 1:
            raise InvalidInput(f"has the column {word!r} twice; keep one")
        if word in words:
            columns.setdefault(name, words.index(word))
    for names in _NEEDED:
        if columns.keys().isdisjoint(names):
            raise InvalidInput(f"has no column {' or '.join(names)}; add one")
    if "duration" not in columns and "start" not in columns:
        raise InvalidInput("has the column end without start; add start, or duration")
    return columns


def _add(log: JobLog, line: int, cells: dict[str, tuple[str, str]], delimiter: str) -> None:
    def value(name: str, parse: Callable[..., Any], *arguments: object) -> Any:
        title, text = cells.get(name, ("", ""))
        if text.lower() in _MISSING:
            return None
        if name in _NUMERIC and delimiter != ",":
            text = fields.field(title, _with_decimal_point, text)
        return fields.field(title, parse, text, *arguments)

    submit, start, end = (value(name, values.moment) for name in ("submit", "start", "end"))
    run_time, wait = value("duration", values.duration), value("wait", values.duration)
    allocation = Allocation(
        cpu=value("cpu", _amount, "cpu") or 0,
        memory=value("memory", _amount, "memory") or 0,
        gpu=value("gpu", _amount, "gpu") or 0,
        nodes=value("nodes", fields.whole, 0, limits.NODES) or None,
        partition=value("partition", fields.name),
    )
    log.add(
        value("id", fields.name) or f"line {line}",
        submit=submit,
        run_time=end - start if run_time is None and None not in (start, end) else run_time,
        parts=(allocation,),
        time_limit=value("time_limit", _time_limit),
        wait=start - submit if wait is None and None not in (submit, start) else wait,
        user=value("user", fields.name),
        account=value("tenant", fields.name),
        priority=value("priority", fields.whole, -limits.PRIORITY, limits.PRIORITY) or 0,
        preemptible=value("preemptible", fields.flag) or False,
    )


def _with_decimal_point(text: str) -> str:
    """Where commas do not split cells, a spreadsheet may use either sign for either purpose."""
    if _THOUSANDS.fullmatch(text):
        raise InvalidInput(
            f"{text!r} could be thousands or decimals; "
            "save it without thousands separators, and with other than three decimals"
        )
    return text.replace(",", ".")


def _amount(text: str, resource: str) -> int:
    return -1 if text.startswith("-") else quantities.parse(resource, text)


def _time_limit(text: str) -> float | None:
    return None if text.lower() == "unlimited" else values.duration(text)
