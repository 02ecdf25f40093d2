"""The `moorage` command.

Exit status: 0 done, 1 a valid request that could not be met, 2 bad input, 3 a server or store failed.
"""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from moorage.cli import access, events, tenants, usage
from moorage.cli.daemons import agent, gateway, kube, serve
from moorage.cli.demo import tour
from moorage.cli.deployments import apply, deployment
from moorage.cli.drains import drain, roll
from moorage.cli.file_warnings import plain_warnings
from moorage.cli.nodes import node
from moorage.cli.plans import plan
from moorage.cli.replays import replay_jobs, replay_placement, replay_routing
from moorage.cli.slurm import slurm, slurm_drain
from moorage.cli.workloads import place, questions, workload
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable
from moorage.store.base import StoreRefused

app = typer.Typer(
    help="Place workloads, route requests and drain machines. Try: moorage demo",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(tour.demo)
app.command()(place.place)
app.command()(questions.explain)
app.command()(questions.rank)
app.command()(questions.capacity)
app.add_typer(plan.app, name="plan")
replay_placement.app.command()(replay_routing.routing)
replay_placement.app.command()(replay_jobs.jobs)
app.add_typer(replay_placement.app, name="replay")
app.command()(serve.serve)
app.command()(agent.agent)
app.add_typer(gateway.app, name="gateway")
slurm.app.command()(slurm_drain.drain)
slurm.app.command()(slurm_drain.reboot)
slurm.app.command()(kube.sync)
app.add_typer(slurm.app, name="slurm")
app.add_typer(kube.app, name="kube")
for _command in (drain.drain, drain.undrain, drain.drained, drain.pick, roll.roll):
    node.app.command()(_command)
app.add_typer(node.app, name="node")
app.add_typer(workload.app, name="workload")
app.command()(apply.apply)
app.add_typer(deployment.app, name="deployment")
app.add_typer(tenants.app, name="tenant")
app.add_typer(access.token_app, name="token")
app.command()(usage.usage)
app.command()(usage.history)
app.command()(events.events)
app.command()(serve.backup)
app.command()(serve.restore)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"moorage {version('moorage')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show
    try:
        with plain_warnings():
            app(arguments, prog_name="moorage")
    except MoorageError as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, (Unavailable, StoreRefused)):
            sys.exit(3)
        sys.exit(2 if isinstance(error, (InvalidInput, Denied)) else 1)
