"""A server's fleet, with the same verbs, values and errors as `Fleet`."""

from moorage.client.clients import AsyncClient, Client
from moorage.formats.bodies import NodeInfo
from moorage.model.access import Token

__all__ = ["AsyncClient", "Client", "NodeInfo", "Token"]
