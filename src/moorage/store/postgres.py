"""A store in PostgreSQL, for several servers of which one leads.

The leader holds the one row of `head`, as a lease timed by the database's own clock. Taking it raises
its epoch. Each commit is one statement, which writes only if the epoch is still ours. So a leader
that was frozen can do no harm when it wakes, and while frozen it holds no lock.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from moorage.model.errors import InvalidInput, Unavailable
from moorage.store.base import (
    FORMAT,
    Batch,
    Deposed,
    Row,
    Snapshot,
    Store,
    StoredEvent,
    check_format,
)

LEASE = "4 seconds"
MIGRATION_LOCK = 0x4D4F4F52

# The statements that take each format to the next. One that has been released never changes.
MIGRATIONS = [
    [
        """CREATE TABLE moorage_records (
            kind text COLLATE "C" NOT NULL, key text COLLATE "C" NOT NULL, position bigint NOT NULL,
            expires float8, value text NOT NULL, PRIMARY KEY (kind, key))""",
        "CREATE INDEX ON moorage_records (expires) WHERE expires IS NOT NULL",
        "CREATE TABLE moorage_events (number bigint PRIMARY KEY, tenant text, body text NOT NULL)",
        """CREATE TABLE moorage_head (
            format integer NOT NULL, last bigint NOT NULL, epoch bigint NOT NULL,
            holder text NOT NULL, address text NOT NULL, expires timestamptz NOT NULL)""",
        "INSERT INTO moorage_head VALUES (0, 0, 0, '', '', '-infinity')",
    ],
]

_CONNECTION = {
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5_000,
    "application_name": "moorage",
}
_SESSION = """
    SET idle_in_transaction_session_timeout = '3s'; SET lock_timeout = '3s';
    SET statement_timeout = '120s'; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""
_TAKE = f"""
    UPDATE moorage_head
    SET epoch = epoch + 1, holder = %(holder)s, address = %(address)s,
        expires = clock_timestamp() + interval '{LEASE}'
    WHERE (expires < clock_timestamp() OR holder = %(holder)s) AND format = %(format)s
    RETURNING epoch"""
_COMMIT = f"""
    WITH fence AS (
        UPDATE moorage_head SET last = %(last)s, expires = clock_timestamp() + interval '{LEASE}'
        WHERE epoch = %(epoch)s AND last = %(after)s
        RETURNING 1
    ), batch AS (
        SELECT r->>0 AS kind, r->>1 AS key, (r->>2)::bigint AS position, (r->>3)::float8 AS expires,
               r->>4 AS value
        FROM fence, jsonb_array_elements(%(rows)s::jsonb) AS r
    ), kept AS (
        INSERT INTO moorage_records AS old SELECT * FROM batch WHERE value IS NOT NULL
        ON CONFLICT (kind, key) DO UPDATE
        SET position = greatest(old.position, excluded.position), expires = excluded.expires,
            value = excluded.value
    ), gone AS (
        DELETE FROM moorage_records WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM moorage_records AS old
                    WHERE (old.kind, old.key) = (batch.kind, batch.key))
            FROM batch WHERE value IS NULL))
    ), told AS (
        INSERT INTO moorage_events
        SELECT (e->>0)::bigint, e->>1, e->>2 FROM fence, jsonb_array_elements(%(events)s::jsonb) AS e
    )
    SELECT 1 FROM fence"""
_PRUNE = """
    WITH fence AS (SELECT 1 FROM moorage_head WHERE epoch = %(epoch)s),
    gone AS (DELETE FROM moorage_records USING fence WHERE expires < %(now)s)
    DELETE FROM moorage_events USING fence WHERE number < %(oldest)s"""


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # its message may quote the password
            raise InvalidInput("is not a valid PostgreSQL URL", ("db",)) from None
        self.name = (
            f"PostgreSQL database {given.get('dbname', '')} on {given.get('host', 'localhost')}"
        )
        self.identity = f"{self.name}:{given.get('port')}"
        self._parameters: dict[str, Any] = _CONNECTION | given
        self._connection: psycopg.Connection[Any] | None = None
        self._holder = secrets.token_hex(8)
        self._epoch = -1

    def lead(self, address: str) -> str | None:
        with self._session() as database:
            if self._format(database) < FORMAT:
                self._migrate(database)
            taken = database.execute(
                _TAKE, {"holder": self._holder, "address": address, "format": FORMAT}
            ).fetchone()
            if taken is not None:
                self._epoch = taken[0]
                return None
            return str(database.execute("SELECT address FROM moorage_head").fetchall()[0][0])

    def _format(self, database: psycopg.Connection[Any]) -> int:
        exists = "SELECT 1 FROM pg_tables WHERE tablename = 'moorage_head' AND schemaname = current_schema"
        if database.execute(exists).fetchone() is None:
            return 0
        version: int = database.execute("SELECT format FROM moorage_head").fetchall()[0][0]
        check_format(self.name, version)
        return version

    def _migrate(self, database: psycopg.Connection[Any]) -> None:
        with database.transaction():
            database.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
            if pending := MIGRATIONS[self._format(database) :]:
                for statements in pending:
                    for statement in statements:
                        database.execute(statement.encode())
                # A new epoch deposes any leader that still writes the old format.
                database.execute("UPDATE moorage_head SET format = %s, epoch = epoch + 1", [FORMAT])

    def load(self) -> Snapshot:
        with self._session() as database:
            if not self._format(database):
                return Snapshot(0, [], [])
            # One round trip, so that the transaction is never idle and holds no lock if we freeze.
            results = database.execute(
                """BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT last FROM moorage_head;
                SELECT * FROM moorage_records; SELECT * FROM moorage_events ORDER BY number; COMMIT"""
            )
            head, records, events = (results.fetchall() for _ in range(3) if results.nextset())
        rows = sorted((Row(*each) for each in records), key=lambda row: row.position)
        return Snapshot(head[0][0], rows, [StoredEvent(*each) for each in events])

    def commit(self, batch: Batch) -> None:
        values = {
            "epoch": self._epoch,
            "after": batch.after,
            "last": batch.last,
            "rows": msgspec.json.encode(batch.rows).decode(),
            "events": msgspec.json.encode(batch.events).decode(),
        }
        with self._session() as database:
            if database.execute(_COMMIT, values, prepare=True).fetchone() is None:
                raise Deposed("another server leads now")

    def prune(self, now: float, oldest_event: int) -> None:
        with self._session() as database:
            database.execute(_PRUNE, {"epoch": self._epoch, "now": now, "oldest": oldest_event})

    def close(self) -> None:
        if self._connection is not None:
            with suppress(psycopg.Error), self._connection as database:
                resign = "UPDATE moorage_head SET expires = '-infinity' WHERE epoch = %s"
                database.execute(resign, [self._epoch])
        self._connection, self._epoch = None, -1

    @contextmanager
    def _session(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            if self._connection is None:
                self._connection = psycopg.connect(autocommit=True, **self._parameters)
                self._connection.execute(_SESSION)
            yield self._connection
        except psycopg.Error as error:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
            raise Unavailable(f"{self.name}: {str(error).strip().splitlines()[0]}") from None
