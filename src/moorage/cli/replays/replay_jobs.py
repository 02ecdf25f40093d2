"""`moorage replay jobs`."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

from msgspec import structs
from rich.progress import Progress
from typer import Argument, Option

from moorage.cli import display, local, options
from moorage.cli.display import count_text
from moorage.fleet.fleet import Fleet
from moorage.formats.job_logs.log import Causes, JobLog, LoggedJob
from moorage.formats.job_logs.reading import read_job_log
from moorage.formats.text.document import FileWarning, file_error
from moorage.model import fields, life
from moorage.model.errors import InvalidInput
from moorage.model.quantities import describe
from moorage.model.sharing import QueueOrder, VictimOrder
from moorage.replay import plot as plotting
from moorage.replay.job_metrics import Breakdown, Meter, Metrics
from moorage.replay.jobs import JobReplay

ORDERS: tuple[QueueOrder, ...] = get_args(QueueOrder)
VICTIM_ORDERS: tuple[VictimOrder, ...] = get_args(VictimOrder)
TENANT_BY = ("account", "user", "none")
MOST_NAMED = 3  # jobs, for each cause
MOST_CAUSES = 10


def jobs(
    fleet_path: options.FleetPath,
    log_path: Annotated[
        Path, Argument(metavar="LOG", help="SWF, sacct -P, sacct --json, or a CSV table.")
    ],
    order: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Repeat it. Default: {', '.join(ORDERS)}.")
    ] = None,
    tenant_by: Annotated[
        str | None,
        Option(metavar="FIELD", help="account, user or none. Default: account if the log has any."),
    ] = None,
    tenant: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this tenant's jobs. Repeat it.")
    ] = None,
    first: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N jobs.")] = None,
    preemptible: Annotated[
        bool, Option("--preemptible", help="Make every job preemptible.")
    ] = False,
    checkpoint: Annotated[
        str | None, Option(metavar="TIME", help="How often jobs save their work. Default: never.")
    ] = None,
    victim_order: Annotated[
        str | None, Option(metavar="NAME", help=f"One of {', '.join(VICTIM_ORDERS)}.")
    ] = None,
    exact_limits: Annotated[
        bool, Option("--exact-limits", help="Make each job's time limit its run time.")
    ] = False,
    strategy: local.StrategyName = None,
    profile: options.ProfileName = None,
    plot: options.Plot = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Replay a job log on a fleet, and compare the waits under each order of the queue."""
    orders = [
        fields.field("--order", fields.choice, n, ORDERS, "order") for n in options.names(order)
    ]
    tenant_by = fields.optional("--tenant-by", fields.choice, tenant_by, TENANT_BY, "field")
    settings: dict[str, Any] = {
        "strategy": strategy and local.strategy(strategy),
        "checkpoint": fields.optional("--checkpoint", life.duration, checkpoint),
        "victim_order": fields.optional(
            "--victim-order", fields.choice, victim_order, VICTIM_ORDERS, "order"
        ),
    }
    if plot is not None:
        plotting.check(plot)
    with warnings.catch_warnings():  # what runs on the nodes now plays no part in a replay
        warnings.filterwarnings("ignore", ".*(GPUs are in use|counts? as used)", FileWarning)
        fleet, _ = local.fleet(fleet_path, None, profile)
    log = read_job_log(log_path)
    chosen = _with_tenants(log.jobs, tenant_by, options.names(tenant))[:first]
    modelled = [(_modelled(job, preemptible, exact_limits), owner) for job, owner in chosen]
    replay = JobReplay(fleet, modelled, **settings)
    if not replay.submissions:
        cause, ids = next(iter(replay.skipped.items()))
        raise file_error(log.name, None, f"no job fits the fleet; job {ids[0]} is {cause}")

    meter = Meter(replay.submissions, replay.capacity)
    log.skipped.update(replay.skipped)
    runs = _compare(replay, meter, list(dict.fromkeys(orders or ORDERS)), log.skipped)
    nodes, capacity = len(fleet.nodes()), replay.capacity[meter.resource]
    if plot is not None:
        plotting.draw_waits(plot, runs, meter.resource)
    if as_json:
        method = {"jobs": len(replay.submissions), "nodes": nodes, "resource": meter.resource}
        causes = {"skipped": _causes_json(log.skipped), "adjusted": _causes_json(log.adjusted)}
        return display.print_json(method | causes | {"orders": _runs_json(runs)})
    amount = f"{describe(meter.resource, capacity)} {meter.resource}"
    display.say(
        f"{count_text(len(replay.submissions), 'job')} on {count_text(nodes, 'node')} with {amount}"
    )
    if replay.capacity["gpu"] and meter.resource != "gpu":
        display.say("the nodes have GPUs, and no job in the log has one")
    _print_notes(fleet, log, everything)
    return _print_runs(runs, meter.resource, everything)


