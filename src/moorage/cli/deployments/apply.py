"""`moorage apply`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from moorage.cli import display, options, remote, waiting
from moorage.cli.deployments import progress
from moorage.formats.applied_file import AppliedFile
from moorage.model.deployments import Difference
from moorage.model.errors import InvalidInput

_DONE = {"add": "added", "change": "changed", "remove": "removed"}


def apply(
    file: Annotated[
        Path, Argument(metavar="FILE", help="YAML or JSON, with deployments, nodes or tenants.")
    ],
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would change.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Also remove what the file lacks, of the kinds that it has.")
    ] = False,
    wait: progress.UntilReady = False,
    timeout: remote.Timeout = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
) -> None:
    """Make a server's deployments, nodes and tenants match a file: all of it, or nothing."""
    max_wait, source = waiting.seconds(wait, timeout), AppliedFile(file)
    with remote.client() as client:
        try:
            differences = client.apply(
                **source.sections, prune=prune, dry_run=dry_run, tenant=tenant
            )
        except InvalidInput as error:
            raise source.locate(error) from None
        if not as_json:
            _print(differences, dry_run)
        awaited = source.sections.get("deployments", ()) if wait and not dry_run else ()
        keys = [(own.tenant or tenant, own.name) for own in awaited]
        found = progress.wait_until_ready(client, keys, max_wait, as_json)
    if as_json:
        remote.print_json({"differences": differences, "deployments": found})
    raise typer.Exit(int(any(own.state != "ready" for own in found)))


def _print(differences: list[Difference], dry_run: bool) -> None:
    for own in differences:
        done = f"{'would be ' * dry_run}{_DONE[own.action]}"
        replaced = f", and its replicas {'' if dry_run else 'are being '}replaced" * own.restarts
        display.say(f"{own.kind} {display.full_name(own.tenant, own.name)} {done}{replaced}")
        for change in own.changes:
            print(f"  {change}")
    if not differences:
        display.say("nothing to change")
