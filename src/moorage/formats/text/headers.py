"""What the heading of a table's column means: `memory_mib`, `Disk (GB)`, `label.zone`."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from moorage.model import fields, quantities
from moorage.model.errors import InvalidInput

MAPPINGS = ("labels", "extended", "used", "reserved", "overcommit", "env")
QUANTITIES = (*quantities.STANDARD, "gpu_memory")
UNUSED = "(unused)"

_SYNONYMS = {
    **dict.fromkeys(("cpus", "cores", "vcpu", "vcpus"), "cpu"),
    **dict.fromkeys(("mem", "ram"), "memory"),
    "gpus": "gpu",
    "label": "labels",
    **dict.fromkeys(("comment", "comments", "description", "note", "notes", "remarks"), UNUSED),
    # Alibaba's openb trace
    "sn": "name",
    "model": "gpu_model",
    "gpu_spec": "gpu_model",
    "creation_time": "arrival",
    "deletion_time": "departure",
    **dict.fromkeys(("qos", "pod_phase", "scheduled_time"), UNUSED),
}
_UNITS = {"milli": "m", "millis": "m", "millicores": "m", "byte": "B", "bytes": "B"}

_KEYED = re.compile(r"([A-Za-z]+) ?[.:] ?(.+)")
_WITH_UNIT = re.compile(r"(.+?)(?: ?[(\[] ?([A-Za-z]+) ?[)\]]|[ _-]([A-Za-z]+))")


@dataclass(frozen=True)
class Heading:
    field: str
    key: str | None = None  # where the field is a mapping
    unit: str = ""  # for bare numbers


def heading(text: str, known: Collection[str]) -> Heading:
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if keyed := _KEYED.fullmatch(text):
        field, key = _word(keyed[1]), keyed[2]
        if field in ("used", "reserved", "overcommit") and field in known:
            inner = _resource(key) or Heading(key)
            return Heading(field, inner.field, inner.unit)
        if field in MAPPINGS and field in known:
            return Heading(field, key)
    word = _word(text)
    if word in known or word in ("gpu_model", "num_gpu", UNUSED):
        return Heading(word)
    if found := _resource(text):
        return found
    hint = f". For a label, call it label.{word}" if word.isidentifier() else ""
    raise InvalidInput(fields.unknown("column", text, known) + hint)


def _resource(text: str) -> Heading | None:
    if _word(text) in QUANTITIES:
        return Heading(_word(text))
    match = _WITH_UNIT.fullmatch(text)
    if match is None or _word(match[1]) not in QUANTITIES:
        return None
    resource, unit = _word(match[1]), match[2] or match[3]
    unit = _UNITS.get(unit.lower(), unit)
    if quantities.unit_scale(resource, unit) is None:
        raise InvalidInput(
            f"the column {fields.quote(text)} has the unit {unit!r}, which does not measure "
            f"{resource}; name it like memory_mib, cpu_milli or Disk (GB)"
        )
    return Heading(resource, unit=unit)


def _word(text: str) -> str:
    word = re.sub(r"[ -]", "_", text.lower())
    return _SYNONYMS.get(word, word)