def _with_tenants(
    logged: Sequence[LoggedJob], by: str | None, only: Sequence[str]
) -> list[tuple[LoggedJob, str | None]]:
    field = by or ("account" if any(job.account for job in logged) else "user")
    owned = [(job, None if field == "none" else getattr(job, field)) for job in logged]
    known = dict.fromkeys(owner for _, owner in owned if owner)
    if by in ("account", "user") and not known:
        raise InvalidInput(f"no job in the log has its {by}", ("--tenant-by",))
    for name in only:
        if name not in known:
            cause = f"no job has the tenant {fields.quote(name)}{fields.guess(name, known)}"
            raise InvalidInput(cause, ("--tenant",))
    return [(job, owner) for job, owner in owned if not only or owner in only]


def _modelled(job: LoggedJob, preemptible: bool, exact_limits: bool) -> LoggedJob:
    time_limit = max(job.run_time, 1) if exact_limits else job.time_limit
    return structs.replace(job, preemptible=preemptible or job.preemptible, time_limit=time_limit)


def _compare(
    replay: JobReplay, meter: Meter, orders: Sequence[QueueOrder], skipped: Causes
) -> dict[str, Breakdown]:
    runs = {"recorded": meter.recorded()}
    errors = display.console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        tasks = [progress.add_task(order, total=len(replay.submissions)) for order in orders]
        for order, task in zip(orders, tasks, strict=True):
            results = replay.run(order, partial(progress.advance, task))
            runs[order] = meter.replayed(results)
            for (job, _), result in zip(replay.submissions, results, strict=True):
                if result.end is None:
                    skipped[f"never finished under {order}"].append(job.id)
    return {name: run for name, run in runs.items() if run is not None}


def _causes_json(causes: Causes) -> list[dict[str, object]]:
    return [{"cause": cause, "jobs": ids} for cause, ids in causes.items()]


def _runs_json(runs: Mapping[str, Breakdown]) -> list[dict[str, object]]:
    return [
        {
            "order": name,
            **structs.asdict(run.total),
            "tenants": [{"tenant": t} | structs.asdict(own) for t, own in run.tenants.items()],
            "sizes": [{"size": size} | structs.asdict(own) for size, own in run.sizes.items()],
        }
        for name, run in runs.items()
    ]


def _print_notes(fleet: Fleet, log: JobLog, everything: bool) -> None:
    if out := sum(node.status != "ready" or bool(node.holds) for node in fleet.nodes()):
        display.say(f"counted as in service: {count_text(out, 'node')} now down or held")
    for verb, causes in (("left out", log.skipped), ("kept", log.adjusted)):
        commonest = sorted(causes.items(), key=lambda pair: -len(pair[1]))
        shown = commonest if everything else commonest[:MOST_CAUSES]
        for cause, ids in shown:
            named = ", ".join(ids[:MOST_NAMED]) + (", ..." if len(ids) > MOST_NAMED else "")
            display.say(f"{verb}: {count_text(len(ids), 'job')} {cause}: {named}")
        if more := sum(len(ids) for _, ids in commonest[len(shown) :]):
            display.say(f"{verb}: {more:,} more; --all says why")


def _print_runs(runs: Mapping[str, Breakdown], resource: str, everything: bool) -> None:
    has_losses = any(run.total.preemptions for run in runs.values())
    headings = ["order", ">jobs", ">wait\nmean", ">median", ">p95", ">max", ">slowdown", ">use"]
    headings += [">lost"] * has_losses

    def cells(name: str, own: Metrics) -> list[str]:
        waits = map(_time, (own.mean_wait, own.median_wait, own.p95_wait, own.max_wait))
        lost = ["-" if own.lost is None else f"{own.lost:.2f}%"] * has_losses
        return [name, f"{own.jobs:,}", *waits, f"{own.slowdown:,.1f}", f"{own.use:.1f}%", *lost]

    def print_groups(
        title: str, groups: Mapping[str, Mapping[Any, Metrics]], keys: list[Any]
    ) -> None:
        if len(keys) > 1:
            shown, hidden = display.head(keys, everything)
            rows = []
            for key in shown:
                own = [cells(name, group[key]) for name, group in groups.items() if key in group]
                rows += [["" if n else key or "(none)", *row] for n, row in enumerate(own)]
            display.say()
            display.print_table([title, *headings], rows, hidden)

    display.say()
    display.print_table(headings, (cells(name, run.total) for name, run in runs.items()))
    fullest = max(runs.values(), key=lambda run: run.total.jobs)
    tenants = sorted(fullest.tenants, key=lambda name: -fullest.tenants[name].use)
    print_groups("tenant", {name: run.tenants for name, run in runs.items()}, tenants)
    print_groups(resource, {name: run.sizes for name, run in runs.items()}, list(fullest.sizes))


def _time(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f}s"
    return f"{seconds / 60:.0f}m" if seconds < 3_600 else f"{seconds / 3_600:,.1f}h"
