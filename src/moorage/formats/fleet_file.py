"""Fleet files: the nodes, what is on them already, and the settings. What is written reads back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import yaml
from msgspec import structs

from moorage.fleet.fleet import Fleet, state_of
from moorage.formats import entries, fleet_sections
from moorage.formats.entries import Entry
from moorage.formats.kubernetes.listing import Listing
from moorage.formats.slurm import slurm_fleet
from moorage.formats.text import disk
from moorage.formats.text.disk import PathLike
from moorage.formats.text.document import Document, file_error
from moorage.model import fields, limits, profiles, quantities
from moorage.model import node as nodes
from moorage.model import tenant as tenants
from moorage.model import workload as workloads
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import field, quote
from moorage.model.node import Node, parts_of
from moorage.model.records import Placement, is_pausing, is_resuming, spec_in
from moorage.model.sharing import SharingSettings
from moorage.model.workload import Workload, spec_of
from moorage.placement import strategies
from moorage.placement.node_account import NodeAccount
from moorage.placement.strategies.custom import Scorer

_SETTINGS = ("profile", "strategy", *profiles.SETTINGS, *SharingSettings.__struct_fields__)
_SECTIONS = ("nodes", "workloads", "tenants", "gangs", *_SETTINGS)
_ADOPTION = ("state", "gpus", "gpu_share", "booked_port")


class FleetFile:
    """A file that has been read once, and can be built into a fleet many times."""

    def __init__(self, path: PathLike) -> None:
        document = entries.open_document(
            path, "nodes", entries.field_names(Node, "count"), limits.NODES
        )
        self.listing = document if isinstance(document, Listing) else None
        if isinstance(document, Listing):
            self.document: Document = entries.of_listing(document)
            machines, pods = document.fleet()
            listed = [Entry(i, node, 1, extras) for i, (node, extras) in enumerate(machines)]
            self._workloads = [Entry(i, pod, 1, extras) for i, (pod, extras) in enumerate(pods)]
        else:
            if slurm_fleet.is_listing(document.data):
                document = slurm_fleet.from_json(document)
            self.document = entries.sections(document, "nodes", _SECTIONS)
            listed = entries.entries(self.document, "nodes", Node, ["holds"], limits.NODES)
            self._workloads = entries.entries(
                self.document,
                "workloads",
                Workload,
                (*_ADOPTION, *fleet_sections.STOP_FIELDS, "pinned", "gang"),
                limits.WORKLOADS,
            )
        self.nodes = [(entry, node) for entry in listed for node in entry.copies()]

    def nodes_in_service(self) -> list[Node]:
        return [
            node
            for entry, node in self.nodes
            if not fleet_sections.holds_the_node(entry.extras.get("holds"))
            and parts_of(node)[1].status in (None, "ready")
        ]

    def build(
        self,
        strategy: str | Scorer | None = None,
        profile: str | None = None,
        order: list[int] | None = None,
    ) -> Fleet:
        """`strategy` and `profile` overrule the file's. `order` is that in which the nodes join."""
        data = self.document.data
        settings = {key: data[key] for key in _SETTINGS if key in data}
        overruled: dict[str, Any] = {"strategy": strategy, "profile": profile}
        with self.document.blame():
            Fleet(**settings)
        fleet = Fleet(**settings | {key: value for key, value in overruled.items() if value})
        state_of(fleet).engine.expect(len(self.nodes))
        for position in order or range(len(self.nodes)):
            entry, node = self.nodes[position]
            with self._blame("nodes", entry):
                fleet.put_node(node)
                field(
                    "holds", fleet_sections.add_holds, fleet, node.name, entry.extras.get("holds")
                )
        if self.listing is not None:
            self.listing.stock(state_of(fleet).engine)
        fleet_sections.add_tenants(fleet, self.document)
        # Those that name their devices go first, so that the others are not given the same ones.
        for item in sorted(
            self._workloads,
            key=lambda workload: "gpus" not in workload.extras and _has_gpu(workload),
        ):
            with self._blame("workloads", item):
                _adopt(fleet, item)
        fleet_sections.add_gangs(fleet, self.document, self._workloads)
        for _, node in self.nodes:
            if parts_of(node)[1].used:
                fleet.put_node(node)  # again, now that its workloads explain some of what is used
        return fleet

    @contextmanager
    def _blame(self, section: str, entry: Entry[Any]) -> Iterator[None]:
        with self.document.blame(section, entry.index):
            try:
                yield
            except Conflict as error:
                raise InvalidInput(str(error)) from None


def read_fleet(
    path: PathLike, *, strategy: str | Scorer | None = None, profile: str | None = None
) -> Fleet:
    """The fleet in a file. `strategy` and `profile` overrule the file's own."""
    return FleetFile(path).build(strategy, profile)


