"""Whether a worker's load, cache and tokens are known from its engine, or estimated, and why."""

from typing import Literal

import structlog

Subject = Literal["load", "cache", "tokens"]

log = structlog.get_logger()


class Sources:
    """`shown` has each subject that is asked for: the engine's name, or "estimate: WHY"."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self.shown: dict[Subject, str] = {}
        self.known: set[Subject] = set()

    def mark_reported(self, subject: Subject, engine: str) -> None:
        if subject not in self.known:
            self.known.add(subject)
            log.info(f"worker reports its {subject}", worker=self._worker, engine=engine)
        self.shown[subject] = engine

    def mark_estimated(self, subject: Subject, why: str) -> None:
        """A worker that has never reported its load may be no engine at all, which is no fault."""
        shown = f"estimate: {why}"
        if subject in self.known or (subject != "load" and self.shown.get(subject) != shown):
            log.warning(f"worker does not report its {subject}", worker=self._worker, cause=why)
        self.known.discard(subject)
        self.shown[subject] = shown
