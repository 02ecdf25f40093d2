"""Carries out a node's assignments, by comparing them with what the list command says is there.

It keeps little state, so an agent that restarts picks up where it was. It never touches a listed
workload that is not assigned to the node: that is an orphan, for a person to judge.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from threading import Lock, Thread

import structlog

from moorage.agent.commands import CommandFailed, grace_left
from moorage.agent.state_file import StateFile
from moorage.model import limits
from moorage.model.records import Placement, handle

MOST_AT_ONCE = 16
RETRY_SECONDS = 2.0  # before a command is run again for the same workload

# Starts, stops, pauses or resumes a workload, and tells the id of any process that it waits for.
Action = Callable[[Placement, Callable[[int], None]], None]

log = structlog.get_logger()


class Runner:
    def __init__(
        self, commands: Mapping[str, Action], state: StateFile, on_done: Callable[[], None]
    ) -> None:
        self._commands, self._state, self._on_done = commands, state, on_done
        self._lock = Lock()
        self._busy: dict[str, str] = {}  # the verb under way, by handle
        self._in_grace: set[str] = set()  # those of `_busy` whose stop began with grace left
        self._last: dict[str, tuple[str, float]] = {}  # the last verb that was tried, and when
        self._paused: set[str] = set()  # for certain: our last command was a pause that worked
        self._wanted_running: set[str] = set()
        self._deferred: set[str] = set()  # to be started when there is a slot
        self._faults: dict[str, tuple[str, str]] = {}  # the verb that is still owed, and why

    def starting(self) -> list[str]:
        """Read this before listing: a start that ends between the two is then in one or the other.

        Any command of an earlier agent counts, so that nothing is done or believed until it ends.
        """
        with self._lock:
            own = [name for name, verb in self._busy.items() if verb == "start"]
            return [*own, *self._deferred, *self._state.inherited_commands()]

    def paused(self) -> list[str]:
        """The handles whose pause command succeeded, or whose resume command has not yet."""
        with self._lock:
            return list(self._paused | (self._wanted_running & self._state.frozen))

    def faults(self) -> dict[str, str]:
        """Read this after `starting`, so that a start that failed is not ended without its cause."""
        with self._lock:
            some = islice(self._faults.items(), limits.ITEMS)
            return {name: f"{verb} {why}" for name, (verb, why) in some}

    def reconcile(
        self, placements: Iterable[Placement], listed: Collection[str], starting: Collection[str]
    ) -> None:
        assigned = {handle(placement): placement for placement in placements}
        with self._lock:
            self._paused &= assigned.keys()
            self._wanted_running = {name for name, p in assigned.items() if p.state == "running"}
            self._state.record_frozen(fewer=self._state.frozen - assigned.keys())
            for known in (self._last, self._faults):
                for name in known.keys() - assigned.keys():
                    del known[name]
            deferred, self._deferred = self._deferred, set()
            for name, placement in assigned.items():
                if name in self._busy or (name in starting and name not in deferred):
                    continue
                verb = self._next_verb(name, placement, name in listed)
                if name in self._faults and self._faults[name][0] != verb:
                    del self._faults[name]
                if verb and verb not in self._commands and name not in self._faults:
                    self._faults[name] = verb, "is not among this agent's commands"
                    self._on_done()  # so that it is reported now, and not a heartbeat later
                last, when = self._last.get(name, ("", 0.0))
                if verb not in self._commands or (
                    verb == last and time.monotonic() < when + RETRY_SECONDS
                ):
                    continue
                # A victim's grace is running out, and its stop mostly waits, so that takes no slot.
                has_grace = verb == "stop" and grace_left(placement) > 0
                if has_grace or len(self._busy) - len(self._in_grace) < MOST_AT_ONCE:
                    self._busy[name] = verb
                    if has_grace:
                        self._in_grace.add(name)
                    self._paused.discard(name)  # one that fails may have been half done
                    Thread(target=self._run, args=(verb, name, placement), daemon=True).start()
                elif verb == "start":
                    self._deferred.add(name)

    def _next_verb(self, name: str, placement: Placement, is_listed: bool) -> str:
        if not is_listed:  # one that was started and is gone has failed, as the next list will say
            return "start" if placement.state == "reserved" and name not in self._last else ""
        if placement.state == "stopping":
            return "stop"
        if placement.state == "paused" and name not in self._paused:
            return "pause"
        if placement.state == "running" and name in self._state.frozen:
            return "resume"
        return ""

    def _run(self, verb: str, name: str, placement: Placement) -> None:
        failure = None
        try:
            if verb == "pause":
                self._state.record_frozen(more=[name])
            self._commands[verb](placement, partial(self._state.record_command, name))
            if verb == "resume":
                self._state.record_frozen(fewer=[name])
            log.info(verb, workload=placement.workload, handle=name)
        except CommandFailed as error:
            failure = error
            log.error(f"{verb} failed", workload=placement.workload, handle=name, cause=str(error))
        finally:
            with self._lock:
                del self._busy[name]
                self._in_grace.discard(name)
                self._last[name] = verb, time.monotonic()
                if verb == "pause" and failure is None:
                    self._paused.add(name)
                if failure is None:
                    self._faults.pop(name, None)
                else:
                    self._faults[name] = verb, str(failure)
            self._on_done()
