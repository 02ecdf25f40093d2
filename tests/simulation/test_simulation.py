import os
import subprocess
import sys
from collections import Counter

import pytest

from tests import invariants
from tests.simulation import bugs
from tests.simulation.run import simulate

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _check_every_fleet():
    """The simulation checks its own, and throws many away in the middle of a commit."""


def test_nothing_goes_wrong_in_a_short_batch():
    causes = sum((simulate(seed, 3_000) for seed in range(20)), Counter())
    happened = (
        "queued placed expired failed fenced lost found pausing paused replacing rolled down lifted"
    )
    assert [cause for cause in happened.split() if causes[cause] < 5] == []


def test_nothing_goes_wrong_with_every_feature_on():
    causes = sum((simulate(seed, 3_000, kind="everything") for seed in range(6)), Counter())
    stops = [f"stopping: {cause}" for cause in ("preempted", "updated", "gang", "deadline")]
    happened = [*stops, "gang placed", "gpus_held", "planned", "paused", "lost", "finished"]
    assert [cause for cause in happened if not causes[cause]] == []


def test_a_reload_after_every_step_equals_the_live_fleet():
    assert simulate(99, 1_500, reload_every=1)["placed"] > 10


@pytest.mark.parametrize(("kind", "steps"), [("machines", "3000"), ("sharing", "200")])
def test_a_seed_gives_the_same_run_in_any_process(kind, steps):
    command = [sys.executable, "-m", "tests.simulation.run", "--seeds", "0:2"]
    command += ["--kind", kind, "--steps", steps]
    runs = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"}
    assert len(runs) == 1


@pytest.mark.parametrize("symptom", bugs.BY_SYMPTOM)
def test_a_planted_bug_is_caught_with_its_seed(symptom, monkeypatch):
    monkeypatch.setattr(invariants, "check", lambda _: None)  # the simulation itself must see it
    with pytest.raises(AssertionError, match=f"(?s)({symptom}).*--seeds"):
        [simulate(seed, 3_000, **bugs.BY_SYMPTOM[symptom]) for seed in range(30)]
