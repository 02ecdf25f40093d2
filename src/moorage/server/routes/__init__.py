"""Every route of the API. Importing a module here declares its routes."""

from moorage.server.calls import ROUTES
from moorage.server.routes import access, drains, events, nodes, questions, services, workloads

__all__ = ["ROUTES", "access", "drains", "events", "nodes", "questions", "services", "workloads"]
