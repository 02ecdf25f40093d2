"""The file that `moorage apply` takes: nodes, tenants and deployments."""

from typing import Any

from moorage.formats import entries, wire
from moorage.formats.text.disk import PathLike
from moorage.formats.text.document import Document
from moorage.model import fields, limits
from moorage.model.deployments import Deployment
from moorage.model.errors import InvalidInput
from moorage.model.node import Node

_SECTIONS = ("deployments", "nodes", "tenants")


class AppliedFile:
    """`sections` are the arguments of `apply`, for each kind that the file has."""

    def __init__(self, path: PathLike) -> None:
        tree = entries.open_tree(path)
        with tree.blame():
            if not (isinstance(tree.data, dict) and tree.data.keys() & _SECTIONS):
                raise InvalidInput("expected deployments:, nodes: or tenants:, each with a list")
        main = next(name for name in _SECTIONS if name in tree.data)
        self._document: Document = entries.sections(tree, main, _SECTIONS)
        self.sections: dict[str, Any] = {}
        self._entry_of_node: list[int] = []
        if "nodes" in (data := self._document.data):
            listed = entries.entries(self._document, "nodes", Node, (), limits.NODES)
            self.sections["nodes"] = [node for entry in listed for node in entry.copies()]
            self._entry_of_node = [entry.index for entry in listed for _ in range(entry.count)]
        for name, read in (("tenants", wire.tenant_from), ("deployments", _deployment)):
            if name in data:
                with self._document.blame(name):
                    if not isinstance(data[name], list):
                        raise InvalidInput("expected a list, each item like - name: ...")
                    self.sections[name] = list(fields.items(data[name], read, limits.DEPLOYMENTS))

    def locate(self, error: InvalidInput) -> InvalidInput:
        """An error of `apply`, with its place in the file."""
        match error.path:
            case ("nodes", int(index), *rest):
                path = ("nodes", self._entry_of_node[index], *rest)
                return self._document.locate(InvalidInput(error.cause, path))
            case ("tenants" | "deployments", int(), *_):
                return self._document.locate(error)
        return error


def read_applied(path: PathLike) -> dict[str, Any]:
    """A file's nodes, tenants and deployments, for `fleet.apply(**read_applied(path))`."""
    return AppliedFile(path).sections


def _deployment(item: object) -> Deployment:
    given = fields.record(item, entries.field_names(Deployment), ["name"])
    return Deployment(
        **{k: value for k, value in given.items() if value != "" or k in ("name", "replicas")}
    )
