"""What the gateways that follow a service have said of its workers."""

from collections.abc import Container, Iterator

from moorage.fleet.reports import GatewayReport
from moorage.fleet.service_index import service_of
from moorage.fleet.state import FleetState
from moorage.model.records import Placement
from moorage.model.services import Gateway
from moorage.model.workload import Key

SILENT_SECONDS = 10


def of(state: FleetState, service: Key | None) -> Iterator[tuple[Gateway, GatewayReport | None]]:
    """Each with its last report, of which a restart leaves none."""
    for key, gateway in state.gateways.items():
        if (gateway.tenant, gateway.service) == service:
            yield gateway, state.gateway_reports.get(key)


def is_fresh(state: FleetState, report: GatewayReport | None) -> bool:
    return report is not None and state.timing.monotonic() - report.at <= SILENT_SECONDS


def may_be_using(state: FleetState, worker: Placement) -> bool:
    """Whether a gateway may have requests open on it, or may yet send it one."""
    return any(
        worker.node in gateway.nodes and (report is None or worker.workload in report.workers)
        for gateway, report in of(state, service_of(worker))
    )


def found_healthy(state: FleetState, service: Key | None) -> Container[str] | None:
    """The workers that pass every gateway's checks, or None if no gateway is there to say.

    A silent gateway is not waited for. After a restart, each is given its time to report.
    """
    has_restarted = state.timing.monotonic() - state.started_at <= SILENT_SECONDS
    passing = [
        {sent.worker for sent in report.traffic if sent.healthy} if report else set()
        for _, report in of(state, service)
        if is_fresh(state, report) or (report is None and has_restarted)
    ]
    return set.intersection(*passing) if passing else None
