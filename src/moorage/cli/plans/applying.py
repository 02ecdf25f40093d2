"""Takes a plan's steps: on a fleet that is then saved, or on a server, one move at a time."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.backoff import Backoff
from moorage.cli import display, remote
from moorage.fleet.fleet import Fleet
from moorage.formats.fleet_file import check_writable, write_fleet
from moorage.model import life
from moorage.model.errors import Conflict, InvalidInput, NotFound
from moorage.model.fields import field
from moorage.model.records import Placement
from moorage.planning import plans
from moorage.planning.plans import Step

if TYPE_CHECKING:
    from moorage.client import Client

LONGEST_POLL = 1


def check(fleet_path: Path | None, out: Path | None, timeout: str) -> float:
    """Check the options before the slow search. Returns the seconds that one move may take."""
    if (fleet_path is None) != (out is None):
        problem = "is needed, to save the new fleet" if out is None else "goes with a fleet file"
        raise InvalidInput(problem, ("--out",))
    if out is not None:
        check_writable(out)
    return field("--timeout", life.duration, timeout)


def apply(fleet: Fleet, steps: Sequence[Step], out: Path | None, max_wait: float) -> None:
    """`fleet` is a copy, so a plan that is stale already is refused before anything has moved."""
    plans.take(fleet, steps)
    log = display.console(stderr=True)
    if out is not None:
        write_fleet(fleet, out)
        log.print(f"saved to {out}")
        return
    names: dict[tuple[str | None, str], str] = {}  # a moved workload has a new name
    with remote.client() as client:
        for number, step in enumerate(steps, 1):
            name = names.get((step.tenant, step.workload), step.workload)
            with plans.at_step(number):
                old = client.placement(name, tenant=step.tenant)
                plans.check_source(old, step, has_moved=name != step.workload)
                new = client.move(name, step.to, tenant=step.tenant, id=old.id, gpus=step.gpus)
            shown = display.full_name(step.tenant, name)
            log.print(f"{number}/{len(steps)}: {shown} is replaced by {new.workload} on {step.to}")
            _until_moved(client, old, new, max_wait)
            names[step.tenant, step.workload] = new.workload


def _until_moved(client: "Client", old: Placement, new: Placement, max_wait: float) -> None:
    """The runtime starts and confirms the new one, and then releases the old."""
    end, backoff = time.monotonic() + max_wait, Backoff(0.02, LONGEST_POLL)
    while True:
        is_freed, now = _current(client, old) is None, _current(client, new)
        if now is None or now.state not in ("reserved", "running"):
            raise Conflict(f"{new.workload} is not running; the plan stops here")
        if is_freed and now.state == "running":
            return
        if time.monotonic() >= end:
            late = f"{old.workload} has not been released"
            if now.state == "reserved":
                late = f"{new.workload} has not started (stop it to call the move off)"
            raise Conflict(f"after {max_wait:g} s {late}; the plan stops here")
        time.sleep(backoff.next_delay())


def _current(client: "Client", placement: Placement) -> Placement | None:
    with suppress(NotFound):
        now = client.placement(placement.workload, tenant=placement.tenant)
        return now if now.id == placement.id and now.state != "ended" else None
    return None
