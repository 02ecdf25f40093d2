"""`moorage deployment`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from moorage import listening
from moorage.cli import display, options, remote, waiting
from moorage.cli.deployments import progress
from moorage.model.deployments import DeploymentState, Replica, declared
from moorage.model.errors import InvalidInput

if TYPE_CHECKING:
    from moorage.client import Client

app = typer.Typer(help="A server's deployments. `moorage apply` makes them.", no_args_is_help=True)

Name = Annotated[str, Argument(metavar="NAME", help="Or TENANT/NAME, as listings print it.")]


@app.command("list")
def list_deployments(
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """List deployments."""
    with remote.client() as client:
        found = client.deployments(tenant=tenant)
    if as_json:
        return remote.print_json({"deployments": found})
    if not found:
        return display.say("no deployments")
    shown, hidden = display.head(found, everything)
    rows = (
        [
            display.full_name(d.tenant, d.name),
            f"{d.ready}/{d.wanted}",
            str(d.revision),
            d.state,
            d.cause or "",
        ]
        for d in shown
    )
    return display.print_table(["deployment", ">ready", ">revision", "state", ""], rows, hidden)


@app.command()
def show(
    name: Name,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Show a deployment's replicas, what it waits for, and why any has failed."""
    name, tenant = remote.split_name(name, tenant)
    with remote.client() as client:
        found = client.deployment(name, tenant=tenant)
    if as_json:
        return remote.print_json(found)
    bounds = declared(found.deployment).replicas
    follows = f", from {bounds.min} to {bounds.max} with one for each {bounds.in_flight} requests"
    remote.print_fields(
        [
            ("deployment", display.full_name(found.tenant, found.name)),
            ("state", found.state),
            ("cause", found.cause),
            ("revision", found.revision),
            ("ready", f"{found.ready} of {found.wanted}{follows * (bounds.min < bounds.max)}"),
        ]
    )
    shown, hidden = display.head(found.replicas, everything)
    if shown:
        display.say()
        display.print_table(
            ["replica", ">revision", "state", "where", "workload"], map(_row, shown), hidden
        )
    for failure in progress.latest_first(found)[: None if everything else 3]:
        display.say()
        waits = found.state != "stalled" and failure.retry_at > time.time()
        retry = f"; next start {remote.moment(failure.retry_at)}" * waits
        display.say(f"{failure.replica} {failure.cause}, on {failure.node}{retry}")
        for line in failure.last_lines:
            print(f"  | {line}")
    return None


def _row(replica: Replica) -> list[str]:
    members = replica.placements
    ports = [
        f" at {listening.url_of('', p.address, p.port)[3:]}" if p.address and p.port else ""
        for p in members
    ]
    where = dict.fromkeys(
        f"{p.node}{port}" for p, port in zip(members, ports, strict=True) if p.node
    )
    state = f"{replica.state} ({replica.cause})" if replica.cause else replica.state
    workload = "".join(first.workload for first in members[:1])
    workload += f" and {len(members) - 1} more" * (len(members) > 1)
    return [replica.name, str(replica.revision), state, "\n".join(where), workload]


def _change(
    act: Callable[["Client", str, str | None], DeploymentState],
    name: str,
    tenant: str | None,
    max_wait: float,
    as_json: bool,
) -> None:
    name, tenant = remote.split_name(name, tenant)
    with remote.client() as client:
        found = act(client, name, tenant)
        if max_wait:
            (found,) = progress.wait_until_ready(client, [(tenant, name)], max_wait, as_json)
    if as_json:
        remote.print_json(found)
    elif not max_wait:
        display.say(progress.headline(found))
    raise typer.Exit(int(bool(max_wait) and found.state != "ready"))


@app.command()
def scale(
    name: Name,
    replicas: Annotated[int | None, Argument(metavar="N", help="A fixed number.")] = None,
    least: Annotated[
        int | None, Option("--min", help="Or a range that follows the requests.")
    ] = None,
    most: Annotated[int | None, Option("--max")] = None,
    in_flight: Annotated[int | None, Option(help="Requests for each replica.")] = None,
    quiet: Annotated[str | None, Option(metavar="TIME", help="Before it scales down.")] = None,
    wait: progress.UntilReady = False,
    timeout: remote.Timeout = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
) -> None:
    """Set the number of replicas, or a part of their range, until the file is next applied."""
    given = options.given(min=least, max=most, in_flight=in_flight, quiet=quiet)
    if (replicas is None) == (not given):
        raise InvalidInput("give either a number, or --min, --max and --in-flight")

    def act(client: "Client", name: str, tenant: str | None) -> DeploymentState:
        if replicas is not None:
            return client.scale(name, replicas, tenant=tenant)
        known: Any = client.deployment(name, tenant=tenant).deployment.to_dict()["replicas"]
        return client.scale(name, (known if isinstance(known, dict) else {}) | given, tenant=tenant)

    _change(act, name, tenant, waiting.seconds(wait, timeout), as_json)


def _replacing(verb: str) -> Callable[..., None]:
    def command(
        name: Name,
        wait: progress.UntilReady = False,
        timeout: remote.Timeout = None,
        tenant: remote.TenantName = None,
        as_json: options.AsJson = False,
    ) -> None:
        def act(client: "Client", name: str, tenant: str | None) -> Any:
            found = getattr(client, verb)(name, tenant=tenant)
            if verb == "rollback" and not as_json:
                display.say(f"returning to revision {found.revision}")
            return found

        _change(act, name, tenant, waiting.seconds(wait, timeout), as_json)

    return command


app.command("restart", help="Replace the replicas as an update would.")(_replacing("restart"))
app.command("rollback", help="Return to what the last update started from.")(_replacing("rollback"))


@app.command()
def remove(name: Name, tenant: remote.TenantName = None) -> None:
    """Forget a deployment. Its replicas finish their requests, and stop."""
    bare_name, tenant = remote.split_name(name, tenant)
    with remote.client() as client:
        client.remove_deployment(bare_name, tenant=tenant)
    display.say(f"{name} is removed")
