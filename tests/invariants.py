"""Everything that must hold of a fleet between two commands. It runs after every test."""

from collections import Counter

import numpy as np

from moorage.fleet.drain import replacements
from moorage.fleet.fleet import cycle_of, state_of
from moorage.fleet.gangs.search import GangSearch
from moorage.fleet.queue.controller import NOT_TRIED, job_of
from moorage.fleet.tenants import quotas
from moorage.fleet.transaction import Transaction
from moorage.fleet.workloads import expiry
from moorage.model.node import Report
from moorage.model.records import ports_of
from moorage.model.selectors import CrossTenantSelector
from moorage.model.sharing import Promise
from moorage.model.workload import key_of, spec_of
from moorage.placement.affinity.labels import scoped
from moorage.placement.columns import Columns
from moorage.placement.node_account import NodeAccount


def check(fleet):
    state = state_of(fleet)
    engine = state.engine
    by_node = {p.id: p for account in engine.accounts.values() for p in account.placements.values()}
    queued = {p.id: p for p in state.placements.values() if p.state == "queued"}
    assert by_node | queued == {p.id: p for p in state.placements.values()}
    assert [p.id for p in state.placements.values()] == sorted(by_node | queued)
    assert not state.placements.keys() & state.ended.keys()
    assert all(key == (p.tenant, p.workload) for key, p in state.placements.items())
    assert all(0 < id <= state.journal.last for id in by_node)
    check_engine(engine)
    if not state._controllers:  # a copy
        return
    _check_lifecycle(state, cycle_of(fleet), list(by_node.values()))
    _check_waiting(state, cycle_of(fleet))
    _check_sharing(state, cycle_of(fleet), list(by_node.values()))
    _check_summary(fleet)


def check_engine(engine):
    """What also holds in the middle of a transaction."""
    for account in engine.accounts.values():
        _check_account(account)
    _check_columns(engine)
    _check_ports(engine)
    _check_groups(
        engine, [p for account in engine.accounts.values() for p in account.placements.values()]
    )


def _check_lifecycle(state, cycle, placements):
    """Every index agrees with the facts."""
    accounts = state.engine.accounts
    held = {}
    for each in placements:
        is_spared = (
            accounts[each.node].status == "down" and "moorage/replica" in each.request.labels
        )
        if each.tenant is not None and not is_spared:
            for name in state.tree.chain(each.tenant):
                held.setdefault(name, Counter()).update(
                    quotas.usage_of(spec_of(each.request), each)
                )
        if expiry.due_at(each) < expiry.NEVER:
            assert any(
                id == each.id and at <= expiry.due_at(each) for at, id, *_ in cycle.expiry.heap
            )
        assert each.state == "stopping" or (each.state == "lost") == (each.was is not None)
    assert {tenant: +amounts for tenant, amounts in state.quotas.held.by_tenant.items()} == held
    assert state.held.keys() == {name for name, account in accounts.items() if account.holds}
    assert state.gpus_held.keys() == {
        name for name, account in accounts.items() if account.gpu_holds
    }
    assert state.agents.last_heartbeat.keys() == {
        n for n, b in accounts.items() if b.heartbeat and b.status != "down"
    }
    serving = {each.id: each for each in placements if spec_of(each.request).life.service}
    assert {
        id: p for members in state.services.workers.values() for id, p in members.items()
    } == serving
    assert state.gateway_reports.keys() <= state.gateways.keys()
    assert state.recorded.keys() == accounts.keys()
    assert state.failed_on.keys() <= {each.id for each in placements}
    assert state.queued_by_tenant == Counter(
        p.tenant for p in state.placements.values() if not p.node
    )
    assert state.time_limited == sum(bool(spec_of(p.request).life.time_limit) for p in placements)
    assert list(state.agents.last_heartbeat.values()) == sorted(
        state.agents.last_heartbeat.values()
    )


