"""Leader election by a Lease.

No two clocks are compared: a standby takes over once it has seen the Lease unchanged for its duration.
"""

import asyncio
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import structlog

from moorage.kube.api import Api, Forbidden, Refused
from moorage.model.errors import MoorageError

SECONDS = 10
TRUSTED_SECONDS = 7  # after a renewal was sent
RETRY_SECONDS = 1

log = structlog.get_logger()


class Lease:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name = api, name
        self._all = f"/apis/coordination.k8s.io/v1/namespaces/{api.namespace}/leases"
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen: dict[str, Any] = {}
        self._seen_at = self._trusted_until = 0.0
        self._read_at, self._has_answered = -float(SECONDS), False

    @property
    def is_held(self) -> bool:
        return monotonic() < self._trusted_until

    @property
    def is_reachable(self) -> bool:
        return monotonic() < self._read_at + SECONDS

    async def acquire(self) -> None:
        """Wrong credentials stop a start. A server that is away, or a later refusal, does not."""
        while not await self._attempt():
            await asyncio.sleep(RETRY_SECONDS)

    async def keep(self) -> None:
        """Returns once it is lost."""
        while self.is_held:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._trusted_until - monotonic()):
                    if self.is_held:
                        await self._attempt()

    async def release(self) -> None:
        if self.is_held:
            self._trusted_until = 0
            with suppress(MoorageError, TimeoutError):
                async with asyncio.timeout(2):
                    if await self._holder() == self._identity:
                        await self._write({"holderIdentity": ""})

    async def _attempt(self) -> bool:
        started = monotonic()
        try:
            holder = await self._holder()
            spec = self._seen.get("spec", {})
            has_lapsed = started - self._seen_at > spec.get("leaseDurationSeconds", SECONDS)
            if holder not in ("", self._identity) and not has_lapsed:
                self._trusted_until, self._has_answered = 0, True
                return False
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            taken = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
            ours = {"holderIdentity": self._identity, "leaseDurationSeconds": SECONDS}
            await self._write(
                ours | {"renewTime": now} | ({} if holder == self._identity else taken)
            )
        except MoorageError as error:
            if isinstance(error, Forbidden) and not self._has_answered:
                raise
            log.warning("cannot take the lease", cause=str(error))
            return False
        self._trusted_until, self._has_answered = started + TRUSTED_SECONDS, True
        return True

    async def _holder(self) -> str:
        try:
            lease = await self._api.get(f"{self._all}/{self._name}", dict)
        except Refused as error:
            if error.status != 404:
                raise
            lease = {}
        self._read_at = monotonic()
        if lease != self._seen:
            self._seen, self._seen_at = lease, monotonic()
        return str(lease.get("spec", {}).get("holderIdentity") or "")

    async def _write(self, spec: dict[str, Any]) -> None:
        """The write names the version that was read, so only one of two candidates succeeds."""
        lease = self._seen or {"metadata": {"name": self._name}}
        body = lease | {"spec": lease.get("spec", {}) | spec}
        where = ("PUT", f"{self._all}/{self._name}") if self._seen else ("POST", self._all)
        await self._api.call(*where, body)
