"""`moorage node`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Option

from moorage.cli import display, options, remote
from moorage.cli.nodes import node_fields, node_names
from moorage.cli.nodes.node_names import Names
from moorage.cli.nodes.node_table import jobs_text, print_nodes
from moorage.formats.bodies import NodeInfo
from moorage.model.drains import Hold, Link
from moorage.model.errors import Conflict
from moorage.model.node import GpuUse
from moorage.model.quantities import describe

app = typer.Typer(help="A server's nodes, and their drains.", no_args_is_help=True)


@app.command("list")
def list_nodes(
    names: node_names.OptionalNames = None,
    selector: options.Selector = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """List nodes, with how full each is."""
    with remote.client() as client:
        found = client.nodes(selector=selector, tenant=tenant)
        if names:
            named = set(node_names.existing(client, names))
            found = [node for node in found if node.name in named]
        if as_json:
            return remote.print_json({"nodes": found})
        print_nodes(found, everything)
        for pool in client.summary(tenant=tenant).braked:
            whose = "the shared nodes" if pool is None else f"{pool}'s nodes"
            display.say(
                f"Most of {whose} are silent, so none is declared down. See: node release-brake",
                "red",
            )
    return None


@app.command()
def show(names: Names, as_json: options.AsJson = False) -> None:
    """Show the resources, links and condition of nodes."""
    with remote.client() as client:
        found = [client.node(name) for name in node_names.expand(client, names)]
    if as_json:
        return node_names.print_json(names, found)
    for index, node in enumerate(found):
        if index:
            display.say()
        _print_node(node)
    return None


def _link_text(link: Link) -> str:
    if link.problem:
        return f"{link.name}; its work there is unknown: {link.problem}"
    out = "; takes no new work there" if link.in_service is False else ""
    fault = f"; is {link.fault}" if link.fault else ""
    return f"{link.name}, with {jobs_text(link)}{fault}{out}"


def _planned_text(hold: Hold) -> str:
    return f"{hold.owner}, from {remote.moment(hold.at)}: {hold.reason}"


def _runner_text(described: Mapping[str, Any]) -> str:
    tenants = ", ".join(described.get("allow_tenants", ()))
    return str(described.get("runner", "")) + (f", also for {tenants}" if tenants else "")


def _gpu_text(gpu: GpuUse) -> str:
    busy = "" if gpu.busy is None else f", {gpu.busy // 10}% busy"
    return f"{gpu.index} {gpu.fault or f'has {gpu.memory // 10}% of its memory in use{busy}'}"


def _print_node(node: NodeInfo) -> None:
    token, described = node.credential, node.node.to_dict()
    remote.print_fields(
        [
            ("node", node.name),
            (
                "status",
                node.status + (f", {node.missed_beats} beats missed" if node.missed_beats else ""),
            ),
            ("fenced by", node.fenced_by),
            ("tenant", node.node.tenant),
            ("address", node.node.address),
            ("labels", ", ".join(f"{key}={value}" for key, value in node.node.labels.items())),
            (
                "GPU groups",
                ",".join("+".join(map(str, g)) for g in described.get("gpu_groups", ())),
            ),
            ("taints", ", ".join(described.get("taints", ()))),
            *((link.system, _link_text(link)) for link in node.links),
            ("unlinked copy from", described.get("listing")),
            ("holds", "\n".join(f"{hold.owner}: {hold.reason}" for hold in node.holds)),
            ("planned holds", "\n".join(map(_planned_text, node.planned_holds))),
            ("GPU holds", "\n".join(f"GPU {h.gpu}, {h.owner}: {h.reason}" for h in node.gpu_holds)),
            ("runs", _runner_text(described)),
            ("ports booked twice", ", ".join(map(str, node.port_clashes))),
            ("GPUs", "\n".join(map(_gpu_text, node.gpu_use))),
            ("drain", node.drain and node.drain.state),
            ("workloads", node.workloads),
            ("orphans", ", ".join(node.orphans)),
            ("credential", token and f"{token.id}, expires {remote.moment(token.expires_at)}"),
        ]
    )
    display.say()
    columns = {
        **({"capacity": node.node.resources} if node.links else {}),
        **{f"used by {link.system}": link.used for link in node.links},
        "allocatable": node.allocatable,
        "charged": node.charged,
        "untracked": node.untracked,
        "free": node.free,
    }
    rows = (
        [resource, *(describe(resource, column.get(resource, 0)) for column in columns.values())]
        for resource in {**node.node.resources, **node.free}
    )
    display.print_table(["resource", *(f">{heading}" for heading in columns)], rows)


app.command()(node_fields.add)
app.command("set")(node_fields.set_fields)


@app.command()
def remove(
    names: Names, force: Annotated[bool, Option("--force", help="End their workloads too.")] = False
) -> None:
    """Remove nodes, and revoke their credentials."""
    with remote.client() as client:
        for name in node_names.existing(client, names):
            client.remove_node(name, force=force)
            display.say(f"{name} is removed")


@app.command()
def fence(names: Names, as_json: options.AsJson = False) -> None:
    """Confirm that machines are really off. All their workloads end."""
    with remote.client() as client:
        fenced = [client.fence(name) for name in node_names.existing(client, names)]
    if as_json:
        node_names.print_json(names, fenced)
    for node in () if as_json else fenced:
        display.say(f"{node.name} is fenced by {node.fenced_by}, and its workloads have ended")


@app.command()
def release_brake(tenant: remote.TenantName = None) -> None:
    """Say that a pool's mass silence is real."""
    with remote.client() as client:
        if tenant not in client.summary().braked:
            raise Conflict("that pool is not in mass silence, so nothing was changed")
        client.release_brake(tenant=tenant)
    display.say("the pool's unresponsive nodes are down")


@app.command()
def summary(tenant: remote.TenantName = None, as_json: options.AsJson = False) -> None:
    """Count nodes, drains and workloads by state."""
    with remote.client() as client:
        counts = client.summary(tenant=tenant)
    if as_json:
        return remote.print_json(counts)
    drains = {**counts.drains, "planned": counts.planned_drains}
    kinds = {"nodes": counts.nodes, "drains": drains, "workloads": counts.workloads}
    totals = (
        f"{describe(r, counts.charged[r])} of {describe(r, n)} {r}"
        for r, n in counts.allocatable.items()
    )
    return remote.print_fields(
        [
            *(
                (kind, ", ".join(f"{n:,} {state}" for state, n in by.items() if n) or "none")
                for kind, by in kinds.items()
            ),
            ("charged", ", ".join(totals)),
            ("braked", ", ".join(pool or "the shared nodes" for pool in counts.braked)),
            ("set aside", ", ".join(counts.set_aside)),
        ]
    )
