import os
import signal
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings

from moorage import Fleet
from moorage.cli import main
from moorage.fleet.fleet import state_of
from moorage.planning.draft import Draft
from tests import invariants
from tests.agent.rig import rig  # noqa: F401 - a fixture
from tests.browser import browser, page  # noqa: F401 - fixtures
from tests.gateway.rig import gateway, workers  # noqa: F401 - fixtures
from tests.kube.cluster import cluster, kubernetes  # noqa: F401 - fixtures
from tests.kube.full_cluster import full_cluster, full_kubernetes  # noqa: F401 - fixtures
from tests.services import agent, db, postgres, serve  # noqa: F401 - fixtures
from tests.slurm.cluster import new_slurm, slurm, slurms  # noqa: F401 - fixtures

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    # Shrinking a long run can take minutes. A seeded failure repeats, so do that at your desk.
    phases=[Phase.generate] if os.environ.get("CI") else list(Phase),
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TEARDOWN_SECONDS = 120
SERVICE_FIXTURES = {
    "agent",
    "browser",
    "full_kubernetes",
    "gateway",
    "kubernetes",
    "postgres",
    "serve",
    "slurms",
}


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVICE_FIXTURES.intersection(item.fixturenames):
            item.add_marker("service")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """pytest-timeout stops its timer at a failure, but what hung a test may hang each fixture's end."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("a fixture's teardown has hung"))
    signal.setitimer(signal.ITIMER_REAL, TEARDOWN_SECONDS, TEARDOWN_SECONDS)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture(autouse=True)
def _check_every_fleet(monkeypatch):
    """Check the invariants of every fleet that a test made, once it ends."""
    made, drafts = [], []
    build, start_draft = Fleet.__init__, Draft.__init__

    def remember(fleet, *args, **kwargs):
        build(fleet, *args, **kwargs)
        made.append(fleet)

    def remember_draft(draft, fleet, is_late):
        start_draft(draft, fleet, is_late)
        drafts.append(fleet)  # its transaction stays open

    remember.__wrapped__ = build
    monkeypatch.setattr(Draft, "__init__", remember_draft)
    monkeypatch.setattr(Fleet, "__init__", remember)
    yield
    for fleet in made:
        if fleet in drafts:
            invariants.check_engine(state_of(fleet).engine)
        else:
            invariants.check(fleet)


@pytest.fixture(autouse=True)
def _no_real_server_or_token(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in (
        "MOORAGE_URL",
        "MOORAGE_TOKEN",
        "MOORAGE_DB",
        "MOORAGE_CA",
        "SLURM_REST_URL",
        "KUBECONFIG",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


class Clock:
    now = 1_000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def moorage(capsys, monkeypatch):
    """Runs the command line in this process, in a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(each) for each in arguments])
        return Result(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def busy_threads():
    """Makes threads take turns very often, so that a race shows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
