"""`moorage kube schedule` and `moorage slurm sync`: the two that run beside Kubernetes."""

import asyncio
import gc
import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Option

from moorage import kube, listening
from moorage.cli import display, local, options
from moorage.cli.slurm import slurm as slurm_commands
from moorage.fleet.fleet import Fleet
from moorage.model import fields, life, selectors
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, quote
from moorage.model.sharing import QueueOrder, VictimOrder

if TYPE_CHECKING:
    from moorage.kube.api import Api

app = typer.Typer(help="Run beside Kubernetes.", no_args_is_help=True)

Kubeconfig = Annotated[
    str | None, Option(metavar="FILE", help="Default: KUBECONFIG, or the pod's own account.")
]


@app.command()
def schedule(
    strategy: local.StrategyName = None,
    name: Annotated[str, Option(help="The schedulerName of our pods, and our Lease.")] = "moorage",
    kubeconfig: Kubeconfig = None,
    preempt: Annotated[
        bool, Option("--preempt", help="Evict our pods for a higher priority or a guarantee.")
    ] = False,
    settings: Annotated[
        str | None, Option(metavar="FILE", help="Tenants' guarantees and quotas. It may be edited.")
    ] = None,
    queue_order: Annotated[str, Option(help="arrival, or fair.")] = "arrival",
    victim_order: Annotated[str, Option(help="fewest, newest or longest.")] = "fewest",
    max_grace: Annotated[str, Option(metavar="TIME", help="The most that a victim gets.")] = "10m",
    bind_timeout: Annotated[
        str,
        Option(metavar="TIME", help="Hold room this long for volumes, and for a leader's workers."),
    ] = "600s",
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Serve health, metrics and, with MOORAGE_DASHBOARD_TOKEN, a dashboard.",
        ),
    ] = None,
) -> None:
    """Bind the pods whose schedulerName is moorage."""
    new_fleet = partial(
        Fleet,
        strategy=None if strategy is None else local.strategy(strategy),
        history=10**9,  # the scheduler takes the change records as they come
        queue_order=field(
            "--queue-order", fields.choice, queue_order, get_args(QueueOrder), "order"
        ),
        victim_order=field(
            "--victim-order", fields.choice, victim_order, get_args(VictimOrder), "order"
        ),
        max_grace=field("--max-grace", life.duration, max_grace),
    )
    field("--name", _dns_name, name)
    timeout = field("--bind-timeout", life.duration, bind_timeout)
    address = fields.optional("--listen", listening.host_and_port, listen)
    secret = options.secret_in("MOORAGE_DASHBOARD_TOKEN")
    if secret and not address:
        raise InvalidInput(
            "is needed for a dashboard, which MOORAGE_DASHBOARD_TOKEN asks for", ("--listen",)
        )
    kube.check_extra()
    from moorage.kube import scheduler
    from moorage.kube.settings import SettingsFile

    file = SettingsFile(settings, preempt=preempt)
    dashboard = None
    if secret:
        from moorage.server.kube_dashboard import KubeDashboard

        dashboard = KubeDashboard(secret)
    given = scheduler.Options(name, new_fleet, file, preempt, timeout, address, dashboard)
    _run(kubeconfig, lambda api: scheduler.run(api, given))


def sync(
    selector: Annotated[str, Option(help="Of the slurmd pods, such as app=slurmd.")],
    namespace: Annotated[str | None, Option(help="Default: the context's.")] = None,
    interval: Annotated[str, Option(metavar="TIME", help="Between passes.")] = "5s",
    once: Annotated[bool, Option("--once", help="Make one pass, and say what it wrote.")] = False,
    owner: slurm_commands.Owner = "sync",
    kubeconfig: Kubeconfig = None,
    url: slurm_commands.Url = None,
    scontrol: slurm_commands.Scontrol = False,
    as_json: options.AsJson = False,
) -> None:
    """Keep slurmd pods and Slurm in step."""
    pause = field("--interval", life.duration, interval)
    if not field("--selector", selectors.selector, selector).requirements:
        raise InvalidInput("would take every pod for a Slurm node", ("--selector",))
    field("--namespace", _dns_name, namespace or "default")
    kube.check_extra()
    from moorage.kube import slurm_sync

    async def keep_in_step(api: "Api") -> None:
        loop = slurm_sync.Sync(api, slurm, namespace or api.namespace, selector)
        if not once:
            await loop.run(pause)
        counts = await loop.once()
        if as_json:
            display.print_json(counts)
        else:
            display.say(", ".join(f"{k.replace('_', ' ')}: {n:,}" for k, n in counts.items()))
        if counts["faults"]:
            raise typer.Exit(3)

    with slurm_commands.connect(url, scontrol, owner) as slurm:
        _run(kubeconfig, keep_in_step)


def _dns_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise InvalidInput(f"expected lower-case letters, digits and dashes, not {quote(name)}")


def _run(kubeconfig: str | None, program: Callable[["Api"], Awaitable[None]]) -> None:
    """Until it ends, or SIGTERM or SIGINT."""
    import uvloop

    from moorage.cli.daemons import logs
    from moorage.kube.api import Api

    async def main() -> None:
        if task := asyncio.current_task():
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            async with Api(kubeconfig) as api:
                await program(api)

    logs.as_json()
    gc.freeze()
    gc.set_threshold(50_000)  # a large cluster is many objects, and few of them are in cycles
    uvloop.run(main())