def _has_gpu(entry: Entry[Workload]) -> bool:
    return "gpu" in entry.value.resources or spec_of(entry.value).gpu_memory > 0


def _adopt(fleet: Fleet, entry: Entry[Workload]) -> None:
    """In a fleet file `node` is where a workload is. It is also a pin only with `pinned`."""
    spec, accounts = spec_of(entry.value), state_of(fleet).engine.accounts
    node = entry.extras.get("node", spec.node)
    if node is None:
        raise InvalidInput("has no node; add the one that it is on, or move it to a workloads file")
    if node not in accounts:
        raise InvalidInput(
            f"there is no node {quote(node)}{fields.guess(node, accounts)}", ("node",)
        )
    if spec.node and not field("pinned", fields.flag, entry.extras.get("pinned", False)):
        spec = structs.replace(spec, node=None)
    options = {key: value for key, value in entry.extras.items() if key in _ADOPTION}
    for copy in entry.copies():
        adopted = fleet.adopt(workloads.assemble(copy.name, spec), node, **options)
        fleet_sections.add_stop(fleet, adopted, entry.extras)


def write_fleet(fleet: Fleet, path: PathLike) -> None:
    """Save a fleet, whole or not at all: as JSON if `path` ends in `.json`, else as YAML."""
    check_writable(path)
    data = fleet_fields(fleet)
    as_json = PurePath(path).suffix.lower() == ".json"
    text = json.dumps(data, indent=1, ensure_ascii=False) + "\n" if as_json else _yaml(data)
    disk.write_whole(path, text.encode())


def check_writable(path: PathLike) -> None:
    if str(path) == disk.STDIN:
        raise InvalidInput("a fleet is written to a file, not to -; give it a name")
    if PurePath(path).suffix.lower() in (".csv", ".tsv"):
        cause = "a table cannot hold both nodes and workloads; end the name in .yaml or .json"
        raise file_error(str(path), None, cause)


def fleet_fields(fleet: Fleet) -> dict[str, Any]:
    state = state_of(fleet)
    with state.lock:
        engine = state.engine
        strategy = strategies.name_of(engine.strategy)
        data = {
            "profile": engine.profile.name,
            "strategy": None if strategy == engine.profile.default_strategy else strategy,
            **engine.profile.overrides(),
            **_sharing_fields(state.sharing),
            "tenants": [tenants.written(tenant) for tenant in engine.tenants.values()],
            "nodes": [_node_fields(account) for account in engine.accounts.values()],
            "gangs": fleet_sections.gang_fields(state),
            "workloads": [
                _placement_fields(placement, engine.accounts[placement.node])
                for placement in state.placements.values()
                if placement.node
            ],
        }
    return {key: value for key, value in data.items() if value or key == "nodes"}


def _sharing_fields(settings: SharingSettings) -> dict[str, Any]:
    """Those that are not the defaults."""
    usual = structs.asdict(state_of(Fleet()).sharing)
    return {
        key: quantities.write_all(value) if key == "default_quota" else value
        for key, value in structs.asdict(settings).items()
        if value != usual[key]
    }


def _node_fields(account: NodeAccount) -> dict[str, Any]:
    written = nodes.assemble(account.name, account.machine, account.implied_report()).to_dict()
    holds = fleet_sections.hold_fields(account)
    return written | ({"holds": holds} if holds else {})


def _placement_fields(placement: Placement, account: NodeAccount) -> dict[str, Any]:
    request, spec = placement.request, spec_in(placement)
    if spec.selector.choices:
        selector = spec.selector.narrowed_to(account.machine.labels)
        request = workloads.assemble(request.name, structs.replace(spec, selector=selector))
    where = {
        "name": placement.workload,
        "node": placement.node,
        "state": "running" if is_pausing(placement) or is_resuming(placement) else placement.state,
        **fleet_sections.stop_fields(placement),
        "pinned": spec.node is not None,
        "gang": placement.gang,
        "gpus": list(placement.gpus),
        "gpu_share": placement.gpu_share if spec.gpu_memory else None,
        "booked_port": placement.port if spec.life.auto_port else None,
    }
    asked = {key: value for key, value in request.to_dict().items() if key not in where}
    return {key: value for key, value in where.items() if value} | asked


def _yaml(data: dict[str, Any]) -> str:
    """One line for each node and workload, which is easy to read, search and compare."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

    def line(value: object) -> str:
        options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 2**30}
        return str(yaml.dump([value], Dumper=dumper, default_flow_style=True, **options))[1:-2]

    lines = []
    for key, value in data.items():
        if value and isinstance(value, list):
            lines += [f"{key}:", *(f"  - {line(item)}" for item in value)]
        else:
            lines.append(f"{key}: {line(value)}")
    return "\n".join(lines) + "\n"
