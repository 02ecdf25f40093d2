"""The table of nodes: how full each is, and its condition."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.text import Text

from moorage.cli import display
from moorage.cli.display import Cell
from moorage.formats.bodies import NodeInfo
from moorage.model.drains import Link
from moorage.model.quantities import STANDARD
from moorage.model.records import NodeState


def print_nodes(nodes: Sequence[NodeState], everything: bool) -> None:
    """A last row has the whole fleet."""
    loads = [_load(node) for node in nodes]
    resources = [r for r in STANDARD if any(r in room for room, _ in loads)]
    width = 8 if len(resources) + any(map(_links, nodes)) < 4 else 6

    def bars(room: Mapping[str, int], used: Mapping[str, int]) -> list[Cell]:
        return [_fullness(room.get(r), used.get(r, 0), width) for r in resources]

    shown, hidden = display.head(nodes, everything)
    rows = [[node.name, *bars(*_load(node)), _condition(node)] for node in shown]
    if len(nodes) > 1:
        all_room = {r: sum(max(room.get(r, 0), 0) for room, _ in loads) for r in resources}
        all_used = {r: sum(used.get(r, 0) for _, used in loads) for r in resources}
        rows.append([Text(f"all {len(nodes):,}", "bold"), *bars(all_room, all_used), ""])
    display.print_table(["node", *resources, ""], rows, hidden)


def jobs_text(link: Link) -> str:
    return display.count_text(link.jobs or 0, "pod" if link.system == "kubernetes" else "job")


def held_gpus_text(node: NodeState) -> str:
    indexes = dict.fromkeys(str(hold.gpu) for hold in node.gpu_holds)
    return f"GPU {','.join(indexes)}" if indexes else ""


def _links(node: NodeState) -> Sequence[Link]:
    return node.links if isinstance(node, NodeInfo) else ()


def _load(node: NodeState) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """Its room and what is used of it. For a linked node that is the whole machine, and everyone's use."""
    if not _links(node):
        return node.allocatable, node.charged
    external: Counter[str] = Counter()
    for link in _links(node):  # Slurm may run inside a pod, so the two are not added up
        external |= Counter(link.used)
    return node.node.resources, external + Counter(node.charged)


def _fullness(room: int | None, used: int, width: int) -> Cell:
    if room is None or room <= 0:
        return Text("over", "red") if used else Text("-", "dim")
    return Text.assemble(display.bar(used / room, width), f"{100 * used // room:>4}%")


def _condition(node: NodeState) -> Text:
    drain = node.drain.state if isinstance(node, NodeInfo) and node.drain else "held"
    notes = {"overbooked": node.overbooked, node.status: node.status != "ready", drain: node.holds}
    parts = [Text(note, "red") for note, applies in notes.items() if applies]
    if node.planned_holds:
        left = max(min(hold.at or 0 for hold in node.planned_holds) - time.time(), 0)
        parts.append(Text(f"drains in {display.rounded_duration(left)}", "yellow"))
    if held := held_gpus_text(node):
        parts.append(Text(f"{held} held", "yellow"))
    for link in _links(node):
        if link.problem:
            parts.append(Text(f"{link.system}: unknown", "yellow"))
        elif link.fault:
            parts.append(Text(f"{link.system}: {jobs_text(link)}, {link.fault}", "red"))
        else:
            closed = ", closed" if link.in_service is False and not node.holds else ""
            parts.append(Text(f"{link.system}: {jobs_text(link)}{closed}"))
    return Text(" ").join(parts)
