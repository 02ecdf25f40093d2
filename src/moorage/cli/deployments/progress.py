"""Says how far a deployment has come, and waits until it is ready or plainly will not be."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from moorage.cli import display
from moorage.model.deployments import MOST_FAILED_STARTS, DeploymentState, ReplicaFailure
from moorage.model.workload import Key

if TYPE_CHECKING:
    from moorage.client import Client

UntilReady = Annotated[
    bool, Option("--wait", help="Block until every replica serves. Exit 1 if they keep failing.")
]

POLL_SECONDS = 0.2


def headline(found: DeploymentState) -> str:
    updated = f", {found.updated} updated" * (found.updated < found.ready)
    counts = f"{found.ready} of {found.wanted} ready{updated}"
    cause = f". {found.cause}" if found.cause else ""
    return f"{display.full_name(found.tenant, found.name)} is {found.state}: {counts}{cause}"


def latest_first(found: DeploymentState) -> list[ReplicaFailure]:
    return sorted(found.failures, key=lambda failure: (failure.at, failure.id), reverse=True)


def wait_until_ready(
    client: "Client", keys: Sequence[Key], seconds: float, as_json: bool
) -> list[DeploymentState]:
    """Prints each new state. One that keeps failing is not waited for, though it is still retried."""
    console, end, outcomes = display.console(stderr=as_json), time.monotonic() + seconds, []
    for tenant, name in keys:
        said = None
        while True:
            found = client.deployment(name, tenant=tenant)
            if headline(found) != said:
                console.print(said := headline(found), soft_wrap=True)
            keeps_failing = any(failure.count >= MOST_FAILED_STARTS for failure in found.failures)
            if found.state in ("ready", "stalled") or keeps_failing or time.monotonic() >= end:
                break
            time.sleep(POLL_SECONDS)
        for failure in latest_first(found)[:1] if found.state != "ready" else ():
            for line in failure.last_lines:
                console.print(f"  | {line}", soft_wrap=True)
        outcomes.append(found)
    return outcomes
