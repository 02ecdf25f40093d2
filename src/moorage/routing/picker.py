"""The policies that need only a list of candidates and their loads.

The number and the order of draws and of load reads are part of the contract: see `docs/routing.md`.
"""

import random
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from moorage.model import fields
from moorage.model.errors import InvalidInput

W = TypeVar("W")
Sample = Callable[[int], int]
default_sample: Sample = random.randrange

POLICIES = ("round-robin", "random", "p2c", "least-loaded", "device-aware")


class Candidate(Struct, Generic[W], frozen=True):
    """A worker's id, with what `device-aware` asks of it. Any `device` but "cpu" is an accelerator."""

    worker: W
    device: str | None = "accelerator"
    cache_hits: int = 0


class Decision(Struct, Generic[W], frozen=True):
    """The chosen id, and whether the request takes a unit of that worker's occupancy."""

    worker: W
    occupies: bool


class Picker:
    """Chooses among candidates, and keeps no count of its own.

    `sample(k)` gives an integer from 0 to k - 1. `ratio` is how many CPU workers one accelerator is
    worth to `device-aware`.
    """

    def __init__(self, policy: str, *, sample: Sample | None = None, ratio: float = 8) -> None:
        if policy == "prefix-aware":
            raise InvalidInput("prefix-aware remembers what was sent; use a Router", ("policy",))
        if not isinstance(ratio, (int, float)):
            raise InvalidInput(f"expected a number, not {fields.quote(ratio)}", ("ratio",))
        self._policy = fields.field("policy", fields.choice, policy, POLICIES, "policy")
        self._sample = default_sample if sample is None else sample
        self._ratio = ratio
        self._cursor = 0
        self._lock = Lock()

    def select(
        self,
        candidates: Sequence[W | Candidate[W]],
        load: Callable[[W], float],
        required_cache_hits: int = 0,
    ) -> Decision[W] | None:
        """Choose one, or None if there are no candidates."""
        if self._policy != "round-robin":
            return self.peek(candidates, load, required_cache_hits)
        with self._lock:
            decision = self.peek(candidates, load)
            self._cursor += decision is not None
        return decision

    def peek(
        self,
        candidates: Sequence[W | Candidate[W]],
        load: Callable[[W], float],
        required_cache_hits: int = 0,
    ) -> Decision[W] | None:
        """Draw and read just as `select` does, but leave the cursor where it is."""
        count = len(candidates)
        if not count:
            return None
        match self._policy:
            case "round-robin":
                return Decision(_id(candidates[self._cursor % count]), False)
            case "random":
                return Decision(_id(candidates[self._sample(count)]), False)
            case "p2c":
                return Decision(self._better_of_two(candidates, load), True)
            case "least-loaded":
                return Decision(self._least_loaded(candidates, load), True)
            case _:
                return self._by_device(candidates, load, required_cache_hits)

    def _least_loaded(
        self, candidates: Sequence[W | Candidate[W]], load: Callable[[W], float]
    ) -> W:
        """Chooses as `_LeastLoaded` does, without its two calls for each candidate."""
        best: W
        lowest, ties = 0.0, 0
        for given in candidates:
            worker = given.worker if isinstance(given, Candidate) else given
            its_load = load(worker)
            if not ties or its_load < lowest:
                best, lowest, ties = worker, its_load, 1
            elif its_load == lowest:
                ties += 1
                if self._sample(ties) == 0:
                    best = worker
        return best

    def _better_of_two(
        self, candidates: Sequence[W | Candidate[W]], load: Callable[[W], float]
    ) -> W:
        count = len(candidates)
        index = self._sample(count)
        first = _id(candidates[index])
        if count == 1:
            return first
        second = _id(candidates[(index + 1 + self._sample(count - 1)) % count])
        return first if load(first) <= load(second) else second

    def _by_device(
        self, candidates: Sequence[W | Candidate[W]], load: Callable[[W], float], required: int
    ) -> Decision[W]:
        cpus, accelerators, full_hits = (_LeastLoaded(self._sample) for _ in range(3))
        for given in candidates:
            candidate = given if isinstance(given, Candidate) else Candidate(given)
            its_load = load(candidate.worker)
            is_cpu = (candidate.device or "").lower() == "cpu"
            (cpus if is_cpu else accelerators).add(candidate.worker, its_load)
            if 0 < required <= candidate.cache_hits:
                full_hits.add(candidate.worker, its_load)
        if full_hits.count:
            return Decision(full_hits.best, False)
        return Decision(device_group(cpus, accelerators, self._ratio).best, True)


class Loads(Protocol):
    """Of a group of workers."""

    @property
    def count(self) -> int: ...
    @property
    def total(self) -> float: ...


L = TypeVar("L", bound=Loads)


def device_group(cpus: L, accelerators: L, ratio: float) -> L:
    """Which of the two `device-aware` gives a request that is no full hit."""
    if not (cpus.count and accelerators.count):
        return cpus if cpus.count else accelerators
    allowed = accelerators.total * cpus.count // (max(1, ratio) * accelerators.count)
    return cpus if cpus.total < allowed else accelerators


def _id(candidate: W | Candidate[W]) -> W:
    return candidate.worker if isinstance(candidate, Candidate) else candidate


class _LeastLoaded:
    """The least loaded of those added so far. Each of several equals is as likely as the others."""

    __slots__ = ("_lowest", "_sample", "_ties", "best", "count", "total")

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self.count = self._ties = 0
        self.total: float = 0  # stays an exact integer while the loads are
        self._lowest: float = 0
        self.best: Any = None

    def add(self, worker: object, load: float) -> None:
        if not self.count or load < self._lowest:
            self.best, self._lowest, self._ties = worker, load, 1
        elif load == self._lowest:
            self._ties += 1
            if self._sample(self._ties) == 0:
                self.best = worker
        self.count += 1
        self.total += load
