"""The agent's runtime by itself, with real processes."""

import pytest

from moorage import Conflict, Fleet, Node, Workload
from moorage.agent import runtime
from moorage.agent.commands import CommandFailed
from moorage.agent.launchers import Processes
from tests.services import eventually


def placed(*workloads):
    fleet = Fleet([Node("n", cpu=1, runner="process")])
    return [fleet.place(workload) for workload in workloads]


@pytest.fixture
def started(tmp_path):
    return lambda: runtime.Runtime(tmp_path / "runs", Processes({}), [])


def test_no_exit_is_forgotten_before_a_restarted_agent_knows_what_is_assigned(started, monkeypatch):
    monkeypatch.setattr(runtime, "MOST_KEPT", 0)
    (job,) = placed(Workload("job", command="true"))
    started().act("start", job, None)
    again = started()
    eventually(lambda: not again.listed())
    again.assign([job]), again.listed()
    assert [exit.status for exit in again.exits().values()] == [0]


def test_a_workload_of_a_new_store_is_not_given_the_process_that_has_its_id(started):
    (old,) = placed(Workload("old", command=["sh", "-c", "echo mine; exec sleep 60"]))
    (new,), own = placed(Workload("new", command="true")), started()
    own.act("start", old, None)
    try:
        eventually(lambda: own.log(old.id, old.booked_at, None).text)
        own.assign([new])
        assert own.listed() == [f"moorage-{new.id}-earlier"]
        assert own.log(new.id, new.booked_at, None).text == ""
        with pytest.raises(CommandFailed, match="an earlier store"):
            own.act("start", new, None)
    finally:
        own.act("stop", old, None)


def test_a_missing_program_is_named_without_the_values_of_env(started):
    (job,) = placed(Workload("job", command="${KEY}/x", env={"KEY": "s3cret"}))
    with pytest.raises(CommandFailed, match=r"no program '\$\{KEY\}/x'"):
        started().act("start", job, None)


def test_a_misspelt_variable_fails_the_start(started):
    (job,) = placed(Workload("job", command="true ${MOORAGE_PROT}"))
    with pytest.raises(CommandFailed, match=r"no variable MOORAGE_PROT.*MOORAGE_PORT"):
        started().act("start", job, None)


def test_one_folder_has_one_agent(started):
    started().lock()
    with pytest.raises(Conflict, match="in use by another agent"):
        started().lock()
