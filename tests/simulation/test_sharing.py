from collections import Counter

import pytest

from tests import invariants
from tests.simulation import bugs, sharing_checks
from tests.simulation.run import simulate
from tests.simulation.sharing import FAULTS, STAGES

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _check_every_fleet():
    """The simulation checks its own, and throws many away in the middle of a commit."""


def test_nothing_goes_wrong_with_each_fault_at_each_stage_of_a_preemption():
    happened = ["gang placed", "backfilled", "preempted", "requeued", "expired", "planned", "lost"]
    happened += [f"{fault} when {stage}" for fault in FAULTS for stage in STAGES]
    causes = Counter()
    for seed in range(100):  # some of them are rare
        causes += simulate(seed, 300, 100, "sharing")
        if seed >= 11 and all(causes[cause] for cause in happened):
            break
    assert [cause for cause in happened if not causes[cause]] == []


@pytest.mark.parametrize("symptom", bugs.OF_SHARING_BY_SYMPTOM)
def test_a_planted_bug_is_caught_with_its_seed(symptom, monkeypatch):
    monkeypatch.setattr(invariants, "check", lambda _: None)  # the simulation itself must see it
    if "within its guarantee" in symptom:  # or else the wrong guarantee is seen before its effect
        monkeypatch.setattr(sharing_checks, "use_adds_up", lambda *_: None)
    for seed in range(40):
        error = failure(seed, bugs.OF_SHARING_BY_SYMPTOM[symptom])
        if symptom in str(error):  # one bug can break several rules
            assert f"--kind sharing --seeds {seed}:" in error.__notes__[0]
            return
    pytest.fail("it was not caught")


def failure(seed, classes):
    try:
        simulate(seed, 120, 500, "sharing", **classes)
    except AssertionError as error:
        return error
    return None
