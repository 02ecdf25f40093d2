"""Makes room for a whole gang in one rack or other domain, the one where that takes the fewest moves."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moorage.fleet.gangs.search import Job
from moorage.model.records import Placement
from moorage.model.workload import Workload, spec_of
from moorage.placement.arrays import Mask
from moorage.placement.node_account import NodeAccount
from moorage.planning import bounds, clearing
from moorage.planning.draft import Draft

MOST_DOMAINS = 16  # that are tried


def options(draft: Draft, job: Job) -> list[tuple[int, Mask]]:
    """The domains that could hold it, each with a lower bound on its moves. The lowest first."""
    columns = draft.columns
    domains = job.domains(columns)
    usable = np.zeros(columns.width, np.bool_)
    for spec in set(map(spec_of, job.members)):
        usable |= clearing.could_take(draft, spec)
    found = []
    for domain in np.unique(domains[usable & (domains > 0)]).tolist():
        inside = (domains == domain) & usable
        accounts = [columns.accounts[row] for row in np.flatnonzero(inside).tolist()]
        if (least := _fewest_moves(draft, job.members, accounts)) is not None:
            found.append((least, inside))
    return sorted(found, key=lambda option: option[0])


def _fewest_moves(
    draft: Draft, members: Sequence[Workload], accounts: list[NodeAccount]
) -> int | None:
    movable, least = {account: draft.movable(account) for account in accounts}, 0
    total = sum((Counter(member.resources) for member in members), Counter[str]())
    for resource in filter(draft.columns.is_hard, total):
        freed = (a.charge(p).get(resource, 0) for a, there in movable.items() for p in there)
        free = sum(max(account.free.get(resource, 0), 0) for account in accounts)
        if (count := bounds.fewest(freed, total[resource] - free)) is None:
            return None
        least = max(least, count)
    first = members[0]
    takes_a_node = len(set(map(spec_of, members))) == 1 and any(
        draft.columns.is_hard(r) and all(2 * n > a.allocatable.get(r, 0) for a in accounts)
        for r, n in first.resources.items()
    )
    if not takes_a_node:
        return least
    counts = (bounds.moves_for(draft.columns, a, first, there) for a, there in movable.items())
    cheapest = sorted(count for count in counts if count is not None)[: len(members)]
    return max(least, sum(cheapest)) if len(cheapest) == len(members) else None


def place(draft: Draft, job: Job) -> list[Placement] | None:
    """Books its members, in their order. After None the draft is as it was."""
    if (placed := draft.add_gang(job)) is not None:
        return placed
    start = draft.mark()
    tried: list[tuple[int, Mask, Mask]] = []
    for least, domain in options(draft, job)[:MOST_DOMAINS]:
        if any(moves <= least for moves, _, _ in tried):
            break
        for onto in (draft.columns.present & ~domain, draft.columns.present):
            if _fill(draft, job, domain, onto) is not None:
                tried.append((len(draft.moves) - start.moves, domain, onto))
            draft.back_to(start)
    if not tried:
        return None
    _, domain, onto = min(tried, key=lambda attempt: attempt[0])
    with draft.without_time_limit():
        return _fill(draft, job, domain, onto)


def _fill(draft: Draft, job: Job, domain: Mask, onto: Mask) -> list[Placement] | None:
    """What is in the way moves `onto` those nodes."""
    placed = {}
    for member in sorted(job.members, key=draft.size, reverse=True):
        account = draft.engine.choose(member, domain) or clearing.make_room(
            draft, member, domain, onto=onto
        )
        if account is None:
            return None
        placed[member.name] = draft.add(member, account)
    return [placed[member.name] for member in job.members]
