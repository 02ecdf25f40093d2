"""`moorage gateway`, and the commands that ask a server about gateways."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from moorage.cli import display, gateway_usage, options, remote
from moorage.gateway.settings import Settings
from moorage.gateway.settings import settings as read_settings
from moorage.model.errors import InvalidInput
from moorage.model.quantities import describe
from moorage.routing.router import POLICIES

app = typer.Typer(subcommand_metavar="[COMMAND]")

_DEFAULT = Settings()
_HEALTH = {True: "healthy", False: "failing", None: "unknown"}


def _option(metavar: str, help: str, default: object = None) -> Any:
    shown = f"{default:g}s" if metavar == "TIME" else default
    return Option(metavar=metavar, help=help if default is None else f"{help} Default: {shown}.")


@app.callback(invoke_without_command=True)
def gateway(
    context: typer.Context,
    listen: Annotated[
        str | None, _option("HOST:PORT", "Where to listen.", "127.0.0.1:7448")
    ] = None,
    policy: Annotated[
        str | None, _option("NAME", f"{', '.join(POLICIES)}.", _DEFAULT.policy)
    ] = None,
    worker: Annotated[list[str] | None, _option("URL", "A worker. Repeat it.")] = None,
    workers_file: Annotated[
        Path | None, _option("FILE", "Workers; read again when it changes.")
    ] = None,
    service: Annotated[
        list[str] | None, _option("[TENANT/]NAME", "Follow a service on MOORAGE_URL. Repeat it.")
    ] = None,
    tenant: remote.TenantName = None,
    name: Annotated[str | None, _option("NAME", "On the server; one process at a time.")] = None,
    cap: Annotated[int | None, _option("N", "The most requests in flight on a worker.")] = None,
    cache_tokens: Annotated[
        int | None, _option("N", "A worker's cache.", _DEFAULT.cache_tokens)
    ] = None,
    block_bytes: Annotated[
        int | None, _option("N", "Of a prompt's blocks.", _DEFAULT.block_bytes)
    ] = None,
    cache_events: Annotated[
        bool | None,
        Option("--cache-events", help="Follow the engines' caches. Implies prefix-aware."),
    ] = None,
    split_tokens: Annotated[
        int | None, _option("N", "Split a prompt with more uncached tokens.", _DEFAULT.split_tokens)
    ] = None,
    ratio: Annotated[
        int | None, _option("N", "CPU workers to an accelerator.", _DEFAULT.ratio)
    ] = None,
    keys: Annotated[Path | None, _option("FILE", "Clients' keys, one on a line; reloaded.")] = None,
    usage_log: Annotated[
        Path | None, _option("FILE", "Add a record of each request's tokens.")
    ] = None,
    tls_cert: Annotated[str | None, _option("FILE", "A PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, _option("FILE", "Its private key.")] = None,
    worker_ca: Annotated[str | None, _option("FILE", "A PEM file to trust for workers.")] = None,
    health_path: Annotated[str | None, _option("PATH", "Or none.", _DEFAULT.health_path)] = None,
    metrics_path: Annotated[
        str | None, _option("PATH", "Of an engine's gauges, or none.", _DEFAULT.metrics_path)
    ] = None,
    health_interval: Annotated[
        str | None, _option("TIME", "Between checks.", _DEFAULT.health_interval)
    ] = None,
    health_timeout: Annotated[
        str | None, _option("TIME", "Of silence, until a worker is down.", _DEFAULT.health_timeout)
    ] = None,
    retries: Annotated[
        int | None, _option("N", "On other workers; only one after it was sent.", _DEFAULT.retries)
    ] = None,
    queue: Annotated[
        int | None, _option("N", "The most that wait for room.", _DEFAULT.queue)
    ] = None,
    queue_timeout: Annotated[
        str | None, _option("TIME", "For room.", _DEFAULT.queue_timeout)
    ] = None,
    connect_timeout: Annotated[
        str | None, _option("TIME", "To connect to a worker.", _DEFAULT.connect_timeout)
    ] = None,
    first_byte_timeout: Annotated[
        str | None, _option("TIME", "For a reply to start.", _DEFAULT.first_byte_timeout)
    ] = None,
    stream_timeout: Annotated[
        str | None, _option("TIME", "For a reply that stalls.", _DEFAULT.stream_timeout)
    ] = None,
    client_timeout: Annotated[
        str | None, _option("TIME", "For a request to arrive.", _DEFAULT.client_timeout)
    ] = None,
    stop_timeout: Annotated[
        str | None, _option("TIME", "For streams, after SIGTERM.", _DEFAULT.stop_timeout)
    ] = None,
    max_header: Annotated[
        str | None, _option("SIZE", "Of a request's head.", describe("memory", _DEFAULT.max_header))
    ] = None,
    max_body: Annotated[
        str | None, _option("SIZE", "Of a request's body.", describe("memory", _DEFAULT.max_body))
    ] = None,
    max_buffered: Annotated[
        str | None, _option("SIZE", "Of all bodies.", describe("memory", _DEFAULT.max_buffered))
    ] = None,
    max_connections: Annotated[
        int | None, _option("N", "Of clients.", _DEFAULT.max_connections)
    ] = None,
    access_log: Annotated[bool, Option("--access-log", help="Log each request.")] = False,
) -> None:
    """Route HTTP requests to the best worker, and stream the replies back."""
    flags = {key: value for key, value in context.params.items() if value not in (None, ())}
    if context.invoked_subcommand is not None:
        if flags != {"access_log": False}:
            raise InvalidInput(
                f"give the options after {context.invoked_subcommand}, not before it"
            )
        return
    from moorage.cli.daemons import logs
    from moorage.gateway import serving

    if service:
        flags |= _split_services(service, tenant)
    chosen = read_settings(flags)
    logs.as_json()
    serving.serve(chosen)


def _split_services(given: list[str], tenant: str | None) -> dict[str, object]:
    """Workers are known by their workloads' names, which are unique only within a tenant."""
    names, tenants = zip(*(remote.split_name(name, tenant) for name in given), strict=True)
    if len(set(tenants)) > 1:
        raise InvalidInput(
            "a gateway follows one tenant; name the same one in each, or give --tenant",
            ("--service",),
        )
    return {"service": names} if tenants[0] is None else {"service": names, "tenant": tenants[0]}


