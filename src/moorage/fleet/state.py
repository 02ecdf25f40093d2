"""What a fleet holds, and the look-ups that every command starts with.

Commands check everything first and change things last, so one that raises leaves no trace.
"""

from threading import RLock

from moorage.fleet.changes import Journal
from moorage.model.errors import Conflict, NotFound
from moorage.model.fields import quote
from moorage.model.records import Placement
from moorage.model.workload import Key
from moorage.placement.book import Book
from moorage.placement.engine import Engine


class FleetState:
    def __init__(self, engine: Engine, journal: Journal) -> None:
        self.lock = RLock()
        self.engine = engine
        self.journal = journal
        self.placements: dict[Key, Placement] = {}

    def book(self, name: str) -> Book:
        book = self.engine.books.get(name)
        if book is None:
            raise NotFound(f"there is no node {quote(name)}")
        return book

    def find(self, name: str, tenant: str | None, id: int | None) -> Placement | None:
        placement = self.placements.get((tenant, name))
        if placement is not None and id is not None and placement.id != id:
            raise Conflict(f"{quote(name)} is now placement {placement.id}, not {quote(id)}")
        return placement

    def placement(self, name: str, tenant: str | None, id: int | None) -> Placement:
        placement = self.find(name, tenant, id)
        if placement is None:
            owner = "" if tenant is None else f" of tenant {quote(tenant)}"
            raise NotFound(f"there is no workload {quote(name)}{owner}")
        return placement

    def next_id(self) -> int:
        """A placement's id is the number of the change that made it, so none comes twice."""
        return self.journal.last + 1
