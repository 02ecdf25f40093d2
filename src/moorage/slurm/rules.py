"""Whose drain a node's is, and what to write to set ours or to lift it. No I/O.

Slurm has one DRAIN flag and one reason, and a drain overwrites both that reason and FAIL. So ours is
marked, and carries what was there before it: `bad disk (FAIL); moorage[cli]: new kernel`.
"""

import re

from moorage.formats.slurm.slurm_nodes import BUSY, SlurmNode
from moorage.model import fields
from moorage.model.errors import InvalidInput
from moorage.slurm.transport import Update

MOST_REASON = 1_024

_MARK = re.compile(r"(?:^|; )moorage\[([^\]]*)\]:")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_WAS_FAIL = " (FAIL)"
_EXPLAINED = {"DRAIN", "DOWN", "FAIL"}
_REBOOTING = {"REBOOT_REQUESTED", "REBOOT_ISSUED"}
_FAULTS = {"DOWN", "NOT_RESPONDING", "INVALID_REG", "FUTURE", "ERROR", "UNKNOWN", *_REBOOTING}


def owner(value: object) -> str:
    name = fields.name(value)
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", name, re.ASCII):
        raise InvalidInput(
            f"an owner is up to 63 letters, digits and ._-, not {fields.quote(name)}"
        )
    return name


def marked(owner: str, text: str) -> str:
    clean = fields.field("reason", fields.text, _CONTROL.sub(" ", str(text or "")), MOST_REASON)
    return f"moorage[{owner}]: {clean}".rstrip()


def is_draining(node: SlurmNode) -> bool:
    return "DRAIN" in node.states and "UNDRAIN" not in node.states


def is_out(node: SlurmNode) -> bool:
    """Whether the node is out of service. Otherwise its reason is left over from the past."""
    return not _EXPLAINED.isdisjoint(node.states)


def is_in_service(node: SlurmNode) -> bool:
    return not (is_out(node) or fault(node) or "MAINTENANCE" in node.states)


def fault(node: SlurmNode) -> str | None:
    """The states that say that slurmd is not at work there."""
    return "+".join(sorted(node.states & _FAULTS)) or None


def is_rebooting(node: SlurmNode) -> bool:
    return not node.states.isdisjoint(_REBOOTING)


def is_busy(node: SlurmNode) -> bool:
    return not node.states.isdisjoint(BUSY)


def is_down_unresponsive(node: SlurmNode) -> bool:
    return "DOWN" in node.states and "Not responding" in node.reason


def _has_mark(node: SlurmNode, owner: str) -> bool:
    """The first mark counts. A later one is only part of a text."""
    mark = _MARK.search(node.reason)
    return mark is not None and mark[1] == owner


def is_reason_ours(node: SlurmNode, owner: str) -> bool:
    return not node.reason or _has_mark(node, owner) or not is_out(node)


def is_our_drain(node: SlurmNode, owner: str) -> bool:
    return is_draining(node) and _has_mark(node, owner)


def has_topology(node: SlurmNode, spec: str) -> bool:
    return sorted(node.topology.split(",")) == sorted(spec.split(","))


def _before_mark(node: SlurmNode) -> str:
    return _MARK.split(node.reason, maxsplit=1)[0]


def to_drain(node: SlurmNode, owner: str, text: str) -> Update | None:
    ours = marked(owner, text)
    if is_draining(node) and not is_reason_ours(node, owner):
        return None
    before = _before_mark(node) if is_out(node) else ""
    if "FAIL" in node.states:
        before += _WAS_FAIL
    reason = f"{before.strip()}; {ours}" if before else ours
    return None if is_draining(node) and reason == node.reason else Update("DRAIN", reason)


def to_undrain(node: SlurmNode, owner: str, text: str) -> Update | None:
    if not is_draining(node):
        return None
    before = _before_mark(node)
    if before != node.reason and f" {before}".endswith(_WAS_FAIL):
        return Update("FAIL", f" {before}".removesuffix(_WAS_FAIL).strip() or "failing")
    if "DOWN" in node.states and before:
        return Update("UNDRAIN", before)
    return Update("UNDRAIN", marked(owner, text) if text else None)
