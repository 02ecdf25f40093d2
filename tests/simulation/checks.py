"""What must hold after each step. The sums here share no code with the node accounts."""

from collections import Counter

from msgspec import structs

from moorage import Gateway, NodeState, Placement, Rollout
from moorage.fleet import kinds
from tests import invariants

QUOTA = {"acme": 16_000}  # millicores
PARENTS = {"vision": "lab", "nlp": "lab"}


class History:
    """The fleet as the stored change records alone have it."""

    def __init__(self):
        self.last, self.placements, self.nodes, self.others = 0, {}, {}, {}
        self.highest_id = 0

    def take(self, change, stored):
        assert change.number == self.last + 1, "a gap in the change records"
        self.last, value = change.number, change.value
        if isinstance(value, Placement):
            assert stored.tenant == value.tenant, "an event is shown to another tenant"
            assert value.id in self.placements or value.id > self.highest_id, "an id came back"
            self.highest_id = max(self.highest_id, value.id)
            self.placements[value.id] = value
            if value.state == "ended":
                del self.placements[value.id]
            elif change.cause == "placed" and value.tenant in QUOTA:
                own = (p for p in self.placements.values() if p.tenant == value.tenant and p.node)
                assert sum(p.request.resources["cpu"] for p in own) <= QUOTA[value.tenant], (
                    "over quota"
                )
        elif isinstance(value, NodeState):
            self.nodes[value.name] = value
        elif isinstance(value, (Gateway, Rollout)):
            key = type(value), getattr(value, "name", None) or value.owner
            self.others[key] = value
            if change.cause in ("fenced", "signed_off") or getattr(value, "finished", False):
                del self.others[key]

    def check_equals(self, state):
        assert {p.id: p for p in state.placements.values()} == self.placements, (
            "lost, or never stored"
        )
        assert {*state.gateways.values(), *state.rollouts.values()} == set(self.others.values())
        for name, account in state.engine.accounts.items():
            told = self.nodes[name]
            now = account.holds, account.status, account.orphans, account.fenced_by
            assert now == (told.holds, told.status, told.orphans, told.fenced_by), (
                "a node was not stored"
            )


def is_asleep(placement):
    return placement.state == "paused" and placement.cause is None


def used(placements):
    """By resource, and by the index of each device."""
    total = {"cpu": 0, "memory": 0, 0: 0, 1: 0, 2: 0, 3: 0}
    for each in placements:
        wanted = each.request.resources
        if is_asleep(each):
            total["memory"] += wanted.get("memory", 0) // 2
        else:
            total["cpu"] += wanted["cpu"]
            total["memory"] += wanted.get("memory", 0)
        for index in each.gpus:
            total[index] += each.gpu_share
    return total


def accounts(state, machines, asleep):
    """One that was paused is charged in full once it is stopping or lost, though it is still `asleep`."""
    by_node, held = {name: [] for name in machines}, Counter()
    for each in state.placements.values():
        if is_asleep(each):
            asleep.add(each.id)
        elif each.state in ("running", "reserved"):
            asleep.discard(each.id)
        if each.node:
            by_node[each.node].append(each)
            for tenant in (each.tenant, PARENTS.get(each.tenant)):
                held[tenant] += each.request.resources["cpu"]
            assert machines[each.node].node.tenant in (None, each.tenant), (
                "on another tenant's node"
            )
    for name, placements in by_node.items():
        account, total, has = (
            state.engine.accounts[name],
            used(placements),
            machines[name].node.resources,
        )
        real = total
        if account.free["cpu"] < 0 or account.free["memory"] < 0:
            real = used(
                structs.replace(p, state="paused", cause=None) if p.id in asleep else p
                for p in placements
            )
        for resource in ("cpu", "memory"):
            assert account.free[resource] == has[resource] - total[resource], (
                "an account has leaked"
            )
            assert real[resource] <= has[resource], "overbooked"
        left = [1_000 - total[i] for i in range(has["gpu"] // 1_000)]
        usable = [0 if i in account.held_gpus else free for i, free in enumerate(left)]
        assert account.devices == usable, "a device has leaked"
        assert min(left) >= 0, "a device is overbooked"
    counted = {tenant: amounts["cpu"] for tenant, amounts in state.quotas.held.by_tenant.items()}
    assert counted == {tenant: cpu for tenant, cpu in held.items() if tenant}, "a quota has leaked"


def world(history, machines):
    for machine in machines.values():
        for id in (*machine.processes, *machine.starting):
            assert id in history.placements, "room was freed while its process runs"
            if machine.has_agent and is_asleep(history.placements[id]):
                assert id in machine.paused, "charged as paused while it runs"
            if history.placements[id].state == "running":
                assert id not in machine.paused, "shown as running while it is paused"


def said_to_be_drained(fleet, state):
    """Each is a node and one of its GPUs, or None for all of the node."""
    gpus = ((name, gpu) for name in state.gpus_held for gpu in state.node(name).held_gpus)
    return [
        *((name, None) for name in state.held if fleet.drain_status(name).state == "drained"),
        *((n, gpu) for n, gpu in gpus if fleet.drain_status(n, gpus=[gpu]).state == "drained"),
    ]


def drained(said, state, machines, gateways):
    for name, gpu in said:
        processes = (machines[name].processes | machines[name].starting).values()
        if gpu is not None:
            assert all(gpu not in own.gpus for own in processes), "a GPU is drained, and in use"
            continue
        assert not processes, "drained, with a process there"
        if not state.engine.accounts[name].fenced_by:
            is_used = any(name in gateway.nodes() for gateway in gateways)
            assert not is_used, "drained, while a gateway sends there"


def followed(leader, standby):
    """After a commit. Only a heartbeat's figures may differ, since most are never stored."""

    def held(state):
        accounts = state.engine.accounts.values()
        return {
            **{kind.name: state.table(kind.type) for kind in kinds.KINDS},
            "order": list(state.placements),
            "nodes": [(own.name, own.machine, own.status, own.holds, own.free) for own in accounts],
            "quotas": {name: +use for name, use in state.quotas.held.by_tenant.items() if +use},
            "last": state.journal.last,
        }

    for (name, ours), theirs in zip(held(leader).items(), held(standby).values(), strict=True):
        assert ours == theirs, f"the standby differs in its {name}"


def reloaded(live, copy):
    invariants.check(live)
    assert copy.placements() == live.placements(), "a reloaded fleet has other workloads"
    nodes = ([structs.replace(each, missed_beats=0) for each in f.nodes()] for f in (copy, live))
    assert next(nodes) == next(nodes), "a reloaded fleet has other nodes"
    assert (copy.tenants(), copy.rollouts()) == (live.tenants(), live.rollouts())
