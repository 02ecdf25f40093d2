"""Real servers, agents and PostgreSQL for the tests, all on loopback."""

import json
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import psycopg
import pytest

from moorage.client import Client

POSTGRES = Path(__file__).parents[1] / ".ci" / "postgres.sh"
ADMIN = "a-test-administrators-token"


def eventually(condition, seconds=20):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not come true in time"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def missing(what):
    (pytest.fail if os.environ.get("MOORAGE_TEST_ALL") else pytest.skip)(what)


def require(service, script, **variables):
    if subprocess.run([script, "found"], env=os.environ | variables).returncode:
        missing(f"{service} is not installed; .ci/{script.name} install, as root")


def free_ports(count):
    """The first of so many in a row, below those that the kernel hands out."""
    while True:
        first = 10_000 + secrets.randbelow(200) * 100
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class Postgres:
    def __init__(self, folder, standby_of=None):
        self.folder = folder
        if standby_of is not None:
            self.run("standby", standby_of.folder)
        self.url = self.run("start")

    def run(self, verb, *more):
        return subprocess.check_output([POSTGRES, verb, self.folder, *more], text=True).strip()

    def new_database(self, encoding="UTF8"):
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return f"{self.url.rpartition('/')[0]}/{name}"


@contextmanager
def running_postgres(standby_of=None):
    require("PostgreSQL", POSTGRES)
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder, standby_of)
        try:
            yield server
        finally:
            server.run("stop")


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


def execute(db, statement):
    """Runs SQL in a store of either kind, and returns any rows."""
    if "://" in db:
        connection = psycopg.connect(db, autocommit=True, client_encoding="UTF8")
    else:
        connection = sqlite3.connect(db, isolation_level=None)
        statement = statement.replace("moorage_", "")
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def new_store(request, kind, folder):
    return (
        str(folder / "fleet.db")
        if kind == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.service)])
def db(request, tmp_path):
    return new_store(request, request.param, tmp_path)


class Process:
    """`moorage ARGUMENTS`, with its log in a file."""

    def __init__(self, folder, arguments, **variables):
        self.log = folder / f"{arguments[0]}-{secrets.token_hex(3)}.log"
        self.command = [sys.executable, "-m", "moorage", *map(str, arguments)]
        own = {key: value for key, value in os.environ.items() if not key.startswith("MOORAGE_")}
        self.variables = (
            own | dict.fromkeys(("XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(folder)) | variables
        )
        self.launch()

    def launch(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.variables, stderr=log, cwd=self.log.parent
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        self.kill()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()[-3_000:]


class Server(Process):
    def __init__(self, folder, db, token=ADMIN, ca=None, **settings):
        port = self.port = free_port()
        self.url, self.db, self.ca = f"{'https' if ca else 'http'}://127.0.0.1:{port}", db, ca
        file = folder / f"settings-{port}.yaml"
        file.write_text(json.dumps(settings))
        self.clients = ExitStack()
        arguments = "serve", "--db", db, "--listen", f"127.0.0.1:{port}", "--settings", file
        super().__init__(folder, arguments, MOORAGE_TOKEN=token)
        self.admin = self.client()
        self.http = self.clients.enter_context(
            httpx.Client(
                base_url=self.url,
                headers={"authorization": f"Bearer {ADMIN}"},
                trust_env=False,
                timeout=20,
                verify=self.admin._servers.tls,
            )
        )

    def client(self, token=ADMIN, **options):
        return self.clients.enter_context(Client(self.url, token, ca=self.ca, **options))

    def client_of(self, role, **fields):
        return self.client(self.admin.create_token(role, **fields).secret)

    def readiness(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            answer = self.http.get("/readyz")
        except httpx.TransportError:
            return None
        return answer.json()["status"] if answer.is_success else None

    def ready(self):
        eventually(self.readiness, 30)
        return self

    def finish(self):
        self.clients.close()
        super().finish()


@contextmanager
def running(process):
    try:
        yield process
    finally:
        process.finish()


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def start(db=None, **settings):
            server = Server(tmp_path, db or str(tmp_path / "fleet.db"), **settings)
            return stack.enter_context(running(server)).ready()

        yield start


@pytest.fixture
def agent(tmp_path):
    with ExitStack() as stack:

        def start(server, token, *flags):
            arguments = "agent", "--state", tmp_path / "state", *flags
            return stack.enter_context(
                running(Process(tmp_path, arguments, MOORAGE_URL=server.url, MOORAGE_TOKEN=token))
            )

        yield start
