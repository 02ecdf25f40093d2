"""Which worker gets a request. `Router` keeps the counts; `Picker` is the bare choice."""

from moorage.routing.permit import Permit
from moorage.routing.picker import Candidate, Decision, Picker
from moorage.routing.router import Router, Unroutable
from moorage.routing.worker import LoadReport, Worker, WorkerState

__all__ = [
    "Candidate",
    "Decision",
    "LoadReport",
    "Permit",
    "Picker",
    "Router",
    "Unroutable",
    "Worker",
    "WorkerState",
]
