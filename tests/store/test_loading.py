"""Nothing that is stored is skipped: a store loads whole, or is refused untouched."""

import asyncio
import base64
import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from moorage import Node
from moorage.fleet import kinds
from moorage.formats import wire
from moorage.server.leadership.elector import LeaderElector
from moorage.server.leadership.stored_state import StoredState
from moorage.server.settings import Settings
from moorage.store import backup, open_store
from moorage.store.base import Row, StoreRefused
from tests.services import execute

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
# The mappings whose keys are the user's own.
FREE_KEYS = {"labels", "metadata", "extended", "quota", "reserved", "overcommit", "share"}
FREE_KEYS |= {"allocatable", "charged", "untracked", "free"}


def loaded(db):
    with closing(open_store(str(db))) as store:
        return store.load()


@pytest.fixture
def released(db):
    if "://" in db:
        execute(db, (RELEASED / "postgres.sql").read_text())
    else:
        shutil.copy(RELEASED / "sqlite.db", db)
    return db


@pytest.fixture
def snapshot(tmp_path):
    return loaded(shutil.copy(RELEASED / "sqlite.db", tmp_path / "copy.db"))


def with_a_new_field(value):
    """The value once for each object in it, with one more field there."""
    if isinstance(value, dict):
        yield value | {"novel": 1}
        for key in value.keys() - FREE_KEYS:
            yield from (value | {key: inner} for inner in with_a_new_field(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], new, *value[index + 1 :]] for new in with_a_new_field(item)
            )


def test_an_unknown_field_at_any_depth_is_refused_by_name(snapshot):
    tried = 0
    for row in snapshot.rows:
        for value in with_a_new_field(json.loads(row.value)):
            changed = msgspec.structs.replace(row, value=json.dumps(value))
            name = row.key.rpartition("\x1f")[2]
            with pytest.raises(StoreRefused, match=f"{row.kind} '.*{name}'.*novel"):
                StoredState(Settings(), snapshot._replace(rows=[changed]))
            tried += 1
    assert tried > 45


def test_a_client_still_takes_what_a_store_refuses(snapshot):
    row = next(row for row in snapshot.rows if row.key == "held")
    kind = kinds.BY_NAME[row.kind].type
    for value in with_a_new_field(json.loads(row.value)):
        assert wire.decode(json.dumps(value), kind) == wire.decode(row.value, kind)


def test_a_trial_write_that_is_left_over_is_no_fault(snapshot):
    snapshot.rows.append(Row("probe", "", 0, 0.0, '"1"'))
    assert len(StoredState(Settings(), snapshot).fleet.nodes()) == 8


SET = "UPDATE moorage_records SET"
DAMAGE = {
    "volume 'v1' cannot be read: this Moorage does not know": (
        "INSERT INTO moorage_records VALUES ('volume', 'v1', 0, NULL, '{}')"
    ),
    "node 'held' cannot be read: Invalid enum value 'asleep'": (
        f"{SET} value = replace(value, 'ready', 'asleep') WHERE key = 'held'"
    ),
    "the stored token": f"{SET} value = '{{' WHERE kind = 'token'",
    "the stored reply": f"{SET} value = '[\"a\", \"b\", 1, 2]' WHERE kind = 'reply'",
    "node 'twin' cannot be read: it holds the value of 'spare'": (
        f"{SET} key = 'twin' WHERE key = 'spare'"
    ),
    "its node 'held' is not stored": "DELETE FROM moorage_records WHERE key = 'held'",
    "yet holds no rows": "DELETE FROM moorage_records",
    "where event 9 should be": "DELETE FROM moorage_events WHERE number = 9",
    "head table has 0 rows": "DELETE FROM moorage_head",
    "at most length 5": "ALTER TABLE moorage_records ADD COLUMN novel integer",
    "events": "DROP TABLE moorage_events",
}


@pytest.mark.parametrize("said", DAMAGE)
def test_damage_stops_a_start_before_the_store_is_migrated(released, said):
    def contents():
        if "://" not in released:
            return Path(released).read_bytes()
        tables = ("moorage_head", "moorage_records")
        return [execute(released, f"SELECT {table}::text FROM {table}") for table in tables]

    execute(released, DAMAGE[said])
    before = contents()
    elector = LeaderElector(Settings(), open_store(released), "http://here", None)
    with pytest.raises(StoreRefused, match=f"{said}.*left untouched"):
        asyncio.run(asyncio.wait_for(elector.run(), 20))
    assert contents() == before


def test_a_standby_that_cannot_read_a_row_exits_and_does_not_take_over(serve, postgres):
    db = postgres.new_database()
    leader, standby = serve(db), serve(db)
    leader.admin.put_node(Node("n", heartbeat=False))
    execute(db, "INSERT INTO moorage_records VALUES ('volume', 'v1', 0, NULL, '{}')")
    before = loaded(db)
    leader.process.terminate()
    assert standby.process.wait(20) == 3
    assert "the stored volume 'v1' cannot be read" in standby.log.read_text()
    assert loaded(db) == before


def test_text_that_is_not_utf_8_is_refused(tmp_path):
    db = str(shutil.copy(RELEASED / "sqlite.db", tmp_path / "copy.db"))
    execute(db, f"{SET} value = CAST(x'ff' AS TEXT) WHERE key = 'held'")
    with pytest.raises(StoreRefused, match="UTF-8"):
        loaded(db)


def rewritten(path, change):
    """The released backup, with each row and event changed, and a checksum that matches."""
    header, *lines, _ = (RELEASED / "sqlite.backup").read_bytes().splitlines(keepends=True)
    content = header + b"".join(msgspec.json.encode(change(json.loads(x))) + b"\n" for x in lines)
    path.write_bytes(content + backup._checksum(content))
    return path


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda row: ["volume", *row[1:]] if row[0] == "tenant" else row, "volume 'acme'"),
        (lambda row: [*row, 1] if row[0] == "tenant" else row, "at most length 5"),
    ],
)
def test_a_backup_that_cannot_be_read_whole_restores_nothing(moorage, tmp_path, change, said):
    result = moorage("restore", rewritten(tmp_path / "b", change), "--db", tmp_path / "new.db")
    assert result.status > 1
    assert said in result.err
    assert not (tmp_path / "new.db").exists()


def test_a_released_backup_of_an_sql_ascii_database_restores(moorage, tmp_path, snapshot):
    def in_base64(row):
        return [base64.b64encode(c.encode()).decode() if isinstance(c, str) else c for c in row]

    file, db = rewritten(tmp_path / "b", in_base64), tmp_path / "new.db"
    assert moorage("restore", file, "--db", db, "--keep-numbers").status == 0
    assert loaded(db)[:3] == snapshot[:3]


def test_neither_a_backup_nor_a_refused_restore_migrates_a_store(released, moorage, tmp_path):
    assert moorage("backup", tmp_path / "b", "--db", released).status == 0
    assert (tmp_path / "b").read_text().startswith('{"moorage_backup":1,')
    assert "holds a fleet already" in moorage("restore", tmp_path / "b", "--db", released).err
    assert loaded(released).format == 1
