"""Among many workers, the few that a policy could choose, so that it need not read them all."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, groupby, islice, repeat, takewhile

from moorage.routing.accounts import WorkerAccount
from moorage.routing.cache_index import Blocks
from moorage.routing.holders import Holder, Holders
from moorage.routing.picker import device_group
from moorage.routing.subsets import Subset

MOST_SCANNED = 8  # workers. Among more, an index of their loads is quicker
MOST_MATCHED = 16  # workers. Among more, an index of their caches is quicker
HOLDERS = 6  # in a shortlist
EQUAL_HOLDERS = 4  # of those, that hold just as much of the prompt
MOST_READ = 64  # holders, of which some may be full or serve other models
OTHERS = 3


class Shortlists:
    """`accounts` is a live view of the router's workers."""

    def __init__(self, accounts: Collection[WorkerAccount]) -> None:
        self._accounts = accounts
        self._holders: Holders[WorkerAccount] = {}
        self._is_complete = False
        self.turn = 0

    def workers_changed(self) -> None:
        self._is_complete = False

    def by_device(self, subset: Subset, items: Blocks, ratio: float) -> list[WorkerAccount]:
        """Some that hold all the items. With none, the one that `device-aware` would choose."""
        if items:
            rarest = min([self._index().get(item, ()) for item in items], key=len)
            full = (
                a for a in self._usable(rarest, subset) if a.estimate.count(items) == len(items)
            )
            if found := list(islice(full, HOLDERS)):
                return found
        return [device_group(*subset.by_device, ratio).best]

    def by_prefix(self, subset: Subset, prompt: Blocks) -> list[WorkerAccount]:
        """Some that hold the most of the prompt, and a few others in turn."""
        holders = [*takewhile(bool, map(self._index().get, prompt, repeat(())))]
        levels = (next(equal) for _, equal in groupby(reversed(holders), len))
        found: dict[WorkerAccount, None] = {}
        for level in islice(levels, HOLDERS):
            found.update(dict.fromkeys(islice(self._usable(level, subset), EQUAL_HOLDERS)))
            if len(found) >= HOLDERS:
                break
        return [*found | dict.fromkeys(self._in_turn(subset.available, OTHERS))]

    def _usable(self, holders: Sequence[WorkerAccount], subset: Subset) -> Iterator[WorkerAccount]:
        for account in self._in_turn(holders, MOST_READ):
            if account.is_available and account in subset.members:
                yield account

    def _in_turn(self, accounts: Sequence[WorkerAccount], most: int) -> Iterator[WorkerAccount]:
        """From a start that moves by the golden ratio, which visits a list of any length evenly."""
        self.turn = (self.turn + 40_503) % 65_536
        start = self.turn * len(accounts) >> 16
        after = accounts[start : start + most]
        return chain(after, accounts[: min(start, most - len(after))])

    def _index(self) -> Holders[WorkerAccount]:
        if not self._is_complete:
            self._is_complete = True
            for account in self._accounts:
                if account.holder is None:
                    account.set_holder(Holder(self._holders, account))
        return self._holders
