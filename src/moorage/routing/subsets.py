"""The workers for each model, with lists of those that can take a request now.

The accounts update the lists as they fill or free up, so a request need not filter the workers.
"""

from collections.abc import Iterable
from functools import cache, cached_property

from moorage.routing.accounts import ORDER, WorkerAccount
from moorage.routing.load_index import LoadIndex


class Subset:
    """`members` and `available` are in the order of joining. An index is kept from its first use."""

    def __init__(self, members: Iterable[WorkerAccount]) -> None:
        self.members = dict.fromkeys(members)
        self.available = [account for account in self.members if account.is_available]
        for account in self.members:
            account.available_lists.append(self.available)

    @cached_property
    def by_load(self) -> LoadIndex[WorkerAccount]:
        return _index(self.members)

    @cached_property
    def by_device(self) -> tuple[LoadIndex[WorkerAccount], LoadIndex[WorkerAccount]]:
        """The CPUs, and the accelerators."""
        return (
            _index(account for account in self.members if account.worker.device == "cpu"),
            _index(account for account in self.members if account.worker.device != "cpu"),
        )


def _index(accounts: Iterable[WorkerAccount]) -> LoadIndex[WorkerAccount]:
    index = LoadIndex[WorkerAccount]()
    for account in accounts:
        account.load_indexes.append(index)
        account.update_load()
    return index


class ModelSubsets:
    """A subset for each model that is declared or listed. They are rebuilt when workers come or go.

    Any other model goes to the workers that declare none.
    """

    def __init__(self, accounts: list[WorkerAccount]) -> None:
        having: dict[str, list[WorkerAccount]] = {}
        for account in accounts:
            account.available_lists, account.load_indexes = [], []
            for model in dict.fromkeys(account.models):
                having.setdefault(model, []).append(account)
        self.other = Subset(account for account in accounts if not account.worker.models)
        unknown = [account for account in self.other.members if not account.listed]
        subset_of = cache(Subset)  # a worker may list hundreds of adapters
        self._unknown = subset_of(tuple(unknown))
        self.by_model: dict[str | None, Subset] = {None: subset_of(tuple(accounts))}
        for model, members in having.items():
            self.by_model[model] = subset_of(tuple(sorted(members + unknown, key=ORDER)))

    def of(self, model: str | None) -> Subset:
        return self.by_model.get(model) or self.other

    def strictly_of(self, model: str | None) -> Subset:
        """Without those that have listed their models, and not this one."""
        return self.by_model.get(model) or self._unknown
