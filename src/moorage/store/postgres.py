"""A store in PostgreSQL, for several servers of which one leads.

The leader holds the one row of `head`, as a lease timed by the database's own clock. Taking it raises
its epoch. Each commit is one statement, which writes only if the epoch is still ours. So a leader
that was frozen can do no harm when it wakes, and while frozen it holds no lock.

A database in an encoding such as LATIN1 cannot hold every name. There, text that is not ASCII is
stored as an escape character and then its UTF-8 in hex. No name or JSON starts with that character.
"""

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import psycopg
from msgspec import structs
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from moorage.model.errors import InvalidInput, Unavailable
from moorage.store.base import (
    FORMAT,
    MOST_INSERTED,
    MOST_PRUNED,
    Batch,
    Deposed,
    HistoryQuery,
    Outdated,
    Row,
    SharedStore,
    Snapshot,
    StoredEntry,
    StoredEvent,
    StoredTotal,
    StoreRefused,
    check_format,
    damaged,
    in_parts,
    only_head,
    typed,
)

T = TypeVar("T")

LEASE = "4 seconds"
MIGRATION_LOCK = 0x4D4F4F52

_ESCAPE = "\x1b"
_FULL_ENCODINGS = ("UTF8", "SQL_ASCII")  # the second keeps whatever bytes it is given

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
    [
        # A published table cannot be updated without a key. Its owner may have added one already.
        """DO $$ BEGIN
            IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = 'moorage_head'::regclass AND indisprimary)
            THEN ALTER TABLE moorage_head ADD PRIMARY KEY (format); END IF;
        END $$""",
        """UPDATE moorage_records SET key = chr(27) || encode(convert_to(key, 'UTF8'), 'hex')
        WHERE getdatabaseencoding() NOT IN ('UTF8', 'SQL_ASCII') AND key !~ '^[[:ascii:]]*$'""",
        """CREATE TABLE moorage_history (
            number bigint PRIMARY KEY, at float8 NOT NULL, tenant text COLLATE "C",
            name text COLLATE "C" NOT NULL, gang text COLLATE "C", node text COLLATE "C",
            body text NOT NULL)""",
        "CREATE INDEX ON moorage_history (name, number)",
        "CREATE INDEX ON moorage_history (tenant, number) WHERE tenant IS NOT NULL",
        "CREATE INDEX ON moorage_history (gang, number) WHERE gang IS NOT NULL",
        "CREATE INDEX ON moorage_history (node, number) WHERE node IS NOT NULL",
        """CREATE TABLE moorage_usage (
            day integer NOT NULL, key text COLLATE "C" NOT NULL, tenant text, labels text NOT NULL,
            resource text NOT NULL, amount float8 NOT NULL, PRIMARY KEY (day, key))""",
    ],
]

_DAMAGE = (
    errors.UndefinedTable,
    errors.UndefinedColumn,
    errors.DuplicateTable,
    errors.CharacterNotInRepertoire,
    errors.DataCorrupted,
)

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
    SET statement_timeout = '120s'; SET jit = off; SET extra_float_digits = 3;
    SET row_security = off; -- so that a policy which would hide rows is an error
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""
_SCHEMAS = """
    SELECT schemaname, schemaname = current_schema FROM pg_tables
    WHERE tablename = 'moorage_head' AND schemaname = ANY (current_schemas(false)) ORDER BY 2 DESC"""
