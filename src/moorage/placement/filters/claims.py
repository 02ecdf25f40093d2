"""The filters on a workload's claims: volumes, devices, the limit on attached volumes, and its port."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import numpy as np

from moorage.model import pod_labels
from moorage.model.claims import KINDS, Allocation, Attachment, Claim, Kind
from moorage.model.errors import InvalidInput
from moorage.model.workload import WorkloadSpec
from moorage.placement.arrays import Mask
from moorage.placement.filters.base import Filter, Stage, View, first_node

MOST_DIAGNOSED = 64  # nodes, for one sentence


class ClaimFilter(Filter, frozen=True):
    is_curable = True

    @property
    def code(self) -> str:
        return "insufficient_resources"

    @property
    def shape(self) -> Hashable:
        """Equal for filters that pass the same nodes of an empty fleet."""
        return None


class Allocated(ClaimFilter, frozen=True):
    """A claim that has its items already, and so decides where the workload can go."""

    kind: Kind
    name: str
    allocation: Allocation

    @property
    def reason(self) -> str:
        return self.kind

    @property
    def shape(self) -> Hashable:
        return self.allocation.reach, self.allocation.node

    def mask(self, view: View) -> Mask:
        mask = view.columns.labels.select(self.allocation.reach)
        if self.allocation.node is not None:
            account = view.accounts.get(self.allocation.node)
            mask &= np.arange(len(mask)) == (account.row if account else -1)
        return mask

    def could_pass(self, view: View) -> Mask:
        return self.mask(view)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        where = self.allocation.node or f"nodes with {self.allocation.reach}"
        return f"its claim {self.name} is allocated for {where}, where it does not fit"


class Allocatable(ClaimFilter, frozen=True):
    """Claims that have no items yet. They are judged together, since they may want the same ones."""

    kind: Kind
    claims: tuple[Claim, ...]

    @property
    def reason(self) -> str:
        return self.kind

    @property
    def shape(self) -> Hashable:
        return tuple((claim.requests, claim.constraints) for claim in self.claims)

    def mask(self, view: View) -> Mask:
        return view.inventories[self.kind].mask(view.columns, self.claims)

    def could_pass(self, view: View) -> Mask:
        return view.inventories[self.kind].mask(view.columns, self.claims, when_empty=True)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        inventory, columns = view.inventories[self.kind], view.columns
        unmet = [
            c for c in self.claims if not (stage.entering & inventory.mask(columns, [c])).any()
        ]
        claims = unmet[:1] or self.claims
        names = " and ".join(claim.name for claim in claims)
        needs = f"needs {self.kind}s for the claim{'s' * (len(claims) > 1)} {names}"
        if (busy := stage.entering & inventory.mask(columns, claims, when_empty=True)).any():
            example = first_node(view, busy).name
            return f"{needs}; on every eligible node with such, as {example}, too many are in use"
        return f"{needs}; {self._obstacle(view, stage.entering, claims)}"

    def _obstacle(self, view: View, among: Mask, claims: Sequence[Claim]) -> str:
        inventory, columns = view.inventories[self.kind], view.columns
        requests = [request for claim in claims for some in claim.requests for request in some]
        accounts = (columns.accounts[row] for row in np.flatnonzero(among).tolist())
        stocked = (account for account in accounts if inventory.items_on(columns, account))
        for account, _ in zip(stocked, range(MOST_DIAGNOSED), strict=False):
            try:
                inventory.allocate(columns, account, claims)
                for item in inventory.items_on(columns, account):
                    if item.unusable and any(r.needs(item) is not None for r in requests):
                        return f"on {account.name}, one that matches {item.unusable}"
            except InvalidInput as error:
                return f"on {account.name}, {error}"
        if self.kind == "volume":
            return "no eligible node has one that matches, or can have one provisioned"
        return "no eligible node has enough that match"


class AttachLimit(ClaimFilter, frozen=True):
    reason = "attach_limit"

    driver: str
    volumes: tuple[Attachment, ...]

    def mask(self, view: View) -> Mask:
        columns, label = view.columns, pod_labels.ATTACH_LIMIT + self.driver
        if label not in columns.labels:
            return columns.present
        missing = view.attachments.missing(self.volumes, columns.width)
        total = view.attachments.attached(self.driver, columns.width) + missing
        # A node with no limit has NaN, which nothing is above.
        mask: Mask = (missing == 0) | ~(total > columns.labels[label].numbers())
        return mask

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        account = first_node(view, stage.entering)
        limit = account.machine.labels[pod_labels.ATTACH_LIMIT + self.driver]
        return (
            f"would attach too many volumes of {self.driver} on every eligible node with room; "
            f"{account.name} allows {limit}"
        )


class Port(ClaimFilter, frozen=True):
    reason = "port"

    number: int | None  # None is any of the node's range

    @property
    def shape(self) -> Hashable:
        return self.number

    def mask(self, view: View) -> Mask:
        if self.number is not None:
            return view.ports.free_on(view.columns, self.number)
        return view.columns.all_but(view.ports.exhausted)

    def sentence(self, view: View, stage: Stage, stages: Sequence[Stage]) -> str:
        where = f"on every eligible node with room, such as {first_node(view, stage.entering).name}"
        if self.number is None:
            return f"needs a port, and all of the range are booked {where}"
        return f"needs the port {self.number}, which is booked {where}; try port auto"


def claim_filters(spec: WorkloadSpec, view: View) -> Iterator[ClaimFilter]:
    for kind in KINDS:
        inventory, unallocated = view.inventories[kind], []
        for claim in (claim for claim in spec.claims if claim.kind == kind):
            if allocation := inventory.allocation_of(claim):
                yield Allocated(kind, claim.name, allocation)
            else:
                unallocated.append(claim)
        if unallocated:
            yield Allocatable(kind, tuple(unallocated))
    for driver, volumes in groupby(spec.attachments, lambda volume: volume.driver):
        yield AttachLimit(driver, tuple(volumes))
    if spec.life.port or (spec.life.auto_port and view.ports.exhausted):
        yield Port(spec.life.port)
