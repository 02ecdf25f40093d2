"""Slurm's nodes, as `scontrol` prints them and as each version of its JSON has them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from moorage.formats.slurm import slurm_gres
from moorage.formats.text.document import file_error
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.model.quantities import DEVICE, MIB

BASES = ("ALLOCATED", "DOWN", "ERROR", "FUTURE", "IDLE", "MIXED", "UNKNOWN")
BUSY = ("ALLOCATED", "MIXED", "COMPLETING")
HELD = ("DRAIN", "FAIL", "MAINTENANCE")
# In these, Slurm keeps a node for itself, or will switch it off, whatever it says is allocated.
_WITHHELD = (
    "BLOCKED", "COMPLETING", "INVALID", "PERFCTRS", "POWER_DOWN", "POWER_DRAIN", "POWER_UP",
    "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "REBOOT_ISSUED", "REBOOT_REQUESTED", "RESERVED",
)  # fmt: skip

# In these, what the listing shows as allocated can be trusted.
_NOT_WITHHELD = frozenset({
    *BASES, *HELD, "CLOUD", "DYNAMIC", "DYNAMIC_FUTURE", "DYNAMIC_NORM", "INVALID_REG",
    "NOT_RESPONDING", "PLANNED", "REBOOT_CANCELED", "RESUME", "UNDRAIN",
})  # fmt: skip
# Slurm before 21.08 has other words for some states, and marks others with a sign after the word.
_SPELLINGS = {
    "MAINT": "MAINTENANCE", "INVAL": "INVALID_REG", "NO_RESPOND": "NOT_RESPONDING",
    "POWER": "POWERED_DOWN", "REBOOT": "REBOOT_REQUESTED", "*": "NOT_RESPONDING",
    "~": "POWERED_DOWN", "#": "POWERING_UP", "%": "POWERING_DOWN", "!": "POWER_DOWN",
    "$": "MAINTENANCE", "@": "REBOOT_REQUESTED", "^": "REBOOT_ISSUED", "-": "PLANNED",
}  # fmt: skip
_START = re.compile(r"^NodeName=", re.MULTILINE)
_FIRST = re.compile(r"^([ \t]*)NodeName=", re.MULTILINE)
_NOT_IN_CONF = re.compile(r"^[^#\n]*?(?<!\S)(Arch|CPUAlloc|CPUTot|CfgTRES)=", re.MULTILINE)
_INDENTED = re.compile(r"\n[ \t]{1,9}NodeName=")
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"^ {1,9}(Reason|Comment|Extra)=(.*(?:\n {10}.*)*)", re.MULTILINE)
_FREE_TEXT_IN_ONE_LINE = re.compile(r" (Reason|Comment|Extra)=(.*?)(?= Comment=| Extra=|\s*\Z)")
_SIGNED = re.compile(r" \[[^\s\]@]*@[^\]]*\]$", re.MULTILINE)


class SlurmNode(Struct, frozen=True, kw_only=True, gc=False):
    """`states` has Slurm's own words, known to us or not. Memory is in MiB."""

    name: str
    states: frozenset[str]
    reason: str = ""
    comment: str = ""
    topology: str = ""
    cpus: int = 0
    memory: int = 0
    gres: str = ""
    used_cpus: int = 0
    used_memory: int = 0
    used_gres: str | None = ""  # None where the listing does not tell
    features: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()

    @property
    def base(self) -> str:
        return next((state for state in ("DOWN", *BASES) if state in self.states), "UNKNOWN")


def unknown_states(node: SlurmNode) -> list[str]:
    return sorted(node.states.difference(_NOT_WITHHELD, _WITHHELD))


def used(node: SlurmNode) -> dict[str, int]:
    """What jobs and reservations use: `cpu` in millicores, `memory` in bytes, `gpu` in thousandths.

    What the listing leaves in doubt counts as used. It does not tell how much a reservation takes.
    """
    is_untold = node.base in ("ALLOCATED", "MIXED") and not (node.used_cpus or node.used_memory)
    if is_untold or not node.states <= _NOT_WITHHELD:
        cpus, memory = node.cpus, node.memory
        gpu = slurm_gres.parse(node.gres).total("gpu") * DEVICE
    else:
        cpus, memory, gpu = node.used_cpus, node.used_memory, gpu_use(node).total
    return {"cpu": cpus * 1_000, "memory": memory * MIB, "gpu": gpu}


def gpu_use(node: SlurmNode) -> slurm_gres.GpuUse:
    # A suspended job gives back its CPUs, and keeps its memory and its GPUs.
    has_jobs = node.used_cpus or node.used_memory or not node.states.isdisjoint(BUSY)
    return slurm_gres.gpu_use(node.gres, node.used_gres, has_jobs=bool(has_jobs))


def _states(words: list[str]) -> frozenset[str]:
    found = re.findall(r"\w+|[^+,\s]", "+".join(words).upper())
    if not found:
        raise InvalidInput("has no state")
    return frozenset(_SPELLINGS.get(word, word) for word in found)


