"""Says why a pod waits, with its place in line. No I/O."""

from datetime import UTC, datetime
from typing import NamedTuple

from moorage.fleet.queue import line
from moorage.fleet.queue.expected_starts import expected_starts
from moorage.fleet.queue.reasons import Reasons
from moorage.formats.kubernetes.live_translation import PREEMPTIBLE
from moorage.kube.pending_pods import PendingPods
from moorage.kube.placements import Placements
from moorage.model.records import Placement
from moorage.model.workload import key_of

LINE_SECONDS = 1  # for which places in line and start times are not worked out again
LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
SEPARATOR = ". Place in line: "


class Why(NamedTuple):
    message: str
    is_promised: bool = False


class Explainer:
    def __init__(self, placements: Placements, pending: PendingPods) -> None:
        self._placements, self._pending = placements, pending
        self._state, self._queue = placements.state, placements.cycle.queue
        self._reasons, self._reasons_as_of = Reasons(self._state, self._queue), (0, 0)
        self._places: dict[int, int] = {}
        self._starts: dict[int, tuple[float | None, list[Placement]]] = {}
        self._line_as_of = 0.0

    def why_pending(self, uid: str) -> Why | None:
        """None unless the pod was refused. Call `PendingPods.schedule` first."""
        state, placement = self._state, self._placements.get(uid)
        if placement is None or placement.state != "queued":
            cause = self._pending.submitter.blocked.get(uid)
            return Why(cause) if cause else None
        waiter = placement
        if placement.gang is not None:
            first = state.gangs[placement.tenant, placement.gang].gang.members[0]
            waiter = state.placements.get(key_of(first), placement)
        if waiter.id not in self._queue.waiting.entry_of:
            return None  # its gang has lost its first member, and is about to be submitted anew
        if (as_of := (state.journal.last, len(state.engine.reservations))) != self._reasons_as_of:
            self._reasons, self._reasons_as_of = Reasons(state, self._queue), as_of
        reason, message = self._reasons.of(self._queue.waiting.entry_of[waiter.id][0])
        if placement.gang is not None:
            message = f"its gang {message}"
        elif (domain := self._pending.submitter.domains.get(uid)) and domain.requirements:
            message = f"joins its gang in {domain}, and {message}"
        if reason == "guarantee":
            message += f". See its annotation {PREEMPTIBLE}, and its disruption budget"
        return Why(message + self._place_in_line(waiter), reason == "victims")

    def _place_in_line(self, waiter: Placement) -> str:
        now = self._state.timing.monotonic()
        if waiter.id not in self._places or now > self._line_as_of + LINE_SECONDS:
            _, ids = line.in_order(self._state, self._queue)
            self._places = {id: place for place, id in enumerate(ids.tolist(), 1)}
            self._starts = expected_starts(self._state, self._queue, set(self._places))
            self._line_as_of = now
        start, _ = self._starts.get(waiter.id, (None, []))
        when = (
            start
            and start < LAST_DATE
            and datetime.fromtimestamp(start, UTC).strftime(". Should start by %FT%TZ")
        )
        return f"{SEPARATOR}{self._places[waiter.id]:,}{when or ''}"
