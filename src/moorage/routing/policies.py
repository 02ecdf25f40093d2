"""How a `Router` applies its policy: it chooses among the candidates, and records what was sent.

Each method is called with the router's lock held. `candidates` is `subset.available` itself, unless
the request rules some of those out.
"""

import math
from collections.abc import Collection, Hashable, Iterable
from operator import attrgetter

from moorage.routing import prefixes, rendezvous
from moorage.routing.accounts import LOAD, WorkerAccount
from moorage.routing.cache_index import Blocks, ReportedCache
from moorage.routing.permit import Permit, SharedState
from moorage.routing.picker import Candidate, Picker, Sample
from moorage.routing.shortlists import MOST_MATCHED, MOST_SCANNED, Shortlists
from moorage.routing.subsets import Subset

_INDEX, _ESTIMATE = attrgetter("index"), attrgetter("estimate")


class ByLoad:
    """The policies that a `Picker` has."""

    def __init__(
        self, policy: str, sample: Sample | None, ratio: float, shortlists: Shortlists
    ) -> None:
        self._policy, self._sample, self._ratio = policy, sample, ratio
        self._shortlists = shortlists
        # One for each model, or two models that alternate would each skip half their turns.
        self._pickers: dict[str | None, Picker] = {}
        self.set_models([None])
        # A caller's own `sample` gets the documented draws, which only a scan makes.
        is_scan = policy in ("least-loaded", "device-aware")
        self._most_scanned = MOST_SCANNED if is_scan and sample is None else math.inf

    def set_models(self, models: Iterable[str | None]) -> None:
        self._pickers = {
            model: self._pickers.get(model)
            or Picker(self._policy, sample=self._sample, ratio=self._ratio)
            for model in models
        }

    def choose(
        self,
        subset: Subset,
        candidates: list[WorkerAccount],
        model: str | None,
        items: Collection[Hashable],
        takes_turn: bool,
    ) -> tuple[WorkerAccount, bool, int]:
        """The worker, whether the request occupies it, and how many of the items it holds."""
        is_indexed = len(candidates) > self._most_scanned and candidates is subset.available
        picker = self._pickers.get(model) or self._pickers[None]
        if self._policy != "device-aware":
            if is_indexed:
                return subset.by_load.best, True, 0
            decision = (picker.select if takes_turn else picker.peek)(candidates, LOAD)
            assert decision is not None
            return decision.worker, decision.occupies, 0
        keys = list(dict.fromkeys(items))
        if is_indexed:
            candidates = self._shortlists.by_device(subset, keys, self._ratio)
        described = [Candidate(a, a.worker.device, a.estimate.count(keys)) for a in candidates]
        decision = picker.select(described, LOAD, len(keys))
        assert decision is not None
        hits = decision.worker.estimate.count(keys)
        decision.worker.estimate.add(keys)
        return decision.worker, decision.occupies, hits


class ByPrefix:
    """`prefix-aware`, whose rules are in `prefixes.py`. `accounts` is a live view of the workers."""

    def __init__(
        self, accounts: Collection[WorkerAccount], shared: SharedState, shortlists: Shortlists
    ) -> None:
        self._accounts, self._shared, self._shortlists = accounts, shared, shortlists
        self._since_decay = 0
        self._rotation: int | None = None

    def choose(
        self, subset: Subset, candidates: list[WorkerAccount], prompt: Blocks, estimated: bool
    ) -> tuple[WorkerAccount, int]:
        if self._rotation is None and prompt:
            # Ties go to the first candidate, so rotate the list: otherwise routers that start
            # together all choose one worker.
            self._rotation = rendezvous.stable_hash(repr(prompt[-1]))
            self._shortlists.turn = self._rotation
        if len(candidates) > MOST_MATCHED and candidates is subset.available:
            candidates = self._shortlists.by_prefix(subset, prompt)
        elif start := (self._rotation or 0) % len(candidates):
            candidates = candidates[start:] + candidates[:start]
        return prefixes.choose(candidates, prompt, _ESTIMATE if estimated else _INDEX)

    def grant(
        self,
        account: WorkerAccount,
        prompt: Blocks,
        hits: int,
        estimated: bool,
        *,
        occupies: bool = True,
        computes: bool = True,
    ) -> Permit:
        """A worker that is handed the prompt by a prefiller holds it too, and `computes` none of it."""
        cache = account.cache(estimated)
        cache.add(prompt, hits)
        uncached = max(len(prompt) - hits, 1) if computes else 1  # no request is free
        account.work += uncached * account.slowness
        account.requests += account.slowness
        self._since_decay += 1
        if self._since_decay >= prefixes.HALF_LIFE * len(self._accounts):
            self._since_decay = 0
            prefixes.decay(self._accounts)
        permit = Permit(self._shared, account, occupies, hits, uncached)
        if isinstance(cache, ReportedCache):
            permit._unreported = cache, prompt[hits:]
        if hits:
            fork = permit._fork = prompt[hits - 1]
            account.open_forks[fork] = account.open_forks.get(fork, 0) + 1
        return permit
