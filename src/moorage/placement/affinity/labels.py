"""Finds placed workloads by a selector, and selectors by a workload's labels, without a scan of either."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from moorage.model.records import Placement, spec_in
from moorage.model.selectors import CrossTenantSelector, Requirement, Selector
from moorage.model.workload import WorkloadSpec
from moorage.placement.node_account import NodeAccount

V = TypeVar("V")

# A tenant, with a label's key and value. With None for both it stands for all of the tenant's workloads.
Label = tuple[str | None, str | None, str | None]

MOST_INDEXED_KEYS = 32
_ANY_TENANT = ""  # no tenant has this name


def scoped(tenant: str | None, selector: Selector) -> tuple[str | None, Selector]:
    """The key of a selector in a rule of `tenant`. One that reaches across tenants is the same for all."""
    return _ANY_TENANT if isinstance(selector, CrossTenantSelector) else tenant, selector


def picks(tenant: str | None, selector: Selector, spec: WorkloadSpec) -> bool:
    if isinstance(selector, CrossTenantSelector):
        return selector.picks(spec.tenant, spec.labels)
    return spec.tenant == tenant and selector.matches(spec.labels)


def _required_values(selector: Selector) -> list[Requirement]:
    return [requirement for requirement in selector.requirements if requirement.operator == "in"]


def _index_labels(tenant: str | None, selector: Selector) -> list[Label]:
    """Every workload that the selector picks has exactly one of these."""
    required, (tenant, _) = _required_values(selector), scoped(tenant, selector)
    if not required:
        return [(tenant, None, None)]
    # The last, since they are sorted, and all of a namespace's selectors begin with that namespace.
    return [(tenant, required[-1].key, value) for value in required[-1].values]


class SelectorMap(Generic[V]):
    """A mapping by tenant and selector, which also finds the selectors that pick a workload."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str | None, Selector], V] = {}
        self._by_label: dict[Label, dict[Selector, V]] = {}
        self._cross_tenant = 0  # entries

    def put(self, tenant: str | None, selector: Selector, value: V) -> None:
        self.entries[scoped(tenant, selector)] = value
        self._cross_tenant += isinstance(selector, CrossTenantSelector)
        for label in _index_labels(tenant, selector):
            self._by_label.setdefault(label, {})[selector] = value

    def remove(self, tenant: str | None, selector: Selector) -> None:
        del self.entries[scoped(tenant, selector)]
        self._cross_tenant -= isinstance(selector, CrossTenantSelector)
        for label in _index_labels(tenant, selector):
            del self._by_label[label][selector]
            if not self._by_label[label]:
                del self._by_label[label]

    def picking(self, spec: WorkloadSpec) -> list[V]:
        return [
            value
            for tenant in ((spec.tenant, _ANY_TENANT) if self._cross_tenant else (spec.tenant,))
            for key, text in ((None, None), *spec.labels.items())
            for selector, value in self._by_label.get((tenant, key, text), {}).items()
            if picks(tenant, selector, spec)
        ]


class LabelIndex:
    """An index of placed workloads, on only those label keys that a rule has asked about."""

    def __init__(self, accounts: Mapping[str, NodeAccount]) -> None:
        self._accounts = accounts
        self._indexes: dict[str, dict[Label, dict[int, Placement]]] = {}

    def add(self, placement: Placement) -> None:
        for key in self._indexes:
            self._index(key, placement)

    def remove(self, placement: Placement) -> None:
        spec = spec_in(placement)
        for key, index in self._indexes.items():
            if key in spec.labels:
                label = spec.tenant, key, spec.labels[key]
                del index[label][placement.id]
                if not index[label]:
                    del index[label]

    def picked(self, tenant: str | None, selector: Selector) -> Iterator[Placement]:
        # The index is by tenant, so a selector that reaches across them has to scan.
        indexed = [] if isinstance(selector, CrossTenantSelector) else _required_values(selector)
        shortlists = [self._having(tenant, required) for required in indexed]
        for placement in min(shortlists, key=len) if shortlists else self._all_placements():
            if picks(tenant, selector, spec_in(placement)):
                yield placement

    def _having(self, tenant: str | None, requirement: Requirement) -> list[Placement]:
        key = requirement.key
        if key not in self._indexes:
            if len(self._indexes) == MOST_INDEXED_KEYS:
                del self._indexes[next(iter(self._indexes))]
            self._indexes[key] = {}
            for placement in self._all_placements():
                self._index(key, placement)
        found: list[Placement] = []
        for value in requirement.values:
            found += self._indexes[key].get((tenant, key, value), {}).values()
        return found

    def _index(self, key: str, placement: Placement) -> None:
        spec = spec_in(placement)
        if key in spec.labels:
            label = spec.tenant, key, spec.labels[key]
            self._indexes[key].setdefault(label, {})[placement.id] = placement

    def _all_placements(self) -> Iterator[Placement]:
        for account in self._accounts.values():
            yield from account.placements.values()
