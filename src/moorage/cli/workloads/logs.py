"""`moorage workload logs`."""

import re
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from moorage.cli import remote
from moorage.model.deployments import REPLICA
from moorage.model.errors import NotFound, Superseded
from moorage.model.fields import quote
from moorage.model.programs import printable
from moorage.model.records import Placement

if TYPE_CHECKING:
    from moorage.client import Client

POLL_SECONDS = 0.3
FAILURES = {"failed", "completed"}  # a replica is not meant to end


def logs(
    name: Annotated[str, Argument(metavar="NAME", help="Of a workload, or of a replica.")],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    everything: Annotated[
        bool, Option("--all", help="All that is kept, not only the end.")
    ] = False,
    failed: Annotated[
        bool, Option("--failed", help="Of the copy of that replica that failed last.")
    ] = False,
    tenant: remote.TenantName = None,
) -> None:
    """Print a workload's output. Control codes are spelled out."""
    name, tenant = remote.split_name(name, tenant)
    with remote.client() as client:
        found = (_last_failed if failed else named)(client, name, tenant)
        after = 0 if everything else None
        while True:
            try:
                log = client.logs(found.workload, tenant=tenant, id=found.id, after=after)
            except Superseded:  # it has ended, and another has its name
                if failed:
                    raise
                return
            print("\n".join(map(printable, re.split(r"\r\n?|\n", log.text))), end="", flush=True)
            if log.is_over or not (follow or (everything and log.text)):
                return
            time.sleep(0 if log.text else POLL_SECONDS)
            after = log.next


def named(client: "Client", name: str, tenant: str | None) -> Placement:
    """The workload of that name. If none is live, the newest copy of the replica of that name."""
    try:
        if (found := client.placement(name, tenant=tenant)).state != "ended":
            return found
    except NotFound:
        if not (copies := _copies(client, name, tenant)):
            raise
        return copies[-1]
    return ((REPLICA in found.request.labels and _copies(client, name, tenant)[-1:]) or [found])[0]


def _last_failed(client: "Client", name: str, tenant: str | None) -> Placement:
    copies = _copies(client, name, tenant)
    if not (failed := [own for own in copies if (own.stop_cause or own.cause) in FAILURES]):
        raise NotFound(f"no copy of the replica {quote(name)} is known to have failed")
    return max(failed, key=lambda placement: placement.id)


def _copies(client: "Client", name: str, tenant: str | None) -> list[Placement]:
    """A gang's member `llama-0-worker` is of the replica `llama-0`, so the name is what tells."""
    listed = client.placements(tenant=tenant, labels=REPLICA, ended=True)
    own = (p for p in listed if p.workload.partition("~")[0] == name and p.node)
    return sorted(own, key=lambda placement: placement.state != "ended")
