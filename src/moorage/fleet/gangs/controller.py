"""Keeps a gang's members together: one deadline, one stop, and one return to the queue.

a member is                              the rest are asked to stop      and it is queued again
preempted                                yes                             with `wait`
stopped at a drain's deadline            yes                             yes
at its time limit                        yes                             no
lost with its node                       with `stop_together`            with both
failed, or its lease has run out         with `stop_together`            no
released while the gang is queued        they leave the queue            no
"""

import math

from msgspec import structs

from moorage.fleet.gangs import commands
from moorage.fleet.kinds import Value
from moorage.fleet.state import Controller, FleetState
from moorage.fleet.workloads import lifecycle, placing
from moorage.model.deployments import deployment_of
from moorage.model.gangs import GangRecord
from moorage.model.records import Placement
from moorage.model.workload import Key, key_of, spec_of

Members = dict[Key, dict[int, Placement]]  # by gang and id


class Gangs(Controller):
    def __init__(self) -> None:
        # Each member's change costs little, whatever the size of its gang.
        self._live: Members = {}
        self._unconfirmed: Members = {}
        # The gangs to look at, each with its members that have stopped, failed or been lost.
        self._news: dict[Key, list[Placement]] = {}
        self._confirmed: set[Key] = set()

    def placement_changed(self, state: FleetState, old: Placement | None, new: Placement) -> None:
        if new.gang is None and (old is None or old.gang is None):
            return
        key = new.tenant, new.gang or (old and old.gang) or ""
        is_live = new.state != "ended" and new.gang is not None
        is_unconfirmed = is_live and new.state == "reserved"
        is_empty = _track(self._live, key, new, is_live)
        if _track(self._unconfirmed, key, new, is_unconfirmed) and not is_empty:
            self._confirmed.add(key)
        has_changed = old is not None and (old.state, old.cause) != (new.state, new.cause)
        is_notable = has_changed and (_trouble(state, new) or (old and old.cause == "preempted"))
        if is_notable or is_empty or key in self._confirmed or self._is_stopping(state, key):
            self._news.setdefault(key, []).extend([new] if is_notable else [])
            state.woken.add(self)

    def value_changed(self, state: FleetState, value: Value) -> None:
        if isinstance(value, GangRecord) and value.state == "stopping":
            self._news.setdefault((value.gang.tenant, value.gang.name), [])
            state.woken.add(self)

    def tick(self, state: FleetState) -> None:
        """A member that is stopping no longer delays its gang once its node is down."""
        for key, record in state.gangs.items():
            if record.state == "stopping" and record.requeue:
                self._news.setdefault(key, [])
        self.reconcile(state)

    def followed(self, state: FleetState) -> None:
        self._news = {key: [] for key in self._news if self._is_stopping(state, key)}
        self._confirmed.clear()

    def reconcile(self, state: FleetState) -> None:
        while self._news:
            key = next(iter(self._news))
            news, is_confirmed = self._news.pop(key), key in self._confirmed
            self._confirmed.discard(key)
            for member in news if key in state.gangs else ():
                _take_news(state, state.gangs[key], member)
            if (record := state.gangs.get(key)) is None:
                continue
            if record.state == "placed" and is_confirmed:
                _share_deadline(state, record)
            if record.requeue:
                left = self._live.get(key, {})
                if all(member.node in state.down for member in left.values()):
                    _requeue(state, record, {member.workload: member for member in left.values()})
            elif key not in self._live:
                state.record(structs.replace(record, state="ended"), record.cause or "released")

    def _is_stopping(self, state: FleetState, key: Key) -> bool:
        return key in state.gangs and state.gangs[key].requeue


def _track(members: Members, key: Key, member: Placement, is_in: bool) -> bool:
    """True if that was the gang's last."""
    if is_in:
        members.setdefault(key, {})[member.id] = member
    elif member.id in members.get(key, ()):
        del members[key][member.id]
        if not members[key]:
            del members[key]
            return True
    return False


def _trouble(state: FleetState, member: Placement) -> str | None:
    """The cause for which its gang may have to stop."""
    if member.node is None:
        return "released" if member.state == "ended" else None
    if member.state == "lost" or member.cause == "fenced":
        return "lost"
    if member.cause == "failed":
        return "failed" if member.node in state.engine.accounts else "lost"
    if member.cause == "expired" and member.stop_cause in ("time_limit", "deadline"):
        return None
    stops_its_gang = member.cause in ("preempted", "deadline", "time_limit", "expired")
    return member.cause if stops_its_gang else None


def _take_news(state: FleetState, record: GangRecord, member: Placement) -> None:
    gang, cause = record.gang, _trouble(state, member)
    if record.state == "stopping":
        if cause is None and record.requeue:  # its owner has released or stopped a victim
            state.record(structs.replace(record, requeue=False), "stopping")
        return
    if cause is None or (cause in ("lost", "failed", "expired") and not gang.stop_together):
        return
    requeue = cause == "deadline" or (gang.wait and cause in ("lost", "preempted"))
    requeue &= deployment_of(member) is None  # its deployment replaces it
    state.record(
        structs.replace(record, state="stopping", cause=cause, requeue=requeue), "stopping"
    )
    for other in state.members_of(record):
        if other.state == "queued":
            lifecycle.end(state, other, "released")
        else:
            lifecycle.ask_to_stop(state, other, "gang")


def _share_deadline(state: FleetState, record: GangRecord) -> None:
    if time_limit := spec_of(record.gang.members[0]).life.time_limit:
        deadline = min(state.timing.clock() + time_limit, record.latest_deadline or math.inf)
        for member in state.members_of(record):
            if member.state != "stopping":
                lifecycle.change(state, member, "deadline_shared", deadline=deadline)


def _requeue(state: FleetState, record: GangRecord, left: dict[str, Placement]) -> None:
    """Those `left` on a node that is down stay charged under their names, so successors get others."""
    members = [
        placing.renamed(state, member) if key_of(member) in state.placements else member
        for member in record.gang.members
    ]
    for old, successor in zip(record.gang.members, members, strict=True):
        if old.name in left:  # with `replaced_by`, a victim is not also queued again by itself
            lifecycle.change(
                state, left[old.name], "left_gang", gang=None, replaced_by=successor.name
            )
    gang = structs.replace(record.gang, members=tuple(members))
    commands.enqueue(state, structs.replace(record, gang=gang), "requeued")
