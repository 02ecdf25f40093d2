"""What dashboards are sent: the nodes that the change records have touched, about once a second.

A frame is made once and shared, so ten dashboards cost little more than one. The longer a frame takes
to make, the less often it is made.
"""

import asyncio
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from moorage.fleet.drain import status
from moorage.formats import wire
from moorage.model.node import Machine
from moorage.model.sharing import TenantShare
from moorage.model.workload import Workload
from moorage.placement.node_account import NodeAccount
from moorage.server.leadership.leader_state import LeaderState

MIN_PAUSE = 0.5
MAX_PAUSE = 5
MAX_TIME_SHARE = 0.005  # of the server's time, for making frames
EVENTS = 6
SAMPLE = 100  # stranded GPUs are measured against this many of the newest GPU workloads
STRANDED_SECONDS = 5


class Overview:
    """Of the whole fleet, or of one tenant's own part."""

    def __init__(self, leader: LeaderState, tenant: str | None) -> None:
        self.leader, self._tenant = leader, tenant
        self.number = self._committed_number = 0
        self.due = 0.0
        self._machines: dict[str, Machine] = {}
        self._rows: dict[str, tuple[Any, ...]] = {}
        self._rest: dict[str, Any] = {}
        self._delta = b""
        self._seen, self._stranded_at = 0, 0.0
        self._stranded: int | None = None
        self._lock = asyncio.Lock()

    async def frame(self, had: int | None) -> tuple[int, bytes]:
        """The next frame for a reader whose last was number `had`. It shows only committed state."""
        async with self._lock:
            if (started := time.monotonic()) >= self.due:
                self._refresh()
                pause = (time.monotonic() - started) / MAX_TIME_SHARE
                self.due = started + min(max(pause, MIN_PAUSE), MAX_PAUSE)
            if self._committed_number != self.number:
                await self.leader.wait_committed(
                    verify=bool(self._rest["summary"].drains["drained"])
                )
                self._committed_number = self.number
            if had in (self.number, self.number - 1):
                return self.number, self._delta
            return self.number, self._encode(list(self._rows), list(self._rows), None)

    def _refresh(self) -> None:
        leader, accounts = self.leader, self.leader.state.engine.accounts
        touched = {*leader.changed_nodes(self._seen), *leader.state.held}
        touched |= accounts.keys() ^ self._rows.keys()
        self._seen = leader.feed.last
        described, changed, removed = [], [], []
        for name in touched:
            account = accounts.get(name)
            if account is None or self._tenant not in (None, account.machine.tenant):
                if self._rows.pop(name, None):
                    del self._machines[name]
                    removed.append(name)
                continue
            if self._machines.get(name) is not account.machine:
                self._machines[name] = account.machine
                described.append(name)
            if (row := self._row(account)) != self._rows.get(name):
                self._rows[name] = row
                changed.append(name)
        is_whole_fleet = self._tenant is None
        self._rest = {
            "isKubernetes": leader.is_kubernetes,
            "summary": leader.fleet.summary(tenant=self._tenant),
            "stranded": self._stranded_gpu() if is_whole_fleet else None,
            "slurm": leader.slurm_counts if is_whole_fleet else None,
            "share": None if is_whole_fleet else self._share(),
            "events": list(islice(self._events(), EVENTS)),
        }
        self.number += 1
        self._delta = self._encode(described, changed, removed)

    def _share(self) -> TenantShare:
        shares = self.leader.fleet.shares(tenant=self._tenant)
        return next(
            (own for own in shares if own.name == self._tenant), TenantShare(name=self._tenant)
        )

    def _row(self, account: NodeAccount) -> tuple[Any, ...]:
        drain = ""
        if account.holds:
            drain = "drained" if status.is_drained(self.leader.state, account) else "draining"
        room, free = account.allocatable, account.free
        percents = {r: 100 * (n - free[r]) // n for r, n in room.items() if n > 0}
        return (
            account.name,
            account.status,
            drain,
            len(account.placements),
            percents,
            account.devices[:],
        )

    def _encode(self, described: list[str], changed: list[str], removed: list[str] | None) -> bytes:
        """If `removed` is None, the frame replaces everything that the reader has."""
        frame = {
            "described": [(name, self._machines[name].labels) for name in described],
            "nodes": [self._rows[name] for name in changed],
            "removed": removed,
        }
        return b"data: %b\n\n" % wire.encode(frame | self._rest)

    def _events(self) -> Iterator[msgspec.Raw]:
        for event in self.leader.feed.newest(5_000):
            if self._tenant in (None, event.tenant):
                yield msgspec.Raw(wire.without_secrets(event.body.encode()))

    def _stranded_gpu(self) -> int | None:
        if time.monotonic() >= self._stranded_at + STRANDED_SECONDS:
            newest = islice(reversed(self.leader.state.placements.values()), 2_000)
            sample: list[Workload] = [placement.request for placement in newest if placement.gpus][
                :SAMPLE
            ]
            self._stranded = self.leader.fleet.stranded(sample) if sample else None
            self._stranded_at = time.monotonic()
        return self._stranded
