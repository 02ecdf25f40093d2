"""Chooses the items for some claims, among those that one node reaches. It backtracks, up to a budget."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from moorage.model.claims import Capacity, Claim, Item, Request, Take
from moorage.model.errors import InvalidInput
from moorage.model.frozen import EMPTY

MOST_IN_ALL = 128  # items for one workload, each of which is a level of recursion
BUDGET = 10_000  # items that are tried
MOST_TAKES = 32  # of one claim, as in Kubernetes


class Choice(NamedTuple):
    item: Item
    take: Take


class Use:
    """How much of each item is taken."""

    def __init__(self) -> None:
        self.whole: Counter[Hashable] = Counter()
        self.shares: dict[Hashable, Counter[str]] = {}

    def count(self, take: Take, sign: int) -> None:
        if take.amounts is None:
            self.whole[take.item] += sign
            if not self.whole[take.item]:
                del self.whole[take.item]
        elif take.amounts:
            used = self.shares.setdefault(take.item, Counter())
            (used.update if sign > 0 else used.subtract)(take.amounts)
            if not any(used.values()):
                del self.shares[take.item]

    def has_room(self, item: Item, needs: Capacity) -> bool:
        if item.capacity is None:
            return item.id not in self.shares
        used = self.shares.get(item.id, EMPTY)
        return all(used.get(name, 0) + n <= item.capacity[name] for name, n in needs.items())


class Allocator:
    """`run` raises `InvalidInput` if a request cannot be judged. It leaves `use` as it was."""

    def __init__(self, claims: Sequence[Claim], items: Sequence[Item], use: Use) -> None:
        self._claims, self._items, self._use = claims, items, use
        self._steps = [(n, options) for n, c in enumerate(claims) for options in c.requests]
        self._chosen: list[list[Choice]] = [[] for _ in claims]
        self._budget = BUDGET

    def run(self) -> list[list[Choice]] | None:
        """The choices for each claim."""
        if len(self._steps) > 1 and not all(map(self._fits_alone, self._steps)):
            return None  # or else every choice for the earlier ones would be tried
        try:
            return [list(own) for own in self._chosen] if self._from_step(0) else None
        finally:
            for own in self._chosen:
                for _, take in own:
                    self._use.count(take, -1)

    def _fits_alone(self, step: tuple[int, Sequence[Request]]) -> bool:
        return any(list(islice(self._free(r), (r.count or 1) - 1, r.count or 1)) for r in step[1])

    def _from_step(self, step: int) -> bool:
        if step == len(self._steps):
            return True
        claim, options = self._steps[step]
        for request in options:
            count = request.count or sum(request.needs(item) is not None for item in self._items)
            fits_a_claim = 0 < count <= MOST_TAKES - len(self._chosen[claim])
            if fits_a_claim and self._take(step, request, self._free(request), count):
                return True
        return False

    def _take(self, step: int, request: Request, free: Iterable[Choice], count: int) -> bool:
        """`count` more of `free`, and then all later steps. The last is looked for lazily."""
        claim = self._steps[step][0]
        if sum(map(len, self._chosen)) >= MOST_IN_ALL:
            raise InvalidInput(f"it needs over the limit of {MOST_IN_ALL} for one workload")
        allowed = (choice for choice in free if self._is_allowed(claim, request, choice.item))
        listed = list(allowed) if count > 1 else []
        for index, choice in enumerate(listed[: 1 - count] if count > 1 else allowed):
            self._budget -= 1
            if self._budget < 0:
                raise InvalidInput(f"the search gave up after {BUDGET:,} tries")
            self._chosen[claim].append(choice)
            self._use.count(choice.take, 1)
            if count == 1 and self._from_step(step + 1):
                return True
            if count > 1 and self._take(step, request, listed[index + 1 :], count - 1):
                return True
            self._use.count(self._chosen[claim].pop().take, -1)
        return False

    def _free(self, request: Request) -> Iterator[Choice]:
        use = self._use
        for item in self._fullest_first():
            if item.unusable or (item.id in use.whole and not request.only_watches):
                continue
            if (needs := request.needs(item)) is None:
                continue
            if request.only_watches:
                yield Choice(item, Take(request.name, item.id, EMPTY))
            elif use.has_room(item, needs):
                amounts = None if item.capacity is None else needs
                yield Choice(item, Take(request.name, item.id, amounts, item.gpu))

    def _fullest_first(self) -> Sequence[Item]:
        """So that shares leave whole items free."""
        shares = self._use.shares
        if not shares:
            return self._items

        def used(item: Item) -> float:
            own, capacity = shares.get(item.id), item.capacity
            return (
                max(own[name] / (n or 1) for name, n in capacity.items()) if own and capacity else 0
            )

        return sorted(self._items, key=used, reverse=True)

    def _is_allowed(self, claim: int, request: Request, item: Item) -> bool:
        chosen = self._chosen[claim]
        if item.capacity is None and any(item is other for other, _ in chosen):
            return False
        for constraint in self._claims[claim].constraints:
            if request.name in constraint.requests:
                name = constraint.attribute
                others = {o.attributes[name] for o, t in chosen if t.request in constraint.requests}
                if name not in item.attributes:
                    return False
                if others and (item.attributes[name] in others) == constraint.is_distinct:
                    return False
        return True
