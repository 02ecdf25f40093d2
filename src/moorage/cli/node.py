"""`moorage node`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs
from typer import Argument, Option

from moorage.cli import display, drain, options, remote
from moorage.formats.fleet_file import FleetFile
from moorage.model import node as nodes
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.node import Node, parts_of
from moorage.model.quantities import describe

app = typer.Typer(help="A server's nodes, and their drains.", no_args_is_help=True)
Name = Annotated[str, Argument(metavar="NAME")]


@app.command("list")
def list_nodes(
    selector: options.Selector = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
    everything: options.AllRows = False,
) -> None:
    """List nodes, with how full each is."""
    with remote.client() as client:
        found = client.nodes(selector=selector, tenant=tenant)
        if as_json:
            return remote.print_json({"nodes": found})
        display.print_nodes(found, everything)
        for pool in client.summary(tenant=tenant).braked:
            whose = "the shared nodes" if pool is None else f"{pool}'s nodes"
            display.say(
                f"Most of {whose} are silent, so none is declared down. See: node release-brake",
                "red",
            )
    return None


@app.command()
def show(name: Name, as_json: options.AsJson = False) -> None:
    """Show a node's books and condition."""
    with remote.client() as client:
        node = client.node(name)
    if as_json:
        return remote.print_json(node)
    token = node.credential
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
            ("holds", "\n".join(f"{hold.owner}: {hold.reason}" for hold in node.holds)),
            ("drain", node.drain and node.drain.state),
            ("workloads", node.workloads),
            ("orphans", ", ".join(node.orphans)),
            ("credential", token and f"{token.id}, expires {remote.moment(token.expires_at)}"),
        ]
    )
    display.say()
    books = node.allocatable, node.charged, node.untracked, node.free
    rows = ([r, *(describe(r, each.get(r, 0)) for each in books)] for r in node.free)
    return display.print_table(
        ["resource", ">allocatable", ">charged", ">untracked", ">free"], rows
    )


@app.command()
def add(
    name: Annotated[str | None, Argument(metavar="NAME")] = None,
    file: Annotated[
        Path | None, Option(metavar="FLEET", help="Add the nodes of a fleet file.")
    ] = None,
    cpu: options.Cpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    label: options.Pairs = None,
    address: Annotated[str | None, Option(help="Where gateways reach it.")] = None,
    slurm: Annotated[str | None, Option(metavar="NAME", help="Its name in Slurm.")] = None,
    kubernetes: Annotated[str | None, Option(metavar="NAME", help="Its name there.")] = None,
    share: Annotated[
        list[str] | None, Option(metavar="RESOURCE=AMOUNT", help="What those two leave to Moorage.")
    ] = None,
    tenant: remote.TenantName = None,
    as_json: options.AsJson = False,
) -> None:
    """Add nodes that have no agent, or describe them anew."""
    given = options.given(
        cpu=cpu,
        memory=memory,
        disk=disk,
        gpu=gpu,
        gpu_memory=gpu_memory,
        address=address,
        tenant=tenant,
    ) | options.given(
        slurm=slurm, kubernetes=kubernetes, share=options.pairs("--share", share) or None
    )
    if name is not None and file is None:
        listed = [Node(name, labels=options.pairs("--label", label), **given)]
    elif file is not None and not (name or given or label):
        listed = [node for _, node in FleetFile(file).nodes]
    else:
        raise InvalidInput("give either a name with options such as --cpu 8, or --file alone")
    with remote.client() as client:
        watched = {each.name for each in client.nodes() if each.heartbeat}
        added = [
            client.put_node(each if each.name in watched else _without_agent(each))
            for each in listed
        ]
    if as_json:
        remote.print_json({"nodes": added})
    else:
        display.print_nodes(added, everything=False)


def _without_agent(node: Node) -> Node:
    machine, report = parts_of(node)
    return nodes.assemble(
        node.name, machine, structs.replace(report, heartbeat=report.heartbeat or False)
    )


@app.command()
def remove(
    name: Name, force: Annotated[bool, Option("--force", help="End its workloads too.")] = False
) -> None:
    """Remove a node, and revoke its credential."""
    with remote.client() as client:
        client.remove_node(name, force=force)
    display.say(f"{name} is removed")


@app.command()
def fence(name: Name, as_json: options.AsJson = False) -> None:
    """Give your word that a machine is really off."""
    with remote.client() as client:
        node = client.fence(name)
    if as_json:
        remote.print_json(node)
    else:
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
    kinds = {"nodes": counts.nodes, "drains": counts.drains, "workloads": counts.workloads}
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


for command in (drain.drain, drain.undrain, drain.drained, drain.pick, drain.roll):
    app.command()(command)
