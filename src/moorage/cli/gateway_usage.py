"""`moorage gateway usage`."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moorage.cli import display, options
from moorage.model.programs import printable

COLUMNS = ("requests", "failed", "estimated", "tokens_in", "tokens_cached", "tokens_out")


def usage(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Written by --usage-log.")],
    since: Annotated[
        datetime | None, Option(metavar="DAY", formats=["%Y-%m-%d"], help="The first day (UTC).")
    ] = None,
    until: Annotated[
        datetime | None, Option(metavar="DAY", formats=["%Y-%m-%d"], help="The last day.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Total the requests and tokens of each key and model."""
    from moorage.gateway.usage import records

    first, last = since.date() if since else date.min, until.date() if until else date.max
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for path in dict.fromkeys(map(Path.resolve, files)):
        for own in records.read(path):
            if first <= own.time.astimezone(UTC).date() <= last:
                sums = totals[own.key or "", own.model or ""]
                sums["requests"] += 1
                sums["failed"] += own.end in ("broken", "refused") or (own.status or 0) >= 400
                for column in COLUMNS[2:]:
                    sums[column] += getattr(own, column)
    rows = sorted(totals.items())
    if as_json:
        found = [
            {"key": key or None, "model": model or None, **sums} for (key, model), sums in rows
        ]
        return display.print_json({"usage": found})
    if not rows:
        return display.say("no requests")
    return display.print_table(
        ["key", "model", *(f">{column.replace('_', ' ')}" for column in COLUMNS)],
        (
            [*(printable(name) or "-" for name in names), *(f"{sums[c]:,}" for c in COLUMNS)]
            for names, sums in rows
        ),
    )