def _words(value: object) -> list[str]:
    if isinstance(value, list):
        return [str(word) for word in value]
    return [] if value in (None, "", "(null)") else str(value).split(",")


def number(value: object) -> int | None:
    """Plain in old versions, and `{set, infinite, number}` in new ones. None if it has no end."""
    if isinstance(value, Mapping):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    if type(value) is int or value is None:
        return value
    return fields.whole(value, 0, 2**64)


def is_text(text: str) -> bool:
    """Whether it is `scontrol`'s listing. A `slurm.conf` starts its lines in the same way."""
    first = _FIRST.search(text)
    return bool(first and _NOT_IN_CONF.search(text, first.start(), first.end() + 4_096))


def from_text(name: str, text: str) -> Iterator[tuple[int, SlurmNode]]:
    """`scontrol show nodes`, each with its line. Free text comes last, and cannot pose as a field."""
    if (first := _FIRST.search(text)) and first[1]:  # pasted with an indent
        text = re.sub(f"(?m)^{first[1]}", "", text)
    before, *records = _START.split(text)
    if _NOT_IN_CONF.search(before):
        raise file_error(name, 1, "starts in the middle of a node; save the whole listing")
    line, seen = before.count("\n") + 1, set()
    for record in records:
        try:
            node = _from_record(record.strip())
            if node.name in seen:
                raise InvalidInput(f"{fields.quote(node.name)} is listed twice")
        except InvalidInput as error:
            raise file_error(name, line, f"a node cannot be read: {error}") from None
        seen.add(node.name)
        yield line, node
        line += record.count("\n")


def _from_record(record: str) -> SlurmNode:
    pattern = _FREE_TEXT if " State=" not in record.partition("\n")[0] else _FREE_TEXT_IN_ONE_LINE
    found = list(pattern.finditer(record))
    free = {match[1]: match[2] for match in reversed(found)}
    pairs = _PAIR.findall("NodeName=" + record[: found[0].start() if found else None])
    fixed, keys = dict(reversed(pairs)), [key for key, _ in pairs]
    if keys.count("NodeName") > 1 or keys.count("CPUTot") > 1 or _INDENTED.search(record):
        raise InvalidInput("it runs into the next; start each with NodeName=, on a line of its own")
    topology = fixed.get("Topology") or "".join(re.findall(r"\n +Topology=(\S*)", record)[:1])
    gres, tres = fixed.get("Gres", ""), f"{fixed.get('CfgTRES', '')},{fixed.get('AllocTRES', '')}"
    used_tres = fixed.get("AllocTRES") if slurm_gres.tracks_gpus(gres, tres) else None

    def count(key: str) -> int:
        return fields.field(key, fields.whole, fixed.get(key, 0), 0, 2**53)

    return SlurmNode(
        name=fields.field("NodeName", fields.name, fixed["NodeName"]),
        states=_states([fixed.get("State", "")]),
        reason=_SIGNED.sub("", free.get("Reason", "")).replace("\n" + " " * 10, "\n"),
        comment=free.get("Comment", ""),
        topology=topology,
        cpus=count("CPUEfctv") or count("CPUTot"),
        memory=count("RealMemory") - count("MemSpecLimit"),
        gres=gres,
        used_cpus=count("CPUAlloc"),
        used_memory=count("AllocMem"),
        used_gres=fixed.get("GresUsed") or used_tres,
        features=tuple(_words(fixed.get("ActiveFeatures"))),
        partitions=tuple(_words(fixed.get("Partitions"))),
    )


def from_json(node: Any) -> SlurmNode:
    """An item of `nodes`, from slurmrestd or `scontrol --json`."""
    if not isinstance(node, dict):
        raise InvalidInput(f"expected a node, not {fields.quote(node)}")

    def count(key: str) -> int:
        return fields.field(key, number, node.get(key)) or 0

    gres, tres = str(node.get("gres") or ""), str(node.get("tres") or "")
    used_tres = node.get("tres_used") if slurm_gres.tracks_gpus(gres, tres) else None
    return SlurmNode(
        name=fields.field("name", fields.name, node.get("name")),
        states=_states(_words(node.get("state")) + _words(node.get("state_flags"))),
        reason=str(node.get("reason") or ""),
        comment=str(node.get("comment") or ""),
        topology=str(node.get("topology") or ""),
        # Slurm 22.05 leaves out specialized cores only in the TRES.
        cpus=count("effective_cpus") or slurm_gres.parse(tres).total("cpu") or count("cpus"),
        memory=count("real_memory") - count("specialized_memory"),
        gres=gres,
        used_cpus=count("alloc_cpus"),
        used_memory=count("alloc_memory"),
        used_gres=str(node.get("gres_used") or used_tres or ""),
        features=tuple(_words(node.get("active_features"))),
        partitions=tuple(_words(node.get("partitions"))),
    )
