"""The `moorage` command.

Exit status: 0 done, 1 a valid request that could not be met, 2 bad input, 3 a server or store failed.
"""

import io
import os
import sys
from collections.abc import Container
from pkgutil import resolve_name
from typing import Annotated

import typer

from moorage.cli.file_warnings import plain_warnings
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable
from moorage.store.base import StoreRefused

# Where each command is, and the first line of its help. Only the one that is run is imported.
COMMANDS = {
    "demo": ("demo.tour:demo", "Take a short tour on a sample fleet."),
    "place": ("workloads.place:place", "Place workloads in order, and say why any is refused."),
    "explain": (
        "workloads.questions:explain",
        "Show where a workload would go, and why not elsewhere.",
    ),
    "rank": (
        "workloads.questions:rank",
        "List every ready node by its score for a workload, best first.",
    ),
    "capacity": ("workloads.questions:capacity", "Count how many more of a workload fit."),
    "serve": ("daemons.serve:serve", "Keep a fleet in a store, and serve it over HTTP."),
    "agent": ("daemons.agent:agent", "Join this machine to a server, and keep it informed."),
    "apply": (
        "deployments.apply:apply",
        "Make a server's deployments, nodes and tenants match a file: all of it, or nothing.",
    ),
    "usage": ("usage:usage", "Show resource-hours, including those of what still runs."),
    "history": ("usage:history", "Show what happened to workloads, why, and who asked for it."),
    "events": ("events:events", "Print a server's changes as they happen."),
    "backup": ("daemons.serve:backup", "Save a store to one file, even while it is in use."),
    "restore": ("daemons.serve:restore", "Fill a new store, of either kind, from a backup."),
    "plan": ("plans.plan:app", "Plan moves on a copy of a fleet."),
    "replay": ("replays.group:app", "Compare strategies, policies or queue orders on a trace."),
    "gateway": (
        "daemons.gateway:app",
        "Route HTTP requests to the best worker, and stream the replies back.",
    ),
    "slurm": (
        "slurm_group:app",
        "Read and drain Slurm's nodes: over slurmrestd if it has a URL, else with scontrol.",
    ),
    "kube": ("daemons.kube:app", "Run beside Kubernetes."),
    "node": ("node_group:app", "A server's nodes, and their drains."),
    "workload": ("workloads.workload:app", "A server's workloads."),
    "deployment": (
        "deployments.deployment:app",
        "A server's deployments. `moorage apply` makes them.",
    ),
    "tenant": ("tenants:app", "A server's tenants."),
    "settings": ("settings:app", "A server's settings that change decisions."),
    "token": ("access:token_app", "A server's tokens."),
}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"moorage {version('moorage')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def build_app(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """A command that is not `wanted` is only listed."""
    app = typer.Typer(
        help="Place workloads, route requests and drain machines. Try: moorage demo",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, (place, summary) in COMMANDS.items():
        if name not in wanted and place.endswith("app"):
            app.add_typer(typer.Typer(help=summary, callback=lambda: None), name=name)
        elif name not in wanted:
            app.command(name, help=summary)(lambda: None)
        elif isinstance(found := resolve_name(f"moorage.cli.{place}"), typer.Typer):
            app.add_typer(found, name=name)
        else:
            app.command(name)(found)
    return app


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show
    words = sys.argv[1:] if arguments is None else arguments
    first = [word for word in words if not word.startswith("-")][:1]
    app = build_app(COMMANDS if "_MOORAGE_COMPLETE" in os.environ else first)
    try:
        with plain_warnings():
            app(arguments, prog_name="moorage")
    except MoorageError as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, (Unavailable, StoreRefused)):
            sys.exit(3)
        sys.exit(2 if isinstance(error, (InvalidInput, Denied)) else 1)
