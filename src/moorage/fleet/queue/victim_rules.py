"""Whose preemptible work a queued job may take. There are two grounds.

A claim, which stays within the guarantee of its tenant or of a parent, takes from outside that family.
A priority takes from a lower one of its own tenant, and with a priority cap also from other tenants.
On either ground, a tenant loses work to another only while it is above its guarantee, and so is each
of its parents that the other is not under. No disruption budget loses more than it has left,
and no replica takes another of its deployment.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from moorage.fleet.state import FleetState
from moorage.fleet.tenants.quotas import most_usage, total_usage, usage_of
from moorage.fleet.tenants.tree import Name
from moorage.model.deployments import DEPLOYMENT, deployment_of
from moorage.model.frozen import EMPTY
from moorage.model.records import Placement, spec_in
from moorage.model.tenant import priority_cap, priority_of
from moorage.model.workload import Workload, spec_of

Unit = Sequence[Placement]  # what is preempted as one: a workload, or all of a gang
Losses = dict[Name, Counter[str]]  # what each tenant would lose, as negative amounts


def disruptions(victims: Iterable[Placement]) -> Counter[str]:
    """How many of them each disruption budget would lose."""
    running = (spec_in(victim) for victim in victims if victim.state != "stopping")
    return Counter(spec.disruption_budget for spec in running if spec.disruption_budget)


class VictimRules:
    def __init__(self, state: FleetState, members: Sequence[Workload]) -> None:
        spec, guarantees, tenants = spec_of(members[0]), state.guarantees, state.tree.tenants
        self._state, self._spec, self._chain = state, spec, state.tree.chain(spec.tenant)
        self._priority = priority_of(spec.tenant, spec.life.priority, tenants)
        self._claims = set(guarantees.claims(spec.tenant, most_usage(members)))
        has_cap = priority_cap(spec.tenant, tenants) is not None
        self._outranks_others = has_cap and state.sharing.queue_order == "arrival"

    def priorities_below(self, names: Collection[Name]) -> dict[Name, float]:
        """For those of the tenants that may lose work, the priority below which they may."""
        own, below = self._spec.tenant, dict[Name, float]()
        for name in names if self._claims or self._outranks_others else ():
            if name == own or self._protected(name, {}):
                continue
            if self._claims.difference(self._state.tree.chain(name)):
                below[name] = math.inf
            elif self._outranks_others:
                capped = priority_of(name, self._priority, self._state.tree.tenants)
                below[name] = math.inf if capped < self._priority else self._priority
        if own in names:
            below[own] = self._spec.life.priority
        return below

    def could_be_its_victim(self, stopping: Placement) -> bool:
        """Whether it was preempted by a job that this one could take the place of."""
        is_lower = spec_in(stopping).life.priority < self._spec.life.priority
        has_ground = is_lower or bool(self._claims) or self._outranks_others
        return stopping.preempted_by is not None and has_ground

    def is_its_own_replica(self, placement: Placement) -> bool:
        own = self._spec.labels.get(DEPLOYMENT)
        return own is not None and deployment_of(placement) == (self._spec.tenant, own)

    def take(self, unit: Unit, losses: Losses) -> bool:
        """Add it to `losses`, unless a guarantee protects it after those."""
        name = unit[0].tenant
        if name == self._spec.tenant or unit[0].state == "stopping":
            return True
        if self._protected(name, losses):
            return False
        for loser in self._losers(name):
            for victim in unit:
                losses.setdefault(loser, Counter()).subtract(usage_of(spec_in(victim), victim))
        return True

    def spend(self, unit: Unit, spent: Counter[str]) -> bool:
        """Add it to what is `spent` of each disruption budget, unless one has too little left."""
        if not (left := self._state.disruptions_left):
            return True
        more = disruptions(unit)
        if any(spent[budget] + count > left[budget] for budget, count in more.items()):
            return False
        spent.update(more)
        return True

    def too_many(self, units: Sequence[Unit]) -> list[Unit]:
        """Some of them that cannot all be taken, even with the largest last. Or none."""
        if over := disruptions(chain.from_iterable(units)) - self._state.disruptions_left:
            return [unit for unit in units if next(iter(over)) in disruptions(unit)]
        losses, units = Losses(), sorted(units, key=self._size)
        for index, unit in enumerate(units):
            if not self.take(unit, losses):
                protected = self._protected(unit[0].tenant, losses)[0]
                taken = (other for other in units[: index + 1] if other[0].state != "stopping")
                return [other for other in taken if protected in self._losers(other[0].tenant)]
        return []

    def _losers(self, name: Name) -> list[Name]:
        """The tenant, and those of its parents whose families the room would leave."""
        return [name, *(p for p in self._state.tree.chain(name)[1:] if p not in self._chain)]

    def _protected(self, name: Name, losses: Losses) -> list[Name]:
        """Those of its `_losers` that are at or below their guarantees."""
        guarantees, found = self._state.guarantees, []
        for loser in self._losers(name):
            more = losses.get(loser, EMPTY)
            # The job's own parent is guaranteed, for its own work, what its children's guarantees leave.
            if loser in self._chain:
                more = Counter(more)
                for child in self._state.tree.tenants.values():
                    if child.parent == loser:
                        more.update(guarantees.of(child.name))
                        more.subtract(guarantees.use[child.name])
            if guarantees.is_within(loser, more):
                found.append(loser)
        return found

    def _size(self, unit: Unit) -> float:
        """By the resources that are guaranteed, since only those can protect a tenant."""
        guarantees, total = self._state.guarantees, total_usage(victim.request for victim in unit)
        return guarantees.dominant_share({r: total[r] for r in guarantees.resources})
