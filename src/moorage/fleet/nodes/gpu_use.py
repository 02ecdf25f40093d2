"""Keeps a GPU from being given out while it is faulty, or while something that nobody booked fills it."""

from collections import Counter

from moorage.fleet.state import FleetState
from moorage.model.node import DeviceShares, GpuUse
from moorage.model.quantities import DEVICE
from moorage.placement.node_account import NodeAccount

# In thousandths. An idle device uses less than this, and a smaller change is worth no record.
STEP = 50


def take(
    state: FleetState, account: NodeAccount, readings: tuple[GpuUse, ...]
) -> DeviceShares | None:
    """The node's `used_gpus` by these readings, or None if they change nothing.

    A reading may be older than the end of a workload, so use counts only if two in a row show it.
    """
    booked = Counter[int]()
    for placement in account.placements.values():
        booked.update(dict.fromkeys(placement.gpus, placement.gpu_share))
    is_ours = account.machine.links is None  # or else another system's jobs explain the use
    foreign = {gpu.index: max(gpu.memory - booked[gpu.index], 0) * is_ours for gpu in readings}
    earlier, told = state.agents.foreign_gpu_use.get(account.name, (foreign, None))
    shares = {index: min(share, earlier.get(index, 0)) for index, share in foreign.items()}
    shares = {index: -(-share // STEP) * STEP for index, share in shares.items() if share >= STEP}
    shares = {index: min(share, DEVICE - booked[index]) for index, share in shares.items()}
    shares |= {gpu.index: DEVICE for gpu in readings if gpu.fault}
    used = tuple(sorted(pair for pair in shares.items() if pair[0] < account.device_count))
    state.agents.foreign_gpu_use[account.name], account.gpu_use = (foreign, used), readings
    return None if used == told else used


def forget(state: FleetState, account: NodeAccount) -> None:
    """Its agent has started again, so the next reading is a first."""
    state.agents.foreign_gpu_use.pop(account.name, None)
