"""Counts the room that a job's largest shape would have without some victims.

Only room is counted, less what is reserved for others, so this is an upper bound.
It saves the search for victims most of its trials.
"""

from collections import Counter

import numpy as np

from moorage.fleet.gangs.search import Job
from moorage.fleet.queue.victim_rules import Unit
from moorage.model.workload import WorkloadSpec
from moorage.placement import counting, topology
from moorage.placement.engine import Engine
from moorage.placement.filters.nodes import NodeQuota
from moorage.placement.filters.reserved import spare_copies
from moorage.placement.filters.trace import could_pass_if_emptied
from moorage.placement.node_account import NodeAccount
from moorage.placement.timeline import MOST_COPIES, FutureRoom


class FreedRoom:
    def __init__(self, engine: Engine, job: Job, spec: WorkloadSpec, count: int) -> None:
        self._engine, self._spec, self._count = engine, spec, count
        self.units: list[Unit] = []  # all that were removed
        filters = engine.filters(spec)
        node_filters = tuple(f for f in filters.node if not isinstance(f, NodeQuota))
        others = filters.room + filters.claims + filters.timed
        usable = could_pass_if_emptied(engine, node_filters + others)
        self._domains = job.domains(engine.columns) * usable  # 0 is of no use
        self._copies = counting.copies_by_row(engine, spec, room_only=True)
        self._reserved = engine.reserved(spec).by_node()
        self._gone: set[int] = set()  # the ids of the victims
        room = topology.sum_by_domain(self._domains, self._copies)
        self._room = room.tolist()
        self.enough = set((np.flatnonzero(room[1:] >= count) + 1).tolist())  # domains
        # Each node's room without its victims, and their indexes in `units`.
        self._on_node: dict[NodeAccount, tuple[FutureRoom, list[int]]] = {}

    def remove(self, unit: Unit) -> set[int]:
        """Returns the domains that have enough, and where one of these victims' nodes has room."""
        self.units.append(unit)
        gained = set()
        for victim in unit:
            account = self._engine.account_of(victim)
            if domain := self._domains.item(account.row):
                if account not in self._on_node:
                    self._on_node[account] = FutureRoom(self._engine.columns, account), []
                future, indexes = self._on_node[account]
                indexes.append(len(self.units) - 1)
                future.remove(victim)
                self._gone.add(victim.id)
                copies = self._copies_on(account)
                self._room[domain] += copies - self._copies.item(account.row)
                self._copies[account.row] = copies
                if copies and self._room[domain] >= self._count:
                    gained.add(domain)
        self.enough |= gained
        return gained

    def _copies_on(self, account: NodeAccount) -> int:
        most = MOST_COPIES
        if reservations := self._reserved.get(account):
            gone = self._gone.intersection(account.placements)
            most = spare_copies(self._engine.columns, account, self._spec, reservations, gone)
        return most and min(most, self._on_node[account][0].copies(self._spec))

    def useful(self, domains: set[int]) -> list[Unit]:
        """The units on those nodes of `domains` that have room, in the order of removal."""
        indexes = {
            index
            for account, (_, own) in self._on_node.items()
            if self._copies[account.row] and self._domains[account.row] in domains
            for index in own
        }
        return [self.units[index] for index in sorted(indexes)]

    def is_needed(self, unit: Unit) -> bool:
        """True if no domain would have enough with this one unit back. False proves nothing."""
        on_nodes = [(self._engine.account_of(victim), victim) for victim in unit]
        on_nodes = [(account, victim) for account, victim in on_nodes if account in self._on_node]
        for account, victim in on_nodes:
            self._on_node[account][0].add(victim)
            self._gone.remove(victim.id)
        lost = Counter[int]()
        for account in dict(on_nodes):
            copies = self._copies_on(account)
            lost[self._domains.item(account.row)] += self._copies.item(account.row) - copies
        for account, victim in on_nodes:
            self._on_node[account][0].remove(victim)
            self._gone.add(victim.id)
        return all(self._room[domain] - lost[domain] < self._count for domain in self.enough)
