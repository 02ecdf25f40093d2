"""`moorage node add` and `set`: the commands that describe nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moorage.cli import display, flags, options, remote
from moorage.cli.nodes import node_names
from moorage.cli.nodes.node_table import jobs_text, print_nodes
from moorage.formats.bodies import ADMINISTRATORS_FIELDS, NodeInfo
from moorage.model import fields, quantities
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.node import Node, parts_of

if TYPE_CHECKING:
    from moorage.client import Client

# The fields that stay when a description leaves them out.
MOST_WARNINGS = 10


@flags.describes(flags.NODE)
def add(
    names: node_names.OptionalNames = None,
    file: Annotated[
        Path | None, Option(metavar="FLEET", help="Add the nodes of a fleet file or a listing.")
    ] = None,
    *,
    described: flags.Fields,
    unlinked: Annotated[
        bool, Option("--unlinked", help="Copy a listing's nodes, with no link to its cluster.")
    ] = False,
    whole: Annotated[
        bool, Option("--whole", help="Add the file's tenants, holds and workloads too.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Even if a node with workloads loses a resource.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Add nodes that have no agent, or describe them anew. To change one field, use `set`."""
    if names and file is None and not (unlinked or whole):
        imported, example = None, Node("example", **described)
    elif file is not None and not names and described.keys() <= {"share"}:
        from moorage.cli.nodes.node_import import Import

        imported = Import(file, unlinked=unlinked, share=described.get("share"))
    else:
        raise InvalidInput(
            "give either names with options such as --cpu 8, or --file with at most "
            "--share, --unlinked, --whole and --replace"
        )
    with remote.client() as client:
        if imported is None:
            nodes = [example.named(name) for name in _one_if_linked(client, names or (), described)]
        else:
            nodes = imported.nodes
        added = _put(client, nodes, replace)
        if imported is not None and whole:
            imported.add_others(client)
            added = [client.node(node.name) for node in added]
    if imported is not None and not whole and (left_out := imported.summary_of_others()):
        display.warn(f"{file}: left out {left_out}; --whole adds them too")
    if as_json:
        remote.print_json({"nodes": added})
    else:
        print_nodes(added, everything=False)


@flags.describes(flags.NODE)
def set_fields(
    names: node_names.Names,
    described: flags.Fields,
    unset: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="Remove a field, or a key as in labels.rack. Repeat it."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Change some fields of nodes. The others stay as they are."""
    changes = dict(described)
    for path in unset or ():
        field, dot, key = path.partition(".")
        given = changes.get(field, {})
        if field in changes and not (dot and isinstance(given, dict) and key not in given):
            raise InvalidInput(f"{fields.quote(path)} is given twice; keep one", ("--unset",))
        changes[field] = {**given, key: None} if dot else None
    if not changes:
        raise InvalidInput("give what to change, such as --gpu 7 or --label rack=r1")
    with remote.client() as client:
        found = [client.node(name) for name in _one_if_linked(client, names, changes)]
        changed = [client.update_node(node.name, **changes) for node in found]
    for path in unset or ():
        field, dot, key = path.partition(".")
        if dot and not any(key in node.node.to_dict().get(field, ()) for node in found):
            display.warn(f"there was no {path} to unset")
    for node in found:
        for link in node.links:
            if link.system in (unset or ()) and link.jobs != 0:
                work = "may have work" if link.jobs is None else f"has {jobs_text(link)}"
                display.warn(f"{node.name} {work} in {link.system}, which drains no longer see")
    for node in changed:
        if node.overbooked:
            display.warn(f"{node.name} has less than its workloads hold; they stay until they end")
    if as_json:
        node_names.print_json(names, changed)
    else:
        print_nodes(changed, everything=False)


def _one_if_linked(
    client: "Client", arguments: Sequence[str], given: Mapping[str, Any]
) -> list[str]:
    """Many nodes under one Slurm name would each be called drained when that one machine is."""
    names = node_names.expand(client, arguments)
    for system in ("slurm", "kubernetes"):
        if given.get(system) is not None and len(names) > 1:
            raise InvalidInput(
                "names one machine; link many with: node add --file", (f"--{system}",)
            )
    return names


def _put(client: "Client", nodes: Sequence[Node], replace: bool) -> list[NodeInfo]:
    """Every node is checked before the first is changed."""
    known, tenant = {node.name: node for node in client.nodes()}, client.whoami().tenant
    pairs = [(known.get(n.name) or known.get(f"{tenant}.{n.name}"), n) for n in nodes]
    losses = [(old, lost) for old, new in pairs if old and (lost := _dropped(old.node, new))]
    for old, lost in losses:
        if old.workloads and not replace and any(map(_is_resource, lost)):
            raise Conflict(
                f"{fields.quote(old.name)} has {old.workloads:,} workloads, and this would drop its "
                f"{', '.join(lost)}; change single fields with `node set`, or give --replace"
            )
    added = [
        client.put_node(_for_agent(new) if old and old.heartbeat else _without_heartbeats(new))
        for old, new in pairs
    ]
    for old, lost in losses[:MOST_WARNINGS]:
        display.warn(f"{old.name} has lost its {', '.join(lost)}; `node set` changes single fields")
    if len(losses) > MOST_WARNINGS:
        display.warn(f"{len(losses) - MOST_WARNINGS:,} more nodes have lost fields")
    return added


def _dropped(old: Node, new: Node) -> list[str]:
    """The fields, and the keys of mappings, that `old` has and would no longer have."""
    before, after = old.to_dict(), new.to_dict()
    lost = []
    for field, value in before.items():
        if isinstance(value, Mapping) and field not in ADMINISTRATORS_FIELDS:
            lost += [f"{field}.{key}" for key in value if key not in after.get(field, ())]
        elif field not in after and field not in ADMINISTRATORS_FIELDS:
            lost.append(field)
    if parts_of(new)[0].links and not parts_of(old)[0].links and "share" not in after:
        return [
            *(field for field in lost if field != "listing"),
            "room for Moorage's own workloads",
        ]
    return lost


def _is_resource(lost: str) -> bool:
    return lost in quantities.STANDARD or lost.startswith(("extended.", "room "))


def _for_agent(node: Node) -> Node:
    """The status of a node with an agent follows from its heartbeats, and not from a listing."""
    described = node.to_dict()
    if parts_of(node)[0].links:
        described.pop("status", None)
    return Node(**described)


def _without_heartbeats(node: Node) -> Node:
    """A server expects heartbeats of a new node unless it is told otherwise."""
    described = node.to_dict()
    described.setdefault("heartbeat", False)
    return Node(**described)