_LEADER = "SELECT address FROM moorage_head WHERE expires >= clock_timestamp()"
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
    ), history AS (
        INSERT INTO moorage_history
        SELECT (h->>0)::bigint, (h->>1)::float8, h->>2, h->>3, h->>4, h->>5, h->>6
        FROM fence, jsonb_array_elements(%(history)s::jsonb) AS h
    ), usage AS (
        INSERT INTO moorage_usage AS old
        SELECT (u->>0)::integer, u->>1, u->>2, u->>3, u->>4, (u->>5)::float8
        FROM fence, jsonb_array_elements(%(usage)s::jsonb) AS u
        ON CONFLICT (day, key) DO UPDATE SET amount = old.amount + excluded.amount
    )
    SELECT 1 FROM fence"""
_EVENTS = """
    SELECT last, events.* FROM moorage_head LEFT JOIN (
        SELECT * FROM moorage_events WHERE number >= %s ORDER BY number LIMIT %s
    ) AS events ON true ORDER BY number"""
# It steps through the primary key from one kind to the next, where DISTINCT would read every row.
_KINDS = """
    WITH RECURSIVE kinds (kind) AS (
        SELECT min(kind) FROM moorage_records UNION ALL
        SELECT (SELECT min(kind) FROM moorage_records WHERE kind > kinds.kind)
        FROM kinds WHERE kind IS NOT NULL)
    SELECT kind FROM kinds"""
_ROWS = """
    SELECT * FROM moorage_records WHERE kind = ANY (%s) AND (position = 0 OR position > %s)
    ORDER BY position"""
_LIVE = "SELECT * FROM moorage_records WHERE kind IN ('node', 'workload') AND expires IS NULL"
_USAGE = """
    SELECT * FROM moorage_usage
    WHERE day BETWEEN %(first)s AND %(last)s AND (%(tenant)s::text IS NULL OR tenant = %(tenant)s)"""
_PRUNE_HISTORY = f"""
    WITH fence AS (SELECT 1 FROM moorage_head WHERE epoch = %(epoch)s),
    history AS (
        DELETE FROM moorage_history USING fence WHERE at < %(time)s AND number = ANY (ARRAY(
            SELECT number FROM moorage_history ORDER BY number LIMIT {MOST_PRUNED}))
        RETURNING 1
    ), usage AS (
        DELETE FROM moorage_usage USING fence WHERE moorage_usage.ctid = ANY (ARRAY(
            SELECT ctid FROM moorage_usage WHERE day < %(day)s ORDER BY day LIMIT {MOST_PRUNED}))
        RETURNING 1
    )
    SELECT greatest((SELECT count(*) FROM history), (SELECT count(*) FROM usage))"""
_PRUNE = """
    WITH fence AS (SELECT 1 FROM moorage_head WHERE epoch = %(epoch)s),
    gone AS (DELETE FROM moorage_records USING fence WHERE expires < %(now)s)
    DELETE FROM moorage_events USING fence WHERE number < %(oldest)s"""


class PostgresStore(SharedStore):
    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # its message may quote the password
            raise InvalidInput("is not a valid PostgreSQL URL", ("db",)) from None
        self.name = (
            f"PostgreSQL database {given.get('dbname', '')} on {given.get('host', 'localhost')}"
        )
        self.identity = f"{self.name}:{given.get('port')}"
        self._url = url
        self._parameters: dict[str, Any] = _CONNECTION | given | {"client_encoding": "UTF8"}
        self._needs_escapes = False
        self._has_seen_tables = False
        self._connection: psycopg.Connection[Any] | None = None
        self._holder = secrets.token_hex(8)
        self._epoch = -1

    def _use_primary(self) -> None:
        """Of several hosts, only one that takes writes will do, whatever the URL prefers."""
        if self._parameters.get("target_session_attrs") != "read-write":
            self._parameters["target_session_attrs"] = "read-write"
            self._disconnect()

    def leader(self) -> str | None:
        self._use_primary()
        with self._session() as database:
            found = database.execute(_LEADER).fetchone() if self._format(database) else None
        return found and str(found[0])

    def events(self, first: int, limit: int) -> tuple[int, list[StoredEvent]]:
        with self._session() as database:
            if not (self._has_seen_tables or self._format(database)):
                return 0, []
            found = database.execute(_EVENTS, [first, limit], prepare=True).fetchall()
        last = only_head(self.name, list({row[0] for row in found}))
        return last, self._typed([row[1:] for row in found if row[1] is not None], StoredEvent)

    def rows_except(self, kinds: Collection[str], after: int) -> list[Row]:
        with self._session() as database:
            if not self._format(database):
                return []
            others = [kind for (kind,) in database.execute(_KINDS) if kind and kind not in kinds]
            found = database.execute(_ROWS, [others, after], prepare=False).fetchall()
        return self._typed(found, Row)

    def lead(self, address: str, *, migrate: bool = True) -> str | None:
        self._use_primary()
        with self._session() as database:
            version = self._format(database)
            if 0 < version < FORMAT:
                if leader := database.execute(_LEADER).fetchone():  # an older Moorage still leads
                    return str(leader[0])
                if not migrate:
                    raise Outdated(f"{self.name} has format {version}")
            if version < FORMAT:
                self._migrate(database)
            taken = database.execute(
                _TAKE, {"holder": self._holder, "address": address, "format": FORMAT}
            ).fetchone()
            if taken is not None:
                self._epoch = taken[0]
                return None
            return str(database.execute("SELECT address FROM moorage_head").fetchall()[0][0])

    def _format(self, database: psycopg.Connection[Any]) -> int:
        """0 for a new store. Refuses if the tables have vanished, or are in another schema."""
        found = database.execute(_SCHEMAS).fetchone()
        if found is None:
            if self._has_seen_tables:
                raise damaged(self.name, "its tables have vanished")
            return 0
        schema, is_current = found
        if not is_current:
            raise StoreRefused(
                f"{self.name} has a fleet in the schema {schema}, but another schema comes first "
                "in search_path; set search_path to the one that is meant"
            )
        self._has_seen_tables = True
        heads = database.execute("SELECT format FROM moorage_head").fetchall()
        version: int = only_head(self.name, heads)[0]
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

    def load(self, *, with_history: bool = False) -> Snapshot:
        with self._session() as database:
            if not (version := self._format(database)):
                return Snapshot(0, [], [])
            selects = [
                "SELECT last FROM moorage_head",
                "SELECT * FROM moorage_records",
                "SELECT * FROM moorage_events ORDER BY number",
            ]
            if version > 1:
                limit = "" if with_history else "LIMIT 0"  # a missing table is refused either way
                selects.append(f"SELECT * FROM moorage_history ORDER BY number {limit}")
                selects.append(f"SELECT * FROM moorage_usage ORDER BY day, key {limit}")
            head, records, events, *past = _read_at_once(database, selects)
        if version > 1:
            self._check_keys(records)
        history, usage = past or ([], [])
        return Snapshot(
            head[0][0],
            sorted(self._typed(records, Row), key=lambda row: row.position),
            self._typed(events, StoredEvent),
            version,
            tuple(self._typed(history, StoredEntry)),
            tuple(self._typed(usage, StoredTotal)),
        )

    def _typed(self, records: list[Any], kind: type[T]) -> list[T]:
        return typed(self.name, _unescaped(records) if self._needs_escapes else records, kind)

    def reader(self) -> "PostgresStore":
        reader = PostgresStore(self._url)
        reader._use_primary()
        return reader

    def history(self, query: HistoryQuery) -> list[StoredEntry]:
        terms = ["number < %(before)s"]
        if query.name is not None:
            terms.append("(name = %(name)s OR gang = %(gang)s)")
        terms += [f"{c} = %({c})s" for c in ("node", "tenant") if getattr(query, c) is not None]
        where = " AND ".join(terms)
        select = f"SELECT * FROM moorage_history WHERE {where} ORDER BY number DESC LIMIT %(limit)s"
        with self._session() as database:
            found = database.execute(select.encode(), self._as_stored(query._asdict())).fetchall()
        return self._typed(found, StoredEntry)

    def usage(
        self, first_day: int, last_day: int, tenant: str | None
    ) -> tuple[list[Row], list[StoredTotal]]:
        with self._session() as database:
            values = self._as_stored({"first": first_day, "last": last_day, "tenant": tenant})
            select = psycopg.ClientCursor(database).mogrify(_USAGE, values)
            rows, totals = _read_at_once(database, [_LIVE, select])
        return self._typed(rows, Row), self._typed(totals, StoredTotal)

    def _as_stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: _escape(v) for key, v in values.items()} if self._needs_escapes else values

    def _check_keys(self, records: list[Any]) -> None:
        """A key in the form of another encoding would never be found again, to update or delete."""
        for kind, key, *_ in records:
            if not key.isascii() if self._needs_escapes else key.startswith(_ESCAPE):
                raise StoreRefused(
                    f"{self.name}: the {kind} {key!r} was copied from a database in another "
                    "encoding; move the fleet with moorage backup and moorage restore"
                )

    def commit(self, batch: Batch) -> None:
        with self._session() as database:
            if len(batch.history) + len(batch.usage) <= MOST_INSERTED:
                self._write(database, batch)
                return
            with database.transaction():  # as for a restore
                self._write(database, batch._replace(history=(), usage=()))
                for history in in_parts(batch.history):
                    self._write(database, Batch(batch.last, batch.last, [], [], history=history))
                for usage in in_parts(batch.usage):
                    self._write(database, Batch(batch.last, batch.last, [], [], usage=usage))

    def _write(self, database: psycopg.Connection[Any], batch: Batch) -> None:
        values = {
            "epoch": self._epoch,
            "after": batch.after,
            "last": batch.last,
            "rows": self._as_json(batch.rows),
            "events": self._as_json(batch.events),
            "history": self._as_json(batch.history),
            "usage": self._as_json(batch.usage),
        }
        if database.execute(_COMMIT, values, prepare=True).fetchone() is None:
            raise Deposed("another server leads now")

    def _as_json(self, records: Sequence[msgspec.Struct]) -> str:
        return msgspec.json.encode(_escaped(records) if self._needs_escapes else records).decode()

    def prune(self, now: float, oldest_event: int) -> None:
        with self._session() as database:
            database.execute(_PRUNE, {"epoch": self._epoch, "now": now, "oldest": oldest_event})

    def prune_history(self, oldest_time: float, oldest_day: int) -> bool:
        values = {"epoch": self._epoch, "time": oldest_time, "day": oldest_day}
        with self._session() as database:
            dropped: int = database.execute(_PRUNE_HISTORY, values).fetchall()[0][0]
        return dropped > MOST_PRUNED // 2

    def close(self) -> None:
        if self._connection is not None and self._epoch >= 0:
            with suppress(psycopg.Error):
                resign = "UPDATE moorage_head SET expires = '-infinity' WHERE epoch = %s"
                self._connection.execute(resign, [self._epoch])
        self._disconnect()
        self._epoch = -1

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _session(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            if self._connection is None:
                self._connection = psycopg.connect(autocommit=True, **self._parameters)
                self._connection.execute(_SESSION)
                encoding = self._connection.info.parameter_status("server_encoding")
                self._needs_escapes = encoding not in _FULL_ENCODINGS
            yield self._connection
        except psycopg.Error as error:
            self._disconnect()
            cause = str(error).strip().splitlines()[0]
            if isinstance(error, _DAMAGE):
                raise damaged(self.name, cause) from None
            raise Unavailable(f"{self.name}: {cause}") from None


def _read_at_once(database: psycopg.Connection[Any], selects: list[str]) -> list[list[Any]]:
    """One round trip, so that the transaction is never idle and holds no lock if we freeze."""
    script = "; ".join(["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", *selects, "COMMIT"])
    results = database.execute(script.encode())
    return [results.fetchall() for _ in selects if results.nextset()]


def _escape(cell: object) -> object:
    is_plain = not isinstance(cell, str) or cell.isascii()
    return cell if is_plain else _ESCAPE + str(cell).encode().hex()


def _escaped(records: Sequence[msgspec.Struct]) -> list[Any]:
    return [[*map(_escape, structs.astuple(record))] for record in records]


def _unescaped(records: list[Any]) -> list[Any]:
    def unescape(cell: object) -> object:
        if isinstance(cell, str) and cell.startswith(_ESCAPE):
            with suppress(ValueError):  # it stays as it is, and its row is refused by name
                return bytes.fromhex(cell[1:]).decode()
        return cell

    return [[*map(unescape, record)] for record in records]
