"""Slurm and Kubernetes, as a server asks them. Nodes go by their names in that system."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from moorage import kube
from moorage.model.drains import Blocker
from moorage.model.errors import Conflict, InvalidInput, NotFound
from moorage.server.settings import Settings
from moorage.server.term import Term
from moorage.slurm import SlurmControl, draining, rules

Blockers = dict[str, list[Blocker]]


class System(Protocol):
    async def hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        """Drain those with a reason, lift our drain from those `free`, and say what is left."""

    async def in_service(self, names: Collection[str]) -> dict[str, bool]:
        """Whether each takes work. One that is not known there is left out."""


def of(settings: Settings) -> dict[str, System]:
    """A bad URL or token file, or a missing extra, stops the start."""
    owner, where, config = settings.drain_owner, settings.slurm, settings.kubeconfig
    systems: dict[str, System] = {"slurm": _Unset("slurm"), "kubernetes": _Unset("kubeconfig")}
    if where == "scontrol":
        systems["slurm"] = _Slurm(SlurmControl.scontrol(owner=owner))
    elif where is not None:
        token = Path(settings.slurm_token_file or "")
        systems["slurm"] = _Slurm(SlurmControl.rest(where, token=token, owner=owner))
    if config is not None:
        systems["kubernetes"] = _Kubernetes(config, owner)
    return systems


class _Unset:
    def __init__(self, setting: str) -> None:
        self._why = f"this server cannot ask it; start it with --{setting}"

    async def hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        if reasons:
            raise InvalidInput(self._why)
        return {}

    async def in_service(self, names: Collection[str]) -> dict[str, bool]:
        raise InvalidInput(self._why)


class _Slurm:
    def __init__(self, control: SlurmControl) -> None:
        self._control = control

    async def hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        return await asyncio.to_thread(self._hold, term, reasons, free)

    def _hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        slurm, status = self._control, None
        try:
            status = slurm.status()
        finally:
            term.slurm_counts = status.counts() if status else None
        for name, node in status.nodes.items():
            if name in free and rules.is_our_drain(node, slurm.owner):
                with suppress(Conflict, NotFound):  # it has changed hands, or gone, since
                    slurm.undrain(name)
        return draining.hold(slurm, status.nodes, reasons)

    async def in_service(self, names: Collection[str]) -> dict[str, bool]:
        nodes = (await asyncio.to_thread(self._control.status)).nodes
        return {name: rules.is_in_service(nodes[name]) for name in names if name in nodes}


class _Kubernetes:
    def __init__(self, kubeconfig: str, owner: str) -> None:
        kube.check_extra()
        from moorage.kube import api, evicting

        self._api, self._evicting, self._owner = api.Api(kubeconfig), evicting, owner

    async def hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        async with self._api as api:
            await self._evicting.uncordon(api, self._owner, free)
            left: Blockers = await self._evicting.hold(api, self._owner, reasons)
            return left

    async def in_service(self, names: Collection[str]) -> dict[str, bool]:
        async with self._api as api:
            found: dict[str, bool] = await self._evicting.in_service(api, names)
            return found
