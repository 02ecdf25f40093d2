from collections import Counter

import pytest

from moorage.fleet import gateway_reports
from moorage.fleet.deployments import converging
from moorage.placement.ports import Ports
from tests.simulation.run import simulate

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _check_every_fleet():
    """The simulation checks its own, and throws many away in the middle of a commit."""


def test_replicas_converge_and_nothing_that_we_do_cuts_a_request():
    causes = sum((simulate(seed, 2_500, 250, "deployments") for seed in range(16)), Counter())
    stops = "updated scaled_down replaced preempted deadline asked failed gang"
    happened = [
        *(f"stopping: {cause}" for cause in stops.split()),
        "finished",
        "scaled",
        "amended",
        "lost",
    ]
    assert [cause for cause in happened if not causes[cause]] == []


def stop_any_old(state, _, slots, due):
    for slot in (slot for slot in slots if slot.old):
        converging.starting.stop(state, slot.old[0], "updated")


PLANTED = {
    "a request was cut": (gateway_reports, "may_be_using", lambda *_: False),
    "surge is passed": (converging, "_outgoing", lambda *_: 0),
    "unavailable is passed": (converging, "_stop_early", stop_any_old),
    "a port is booked twice": (Ports, "choose", lambda _, account: account.machine.ports[0]),
    "never converge": (converging, "_start", lambda *_: None),
}


@pytest.mark.parametrize("symptom", PLANTED)
def test_a_planted_bug_is_caught_with_its_seed(symptom, monkeypatch):
    monkeypatch.setattr(*PLANTED[symptom])
    with pytest.raises(AssertionError, match=f"(?s){symptom}.*--kind deployments --seeds"):
        [simulate(seed, 2_500, 10_000, "deployments") for seed in range(16)]
