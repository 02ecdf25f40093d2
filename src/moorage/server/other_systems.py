"""Carries a fleet's holds into Slurm and Kubernetes, and brings back what each still has there.

What we set is marked in those systems themselves. So nothing is stored here, a restart carries on,
and a drain that was lifted behind our back is set again at the next look.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from moorage import kube
from moorage.fleet.state import FleetState, Word
from moorage.model.drains import Blocker
from moorage.model.errors import Conflict, InvalidInput, MoorageError, NotFound
from moorage.server.settings import Settings
from moorage.server.term import Term
from moorage.slurm import SlurmControl, draining, rules

if TYPE_CHECKING:
    from moorage.kube.api import Api

BUSY_SECONDS = 1  # between looks, while a node is held or a lift is owed
IDLE_SECONDS = 30
LONGEST_RETRY = 8

Blockers = dict[str, list[Blocker]]
# Given the reason for each name to hold, and the names to let go of.
Look = Callable[[Term, Mapping[str, str], Collection[str]], Awaitable[Blockers]]

log = structlog.get_logger()


def of(settings: Settings) -> dict[str, Look | None]:
    """A bad URL or token file, or a missing extra, stops the start."""
    owner, where, config = settings.drain_owner, settings.slurm, settings.kubeconfig
    looks: dict[str, Look | None] = {"slurm": None, "kubernetes": None}
    if where == "scontrol":
        looks["slurm"] = partial(_in_slurm, SlurmControl.scontrol(owner=owner))
    elif where is not None:
        token = Path(settings.slurm_token_file or "")
        looks["slurm"] = partial(_in_slurm, SlurmControl.rest(where, token=token, owner=owner))
    if config is not None:
        kube.check_extra()
        from moorage.kube.api import Api

        looks["kubernetes"] = partial(_in_kubernetes, Api(config), owner)
    return looks


async def follow(term: Term, looks: Mapping[str, Look | None]) -> None:
    async with asyncio.TaskGroup() as group:
        for system, look in looks.items():
            group.create_task(_follow(term, system, look))


async def _follow(term: Term, system: str, look: Look | None) -> None:
    state, failures, logged = term.state, 0, ""
    while True:
        held, asked, change = _held(state, system), state.timing.monotonic(), state.journal.last
        try:
            left = await _look(term, system, look, held)
            failures, logged = 0, ""
        except Exception as error:  # whatever it is, it is no confirmation
            failures += 1
            cause = str(error) if isinstance(error, MoorageError) else type(error).__name__
            if cause != logged and look is not None:
                log.error("cannot drain there", system=system, cause=(logged := cause))
            why = f"has not confirmed: {cause}"
            left = {name: [Blocker(source=system, name=name, reason=why)] for name in held.values()}
        state.words[system] = {
            node: Word(name, asked, change, tuple(left[name])) for node, name in held.items()
        }
        pause = BUSY_SECONDS if held else IDLE_SECONDS
        end = time.monotonic() + (min(2 ** (failures - 1), LONGEST_RETRY) if failures else pause)
        while time.monotonic() < end and _held(state, system) == held:
            await asyncio.sleep(0.25)


def _held(state: FleetState, system: str) -> dict[str, str]:
    """The name in that system of each node that is held."""
    sharing = ((node, state.engine.books[node].machine.sharing) for node in state.held)
    return {node: each.names[system] for node, each in sharing if each and system in each.names}


async def _look(term: Term, system: str, look: Look | None, held: Mapping[str, str]) -> Blockers:
    if look is None:
        if held:
            setting = "slurm" if system == "slurm" else "kubeconfig"
            raise InvalidInput(f"this server cannot ask it; start it with --{setting}")
        return {}
    books = term.state.engine.books
    reasons = {name: books[node].holds[0].reason for node, name in held.items()}
    declared = {
        b.machine.sharing.names.get(system, "") for b in books.values() if b.machine.sharing
    }
    await term.durable(verify=True)  # a server that was deposed must lift nothing
    return await look(term, reasons, declared - reasons.keys())


async def _in_slurm(
    slurm: SlurmControl, term: Term, reasons: Mapping[str, str], free: Collection[str]
) -> Blockers:
    def look() -> Blockers:
        try:
            status = slurm.status()
        except MoorageError:
            term.slurm_counts = None
            raise
        term.slurm_counts = status.counts()
        for name, node in status.nodes.items():
            if name in free and rules.is_our_drain(node, slurm.owner):
                with suppress(Conflict, NotFound):  # it has changed hands, or gone, since
                    slurm.undrain(name)
        return draining.hold(slurm, status.nodes, reasons)

    return await asyncio.to_thread(look)


async def _in_kubernetes(
    cluster: "Api", owner: str, term: Term, reasons: Mapping[str, str], free: Collection[str]
) -> Blockers:
    from moorage.kube import evicting

    async with cluster:
        await evicting.uncordon(cluster, owner, free)
        return await evicting.hold(cluster, owner, reasons)
