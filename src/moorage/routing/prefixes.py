"""`prefix-aware`: the prompt work that a worker's cache saves, against the work queued there.

    cost = REUSE x the prompt's uncached blocks + the uncached blocks that are queued there

The lowest cost wins, and ties go to the worker that has had the least work lately.

That alone would keep a prefix that everyone shares on one worker for as long as no queue forms. So a
prefix that prompts have forked from is also given to a worker that has fallen well behind. A chat
forks at a new place each turn, and so it stays put.

A hit is nearly free to prefill, and still has to be decoded. So whatever it holds, a worker with far
more open requests than another is passed over.
"""

from collections.abc import Hashable, Iterable, Sequence

from moorage.routing.index import Blocks
from moorage.routing.slots import Slot

# Waiting delays one request. Computing a block again delays it too, and all those behind it, and
# pushes another block out of a cache.
REUSE = 10
COMMON_AFTER = 16  # forks
HOT_AFTER = 128
BEHIND = 0.8  # of the chosen worker's work
FAR_AHEAD = 1.5  # times another's requests
BATCH = 32  # open requests, which an engine decodes nearly as fast as one
HALF_LIFE = 128  # requests for each worker


def choose(candidates: Sequence[Slot], prompt: Blocks) -> tuple[Slot, int]:
    """A worker, and how many of the prompt's blocks it holds."""
    crowd = FAR_AHEAD * min([slot.occupancy for slot in candidates]) + BATCH
    matches = [(slot, slot.index.match(prompt)) for slot in candidates if slot.occupancy <= crowd]
    best, held, lowest = candidates[0], 0, None
    for slot, matched in matches:
        cost = slot.queued - REUSE * matched
        if lowest is None or cost < lowest or (cost == lowest and slot.work < best.work):
            best, held, lowest = slot, matched, cost
    if held and (forks := _forks(candidates, prompt[held - 1])):
        for slot, matched in matches:
            if matched < held and _should_share(best, slot, held - matched, forks):
                return slot, matched
    return best, held


def _should_share(chosen: Slot, other: Slot, lacking: int, forks: int) -> bool:
    """Behind in work: after many forks, or a few if the prefix is short beside that gap.

    Behind in requests: only for a prefix so hot that it could account for that.
    """
    if other.queued > chosen.queued:
        return False
    lead = chosen.requests - other.requests
    if forks >= max(HOT_AFTER, lead) and chosen.requests > FAR_AHEAD * other.requests:
        return True
    is_cheap = forks > 1 and REUSE * lacking <= chosen.work - other.work
    return other.work < BEHIND * chosen.work and (is_cheap or forks >= COMMON_AFTER)


def _forks(candidates: Sequence[Slot], block: Hashable) -> int:
    return sum([slot.index.forks(block) for slot in candidates])


def age(slots: Iterable[Slot]) -> None:
    """Old work fades, so that a worker that joins late does not win every tie for ever."""
    for slot in slots:
        slot.work /= 2
        slot.requests /= 2
