"""`moorage usage` and `moorage history`."""

import csv
import sys
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from moorage.cli import display, options, remote
from moorage.model.errors import InvalidInput
from moorage.model.quantities import STANDARD
from moorage.model.usage import HistoryEntry, Usage

REPORT_SECONDS = 120  # the server reads every live workload for one

# A spreadsheet runs a cell that starts with one of these, also in their full-width forms.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def usage(
    by: Annotated[
        str, Option(metavar="KEYS", help="tenant, day or labels' keys, as in tenant,gpu_model.")
    ] = "tenant",
    since: Annotated[
        str | None, Option(metavar="DAY", help="The first day (UTC): 2026-03-01, or 7d ago.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="DAY", help="The last day. Default: today.")
    ] = None,
    tenant: remote.TenantName = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show resource-hours, including those of what still runs."""
    if as_csv and as_json:
        raise InvalidInput("give --csv or --json, not both")
    with remote.client(timeout=REPORT_SECONDS) as client:
        report = client.usage(by=by, since=since, until=until, tenant=tenant)
    if as_json:
        remote.print_json(report)
    elif as_csv:
        _print_csv(report)
    else:
        _print_table(report)
    if report.omits_children:
        display.warn(
            "this has only the tenant's own workloads, while `tenant list` adds its children's. "
            "A child's usage is shown to that child, and to an administrator"
        )
    if report.upgraded_at is not None:
        when = datetime.fromtimestamp(report.upgraded_at, UTC)
        display.warn(f"usage is counted from the upgrade at {when:%Y-%m-%d %H:%M} UTC")
    for key in report.by:
        if report.rows and key != "tenant" and all(row.group[key] is None for row in report.rows):
            display.warn(f"no workload or node in this report has the label {key}")


def _resources(report: Usage) -> list[str]:
    """The standard ones, then any other that was used."""
    return [*STANDARD, *sorted({name for row in report.rows for name in row.hours} - {*STANDARD})]


def _heading(resource: str) -> str:
    return f"{resource}_gib_hours" if resource in ("memory", "disk") else f"{resource}_hours"


def _print_csv(report: Usage) -> None:
    resources = _resources(report)
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_as_text, [*report.by, *map(_heading, resources)]))
    for row in report.rows:
        group = [_as_text(row.group[key] or "") for key in report.by]
        writer.writerow([*group, *(round(row.hours.get(name, 0), 9) for name in resources)])


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _print_table(report: Usage) -> None:
    days = f"from {report.since} to" if report.since else "up to"
    if not report.rows:
        return display.say(f"Nothing was used {days} {report.until} (UTC).")
    used = [name for name in _resources(report) if any(name in row.hours for row in report.rows)]
    rows = [
        [
            *(row.group[key] or "-" for key in report.by),
            *(f"{row.hours.get(name, 0):,.2f}" for name in used),
        ]
        for row in report.rows
    ]
    # A label's key cannot start with >, which would align its column to the right.
    display.print_table([*report.by, *(f">{_heading(name)}" for name in used)], rows)
    return display.say(f"Whole days {days} {report.until} (UTC).", "dim")


def history(
    name: Annotated[str | None, Argument(help="A workload or a gang, or TENANT/NAME.")] = None,
    tenant: remote.TenantName = None,
    node: Annotated[str | None, Option(metavar="NAME", help="Only what was on this node.")] = None,
    limit: Annotated[int, Option(min=1, help="How many of the newest steps.")] = 50,
    everything: options.AllRows = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what happened to workloads, why, and who asked for it."""
    if name is not None:
        name, tenant = remote.split_name(name, tenant)
    with remote.client(timeout=REPORT_SECONDS) as client:
        found = client.history(
            name, tenant=tenant, node=node, limit=None if everything else limit + 1
        )
    entries = found if everything else found[-limit:]
    if as_json:
        return remote.print_json({"entries": entries, "has_older": len(found) > len(entries)})
    if not entries:
        return display.say("No history matches.")
    if len(found) > len(entries):
        display.say("... there are older steps; --all prints them", "dim")
    rows = [
        [
            display.log_time(entry.at),
            display.full_name(entry.tenant, entry.workload),
            _step_text(entry),
            entry.node or "",
            (entry.by or "").rpartition(" (")[0],
        ]
        for entry in entries
    ]
    return display.print_table(["time", "workload", "step", "node", "by"], rows)


def _step_text(entry: HistoryEntry) -> str:
    if entry.state == "ended":
        return f"ended: {entry.cause}"
    if entry.event == "stopping":
        return (
            f"preempted by {entry.preempted_by}"
            if entry.cause == "preempted"
            else f"stopping: {entry.cause}"
        )
    if entry.event == "replacing":
        return (
            f"moving to {entry.replaced_by}" if entry.replaced_by else f"replacing {entry.replaces}"
        )
    if entry.request is not None:
        return f"{entry.event}: {display.request_text(entry.request)}"
    return f"{entry.event}: {entry.fault}" if entry.fault else entry.event
