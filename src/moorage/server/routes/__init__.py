"""Every route of the API. Importing a module here declares its routes."""

from moorage.server.http.calls import ROUTES
from moorage.server.routes import (
    access,
    bulk,
    dashboard,
    dashboard_lists,
    deployments,
    drains,
    events,
    logs,
    nodes,
    queries,
    services,
    settings,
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
    "bulk",
    "dashboard",
    "dashboard_lists",
    "deployments",
    "drains",
    "events",
    "logs",
    "nodes",
    "queries",
    "services",
    "settings",
    "sharing",
    "usage",
    "workloads",
]
