"""Carries a fleet's holds into Slurm and Kubernetes, and brings back what each still has there.

What we set is marked in those systems themselves. So nothing is stored here, a restart carries on,
and a drain that was lifted behind our back is set again at the next look.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping

import structlog

from moorage.fleet import rollouts
from moorage.fleet.state import Standing, Word
from moorage.model.drains import Blocker
from moorage.model.errors import MoorageError
from moorage.server.systems import System
from moorage.server.term import Term

BUSY_SECONDS = 1  # between looks, while a node is held or a roll waits
IDLE_SECONDS = 30
LONGEST_RETRY = 8
ROLLED_A_SECOND = 200  # nodes asked after, so that a roll that is stuck for hours costs little

log = structlog.get_logger()


async def follow(term: Term, systems: Mapping[str, System]) -> None:
    async with asyncio.TaskGroup() as group:
        for name, system in systems.items():
            group.create_task(Follower(term, name, system).run())


class Follower:
    def __init__(self, term: Term, name: str, system: System) -> None:
        self._term, self._state, self._name, self._system = term, term.state, name, system
        self._logged = ""
        self._next_for_rolls = 0.0

    async def run(self) -> None:
        failures = 0
        while True:
            held, rolled = watched = self._watched()
            try:
                await self._hold(held)
                await self._ask_for_rolls(rolled)
                failures, self._logged = 0, ""
            except Exception as error:  # whatever it is, it is no confirmation
                failures += 1
                self._note_failure(error, held, rolled)
            pause = BUSY_SECONDS if held or rolled else IDLE_SECONDS
            end = time.monotonic() + (
                min(2 ** (failures - 1), LONGEST_RETRY) if failures else pause
            )
            while time.monotonic() < end and self._watched() == watched:
                await asyncio.sleep(0.25)

    def _watched(self) -> tuple[dict[str, str], dict[str, str]]:
        return self._names(self._state.held), self._names(rollouts.in_question(self._state))

    def _names(self, nodes: Iterable[str]) -> dict[str, str]:
        """What this system calls each of those nodes that it has."""
        shared = ((node, self._state.engine.books[node].machine.sharing) for node in nodes)
        return {
            n: each.names[self._name] for n, each in shared if each and self._name in each.names
        }

    async def _hold(self, held: Mapping[str, str]) -> None:
        state, books = self._state, self._state.engine.books
        asked, change = state.timing.monotonic(), state.journal.last
        reasons = {name: books[node].holds[0].reason for node, name in held.items()}
        free = {*self._names(books).values()} - reasons.keys()
        await self._term.durable(verify=True)  # a server that was deposed must lift nothing
        left = await self._system.hold(self._term, reasons, free)
        state.words[self._name] = {
            node: Word(name, asked, change, tuple(left[name])) for node, name in held.items()
        }

    async def _ask_for_rolls(self, rolled: Mapping[str, str]) -> None:
        state, asked = self._state, self._state.timing.monotonic()
        if not rolled:
            state.in_service.pop(self._name, None)
        elif asked >= self._next_for_rolls:
            self._next_for_rolls = asked + len(rolled) / ROLLED_A_SECOND
            found = await self._system.in_service(rolled.values())
            state.in_service[self._name] = {
                node: Standing(
                    asked, found.get(name), "" if name in found else "is not known there"
                )
                for node, name in rolled.items()
                if node not in state.held  # as it may be by now
            }

    def _note_failure(
        self, error: Exception, held: Mapping[str, str], rolled: Iterable[str]
    ) -> None:
        state, system = self._state, self._name
        cause = str(error) if isinstance(error, MoorageError) else type(error).__name__
        if cause != self._logged:
            self._logged = cause
            log.error("cannot drain there", system=system, cause=cause)
        now, change, why = (
            state.timing.monotonic(),
            state.journal.last,
            f"has not confirmed: {cause}",
        )
        state.in_service[system] = dict.fromkeys(rolled, Standing(now, None, why))
        state.words[system] = {
            node: Word(name, now, change, (Blocker(source=system, name=name, reason=why),))
            for node, name in held.items()
        }
