"""The nodes that a `slurm.conf` declares. It says what they have, and nothing of their jobs."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from moorage.formats.slurm import hostlists, slurm_gres
from moorage.formats.slurm.slurm_nodes import SlurmNode
from moorage.formats.text import disk
from moorage.formats.text.document import blame_line, file_error, file_warning
from moorage.model import fields, limits
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote

MOST_INCLUDES = 256

_DECLARES = re.compile(r"^[ \t]*(NodeName|ClusterName|SlurmctldHost)[ \t]*=", re.I | re.MULTILINE)
_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"include\s+(.+)", re.IGNORECASE)
_READ = re.compile(r"(NodeName|DownNodes|NodeSet|PartitionName|ClusterName)\s*=", re.IGNORECASE)
_PAIR = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|([^\s"]*))(?:\s+|\Z)')
_CPU_IDS = re.compile(r"(\d{1,4}(-\d{1,4})?(,(?=.)|\Z))*", re.ASCII)
_SYNONYMS = {"procs": "cpus", "feature": "features", "socketsperboard": "sockets"}
_NODE_KEYS = frozenset(
    """bcastaddr boards corespeccount corespersocket cpubind cpus cpuspeclist features gres
    memspeclimit nodeaddr nodehostname nodename port realmemory reason restrictedcorespergpu sockets
    state threadspercore tmpdisk topology tresweights weight""".split()  # noqa: SIM905
)
_STATES = {
    "UNKNOWN": {"IDLE"},  # the default: Slurm learns the state when the node registers
    "IDLE": {"IDLE"},
    "DOWN": {"DOWN"},
    "FUTURE": {"FUTURE"},
    "CLOUD": {"IDLE", "CLOUD", "POWERED_DOWN"},
    "FAILING": {"IDLE", "FAIL"},
}


class Line(NamedTuple):
    """A line that was joined with its continuations. The keys of `pairs` are in lower case."""

    file: str
    number: int
    pairs: dict[str, str]

    @property
    def kind(self) -> str:
        return next(iter(self.pairs))

    @property
    def name(self) -> str:
        return self.pairs[self.kind]


def is_conf(text: str) -> bool:
    return _DECLARES.search(text) is not None


def read(name: str, text: str) -> list[tuple[Line, SlurmNode]]:
    """Each node, with the line that declares it."""
    lines = list(_with_defaults(_Includes(os.path.dirname(name)).lines(name, text)))
    nodes: dict[str, SlurmNode] = {}
    declared: dict[str, Line] = {}
    for line in lines:
        if line.kind == "nodename":
            with blame_line(line.file, line.number):
                for node in _nodes(line, room=limits.NODES - len(nodes)):
                    if node.name in nodes:
                        raise InvalidInput(f"{quote(node.name)} is declared twice; keep one")
                    nodes[node.name], declared[node.name] = node, line
    if not nodes:
        raise file_error(name, None, "declares no nodes; save scontrol -d show nodes instead")

    node_sets: dict[str, list[str]] = {}
    for line in sorted(lines, key=lambda line: line.kind != "nodeset"):
        with blame_line(line.file, line.number):
            _apply(line, nodes, node_sets)
    return [(declared[name], node) for name, node in nodes.items()]


class _Includes:
    """Follows `Include` lines. Their paths start at the first file's folder, as Slurm's do."""

    def __init__(self, folder: str) -> None:
        self._folder, self._cluster, self._count = folder or os.curdir, "", 0

    def lines(self, name: str, text: str) -> Iterator[Line]:
        for number, content in _joined(text):
            with blame_line(name, number):
                if include := _INCLUDE.fullmatch(content):
                    yield from self._included(include[1].strip('"'))
                elif _READ.match(content):
                    line = Line(name, number, _pairs(content))
                    self._cluster = line.pairs.get("clustername", self._cluster).lower()
                    yield line
                elif "=" not in content or re.search(r"\bNodeName\s*=", content, re.IGNORECASE):
                    raise InvalidInput(f"expected Key=value, or NodeName first: {quote(content)}")
                elif content.partition("=")[0].strip().lower() in _NODE_KEYS:
                    raise InvalidInput("belongs to a node; end the line before it with a backslash")

    def _included(self, given: str) -> Iterator[Line]:
        path = os.path.join(self._folder, given.replace("%c", self._cluster))
        self._count += 1
        if self._count > MOST_INCLUDES:
            raise InvalidInput(f"is over the limit of {MOST_INCLUDES} includes, or includes itself")
        if not os.path.isfile(path):
            raise InvalidInput(f"includes {path}, which is not a file; copy it, or drop the line")
        yield from self.lines(path, disk.read_text(path, may_be_empty=True))


def _joined(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, less their comments. A backslash continues a line."""
    parts: list[str] = []
    for number, physical in enumerate([*text.split("\n"), ""], 1):
        content = _COMMENT.sub("", physical).replace("\\#", "#").rstrip()
        parts.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if joined := "".join(parts).strip():
                yield number - len(parts) + 1, joined
            parts = []


