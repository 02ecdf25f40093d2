"""The filters that do not depend on what is booked: tenancy, health, pin, selector, taints and runner."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from moorage.model import tenant as tenants
from moorage.model.programs import RunMode
from moorage.model.selectors import Selector
from moorage.model.taints import Taint, Toleration, untolerated
from moorage.model.workload import WorkloadSpec
from moorage.placement.arrays import Ints, Mask
from moorage.placement.columns import Columns
from moorage.placement.filters.base import NodeFilter, Stage, View, first_node
from moorage.placement.node_account import NodeAccount

MOST_LISTED = 5  # values of a label, in one sentence


class Tenancy(NodeFilter, frozen=True):
    reason = "tenancy"

    mode: tenants.Tenancy
    tenant: str | None  # None under `shared`, so that all tenants use the same cache entries

    @property
    def code(self) -> str:
        return "no_dedicated_nodes" if self.mode == "dedicated" else "no_nodes"

    @property
    def noun(self) -> str:
        own = f"node dedicated to {self.tenant}"
        nouns = {"shared": "shared node", "dedicated": own, "either": f"shared node or {own}"}
        return nouns[self.mode]

    def _allows(self, owner: str | None) -> bool:
        return self.mode != "dedicated" if owner is None else owner == self.tenant

    def passes(self, account: NodeAccount) -> bool:
        return self._allows(account.machine.tenant)

    def mask(self, view: View) -> Mask:
        owners = [owner for owner in {None, self.tenant} if self._allows(owner)]
        return view.columns.traits["tenant"].among(owners)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        if self.mode == "dedicated" and self.tenant is None:
            return "asks for a dedicated node, and has no tenant; add tenant"
        return f"the fleet has no {self.noun}"


SHARED = Tenancy("shared", None)


def tenancy_of(spec: WorkloadSpec, settings: Mapping[str, tenants.Tenant]) -> Tenancy:
    if spec.tenant is None:
        return Tenancy("dedicated", None) if spec.tenancy == "dedicated" else SHARED
    mode, own = spec.tenancy, settings.get(spec.tenant)
    if own is not None and (own.locked or mode is None):
        mode = own.tenancy
    return SHARED if mode is None or mode == "shared" else Tenancy(mode, spec.tenant)


def visible_to(tenant: str | None) -> Tenancy:
    """Passes the nodes that a tenant may know of: the shared ones, and its own."""
    return Tenancy("either", tenant)


class Health(NodeFilter, frozen=True):
    reason = "health"

    tenancy: Tenancy  # for the code and the sentence

    @property
    def code(self) -> str:
        return self.tenancy.code

    def passes(self, account: NodeAccount) -> bool:
        return account.is_available

    def mask(self, view: View) -> Mask:
        return view.columns.available()

    def could_pass(self, view: View) -> Mask:
        return view.columns.present

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        held = np.count_nonzero(stage.entering & view.columns.ready)
        counts = f"{stage.dropped - held} not ready, {held} held by a drain"
        return f"no {self.tenancy.noun} is ready and undrained ({counts})"


class Pin(NodeFilter, frozen=True):
    reason = "pin"

    node: str
    tenant: str | None
    tenancy: Tenancy

    def passes(self, account: NodeAccount) -> bool:
        return account.name == self.node

    def mask(self, view: View) -> Mask:
        mask = np.zeros(view.columns.width, np.bool_)
        if self.node in view.accounts:
            mask[view.accounts[self.node].row] = True
        return mask

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        account = view.accounts.get(self.node)
        if account is None or not visible_to(self.tenant).passes(account):
            return f"is pinned to {self.node}, and it can use no node of that name"
        if not self.tenancy.passes(account):
            return f"is pinned to {self.node}, which is outside its tenancy ({self.tenancy.mode})"
        condition = "held by a drain" if account.status == "ready" else account.status
        return f"is pinned to {self.node}, which is {condition}"


class NodeSelector(NodeFilter, frozen=True):
    reason = "selector"

    selector: Selector

    def passes(self, account: NodeAccount) -> bool:
        return self.selector.matches(account.machine.labels)

    def mask(self, view: View) -> Mask:
        return view.columns.labels.select(self.selector)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        labels, left, requirements = view.columns.labels, stage.entering, self.selector.requirements
        # A requirement that fails alone explains more than one that fails only with the others.
        unmet = [r for r in requirements if not (left & labels.satisfy(r)).any()]
        met: list[str] = []
        for requirement in unmet or requirements:
            passing = left & labels.satisfy(requirement)
            if not passing.any():
                break
            left = passing
            met.append(str(requirement))
        else:
            return f"needs {self.selector}, which no available node has"
        key, category = requirement.key, labels[requirement.key]
        codes, rows = np.unique(category.codes[left & (category.codes > 0)], return_index=True)
        nodes = f"available nodes with {','.join(met)}" if met else "available nodes"
        if not len(codes):
            return f"needs {requirement}; none of the {nodes} has the label {key}"
        shown = [str(category.values[code]) for code in codes[rows.argsort()[:MOST_LISTED]]]
        more = f" and {len(codes) - len(shown):,} more" if len(codes) > len(shown) else ""
        return f"needs {requirement}; the {nodes} have {key}: {', '.join(shown)}{more}"


class Taints(NodeFilter, frozen=True):
    reason = "taint"

    tolerations: tuple[Toleration, ...]

    def _untolerated(self, account: NodeAccount) -> list[Taint]:
        return [t for t in untolerated(account.machine.taints, self.tolerations) if not t.soft]

    def passes(self, account: NodeAccount) -> bool:
        return not (account.machine.taints and self._untolerated(account))

    def mask(self, view: View) -> Mask:
        if "taints" not in view.columns.traits:
            return view.columns.present
        return np.equal(count_untolerated(view.columns, self.tolerations, soft=False), 0)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        account = first_node(view, stage.entering)
        example = f"{self._untolerated(account)[0]} on {account.name}"
        return f"every matching node has a taint that it does not tolerate, such as {example}"


class CanRun(NodeFilter, frozen=True):
    """A node with a runner takes only what that can start."""

    reason = "runner"

    runner: RunMode | None
    tenant: str | None  # of a process

    def passes(self, account: NodeAccount) -> bool:
        return account.machine.runner == self.runner and account.machine.runs_for(self.tenant)

    def mask(self, view: View) -> Mask:
        if self.tenant is not None:
            return NodeFilter.mask(self, view)
        return view.columns.traits["runner"].among([self.runner])

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        if self.runner is None:
            return "has no command or image, and every matching node's agent needs one to start it"
        if (stage.entering & view.columns.traits["runner"].among([self.runner])).any():
            return (
                f"no matching node runs processes for {self.tenant}; give an agent --allow-tenant"
            )
        has = "a command" if self.runner == "process" else "an image"
        return f"has {has}, and no matching node has an agent with --run {self.runner}"


class NodeQuota(NodeFilter, frozen=True):
    """`owner` has too little left of its quota of `amount` on the nodes that `selector` picks."""

    reason = "node_quota"
    code = tenants.QUOTA_EXCEEDED

    selector: Selector
    amount: str
    owner: str

    def passes(self, account: NodeAccount) -> bool:
        return not self.selector.matches(account.machine.labels)

    def mask(self, view: View) -> Mask:
        return ~view.columns.labels.select(self.selector)

    def could_pass(self, view: View) -> Mask:
        return view.columns.present

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        return (
            f"would take {self.owner} over its quota of {self.amount} on nodes with {self.selector}"
        )


def count_untolerated(columns: Columns, tolerations: tuple[Toleration, ...], *, soft: bool) -> Ints:
    """How many of each node's hard taints, or soft ones, are not tolerated."""
    category = columns.traits["taints"]
    counts = [
        sum(taint.soft == soft for taint in untolerated(taints or (), tolerations))
        for taints in cast(list[tuple[Taint, ...] | None], category.values)
    ]
    return np.array(counts)[category.codes]
