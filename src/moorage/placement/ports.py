"""The ports that are booked at each address. Nodes with one address share them."""

from collections import Counter
from collections.abc import Hashable
from itertools import chain

from moorage.model.records import Placement, ports_of
from moorage.placement.arrays import Mask
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount

MOST_FREED = 256  # ports that one address remembers, to give them out last
MOST_MASKS = 64


def _address(account: NodeAccount) -> Hashable:
    return account.machine.address or account


class Ports:
    def __init__(self) -> None:
        self._nodes_at: dict[Hashable, list[NodeAccount]] = {}  # of those that have an address
        self._used: dict[Hashable, Counter[int]] = {}
        self._freed: dict[Hashable, dict[int, None]] = {}  # oldest first
        self._masks: dict[int, Mask] = {}  # by port, the nodes where it is free
        self.exhausted: set[NodeAccount] = set()  # the nodes with all of their range booked

    def _sharing(self, account: NodeAccount) -> list[NodeAccount]:
        return self._nodes_at.get(_address(account)) or [account]

    def join(self, account: NodeAccount) -> None:
        """With its placements."""
        if account.machine.address is not None:
            self._nodes_at.setdefault(_address(account), []).append(account)
        self._masks.clear()
        self._note_if_exhausted(account)
        account.port_clashes = self._sharing(account)[0].port_clashes
        for placement in account.placements.values():
            self.count(placement, account, 1)

    def leave(self, account: NodeAccount, *, is_for_good: bool) -> None:
        for placement in account.placements.values():
            self.count(placement, account, -1)
        self.exhausted.discard(account)
        account.port_clashes = ()
        (sharing := self._sharing(account)).remove(account)
        if not sharing:
            self._nodes_at.pop(_address(account), None)
        if is_for_good and not sharing:
            self._freed.pop(_address(account), None)

    def renumber(self) -> None:
        self._masks.clear()

    def count(self, placement: Placement, account: NodeAccount, sign: int) -> None:
        used, sharing = self._used.setdefault(_address(account), Counter()), self._sharing(account)
        for port in ports_of(placement):
            used[port] += sign
            if used[port] == (2 if sign > 0 else 1):
                clashes = tuple(sorted(own for own, users in used.items() if users > 1))
                for node in sharing:
                    node.port_clashes = clashes
            if port in self._masks:
                self._masks[port][[node.row for node in sharing]] = not used[port]
            if not used[port]:
                del used[port]
        for node in sharing:
            self._note_if_exhausted(node)
        if not used:
            del self._used[_address(account)]

    def _note_if_exhausted(self, account: NodeAccount) -> None:
        used, ports = self._used.get(_address(account), ()), account.machine.ports
        if len(used) >= len(ports) and all(port in used for port in ports):
            self.exhausted.add(account)
        else:
            self.exhausted.discard(account)

    def note_freed(self, ended: Placement, account: NodeAccount) -> None:
        freed = self._freed.setdefault(_address(account), {})
        for port in ports_of(ended):
            freed.pop(port, None)
            freed[port] = None
            if len(freed) > MOST_FREED:
                del freed[next(iter(freed))]

    def choose(self, account: NodeAccount) -> int | None:
        """A free port of the node's range. One that was freed lately comes last."""
        used, freed = self._used.get(_address(account), ()), self._freed.get(_address(account), ())
        ports = account.machine.ports
        in_order = chain((p for p in ports if p not in freed), (p for p in freed if p in ports))
        return next((port for port in in_order if port not in used), None)

    def free_on(self, columns: Columns, port: int) -> Mask:
        """The mask is cached, so do not change it."""
        if port not in self._masks:
            if len(self._masks) >= MOST_MASKS:
                self._masks.clear()
            mask = self._masks[port] = columns.present.copy()
            for address in (address for address, used in self._used.items() if port in used):
                nodes = [address] if isinstance(address, NodeAccount) else self._nodes_at[address]
                mask[[node.row for node in nodes]] = False
        return self._masks[port]