def _pairs(content: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    position = 0
    while position < len(content):
        pair = _PAIR.match(content, position)
        if pair is None:
            raise InvalidInput(
                f"expected Key=value, not {quote(content[position:])}; quote a value with spaces"
            )
        key = _SYNONYMS.get(pair[1].lower(), pair[1].lower())
        if key == "nodename" and pairs:
            raise InvalidInput("NodeName must start a line; look for a backslash too many")
        pairs[key], position = pair[2] or pair[3] or "", pair.end()
    return pairs


def _with_defaults(lines: Iterator[Line]) -> Iterator[Line]:
    """A line named DEFAULT adds to the defaults of the later lines of its kind."""
    defaults: dict[str, dict[str, str]] = {}
    for line in lines:
        if line.kind == "nodename":
            _check_keys(line)
        pairs = defaults.get(line.kind, {}) | line.pairs
        if line.name.upper() == "DEFAULT":
            defaults[line.kind] = pairs
        else:
            yield line._replace(pairs=pairs)


def _check_keys(line: Line) -> None:
    if "name" in line.pairs or "autodetect" in line.pairs:
        raise file_error(line.file, line.number, "is a line of gres.conf; give slurm.conf instead")
    for key in sorted(line.pairs.keys() - _NODE_KEYS):
        cause = f"the key {quote(key)} is not understood, and is left out"
        file_warning(line.file, line.number, cause + fields.guess(key, _NODE_KEYS))


def _nodes(line: Line, room: int) -> Iterator[SlurmNode]:
    pairs = line.pairs

    def count(key: str, default: int) -> int:
        return fields.field(key, fields.whole, pairs.get(key, default), 0, 2**53)

    threads = count("threadspercore", 1)
    cores = count("boards", 1) * count("sockets", 1) * count("corespersocket", 1)
    cpus = count("cpus", cores * threads)
    cpus_per_core = max(threads, 1) if cpus != cores or "sockets" not in pairs else 1
    if not _CPU_IDS.fullmatch(ids := pairs.get("cpuspeclist", "")):
        raise InvalidInput(f"expected CPUs like 0,2-3, not {quote(ids)}", ("cpuspeclist",))
    system_cores = {cpu // cpus_per_core for cpu in slurm_gres.indexes(ids)} if ids else set()
    node = SlurmNode(
        name="",
        states=_states(pairs.get("state", "UNKNOWN")),
        reason=pairs.get("reason", ""),
        cpus=cpus - count("corespeccount", len(system_cores)) * cpus_per_core,
        memory=count("realmemory", 1) - count("memspeclimit", 0),
        gres=pairs.get("gres", ""),
        features=tuple(filter(None, pairs.get("features", "").split(","))),
    )
    names = hostlists.expand(line.name)
    if not names or "=" in line.name:
        raise InvalidInput(f"expected names like n[1-4] after NodeName=, not {quote(line.name)}")
    if len(names) > room:
        raise InvalidInput(f"brings the nodes over the limit of {limits.NODES:,}")
    return (structs.replace(node, name=name) for name in names)


def _states(word: str) -> frozenset[str]:
    return frozenset(_STATES.get(word.upper(), {"IDLE", word.upper()}))


def _apply(line: Line, nodes: dict[str, SlurmNode], node_sets: dict[str, list[str]]) -> None:
    """Apply a line that refers to nodes: a set of them, a partition, or those that are down."""

    def with_feature(feature: str) -> list[str]:
        return [name for name, node in nodes.items() if feature in node.features]

    def members(hostlist: str) -> Iterator[str]:
        for name in hostlists.expand(hostlist):
            if name in nodes:
                yield name
            elif name in node_sets or name.upper() == "ALL":
                yield from node_sets.get(name, nodes)
            elif name.startswith("feature{"):
                yield from with_feature(name.removeprefix("feature{").removesuffix("}"))
            else:
                unknown.append(name)

    pairs, unknown = line.pairs, list[str]()
    if line.kind == "nodeset":
        listed = list(members(pairs.get("nodes", "")))
        node_sets[line.name] = listed + with_feature(pairs.get("features", ""))
    elif line.kind == "partitionname":
        for name in set(members(pairs.get("nodes", ""))):
            partitions = (*nodes[name].partitions, line.name)
            nodes[name] = structs.replace(nodes[name], partitions=partitions)
    elif line.kind == "downnodes":
        states, reason = _states(pairs.get("state", "DOWN")), pairs.get("reason", "")
        for name in members(line.name):
            node = nodes[name]
            nodes[name] = structs.replace(node, states=node.states | states, reason=reason)
    if unknown:
        cause = f"names {quote(unknown[0])}, which no NodeName line declares"
        file_warning(line.file, line.number, cause)
