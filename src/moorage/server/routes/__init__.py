"""Every route of the API. Importing a module here declares its routes."""

from moorage.server.http.calls import ROUTES
from moorage.server.routes import (
    access,
    dashboard,
    deployments,
    drains,
    events,
    logs,
    nodes,
    queries,
    services,
    sharing,
    usage,
    workloads,
)

API = [
    route for route in ROUTES if route.path.startswith("/v1/")
]  # the rest is the dashboard's own

__all__ = [
    "API",
    "ROUTES",
    "access",
    "dashboard",
    "deployments",
    "drains",
    "events",
    "logs",
    "nodes",
    "queries",
    "services",
    "sharing",
    "usage",
    "workloads",
]
