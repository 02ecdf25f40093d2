"""Turns a table's row into the fields that a YAML file would have given."""

import re
from collections.abc import Iterable
from typing import Any

from moorage.formats.text import yaml_json
from moorage.formats.text.document import FileError
from moorage.formats.text.headers import MAPPINGS, QUANTITIES, UNUSED, Heading
from moorage.model import fields, limits, quantities
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote

LEAST_BARE_BYTES = 128 * 2**20  # as MiB this is 128Ti, and as KiB 128Gi

_IN_BYTES = {
    ("gpu_memory",),
    *((*under, name) for under in ((), ("used",), ("reserved",)) for name in ("memory", "disk")),
}
_LISTS = ("taints", "tolerations", "cached", "warm", "near", "allow_tenants")
_NESTED = (
    *MAPPINGS,
    *_LISTS,
    "selector",
    "affinity",
    "anti_affinity",
    "spread",
    "soft_affinity",
    "soft_anti_affinity",
    "soft_spread",
    "prefer",
    "gpu_groups",
)
_NUMERIC = (
    *QUANTITIES, *MAPPINGS[1:], "count", "num_gpu", "max_starting", "max_workloads",
    "missed_beats", "arrival", "departure", "duration",
)  # fmt: skip
_SMALL = ("m", "B", "kib", "KiB", "mb", "MB", "mib", "MiB", "Mi")

_NUMBER = re.compile(r"([+.,]?\d[\d.,'\u2019 ]*?)([eE][+-]?\d+)? ?([A-Za-z]*)", re.ASCII)
_BARE = re.compile(r"\+?\d+\.?\d*([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019 ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")


def row_fields(
    cells: Iterable[tuple[Heading, str]], point_is_decimal: bool, of_node: bool
) -> dict[str, Any]:
    """The fields of one row, from its cells that are not empty."""
    row: dict[str, Any] = {}
    for heading, cell in cells:
        if heading.field == UNUSED:
            continue
        path = (heading.field,) if heading.key is None else (heading.field, heading.key)
        try:
            value = _value(heading, cell, point_is_decimal)
            if of_node and path in _IN_BYTES:
                _check_bare_bytes(value)
        except InvalidInput as error:
            raise error.under(*path) from None
        _merge(row, heading.field, value if heading.key is None else {heading.key: value})
    if "num_gpu" in row:
        row["gpu"] = _devices_times_share(row.pop("num_gpu"), row.get("gpu", 1))
    if model := row.pop("gpu_model", None):
        _add_gpu_model(row, model, of_node)
    return row


def _value(heading: Heading, cell: str, point_is_decimal: bool) -> Any:
    whole_field = heading.key is None
    if whole_field and heading.field in _NESTED and cell[0] in "[{":
        try:
            return yaml_json.read_yaml("the cell", cell).data
        except FileError as error:
            raise InvalidInput(error.cause) from None
    if whole_field and heading.field in MAPPINGS:
        return _pairs(cell)
    if heading.field in _LISTS:
        return _parts(cell)
    if heading.field in _NUMERIC and (match := _NUMBER.fullmatch(" ".join(cell.split()))):
        unit = match[3] or heading.unit
        # Nobody has 1,500 cores or 32.000 millicores: such a cell was saved in another locale.
        implausible = (
            "," if not unit and heading.field in ("cpu", "gpu") else "." * (unit in _SMALL)
        )
        certain = point_is_decimal and not (implausible and implausible in match[1])
        return _plain_number(match[1], certain) + (match[2] or "") + unit
    if heading.field == "labels" and cell in ("TRUE", "FALSE"):  # a spreadsheet's true and false
        return cell.lower()
    return cell


def _check_bare_bytes(value: str) -> None:
    """No machine has or uses so little, so the number was meant in a unit that the heading left out."""
    if _BARE.fullmatch(value) and quantities.MIB <= float(value) < LEAST_BARE_BYTES:
        raise InvalidInput(
            f"{quote(value)} has no unit, and as bytes is only {float(value) / 2**20:.3g}Mi; "
            "end the heading with the unit, like _mib, _kib or _bytes"
        )


def _plain_number(digits: str, point_is_decimal: bool) -> str:
    """A spreadsheet's number, less its thousands separators and with a point for decimals."""
    grouped = _GROUPED.fullmatch(digits)
    if grouped is None:
        return digits.replace(",", ".")
    integer, separator, decimals = grouped.groups()
    plain = integer.replace(separator, "")
    if decimals or separator not in ".," or integer.count(separator) > 1:
        return f"{plain}.{decimals}" if decimals else plain
    if point_is_decimal:  # or else one point or comma before three digits could be either
        return plain if separator == "," else digits
    raise InvalidInput(
        f"{quote(digits)} could be {plain} or {float(digits.replace(',', '.')):g}; "
        "save it without thousands separators, and with other than three decimals"
    )


def _parts(cell: str) -> list[str]:
    return [part.strip() for part in re.split(r"[,;\n]", cell) if part.strip()]


def _pairs(cell: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for part in _parts(cell):
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals:
            raise InvalidInput(f"{quote(part)} has no value; write pairs like zone=a,rack=7")
        if key in pairs:
            raise InvalidInput(f"{quote(key)} is given twice; keep one")
        pairs[key] = value
    return pairs


def _merge(row: dict[str, Any], field: str, value: Any) -> None:
    """Several columns may feed one mapping, as `labels` and `label.zone` do."""
    if field not in row:
        row[field] = value
    elif not (isinstance(value, dict) and isinstance(row[field], dict)):
        raise InvalidInput("expected pairs like zone=a,rack=7", (field,))
    elif twice := row[field].keys() & value:
        raise InvalidInput(f"{quote(min(twice))} is given twice; keep one", (field,))
    else:
        row[field] |= value


def _devices_times_share(devices: str, share: str | int) -> str | int:
    count = fields.field("num_gpu", fields.whole, devices, 0, limits.DEVICES)
    thousandths = fields.field("gpu", quantities.parse, "gpu", share)
    if count > 1 and thousandths != quantities.DEVICE:
        raise InvalidInput("several devices must each be whole; make the share 1000m", ("gpu",))
    return quantities.write("gpu", count * thousandths)


def _add_gpu_model(row: dict[str, Any], model: str, of_node: bool) -> None:
    """For a node this is a label. For a workload it is the models that will do, split by `|`."""
    models = [name.strip() for name in model.split("|")]
    if of_node:
        _merge(row, "labels", {"gpu_model": model})
    elif isinstance(row.get("selector"), str):
        row["selector"] += f",gpu_model in ({','.join(models)})"
    else:
        _merge(row, "selector", {"gpu_model": models})