app.command("usage")(gateway_usage.usage)


@app.command("list")
def gateways(tenant: remote.TenantName = None, as_json: options.AsJson = False) -> None:
    """Show the gateways that follow a server's services."""
    with remote.client() as client:
        found = client.gateways(tenant=tenant)
    if as_json:
        return remote.print_json({"gateways": found})
    rows = (
        [
            gateway.name,
            display.full_name(gateway.tenant, gateway.service),
            f"{len(gateway.nodes):,}",
            "silent" if gateway.silent else f"{sum(t.in_flight for t in gateway.traffic):,}",
        ]
        for gateway in found
    )
    return display.print_table(["gateway", "service", ">nodes", ">in flight"], rows)


@app.command()
def services(
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """Show each service's workers, and their load."""
    with remote.client() as client:
        found = client.services(tenant=tenant)
    if as_json:
        return remote.print_json({"services": found})
    rows = [
        [display.full_name(service.tenant, service.name), *row]
        for service in found
        for row in [
            [
                w.workload,
                w.node,
                f"{w.address or '?'}:{w.port}",
                _HEALTH[w.healthy],
                f"{w.in_flight:,}",
            ]
            for w in service.workers
        ]
        or [["none in service", "", "", "", ""]]
    ]
    headings = ["service", "worker", "node", "address", "health", ">in flight"]
    return display.print_table(headings, *display.head(rows, everything))


@app.command()
def fence(
    name: Annotated[str, Argument(metavar="NAME")],
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
) -> None:
    """Confirm that a silent gateway is really off, so that drains stop waiting for it."""
    name, tenant = remote.split_name(name, tenant)
    with remote.client() as client:
        fenced = client.fence_gateway(name, tenant=tenant)
    if as_json:
        return remote.print_json(fenced)
    return display.say(f"{fenced.name} is fenced")
