"""Change records: everything that a command did, numbered without gaps."""

from collections import deque
from itertools import islice

from msgspec import Struct

from moorage.fleet import kinds
from moorage.fleet.kinds import Value
from moorage.model.errors import MoorageError
from moorage.model.records import NodeState


class Change(Struct, frozen=True, gc=False):
    """The whole new `value` of one workload, node, tenant, rolling drain or gateway, and its `cause`.

    Keeping the last value of each, until it is `gone`, is enough to follow a fleet.
    """

    number: int
    cause: str
    value: Value

    @property
    def gone(self) -> bool:
        return kinds.BY_TYPE[type(self.value)].is_gone(self.value, self.cause)


def node_of(change: Change) -> str:
    """The node that a change is about or on, if any."""
    value = change.value
    return value.name if isinstance(value, NodeState) else getattr(value, "node", None) or ""


class HistoryGone(MoorageError):
    """The changes that were asked for are no longer kept. List the fleet again."""

    code = "history_gone"


class Journal:
    """The most recent changes."""

    def __init__(self, length: int) -> None:
        self.last = 0
        self._kept: deque[Change] = deque(maxlen=length)

    def add(self, cause: str, value: Value) -> Change:
        self.last += 1
        self._kept.append(change := Change(self.last, cause, value))
        return change

    def take(self) -> list[Change]:
        """All that are kept, which are then forgotten. For a caller that stores them."""
        taken = list(self._kept)
        self._kept.clear()
        return taken

    def after(self, number: int) -> list[Change]:
        wanted = self.last - number
        if not 0 <= wanted <= len(self._kept):
            raise HistoryGone(
                f"cannot resume after change {number}: the last is {self.last} and "
                f"{len(self._kept)} are kept; list the fleet again, or raise its history"
            )
        return list(islice(reversed(self._kept), wanted))[::-1]
