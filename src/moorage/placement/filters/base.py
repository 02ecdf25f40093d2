"""What a filter is: a frozen value that has one rule, and the sentence for a refusal by that rule.

A filter's base class says what its verdict depends on, and so how long the engine may cache it.

    NodeFilter    the node's description, health and holds      until that node is described anew
    RoomFilter    the node's own account                        until that node's account changes
    Filter        anything, such as workloads on other nodes    not at all
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from moorage.model.claims import Kind
from moorage.placement.affinity.index import AffinityIndex
from moorage.placement.arrays import ALL, Mask, Rows
from moorage.placement.claims.attachments import Attachments
from moorage.placement.claims.inventory import Inventory
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount
from moorage.placement.ports import Ports


class View(Protocol):
    """What a filter may read of the fleet."""

    columns: Columns
    affinity: AffinityIndex
    attachments: Attachments
    ports: Ports
    inventories: dict[Kind, Inventory]

    @property
    def accounts(self) -> Mapping[str, NodeAccount]: ...

    def passing(self, filters: tuple["NodeFilter", ...]) -> Mask:
        """The nodes that pass all of `filters`. The mask is cached, so do not change it."""


class Filter(Struct, frozen=True, gc=False):
    # Whether removing workloads from a node that fails could make it pass.
    is_curable: ClassVar[bool] = False

    @property
    def reason(self) -> str:
        """Its key in the `reasons` of a refusal."""
        raise NotImplementedError

    @property
    def code(self) -> str:
        """The `code` of a refusal in which this filter dropped the last nodes."""
        return "no_match"

    def mask(self, view: View) -> Mask:
        """The nodes that pass now."""
        raise NotImplementedError

    def could_pass(self, view: View) -> Mask:
        """The nodes that could pass some day, with other workloads and in good health."""
        return view.columns.present

    def could_pass_if_emptied(self, view: View) -> Mask:
        """The nodes that could pass now, if workloads were removed from them."""
        return self.could_pass(view) if self.is_curable else self.mask(view)

    def sentence(self, view: View, stage: "Stage", stages: Sequence["Stage"]) -> str:
        """Why none of `stage.entering` passed. Tell of no node that failed the tenancy filter."""
        raise NotImplementedError


class NodeFilter(Filter, frozen=True):
    """`passes` is the rule. Override `mask` with a vector form of it, which large fleets need."""

    def passes(self, account: NodeAccount) -> bool:
        raise NotImplementedError

    def mask(self, view: View) -> Mask:
        mask = np.zeros(view.columns.width, np.bool_)
        mask[[account.row for account in view.accounts.values() if self.passes(account)]] = True
        return mask

    def could_pass(self, view: View) -> Mask:
        return view.passing((self,))


class RoomFilter(Filter, frozen=True):
    is_curable = True

    @property
    def code(self) -> str:
        return "insufficient_resources"

    def passes(self, columns: Columns, rows: Rows) -> Mask:
        raise NotImplementedError

    def passes_row(self, columns: Columns, row: int) -> bool:
        raise NotImplementedError

    def mask(self, view: View) -> Mask:
        return self.passes(view.columns, ALL)


class Stage(NamedTuple):
    """What one filter did in a `FilterTrace`."""

    filter: Filter
    entering: Mask  # the nodes that passed every earlier filter
    passing: Mask  # the nodes that pass this one, whether or not they passed those
    dropped: int


def first_node(view: View, mask: Mask) -> NodeAccount:
    return view.columns.accounts[int(mask.argmax())]
