"""`prefix-aware`: the prompt work that a worker's cache saves, against the work queued there.

    cost = REUSE x the prompt's uncached blocks + the uncached blocks that are queued there

The lowest cost wins, and ties go to the worker that has had the least work lately.

That alone would keep a prefix that everyone shares on one worker for as long as traffic is light,
since no queue ever forms. So once many prompts have forked from a prefix, it is also given to any
worker that has fallen well behind. A chat forks at a new place each turn, and so it stays put.
"""

from collections.abc import Hashable, Iterable, Sequence

from moorage.routing.index import Blocks
from moorage.routing.slots import Slot

# Waiting delays one request. Computing a block again delays it too, and all those behind it, and
# pushes another block out of a cache.
REUSE = 10
COMMON_AFTER = 16  # forks
BEHIND = 0.8  # of the chosen worker's work
HALF_LIFE = 128  # requests for each worker


def choose(candidates: Sequence[Slot], prompt: Blocks) -> tuple[Slot, int]:
    """A worker, and how many of the prompt's blocks it holds."""
    best, held, lowest = candidates[0], 0, None
    matches = [slot.index.match(prompt) for slot in candidates]
    for slot, matched in zip(candidates, matches, strict=True):
        cost = slot.queued - REUSE * matched
        if lowest is None or cost < lowest or (cost == lowest and slot.work < best.work):
            best, held, lowest = slot, matched, cost
    if held and _forks(candidates, prompt[held - 1]) >= COMMON_AFTER:
        for slot, matched in zip(candidates, matches, strict=True):
            if matched < held and slot.work < BEHIND * best.work and slot.queued <= best.queued:
                return slot, matched
    return best, held


def _forks(candidates: Sequence[Slot], block: Hashable) -> int:
    return sum([slot.index.forks(block) for slot in candidates])


def age(slots: Iterable[Slot]) -> None:
    """Old work fades, so that a worker that joins late does not win every tie for ever."""
    for slot in slots:
        slot.work /= 2
