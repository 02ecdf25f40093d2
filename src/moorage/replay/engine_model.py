"""A model of an LLM worker, for replays.

It has a least-recently-used cache of blocks. It prefills one request at a time, at a fixed rate. It
then decodes at a fixed pace, however many are open. A handoff to another worker takes no time.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from moorage.routing import LoadReport
from moorage.routing.cache_index import Blocks, CacheIndex


class Engine:
    def __init__(
        self, blocks: int, prefill_rate: float, token_seconds: float, *, has_events: bool
    ) -> None:
        self.cache, self.token_seconds = CacheIndex(blocks), token_seconds
        self.prefilled = 0  # tokens
        self._prefill_rate, self._free_at = prefill_rate, 0.0
        self._waiting = self._running = self._generated = 0
        self._stored: list[Hashable] = []
        self._removed: list[Hashable] = []
        self._published: Counter[Hashable] = Counter()
        if has_events:
            self.cache.set_listener(self)

    def prefill(self, tokens: int, now: float) -> float:
        """Queue a prompt. Returns when it is done, which is the time to call `begin`."""
        self._waiting += 1
        self.prefilled += tokens
        self._free_at = max(self._free_at, now) + tokens / self._prefill_rate
        return self._free_at

    def begin(self, decoder: "Engine") -> None:
        self._waiting -= 1
        decoder._running += 1

    def end(self, tokens: int) -> None:
        self._running -= 1
        self._generated += tokens

    def load(self) -> LoadReport:
        """The prompt that is being prefilled counts as running, as it does in vLLM."""
        is_prefilling = self._waiting > 0
        return LoadReport(
            running=self._running + is_prefilling,
            waiting=self._waiting - is_prefilling,
            tokens=self._generated,
            seconds=self._generated * self.token_seconds,
        )

    # Cache events

    def on_stored(self, blocks: Iterable[Hashable]) -> None:
        self._stored += blocks

    def on_removed(self, blocks: Iterable[Hashable]) -> None:
        self._removed += blocks

    def changes(self) -> tuple[Blocks, Blocks]:
        """The blocks that were stored and removed since the last call."""
        changes, self._stored, self._removed = (self._stored, self._removed), [], []
        return changes

    def publish(self, stored: Blocks, removed: Blocks) -> None:
        self._published.update(stored)
        self._published.subtract(removed)

    @property
    def published(self) -> Iterable[Hashable]:
        return self._published.elements()
