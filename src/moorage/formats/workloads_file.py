"""Workloads files: what to place, in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from moorage.formats import entries
from moorage.formats.entries import Entry
from moorage.formats.fleet_file import FleetFile
from moorage.formats.kubernetes.listing import Listing
from moorage.formats.kubernetes.pending import PendingPods, Unreadable
from moorage.formats.text.disk import PathLike
from moorage.formats.text.document import Document, file_error, file_warning
from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.gangs import Gang
from moorage.model.workload import Workload, spec_of

_OF_A_GANG = ("within", "near", "stop_together")
_EXTRAS = ("gang", *_OF_A_GANG, "arrival", "departure", "duration")


@dataclass(frozen=True, slots=True)
class Job:
    """What is placed in one step. Times are in seconds.

    With a `gang`, the workloads are its members. Without, they are only placed together.
    """

    index: int  # of its first entry in the file
    workloads: list[Workload]
    arrival: float | None
    departure: float | None
    gang: Gang | None = None


@dataclass(frozen=True)
class WorkloadsFile:
    document: Document
    entries: list[Entry[Workload]]
    unreadable: Sequence[Unreadable] = ()

    def jobs(self) -> list[Job]:
        """In order. A gang goes where its first member stands, and has that member's times."""
        jobs: list[Job] = []
        gangs: dict[object, Job] = {}
        members: dict[int, list[Entry[Workload]]] = {}  # by the index of a job
        for entry in self.entries:
            with self.document.blame("workloads", entry.index):
                times, gang = _times(entry.extras), field("gang", _gang, entry)
                if gang is None:
                    if stray := next((key for key in _OF_A_GANG if key in entry.extras), None):
                        raise InvalidInput(
                            "is for a gang; add gang: true, or a gang's name", (stray,)
                        )
                    jobs += [Job(entry.index, [copy], *times) for copy in entry.copies()]
                elif entry.count:
                    if gang not in gangs:
                        gangs[gang] = Job(entry.index, [], *times)
                        jobs.append(gangs[gang])
                    if len(gangs[gang].workloads) + entry.count > limits.GANG:
                        raise InvalidInput(f"is over the limit of {limits.GANG:,}", ("gang",))
                    gangs[gang].workloads.extend(entry.copies())
                    members.setdefault(gangs[gang].index, []).append(entry)
        return [
            replace(job, gang=self._as_gang(job, members[job.index]))
            if job.index in members
            else job
            for job in jobs
        ]

    def _as_gang(self, job: Job, members: list[Entry[Workload]]) -> Gang | None:
        """A `Gang` is made only where it is needed, since its members must agree in more."""
        given: dict[str, Any] = {}
        for entry in members:
            with self.document.blame("workloads", entry.index):
                own = {key: entry.extras[key] for key in _OF_A_GANG if key in entry.extras}
                alone = Gang("checked", [entry.value], **own)
                for key in own:
                    if given.setdefault(key, getattr(alone, key)) != getattr(alone, key):
                        raise InvalidInput("differs from an earlier entry's of this gang", (key,))
        if not (given or any(spec_of(entry.value).life.preemptible for entry in members)):
            return None
        first, entry_of = members[0], [entry for entry in members for _ in range(entry.count)]
        name = first.value.name if _gang(first) == first.index else first.extras["gang"]
        try:
            return Gang(name, job.workloads, **given)
        except InvalidInput as error:  # two members disagree
            _, position, *path = error.path
            with self.document.blame("workloads", entry_of[int(position)].index):
                raise InvalidInput(error.cause, tuple(path)) from None


def open_workloads(path: PathLike, fleet: FleetFile | None = None) -> WorkloadsFile:
    """Kubernetes objects take their volumes, priority classes and DaemonSets' nodes from `fleet`."""
    columns = entries.field_names(Workload, "count", *_EXTRAS)
    document = entries.open_document(path, "workloads", columns, limits.WORKLOADS)
    if isinstance(document, Listing):
        return _pending_pods(document, fleet)
    document = entries.sections(document, "workloads", ["workloads"])
    found = entries.entries(document, "workloads", Workload, _EXTRAS, limits.WORKLOADS)
    return WorkloadsFile(document, found)


def _pending_pods(listing: Listing, fleet: FleetFile | None) -> WorkloadsFile:
    cluster, nodes = (fleet.listing, fleet.nodes_in_service()) if fleet else (None, None)
    pods = PendingPods(listing, cluster, nodes)
    for line, namespace, name, cause in pods.unreadable:
        if not pods.requests and len(pods.unreadable) == 1:
            raise file_error(listing.name, line, f"{namespace}/{name}: {cause}")
        file_warning(listing.name, line, f"{namespace}/{name} is not placed: {cause}")
    found = [Entry(i, r.workload, r.copies, dict(r.gang)) for i, r in enumerate(pods.requests)]
    return WorkloadsFile(entries.of_listing(listing), found, pods.unreadable)


def read_workloads(path: PathLike) -> list[Workload]:
    """The workloads of a file, in order and with each `count` expanded."""
    return [workload for job in open_workloads(path).jobs() for workload in job.workloads]


def _gang(entry: Entry[Workload]) -> object:
    """`true` makes a gang of an entry's own copies. Entries with the same name for it share one."""
    name = fields.name(entry.extras.get("gang", False))
    if name.lower() in ("true", "yes", "false", "no"):
        return entry.index if fields.flag(name) else None
    return entry.value.tenant, name


def _times(extras: dict[str, Any]) -> tuple[float | None, float | None]:
    arrival = optional("arrival", _seconds, extras.get("arrival"))
    departure = optional("departure", _seconds, extras.get("departure"))
    duration = optional("duration", _seconds, extras.get("duration"))
    if duration is not None:
        if departure is not None:
            raise InvalidInput("stands in for departure; give only one of the two", ("duration",))
        departure = (arrival or 0) + duration
    if departure is not None and departure < (arrival or 0):
        raise InvalidInput("comes before its arrival", ("departure",))
    return arrival, departure


def _seconds(value: object) -> float:
    text = fields.text(value)
    try:
        seconds = float(text)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text)
            seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except ValueError:
            seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InvalidInput(f"expected seconds, or a time like 2026-03-01T09:30, not {quote(value)}")
    return seconds
