"""Where a server keeps its fleet: SQLite for one server, PostgreSQL for several."""

from importlib.util import find_spec

from moorage.model.errors import InvalidInput
from moorage.store.base import Store
from moorage.store.sqlite import SqliteStore


def open_store(location: str) -> Store:
    """A `postgresql://` URL, or the path of an SQLite file. Nothing is touched yet."""
    if not location.startswith(("postgresql://", "postgres://")):
        if "://" in location or location in ("", ":memory:"):
            raise InvalidInput("expected a file's path, or a postgresql:// URL", ("db",))
        return SqliteStore(location)
    if find_spec("psycopg") is None:
        raise InvalidInput("PostgreSQL needs the extra 'postgres'; pip install '.[postgres]'")
    from moorage.store.postgres import PostgresStore

    return PostgresStore(location)
