"""Enters a workload that is on a node already. It is charged even if that overbooks the node."""

from moorage.fleet import transaction
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import placing
from moorage.model import fields, life, limits
from moorage.model.errors import Conflict, InvalidInput
from moorage.model.fields import field, quote
from moorage.model.quantities import DEVICE, MOST_OVERBOOKED
from moorage.model.records import Placement, State
from moorage.model.workload import Workload, WorkloadSpec, key_of, spec_of
from moorage.placement.node_account import NodeAccount

ON_A_NODE: tuple[State, ...] = ("reserved", "running", "paused", "stopping", "lost")


def adopt(
    state: FleetState,
    workload: Workload,
    node: str,
    given: object,
    gpus: object,
    share: object,
    port: object = None,
) -> Placement:
    spec, account = spec_of(workload), state.node(node)
    condition = field("state", fields.choice, given, ON_A_NODE, "state")
    if first := state.placements.get(key_of(workload)):
        if (first.request, first.node, first.state) == (workload, node, condition):
            return first
        raise Conflict(f"{placing.name_in_use(first)}; use another name")
    if spec.node not in (None, node):
        raise InvalidInput(f"pins it to {spec.node}, and it is on {node}", ("node",))
    if None not in (spec.tenant, account.machine.tenant) and spec.tenant != account.machine.tenant:
        raise Conflict(f"{quote(node)} is dedicated to another tenant than {quote(spec.tenant)}")
    placing.check_size(state, 1)
    state.engine.check_resource_limit(spec.request)
    count, gpu_share = _gpu_request(account, spec, share)
    devices = field("gpus", _devices, account, gpus, count, gpu_share)
    if port is not None and not spec.life.auto_port:
        raise InvalidInput("goes only with port: auto; remove it", ("booked_port",))
    booked_port = fields.optional("booked_port", life.port, port)
    now, ttl, time_limit = state.timing.clock(), spec.life.ttl, spec.life.time_limit
    live, started = condition != "stopping", condition not in ("reserved", "stopping")
    placement = Placement(
        0,
        workload.name,
        workload.tenant,
        workload,
        node,
        devices,
        gpu_share,
        condition,
        cause=None if live else "asked",
        expires_at=now + ttl if ttl and live else None,
        deadline=now + time_limit if time_limit and started else None,
        was="running" if condition == "lost" else None,
    )
    state.engine.columns.track(spec.request)
    return transaction.book(
        state, transaction.with_life(state, account, placement, booked_port), "adopted"
    )


def _gpu_request(account: NodeAccount, spec: WorkloadSpec, share: object) -> tuple[int, int]:
    """How many devices an adopted workload holds, and how much of each."""
    if not spec.gpu_memory:
        if share is not None:
            raise InvalidInput("goes only with gpu_memory; remove it", ("gpu_share",))
        gpu = spec.request.get("gpu", 0)
        return -(-gpu // DEVICE), min(gpu, DEVICE)
    if share is not None:
        return 1, field("gpu_share", fields.whole, share, 1, MOST_OVERBOOKED)
    if spec.gpu_memory > account.machine.gpu_memory:
        raise InvalidInput(
            f"no device of {account.name} declares that much; ask by gpu", ("gpu_memory",)
        )
    return 1, account.gpu_share(spec.gpu_memory)


def _devices(account: NodeAccount, given: object, count: int, share: int) -> tuple[int, ...]:
    if given is None:
        # The fullest devices that have room, then the emptiest that have not, then made-up ones.
        free = account.devices
        ranked = sorted(range(len(free)), key=lambda i: (free[i] < share, abs(free[i] - share)))
        return tuple(sorted([*ranked, *range(len(free), count)][:count]))
    indexes = fields.items(given, lambda i: fields.whole(i, 0, limits.DEVICES - 1), limits.DEVICES)
    if not len(indexes) == len(set(indexes)) == count:
        raise InvalidInput(f"must name {count} different devices, to match its gpu")
    return tuple(sorted(indexes))
