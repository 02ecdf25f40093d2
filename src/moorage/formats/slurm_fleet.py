"""Slurm's node listing as a fleet file: `scontrol show nodes`, as text or as JSON."""

import re
from typing import Any

from moorage.formats import slurm_nodes
from moorage.formats.document import Document, FileError, file_error
from moorage.formats.slurm_nodes import SlurmNode
from moorage.model.errors import InvalidInput

# gpu:4, gpu:a100:4(S:0-1), and among what is allocated gres/gpu=4
_GPUS = re.compile(r"(?:^|,)(?:gres/gpu=|gpu:(?:([^:,(]+|\(null\)):)?)(\d{1,9})(?=[,(]|$)")
_LABEL = re.compile(r"[\w./+-]+")
_HOLDS = {"DRAIN", "FAIL", "MAINTENANCE"}


def is_listing(data: object) -> bool:
    return isinstance(data, dict) and "errors" in data and bool({"nodes", "sinfo"} & data.keys())


def from_text(name: str, text: str) -> Document:
    lines, nodes = zip(*slurm_nodes.from_text(name, text), strict=True)

    def locate(error: InvalidInput) -> FileError:
        line = lines[int(error.path[1])] if len(error.path) > 1 else None
        return file_error(name, line, str(InvalidInput(error.cause, error.path[2:])))

    return Document(name, {"nodes": [_fields(each) for each in nodes]}, locate)


def from_json(document: Document) -> Document:
    with document.blame():
        if "sinfo" in document.data:
            raise InvalidInput("sinfo sums nodes up; save scontrol --json show nodes instead")
        if not (listed := document.data["nodes"]) or not isinstance(listed, list):
            raise InvalidInput("lists no nodes; see whether Slurm gave errors in their place")
    nodes = []
    for index, each in enumerate(listed):
        with document.blame("nodes", index):
            nodes.append(_fields(slurm_nodes.from_json(each)))
    return document.derive({"nodes": nodes}, lambda path: path[:2])


def _fields(node: SlurmNode) -> dict[str, Any]:
    """What Slurm has given out is load that is not in the books."""
    kinds = _GPUS.findall(node.gres)
    gpus = sum(int(n) for _, n in kinds)
    if node.used_gres is None:
        used = gpus if node.used_cpus else 0  # any of them may be taken
    else:
        used = sum(int(n) for _, n in _GPUS.findall(node.used_gres))
    named = [*node.features, *(f"partition/{each}" for each in node.partitions)]
    labels = {each: "true" for each in named if _LABEL.fullmatch(each)}
    if len(models := {model for model, _ in kinds} - {""}) == 1:
        labels["gpu_model"] = models.pop()
    is_up = node.base in ("IDLE", "MIXED", "ALLOCATED") and "INVALID_REG" not in node.states
    silent = "NOT_RESPONDING" in node.states
    reason = " ".join(node.reason.split())[:1_024]
    return {
        "name": node.name,
        "cpu": node.cpus,
        "memory": f"{node.memory}Mi",
        "gpu": gpus or None,
        "labels": labels,
        "used": {"cpu": node.used_cpus, "memory": f"{node.used_memory}Mi", "gpu": used},
        "status": "down" if not is_up else "unresponsive" if silent else "ready",
        "holds": [{"owner": "slurm", "reason": reason}] if node.states & _HOLDS else [],
    }
