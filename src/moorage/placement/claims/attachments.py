"""The distinct volumes that each node has attached, by driver."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moorage.model.claims import Attachment
from moorage.placement.affinity.counts import CountByNode
from moorage.placement.arrays import Ints
from moorage.placement.node_account import NodeAccount


class Attachments:
    def __init__(self) -> None:
        self._users: dict[Attachment, Counter[NodeAccount]] = {}
        self._by_driver: dict[str, CountByNode] = {}

    def count(self, volume: Attachment, account: NodeAccount, sign: int) -> None:
        users = self._users.setdefault(volume, Counter())
        users[account] += sign
        if users[account] == (sign > 0):  # the first has come, or the last has gone
            self._by_driver.setdefault(volume.driver, CountByNode()).change(account, sign)
        if not users[account]:
            del users[account]
        if not users:
            del self._users[volume]

    def attached(self, driver: str, width: int) -> Ints:
        by_row = np.zeros(width, np.int64)
        if counts := self._by_driver.get(driver):
            by_row[np.array(counts.rows)] = np.array(counts.counts)
        return by_row

    def missing(self, volumes: Sequence[Attachment], width: int) -> Ints:
        """How many of them each row has yet to attach."""
        by_row = np.full(width, len(volumes))
        for volume in volumes:
            for account in self._users.get(volume, ()):
                by_row[account.row] -= 1
        return by_row

    def renumber(self) -> None:
        for counts in self._by_driver.values():
            counts.renumber()
