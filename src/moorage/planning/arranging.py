"""Finds an order of moves that takes workloads to given nodes, each move passing the filters."""

from collections.abc import Mapping

from moorage.model.records import Placement
from moorage.placement.node_account import NodeAccount
from moorage.planning.draft import Draft


def arrange(draft: Draft, homes: Mapping[int, NodeAccount]) -> bool:
    """`homes` is by id. Where workloads wait for each other's room, one goes by way of another node.

    After False, the draft has some of the moves.
    """
    everyone = (p for account in draft.columns.accounts for p in account.placements.values())
    pending = [p for p in everyone if p.id in homes and homes[p.id].name != p.node]
    pending.sort(key=lambda placement: -draft.size(placement.request))
    stepped_aside: set[int] = set()
    while pending:
        waiting = [p for p in pending if not _try_move(draft, p, homes[p.id])]
        if len(waiting) == len(pending) and not _step_aside(draft, waiting, homes, stepped_aside):
            return False
        pending = waiting
    return True


def _try_move(draft: Draft, placement: Placement, account: NodeAccount) -> bool:
    if is_possible := draft.can_move(placement, account):
        draft.move(placement, account)
    return is_possible


def _step_aside(
    draft: Draft, waiting: list[Placement], homes: Mapping[int, NodeAccount], done: set[int]
) -> bool:
    """Move one that is in another's way, if possible to a node that nobody waits for."""
    awaited = {homes[placement.id].name: homes[placement.id] for placement in waiting}
    for allowed in (draft.columns.all_but(awaited.values()), draft.columns.present):
        for index, placement in enumerate(waiting):
            is_in_the_way = placement.node in awaited and placement.id not in done
            if is_in_the_way and (account := draft.target(placement, allowed)):
                draft.move(placement, account)
                waiting[index] = draft.moves[-1][1]
                done.add(placement.id)
                return True
    return False
