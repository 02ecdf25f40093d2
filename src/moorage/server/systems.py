"""Slurm and Kubernetes, as a server asks them. Nodes go by their names in that system."""

import asyncio
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import structlog

from moorage import kube
from moorage.model.drains import Blocker
from moorage.model.errors import Conflict, InvalidInput, MoorageError, NotFound
from moorage.server.settings import Settings
from moorage.server.term import Term
from moorage.slurm import SlurmControl, draining, rules

Blockers = dict[str, list[Blocker]]

log = structlog.get_logger()


class System(Protocol):
    async def hold(self, term: Term, reasons: Mapping[str, str], free: Collection[str]) -> Blockers:
        """Drain those with a reason, lift our drain from those `free`, and say what is left.

        A node that cannot be lifted holds up no other.
        """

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


@lru_cache(maxsize=1_024)
def _log_once(system: str, name: str, cause: str) -> None:
    log.error("cannot lift our drain", system=system, node=name, cause=cause)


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
        left = draining.hold(slurm, status.nodes, reasons)
        for name, node in status.nodes.items():
            try:
                if name in free and rules.is_our_drain(node, slurm.owner):
                    slurm.undrain(name)
            except (Conflict, NotFound):  # it has changed hands, or gone, since
                pass
            except MoorageError as error:
                _log_once("slurm", name, str(error))
        return left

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
            left: Blockers = await self._evicting.hold(api, self._owner, reasons)
            for name, cause in (await self._evicting.uncordon(api, self._owner, free)).items():
                _log_once("kubernetes", name, cause)
            return left

    async def in_service(self, names: Collection[str]) -> dict[str, bool]:
        async with self._api as api:
            found: dict[str, bool] = await self._evicting.in_service(api, names)
            return found
