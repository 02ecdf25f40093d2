"""`prefix-aware`: the prompt work that a worker's cache saves, against the work queued there.

    cost = REUSE x the prompt's uncached blocks + the uncached blocks that are queued there

The lowest cost wins, and ties go to the worker that has had the least work lately.

That alone would keep a prefix that everyone shares on one worker for as long as traffic is light,
since no queue ever forms. So a prefix that prompts have forked from is also given to a worker that
has fallen well behind: after many forks, or after a few if it is short beside that gap. A chat
forks at a new place each turn, and so it stays put.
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
    if held and (forks := _forks(candidates, prompt[held - 1])):
        for slot, matched in zip(candidates, matches, strict=True):
            is_behind = slot.work < BEHIND * best.work and slot.queued <= best.queued
            is_cheap = forks > 1 and REUSE * (held - matched) <= best.work - slot.work
            if matched < held and is_behind and (is_cheap or forks >= COMMON_AFTER):
                return slot, matched
    return best, held


def _forks(candidates: Sequence[Slot], block: Hashable) -> int:
    return sum([slot.index.forks(block) for slot in candidates])


def age(slots: Iterable[Slot]) -> None:
    """Old work fades, so that a worker that joins late does not win every tie for ever."""
    for slot in slots:
        slot.work /= 2