def _check_waiting(state, cycle):
    """Nothing sleeps that could be placed, and room is reserved only for what is queued."""
    queue, drains = cycle.queue.waiting, cycle.drains.waiting
    reserved = cycle.queue.reservations
    assert {*reserved.heads, *reserved.promises} <= queue.entry_of.keys()
    assert {promise.waiter for promise in state.table(Promise).values()} == reserved.promises.keys()
    singles = {p.id for p in state.placements.values() if p.state == "queued" and p.gang is None}
    gangs = [record.gang for record in state.gangs.values() if record.state == "queued"]
    leaders = {state.placements[key_of(gang.members[0])].id for gang in gangs}
    assert queue.entry_of.keys() == singles | leaders
    is_tried = queue.columns["waits_for"] != NOT_TRIED
    for entry in queue.selected((queue.columns["woken"] == 0) & is_tried):
        if not state.quotas.depends_on_node(entry.first.request):  # or else on which node is best
            with (
                reserved.as_seen_by(state, entry.first.id, is_first=False),
                Transaction(state) as what_if,
            ):
                assert not GangSearch(state, what_if, job_of(state, entry.first)).run(), entry.first
    for entry in drains.selected(drains.columns["woken"] == 0):
        for *_, waiter in entry.waiters:
            original = state.placements[waiter.tenant, waiter.workload]
            assert state.engine.account_of(original).is_held(original)
            assert replacements.is_wanted(original)
            assert replacements.find(state, original) is None, original


def _check_sharing(state, cycle, placements):
    """Gangs are whole, and the indexes of use and of possible victims equal fresh ones."""
    for placement in state.placements.values():
        if placement.gang is not None:
            record = state.gangs[placement.tenant, placement.gang]
            assert (record.state == "queued") == (placement.state == "queued")
    candidates = cycle.queue.promises.candidates
    indexed = (own for by_priority in candidates.running.values() for own in by_priority.values())
    assert {id: p for own in indexed for id, p in own.items()} == {
        p.id: p
        for p in placements
        if spec_of(p.request).life.preemptible and p.state not in ("stopping", "lost")
    }
    assert candidates.stopping == {p.id: p for p in placements if p.stop_by is not None}
    if state.guarantees.is_counting:
        counted = [
            (p.tenant, quotas.usage_of(spec_of(p.request), p))
            for p in placements
            if not p.preempted_by and state.engine.account_of(p).machine.tenant is None
            if state.engine.account_of(p).status != "down"
        ]
        for id, promise in cycle.queue.reservations.promises.items():
            counted.append((cycle.queue.waiting.entry_of[id][0].spec.tenant, promise.total))
        use = {}
        for tenant, amounts in counted:
            for name in state.tree.chain(tenant):
                use.setdefault(name, Counter()).update(amounts)
        assert {name: +amounts for name, amounts in state.guarantees.use.by_tenant.items()} == use


def _check_summary(fleet):
    summary, nodes = fleet.summary(), fleet.nodes()
    states = Counter(placement.state for placement in fleet.placements())
    assert +Counter(summary.workloads) == states + Counter(ended=len(state_of(fleet).ended))
    assert +Counter(summary.nodes) == Counter(node.status for node in nodes)
    drains = Counter(fleet.drain_status(node.name).state for node in nodes if node.holds)
    assert +Counter(summary.drains) == drains
    for resource in {resource for node in nodes for resource in node.allocatable}:
        having = [node for node in nodes if resource in node.allocatable]
        assert summary.allocatable[resource] == sum(max(n.allocatable[resource], 0) for n in having)
        assert summary.charged[resource] == sum(node.charged.get(resource, 0) for node in having)


def _check_account(account):
    """The running balances equal a fresh sum."""
    fresh = NodeAccount(account.name, account.machine, account.profile)
    fresh.set_untracked(account.untracked)
    fresh.report(Report(used_gpus=account.used_gpus))
    for placement in account.placements.values():
        assert placement.node == account.name
        assert placement.state != "ended"
        fresh.add(placement)
    fresh.set_gpu_holds(account.gpu_holds)
    assert {r: n for r, n in account.free.items() if n} == {
        r: n for r, n in fresh.free.items() if n
    }
    assert (account.devices, account.active, account.starting) == (
        fresh.devices,
        fresh.active,
        fresh.starting,
    )


