"""Gateways: what they are told of a service, and how they hold up a drain.

A gateway goes on using what it last knew, so it blocks every node that it has been told of until it
reports having let go of it. That list is a stored fact, and outlives the workloads and the server.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from moorage.fleet import gateway_reports
from moorage.fleet.reports import GatewayReport
from moorage.fleet.state import FleetState
from moorage.fleet.workloads import lifecycle
from moorage.model import limits
from moorage.model.deployments import deployment_of
from moorage.model.drains import Blocker
from moorage.model.errors import InvalidInput, NotFound
from moorage.model.fields import quote
from moorage.model.records import Placement, spec_in
from moorage.model.services import Endpoint, Gateway, GatewayState, Service, Traffic
from moorage.model.workload import Key
from moorage.placement.node_account import NodeAccount


def service(state: FleetState, key: Key) -> Service:
    in_flight: Counter[str] = Counter()
    healthy: dict[str, bool] = {}
    for _, report in gateway_reports.of(state, key):
        if report and gateway_reports.is_fresh(state, report):
            for sent in report.traffic:
                in_flight[sent.worker] += sent.in_flight
                healthy[sent.worker] = sent.healthy and healthy.get(sent.worker, True)
    workers = []
    for placement in state.services.workers.get(key, {}).values():
        account, life = state.engine.account_of(placement), spec_in(placement).life
        is_drained = account.is_held(placement) and not _goes_on_serving(placement)
        is_leaving = is_drained or lifecycle.replacement_is_serving(state, placement)
        if placement.state == "running" and not is_leaving:
            workers.append(
                Endpoint(
                    workload=placement.workload,
                    node=account.name,
                    address=account.machine.address,
                    port=placement.port or 0,
                    has_gpu=bool(placement.gpus),
                    metadata=dict(life.metadata),
                    in_flight=in_flight[placement.workload],
                    healthy=healthy.get(placement.workload),
                )
            )
    return Service(
        name=key[1],
        tenant=key[0],
        last_change=state.journal.last,
        workers=tuple(workers),
        expected=tuple(dict.fromkeys(state.services.expected.get(key, {}).values())),
    )


def _goes_on_serving(worker: Placement) -> bool:
    """Whether gateways keep it under a drain, until its replacement serves. One that gets none leaves."""
    spec = spec_in(worker)
    return (
        spec.life.movable and spec.node is None and (not worker.gang or bool(deployment_of(worker)))
    )


def _own(state: FleetState, key: Key, instance: str) -> Key:
    """One process cannot vouch for another's requests, even under the same name."""
    apart, holder = (key[0], f"{key[1][: limits.NAME - 33]}~{instance}"), state.gateways.get(key)
    return apart if apart in state.gateways or (holder and holder.instance != instance) else key


def heartbeat(
    state: FleetState,
    key: Key,
    instance: str,
    followed: str,
    traffic: Sequence[Traffic],
    seen: int,
    queued: Mapping[str, int] | None,
) -> Service:
    """A report can arrive late. One made before the gateway was last told of a worker frees nothing."""
    tenant, name = key = _own(state, key, instance)
    old = state.gateways.get(key)
    if old is None and len(state.gateways) >= limits.GATEWAYS:
        raise InvalidInput(
            f"a fleet is limited to {limits.GATEWAYS:,} gateways; fence the dead ones"
        )
    accounts, told = state.engine.accounts, set(old.nodes if old else ())
    # A node that it was told of counts even once removed: it may be added again.
    traffic = [t for t in traffic if t.node in told or _may_reach(tenant, accounts.get(t.node))]
    before = state.gateway_reports.get(key)
    state.gateway_reports[key] = heard = GatewayReport(
        state.timing.monotonic(), tuple(traffic), queued
    )
    answer = service(state, (tenant, followed))
    workers = {sent.worker for sent in traffic}
    is_told = any(worker.workload not in workers for worker in answer.workers)
    workers.update(worker.workload for worker in answer.workers)
    told_change = before.told_change if before else state.journal.last
    reported, handed = {sent.node for sent in traffic}, {worker.node for worker in answer.workers}
    nodes = reported | handed
    if old is not None and not old.told_change <= seen <= state.journal.last:
        nodes.update(old.nodes)
    if old is not None and not told_change <= seen <= state.journal.last:
        # After a restart it is not known which workers it was told of.
        every = state.services.workers.get((tenant, followed), {}).values()
        workers.update(before.workers if before else (worker.workload for worker in every))
    told_change = state.journal.last if is_told else told_change
    state.gateway_reports[key] = replace(heard, workers=frozenset(workers), told_change=told_change)
    if old is None or handed - reported or (old.service, set(old.nodes)) != (followed, nodes):
        new = Gateway(
            name=name,
            tenant=tenant,
            service=followed,
            nodes=tuple(sorted(nodes)),
            told_change=state.next_change(),
            instance=instance,
        )
        state.record(new, "joined" if old is None else "reported")
    state.gateway_reported((tenant, followed))
    return structs.replace(answer, last_change=state.journal.last)


def _may_reach(tenant: str | None, account: NodeAccount | None) -> bool:
    return account is not None and account.machine.tenant in (None, tenant)


def sign_off(state: FleetState, key: Key, instance: str) -> None:
    if (key := _own(state, key, instance)) in state.gateways:
        _forget(state, key, "signed_off", None)


def fence(state: FleetState, key: Key, by: str) -> Gateway:
    if key not in state.gateways:
        raise NotFound(f"there is no gateway {quote(key[1])}")
    return _forget(state, key, "fenced", by)


def _forget(state: FleetState, key: Key, cause: str, by: str | None) -> Gateway:
    gone = state.record(structs.replace(state.gateways[key], nodes=(), fenced_by=by), cause)
    state.gateway_reports.pop(key, None)
    state.gateway_reported((gone.tenant, gone.service))
    return gone


def shown(state: FleetState, gateway: Gateway) -> GatewayState:
    heard = state.gateway_reports.get((gateway.tenant, gateway.name))
    return GatewayState(
        **structs.asdict(gateway),
        silent=_is_silent(state, gateway),
        traffic=heard.traffic if heard else (),
    )


def _is_silent(state: FleetState, gateway: Gateway) -> bool:
    return not gateway_reports.is_fresh(
        state, state.gateway_reports.get((gateway.tenant, gateway.name))
    )


def blockers(state: FleetState, account: NodeAccount) -> Iterator[Blocker]:
    for key, gateway in state.gateways.items():
        if account.name not in gateway.nodes:
            continue
        if _is_silent(state, gateway):
            reason = "is silent; fence it if it is off"
        elif n := sum(
            t.in_flight for t in state.gateway_reports[key].traffic if t.node == account.name
        ):
            reason = f"has {n:,} request{'s' * (n > 1)} in flight"
        else:
            reason = "has yet to confirm that it sends nothing" if account.holds else "routes there"
        yield Blocker(source="gateway", name=gateway.name, tenant=gateway.tenant, reason=reason)
