"""Who may call a server."""

import hashlib
import secrets
from typing import Literal

from msgspec import Struct

Role = Literal["admin", "read-only", "tenant", "gateway", "node", "join"]


class Token(Struct, frozen=True, kw_only=True):
    """All that is shown of a token. `id` is its fingerprint.

    `secret` is there once only, in the answer that makes it. A server stores just a hash.
    """

    id: str
    name: str
    role: Role
    tenant: str | None = None
    node: str | None = None
    expires_at: float | None = None
    secret: str | None = None


def new_secret() -> str:
    return f"moorage_{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    """Secrets are long and random, so a fast hash with no salt is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
