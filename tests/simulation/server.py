"""The server's core on a real SQLite store, with its commits in the simulation's hands."""

from contextlib import suppress

from moorage import Conflict, Fleet, NotFound, Unplaceable
from moorage.fleet.fleet import state_of
from moorage.formats import wire
from moorage.server.leadership.leader_state import LeaderState
from moorage.server.leadership.stored_state import SETTINGS as SETTINGS_ROW
from moorage.server.leadership.stored_state import StoredState
from moorage.server.settings import Settings
from moorage.store.sqlite import SqliteStore
from tests.simulation import checks

SETTINGS = {"paused_weight": {"cpu": 0, "memory": "1/2"}, "queue_patience": 20, "down_after": 60}


class LostCommit(Exception):
    pass


class Server:
    """As in the real one, an answer is held until its commit, and is lost if that fails."""

    def __init__(self, path, options, on_stored, fleet_class=Fleet, store_class=SqliteStore):
        self.store, self.on_stored = store_class(str(path)), on_stored
        self.fleet_class = fleet_class
        self.clocks = {key: value for key, value in options.items() if callable(value)}
        stored = {key: value for key, value in options.items() if key not in self.clocks}
        self.settings = Settings(fleet=SETTINGS | stored, events_kept=1)
        self.store.lead("")
        self.restarts = self.calls = 0
        self.restart()

    def loaded(self):
        return StoredState(self.settings, self.store.load(), **self.clocks)

    def restart(self):
        """Every other time, the standby takes over. Either way a new one starts to follow."""
        self.restarts += 1
        self.leader = LeaderState(self.loaded() if self.restarts % 2 else self.standby)
        self.standby, self.answers = self.loaded(), []
        self.fleet, self.state = self.leader.fleet, self.leader.state
        self.fleet.__class__ = self.fleet_class  # the server builds its own

    def call(self, verb, *arguments, then=None, **options):
        self.calls += 1
        with suppress(Conflict, NotFound, Unplaceable):
            answer = getattr(self.fleet, verb)(*arguments, **options)
            if then is not None:
                self.answers.append((then, answer))

    def commit(self, *, lands=True, is_heard=True):
        async def write(batch):
            if lands and batch.rows:
                self.store.commit(batch)
                self.standby.follow_events(batch.last, batch.events)
                self.standby.follow_rows(
                    [r for r in batch.rows if r.kind == SETTINGS_ROW], has_tokens=False
                )
                self.on_stored(
                    batch, [wire.decode(each.body, wire.Event).change() for each in batch.events]
                )
            if not (lands and is_heard):
                raise LostCommit

        is_dirty = self.leader.is_dirty
        try:
            self.leader.commit(write).send(None)
        except LostCommit:
            self.restart()
        except StopIteration:
            if is_dirty:
                checks.followed(self.state, state_of(self.standby.fleet))
            answers, self.answers = self.answers, []
            for then, answer in answers:
                then(answer)
