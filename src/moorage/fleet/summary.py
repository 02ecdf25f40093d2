"""The fleet in a few numbers. For the whole fleet, nothing here walks the nodes or the workloads."""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

import numpy as np

from moorage.fleet.drain import status
from moorage.fleet.state import FleetState
from moorage.model.records import State, Summary
from moorage.placement.arrays import Mask
from moorage.placement.columns import Columns


def summary(state: FleetState, tenant: str | None) -> Summary:
    """Of the whole fleet, or of one tenant's own nodes and workloads."""
    columns = state.engine.columns
    own = columns.present if tenant is None else columns.traits["tenant"].among([tenant])
    nodes, ready, down, held = (
        int(np.count_nonzero(own & mask))
        for mask in (own, columns.ready, columns.down, columns.held)
    )
    idle = np.flatnonzero(own & columns.held & (columns.active == 0)).tolist()
    drained = sum(status.is_drained(state, columns.accounts[row]) for row in idle)
    rows = slice(None) if tenant is None else own  # the columns are 0 where there is no node
    totals = {
        r: _totals(columns, r, rows) for r, has in columns.declared.items() if has[rows].any()
    }
    reserved = [a for reservation in state.engine.reservations for a in reservation.specs]
    return Summary(
        nodes={"ready": ready, "unresponsive": nodes - ready - down, "down": down},
        drains={"draining": held - drained, "drained": drained},
        workloads=_workloads(state, tenant),
        allocatable={resource: total for resource, (total, _) in totals.items()},
        charged={resource: total for resource, (_, total) in totals.items()},
        braked=tuple(
            sorted((pool for pool in state.agents.braked if tenant in (None, pool)), key=str)
        ),
        set_aside=tuple(account.name for account in reserved if own[account.row]),
        planned_drains=int(own[list(columns.drain_planned)].sum()),
    )


def _workloads(state: FleetState, tenant: str | None) -> Mapping[str, int]:
    counts: Mapping[State, int] = state.count_by_state | {"ended": len(state.ended)}
    if tenant is not None:
        placements = (*state.placements.values(), *state.ended.values())
        counts = Counter(placement.state for placement in placements if placement.tenant == tenant)
    return {name: counts[name] for name in get_args(State)}


def _totals(columns: Columns, resource: str, rows: Mask | slice) -> tuple[int, int]:
    """What is allocatable and what is charged. Sums that 64 bits may not hold come from the accounts."""
    allocatable, declared = columns.allocatable[resource][rows], columns.declared[resource][rows]
    charged = (allocatable - columns.free[resource][rows]) * declared
    if max(int(allocatable.max()), int(charged.max())) * len(charged) < 2**61:
        return int(np.maximum(allocatable, 0).sum()), int(charged.sum())
    having = [columns.accounts[row] for row in np.arange(columns.width)[rows][declared].tolist()]
    return (
        sum(max(account.allocatable[resource], 0) for account in having),
        sum(account.allocatable[resource] - account.free[resource] for account in having),
    )
