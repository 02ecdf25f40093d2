"""Keeps a router's view of one worker's cache in step with that worker's events. No I/O.

| what happens                                     | what follows                                  |
|--------------------------------------------------|-----------------------------------------------|
| a batch comes again                              | it is passed over                             |
| a batch is missing, or cannot be read            | all is forgotten, since it may have removed any |
| the numbers start again, or the index is full    | all is forgotten                              |
| prompts are sent, and no event has their blocks  | the router estimates, until an event has some |
"""

import math
from collections import OrderedDict, deque

from moorage.gateway.body.block_keys import TOKENS_PER_KEY
from moorage.gateway.engines import events
from moorage.gateway.engines.block_tree import BlockTree, Prompt
from moorage.gateway.engines.dialect import Events
from moorage.gateway.engines.events import BlockRemoved, BlockStored
from moorage.routing import Router

UNCONFIRMED_PROMPTS = 8
UNCONFIRMED_SECONDS = 10
RECENT_PROMPTS = 64
RECENT_BYTES = 2**20
MAX_EXPECTED = 4_096
MAX_ADAPTERS = 10_000


class CacheView:
    """`adapters` gathers the names of those that the events mention."""

    def __init__(self, router: Router, worker: str, dialect: Events, adapters: set[str]) -> None:
        self._router, self._worker = router, worker
        self._dialect, self._adapters = dialect, adapters
        self.next = 0  # the number of the batch that is due
        self.is_trusted = True
        self.losses = 0
        self._time = -math.inf  # the engine's, of the last batch
        self._tree = BlockTree()
        self._recent: deque[Prompt] = deque()  # the latest first
        self._recent_bytes = 0
        self._expected: OrderedDict[int, None] = OrderedDict()  # a new key of each prompt
        self._unconfirmed, self._unconfirmed_since = 0, 0.0
        router.report_cache(worker)

    def receive(self, number: int, payload: bytes) -> None:
        is_new = number >= self.next
        try:
            time, batch = events.decode(payload, self._dialect)
            if not (is_new := is_new or time > self._time):
                return
            if number != self.next:
                self._forget(is_loss=self.next > 0)
            self.next, self._time = number + 1, time
            for event in batch:
                self._apply(event)
        except events.UNREADABLE:
            if is_new:
                self.next = number + 1
                self._forget(is_loss=True)
        self._report()

    def _apply(self, event: events.Event) -> None:
        if isinstance(event, BlockStored):
            self._tree.store(event, self._recent)
            if event.lora_name and len(self._adapters) < MAX_ADAPTERS:
                self._adapters.add(event.lora_name)
            if self._tree.is_full:
                self._forget(is_loss=True)
        elif isinstance(event, BlockRemoved):
            self._tree.remove(event)
        else:
            self._forget(is_loss=False)

    def _forget(self, *, is_loss: bool) -> None:
        self.losses += is_loss
        self._tree = BlockTree()
        if self.is_trusted:
            self._router.restarted(self._worker)
            self._router.report_cache(self._worker)

    def _report(self) -> None:
        tree = self._tree
        stored, removed, tree.stored, tree.removed = tree.stored, tree.removed, [], []
        if confirmed := self._expected.keys() & stored:
            self._unconfirmed = 0
            for key in confirmed:
                del self._expected[key]
            if not self.is_trusted:
                self.is_trusted, stored, removed = True, tree.keys(), []
        if self.is_trusted:
            self._router.report_cache(self._worker, stored=stored, removed=removed)

    def sent(self, prompt: Prompt, hits: int, now: float) -> int:
        """Note a prompt that the worker is sent. Returns its `hits`, in the engine's whole blocks."""
        self._recent.appendleft(prompt)
        self._recent_bytes += len(prompt.tokens)
        while len(self._recent) > (1 if self._recent_bytes > RECENT_BYTES else RECENT_PROMPTS):
            self._recent_bytes -= len(self._recent.pop().tokens)
        keys_per_block = max(self._tree.block_size // TOKENS_PER_KEY, 1)
        whole = len(prompt.keys) - len(prompt.keys) % keys_per_block
        if hits < whole:
            self._expect(prompt.keys[whole - 1], now)
        return hits - hits % keys_per_block

    def _expect(self, key: int, now: float) -> None:
        self._expected[key] = None
        if len(self._expected) > MAX_EXPECTED:
            self._expected.popitem(last=False)
        self._unconfirmed += 1
        if self._unconfirmed == UNCONFIRMED_PROMPTS:
            self._unconfirmed_since = now
        elif (
            self.is_trusted
            and self._unconfirmed > UNCONFIRMED_PROMPTS
            and now - self._unconfirmed_since > UNCONFIRMED_SECONDS
        ):
            self.is_trusted = False
            self._time = -math.inf  # in case a wrong number and time have hidden the later batches
            self._router.restarted(self._worker)
