"""What a fleet answers about drains."""

from typing import Literal

from msgspec import Struct

UNBOUNDED: Literal["unbounded"] = "unbounded"


class Hold(Struct, frozen=True):
    """One owner's drain on a node. At `deadline`, all that is left there is asked to stop."""

    owner: str
    reason: str
    deadline: float | None = None


class Blocker(Struct, frozen=True, kw_only=True):
    """Something that one `source` has, or may have, on a node. `deadline` is when it should end."""

    source: str
    name: str
    reason: str
    tenant: str | None = None
    deadline: float | None = None


class DrainStatus(Struct, frozen=True, kw_only=True):
    """Whether a node may be switched off: only when `state` is `drained`.

    An `active` node has no hold, and its blockers are what a drain would wait for. `expected_end` is
    the latest of their deadlines, "unbounded" if one has none, and None if there are no blockers.
    """

    node: str
    state: Literal["active", "draining", "drained"]
    holds: tuple[Hold, ...]
    blockers: tuple[Blocker, ...]
    expected_end: float | Literal["unbounded"] | None


class Rollout(Struct, frozen=True, kw_only=True):
    """A rolling drain of `nodes`. Those `pending` are not held yet, and those `held` are now.

    While it could hold another, `waits_for` has the first 256 that are out, or not known to be in service.
    """

    owner: str
    reason: str
    max_unavailable: int
    nodes: tuple[str, ...]
    pending: tuple[str, ...]
    held: tuple[str, ...]
    waits_for: tuple[Blocker, ...] = ()

    @property
    def finished(self) -> bool:
        return not (self.pending or self.held)
