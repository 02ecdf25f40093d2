"""What each tenant can always have of the shared nodes, and what it uses of them.

A tenant above its guarantee borrows, and that room can be taken back only by preemption. So work that
is not preemptible is admitted only while the sum over tenants of max(guarantee, such work) fits.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from moorage.fleet.tenants.quotas import parsed, usage_of
from moorage.fleet.tenants.tree import Name, Totals, Tree
from moorage.model import pod_labels
from moorage.model.frozen import EMPTY
from moorage.model.profiles import ELASTIC
from moorage.model.records import Placement, spec_in
from moorage.placement.engine import Engine


class Guarantees:
    def __init__(self, tree: Tree, engine: Engine) -> None:
        self._tree, self._engine = tree, engine
        self.is_counting = False  # from the first guarantee on, and always under the fair order
        self.version = 0  # counts the changes of settings and of capacity
        self._nodes_seen: object = None
        self._capacity: dict[str, int] = {}
        # The capacity and the sum of the guarantees, for each resource whose guarantees have shrunk.
        self._scale: dict[str, tuple[int, int]] = {}
        self._promises: dict[int, tuple[Name, Mapping[str, int]]] = {}  # by the id of the preemptor
        self.clear()
        self.settings_changed()

    def clear(self) -> None:
        # With room that is promised to a preemptor, and without victims that are stopping.
        self.use = Totals(self._tree)
        for name, amounts in self._promises.values():
            self.use.add(name, amounts, 1)
        self._unpreemptible: dict[Name, Counter[str]] = {}
        self._committed: dict[Name, Counter[str]] | None = None

    def settings_changed(self) -> None:
        self._declared: dict[Name, Counter[str]] | None = None
        self._committed, self._nodes_seen = None, None

    def count(self, placement: Placement, sign: int) -> None:
        """For a placement on a shared node."""
        spec = spec_in(placement)
        amounts = usage_of(spec, placement)
        if placement.preempted_by is None:
            self.use.add(spec.tenant, amounts, sign)
        if not spec.life.preemptible:
            own = self._unpreemptible.setdefault(spec.tenant, Counter())
            (own.update if sign > 0 else own.subtract)(amounts)
            if not any(own.values()):
                del self._unpreemptible[spec.tenant]
            if self._committed is not None:
                self._commit(spec.tenant, amounts, sign)

    def promise(self, id: int, name: Name, amounts: Mapping[str, int]) -> None:
        self._promises[id] = name, amounts
        self.use.add(name, amounts, 1)

    def drop_promise(self, id: int) -> None:
        self.use.add(*self._promises.pop(id), -1)

    @contextmanager
    def without_promise(self, id: int) -> Iterator[None]:
        name, amounts = self._promises.get(id, (None, EMPTY))
        self.use.add(name, amounts, -1)
        try:
            yield
        finally:
            self.use.add(name, amounts, 1)

    # Guarantees

    def declared(self) -> Mapping[Name, Mapping[str, int]]:
        """A parent's is at least the sum of its children's. The name "" has the sum of all."""
        if self._declared is None:
            declared: dict[Name, Counter[str]] = {"": Counter()}
            tenants = self._tree.tenants.values()
            for tenant in sorted(tenants, key=lambda tenant: -len(self._tree.chain(tenant.name))):
                if own := declared.get(tenant.name, Counter()) | Counter(parsed(tenant.guarantee)):
                    declared[tenant.name] = own
                    declared.setdefault(tenant.parent or "", Counter()).update(own)
            self._declared = declared
        return self._declared

    @property
    def resources(self) -> Iterable[str]:
        """Those that any tenant has a guarantee of."""
        return self.declared()[""].keys()

    def capacity(self) -> Mapping[str, int]:
        """Of the shared nodes that take work."""
        columns = self._engine.columns
        if self._nodes_seen != (seen := self._engine.nodes_version()):
            available = columns.available() & columns.traits["tenant"].among([None])
            available &= columns.labels[pod_labels.OUT_OF_SERVICE].among([None])
            when_empty = {resource: columns.free_when_empty(resource) for resource in columns.free}
            self._capacity = {
                resource: int(np.maximum(amounts[available], 0).sum(dtype=np.float64))
                for resource, amounts in when_empty.items()
            }
            scale = {
                resource: (self._capacity.get(resource, 0), total)
                for resource, total in self.declared()[""].items()
                if total > self._capacity.get(resource, 0)
            }
            if scale != self._scale:
                self._scale, self._committed = scale, None
            self._nodes_seen, self.version = seen, self.version + 1
        return self._capacity

    def of(self, name: Name) -> Mapping[str, int]:
        """Its guarantee, shrunk in proportion while all of them add up to more than the capacity."""
        self.capacity()
        own = self.declared().get(name, EMPTY)
        if not self._scale:
            return own
        shrunk = ((r, n, *self._scale.get(r, (1, 1))) for r, n in own.items())
        return {resource: n * has // total for resource, n, has, total in shrunk}

    def bounds(self, name: Name) -> Mapping[str, int]:
        """The use above which a tenant with a guarantee borrows.

        CPU, memory and disk come along with a guarantee that leaves them out. GPUs and the like do not.
        """
        own = self.of(name)
        return own and {r: 0 for r in self.resources if r not in ELASTIC} | dict(own)

    def is_within(self, name: Name, more: Mapping[str, int]) -> bool:
        """Whether it has a guarantee, and would be at or below it with `more`."""
        bounds, use = self.bounds(name), self.use[name]
        return bool(bounds) and all(use.get(r, 0) + more.get(r, 0) <= n for r, n in bounds.items())

    def is_claim(self, name: Name, needs: Mapping[str, int]) -> bool:
        return self.is_within(name, needs) and not self.of(name).keys().isdisjoint(needs)

    def claims(self, name: Name, needs: Mapping[str, int]) -> list[Name]:
        """Of a tenant and its parents, those within whose guarantees `needs` stays."""
        chain = self._tree.chain(name) if self.is_counting else []
        return [member for member in chain if self.is_claim(member, needs)]

    def dominant_share(self, amounts: Mapping[str, int]) -> float:
        capacity = self.capacity()
        return max((n / capacity[r] for r, n in amounts.items() if capacity.get(r)), default=0)

    # Work that is not preemptible

    def short_of(self, requests: Iterable[tuple[Name, Mapping[str, int]]]) -> str | None:
        """A resource of which such work would take what is guaranteed to others."""
        capacity, total, requests = self.capacity(), self.committed(), list(requests)
        before = dict(total)
        for name, amounts in requests:
            self._commit(name, amounts, 1)
        short = next((r for r in total if total[r] > max(before[r], capacity.get(r, 0))), None)
        for name, amounts in requests:
            self._commit(name, amounts, -1)
        return short

    def committed(self) -> Counter[str]:
        """The sum over tenants of max(guarantee, work that is not preemptible)."""
        self.capacity()
        if self._committed is None:
            self._committed = {"": Counter(dict.fromkeys(self.resources, 0))}
            for name, tenant in self._tree.tenants.items():
                self._committed.setdefault(tenant.parent or "", Counter()).update(self.of(name))
            for owner, amounts in self._unpreemptible.items():
                self._commit(owner, amounts, 1)
        return self._committed[""]

    def _commit(self, name: Name, amounts: Mapping[str, int], sign: int) -> None:
        """A change passes up the tree only as far as it is above each guarantee on the way."""
        assert self._committed is not None
        committed, declared = self._committed, self.declared()
        for resource in declared[""].keys() & amounts.keys():
            change, (has, total) = sign * amounts[resource], self._scale.get(resource, (1, 1))
            for member in self._tree.chain(name):
                if resource in declared.get(member, EMPTY):
                    floor = declared[member][resource] * has // total
                    own = committed.setdefault(member, Counter())
                    before, own[resource] = own[resource], own[resource] + change
                    change = max(own[resource], floor) - max(before, floor)
            committed[""][resource] += change
