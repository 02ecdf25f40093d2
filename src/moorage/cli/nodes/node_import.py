"""What `moorage node add --file` sends to a server from a fleet file, or from a cluster's listing."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from moorage.cli import display
from moorage.fleet.fleet import state_of
from moorage.formats.fleet_file import FleetFile
from moorage.formats.fleet_sections import hold_fields
from moorage.model import quantities
from moorage.model.errors import InvalidInput
from moorage.model.node import Node, parts_of
from moorage.model.records import spec_in

if TYPE_CHECKING:
    from moorage.client import Client


class Import:
    """A listing's nodes are linked to the system that listed them, unless they are to be `unlinked`.

    Either way, its jobs and pods are that system's: they become the node's load, never our workloads.
    """

    def __init__(self, path: Path, *, unlinked: bool, share: Mapping[str, str] | None) -> None:
        file = FleetFile(path)
        self._fleet = fleet = file.build()
        listed = {node.name for _, node in file.nodes if parts_of(node)[0].listing}
        if (unlinked and not listed) or (share and (unlinked or not listed)):
            raise InvalidInput("--share or --unlinked, not both, goes with a cluster's own listing")
        self.nodes = []
        for entry, node in file.nodes:
            with file.document.blame("nodes", entry.index):
                self.nodes.append(
                    self._with_load(node, unlinked, share) if node.name in listed else node
                )
        self._holds = [
            (name, hold)
            for name, account in state_of(fleet).engine.accounts.items()
            if unlinked or name not in listed
            for hold in hold_fields(account)
        ]
        self._placements = [p for p in fleet.placements() if p.node not in listed]

    def _with_load(self, node: Node, unlinked: bool, share: Mapping[str, str] | None) -> Node:
        load = quantities.write_all(self._fleet.node(node.name).charged)
        described: dict[str, Any] = node.to_dict() | {"used": load}
        if unlinked:
            return Node(**described)
        # Slurm or Kubernetes reports a linked node's status, so a copy of it would go stale.
        described |= {"status": "ready", "used_gpus": None}
        described |= {described["listing"]: node.name, "share": share, "listing": None}
        return Node(**described)

    def summary_of_others(self) -> str:
        """What the file has besides nodes, in words."""
        counts = {
            "tenant": len(self._fleet.tenants()),
            "hold": len(self._holds),
            "workload": len(self._placements),
        }
        return ", ".join(display.count_text(n, noun) for noun, n in counts.items() if n)

    def add_others(self, client: "Client") -> None:
        if gangs := self._fleet.gangs():
            display.warn(f"members of gangs such as {gangs[0].name} are added as single workloads")
        if victims := [p.workload for p in self._placements if p.cause == "preempted"]:
            display.warn(f"victims such as {victims[0]} are added as stopping, and end for good")
        tree = state_of(self._fleet).tree
        for tenant in sorted(self._fleet.tenants(), key=lambda own: len(tree.chain(own.name))):
            client.put_tenant(**structs.asdict(tenant))
        for placement in self._placements:
            client.adopt(
                placement.request,
                placement.node or "",
                state=placement.state,
                gpus=placement.gpus,
                gpu_share=placement.gpu_share if spec_in(placement).gpu_memory else None,
                booked_port=placement.port if spec_in(placement).life.auto_port else None,
            )
        for node in self.nodes:
            if parts_of(node)[1].used:
                client.put_node(node)  # again, now that its workloads explain some of what is used
        for name, hold in self._holds:
            client.drain(name, **hold)
