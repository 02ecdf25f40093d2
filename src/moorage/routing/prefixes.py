"""`prefix-aware`: the prompt work that a worker's cache saves, against the work queued there.

    cost = REUSE x the prompt's uncached blocks + the uncached blocks that are queued there

The lowest cost wins, and ties go to the worker that has had the least work lately.

A fork is a block up to which a prompt matched a worker's cache, and no further. A prefix with many
forks is a shared one, such as a system prompt. The cost alone would keep it on one worker until a
queue forms, so it is also sent to a worker that has had much less work. A chat forks at a new block
each turn, so it stays on its worker.

A hit is nearly free to prefill, and still has to be decoded. So open requests count as load:

- a prefix is shared once a burst of requests with it is being decoded on one worker
- each open request beyond what is usual adds DECODE to a worker's cost
- whatever it holds, a worker with far more open requests than another is passed over

Where workers report their loads, each request that waits there from another router counts as a
prompt like this one, and work counts for more on a slow worker.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from moorage.routing.accounts import LOAD, WorkerAccount
from moorage.routing.cache_index import Blocks, Cache

# Waiting delays one request. Computing a block again delays it too, and all those behind it, and
# pushes another block out of a cache.
REUSE = 10
COMMON_AFTER = 16  # forks
HOT_AFTER = 128
BEHIND = 0.8  # of the chosen worker's work
FAR_BEHIND = 0.1
FAR_AHEAD = 1.5  # times another's requests
BATCH = 32  # open requests, which an engine decodes nearly as fast as one
DECODE = 8  # blocks of prefill that are worth one open request
BURST = 2  # open requests
HALF_LIFE = 128  # requests for each worker


def choose(
    candidates: Sequence[WorkerAccount], prompt: Blocks, cache_of: Callable[[WorkerAccount], Cache]
) -> tuple[WorkerAccount, int]:
    """A worker, and how many of the prompt's blocks it holds."""
    usual = int(FAR_AHEAD * min(map(LOAD, candidates)))
    busy, limit = usual + BATCH // 2, usual + BATCH
    matches = [
        (account, cache_of(account).match(prompt))
        for account in candidates
        if account.load <= limit
    ]
    best, best_matched, lowest, length = candidates[0], 0, None, len(prompt)
    for account, matched in matches:
        cost = (account.queued + (1 + account.others_waiting) * length) * account.slowness
        cost -= REUSE * matched
        if account.load > busy:
            cost += DECODE * (account.load - busy)
        if lowest is None or cost < lowest or (cost == lowest and account.work < best.work):
            best, best_matched, lowest = account, matched, cost
    if not best_matched:
        return best, 0
    fork = prompt[best_matched - 1]
    if forks := sum([cache_of(account).forks(fork) for account in candidates]):
        for account, matched in matches:
            if matched >= best_matched or account.queued > best.queued:
                continue
            if _is_behind(best, account, best_matched - matched, forks):
                return account, matched
            # Steady traffic overlaps by chance, and to copy each prefix that does wastes the caches.
            # So this is for a burst, all of which is still open, or for a worker that does little.
            if _relieves(best, account, best_matched - matched, fork) and (
                _open_forks(candidates, fork) >= forks or account.work < FAR_BEHIND * best.work
            ):
                return account, matched
    return best, best_matched


def _relieves(chosen: WorkerAccount, other: WorkerAccount, missing: int, fork: Hashable) -> bool:
    """Whether the open requests that share the prefix on `chosen` outweigh computing it again."""
    excess = min(chosen.open_forks.get(fork, 0), chosen.load - FAR_AHEAD * other.load)
    return excess >= BURST and DECODE * excess >= missing


def _is_behind(chosen: WorkerAccount, other: WorkerAccount, missing: int, forks: int) -> bool:
    """Behind in work: after many forks, or a few if the prefix is short beside that gap.

    Behind in requests: only for a prefix so hot that it could account for that.
    """
    lead = chosen.requests - other.requests
    if forks >= max(HOT_AFTER, lead) and chosen.requests > FAR_AHEAD * other.requests:
        return True
    is_cheap = forks > 1 and REUSE * missing <= chosen.work - other.work
    return other.work < BEHIND * chosen.work and (is_cheap or forks >= COMMON_AFTER)


def _open_forks(candidates: Sequence[WorkerAccount], block: Hashable) -> int:
    return sum([account.open_forks.get(block, 0) for account in candidates])


def decay(accounts: Iterable[WorkerAccount]) -> None:
    """Old work fades, so that a worker that joins late does not win every tie for ever."""
    for account in accounts:
        account.work /= 2
        account.requests /= 2