def _check_columns(engine):
    """The columns equal ones written afresh from the accounts."""
    live = engine.columns
    fresh = Columns(live.width, engine.profile, engine.strategy.order)
    fresh.track(live.free)
    for account in engine.accounts.values():
        assert live.accounts[account.row] is account
        fresh.write(account)
    rows = [account.row for account in engine.accounts.values()]
    assert rows == sorted(rows) == np.flatnonzero(live.present).tolist()
    for name in ("ready", "held", "active", "missed_beats", "order", "gpu_memory", "most_at_once"):
        assert (getattr(live, name)[rows] == getattr(fresh, name)[rows]).all(), name
    for name in ("declared", "capacity", "allocatable", "free", "room", "room_when_empty"):
        for resource, column in getattr(fresh, name).items():
            assert (getattr(live, name)[resource] == column).all(), (name, resource)
    for cap, column in fresh.caps.items():
        assert (live.caps[cap] == column).all()
    width = fresh.devices.shape[1]
    assert (live.devices[:, :width] == fresh.devices).all()
    assert not live.devices[:, width:].any()
    for name in ("labels", "cached", "traits"):
        assert getattr(live, name)._sparse == getattr(fresh, name)._sparse
    assert not live.zeros.any()
    assert (live.soft_tainted, live.grouped) == (fresh.soft_tainted, fresh.grouped)
    assert (live.held_gpu == fresh.held_gpu).all()
    assert (live.linked_gpu == fresh.linked_gpu).all()


def _check_ports(engine):
    used = {}
    for account in engine.accounts.values():
        for placement in account.placements.values():
            used.setdefault(account.machine.address or account, Counter()).update(
                ports_of(placement)
            )
    assert engine.ports._used == {address: own for address, own in used.items() if own}
    for account in engine.accounts.values():
        own = used.get(account.machine.address or account, Counter())
        assert account.port_clashes == tuple(sorted(port for port in own if own[port] > 1))
        assert (account in engine.ports.exhausted) == all(
            own[port] for port in account.machine.ports
        )
        assert all(
            mask[account.row] == (not own[port]) for port, mask in engine.ports._masks.items()
        )


def _picks(tenant, selector, workload):
    if isinstance(selector, CrossTenantSelector):
        return selector.picks(workload.tenant, workload.labels)
    return workload.tenant == tenant and selector.matches(workload.labels)


def _check_groups(engine, placements):
    """There is a group for each selector in use and no other, and its counts are right."""
    shapes = [(spec_of(p.request), engine.accounts[p.node].row) for p in placements]
    users = Counter(
        scoped(shape.tenant, term.selector)
        for shape, _ in shapes
        for term in shape.terms + shape.soft_terms
    )
    assert engine.affinity.required_rules == sum(len(shape.terms) for shape, _ in shapes)
    assert engine.affinity.weighted_rules == sum(
        len(shape.soft_affinity + shape.soft_anti_affinity) for shape, _ in shapes
    )
    groups = engine.affinity.groups
    assert {key: group.users for key, group in groups.items()} == users
    for (tenant, selector), group in groups.items():
        own = [(shape, row) for shape, row in shapes if scoped(shape.tenant, selector)[0] == tenant]
        members = Counter(row for shape, row in shapes if _picks(tenant, selector, shape))
        assert dict(zip(group.members.rows, group.members.counts, strict=True)) == members
        leaving = Counter(
            engine.accounts[p.node].row
            for p in placements
            if _picks(tenant, selector, p.request)
            if p.state == "stopping" or p.replaced_by
        )
        counts = (-count for count in group.leaving.counts)
        assert dict(zip(group.leaving.rows, counts, strict=True)) == leaving
        repelled = Counter(
            (term.topology, row)
            for shape, row in own
            for term in shape.anti_affinity
            if term.selector == selector
        )
        assert repelled == {
            (topology, row): count
            for topology, tally in group.avoided_by.items()
            for row, count in zip(tally.rows, tally.counts, strict=True)
        }
        weights = Counter()
        for shape, row in own:
            for sign, terms in ((1, shape.soft_affinity), (-1, shape.soft_anti_affinity)):
                for term in terms:
                    weights[term.topology, row] += sign * term.weight * (term.selector == selector)
        assert {key: weight for key, weight in weights.items() if weight} == {
            (topology, row): weight
            for topology, tally in group.weighed_by.items()
            for row, weight in zip(tally.rows, tally.counts, strict=True)
        }


def snapshot(fleet):
    """All that a caller can see of a fleet, to show that a call left it alone."""
    return fleet.nodes(), fleet.placements(), fleet.tenants(), fleet.last_change()
