"""Each verb of a client, written once for both: it yields its requests and returns its value.

They mean what the methods of `Fleet` with the same names mean.
"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from msgspec import UNSET, UnsetType

from moorage.client.calls import api_path, fetch, fetch_items, fetch_optional, fetch_pages, send
from moorage.client.exchange import EventReader, Steps
from moorage.client.methods import verb
from moorage.fleet.changes import Change
from moorage.fleet.kinds import Value
from moorage.formats.bodies import (
    Count,
    FleetSettings,
    Items,
    NodeInfo,
    Page,
    Snapshot,
)
from moorage.model import fields, life, selectors
from moorage.model.access import Role, Token, digest
from moorage.model.drains import DrainStatus, Eviction, Rollout, gpu_indexes
from moorage.model.errors import InvalidInput
from moorage.model.gangs import Gang, GangState
from moorage.model.life import Duration
from moorage.model.node import DeviceSharesLike, GpuUse, Node, Status
from moorage.model.programs import Exit
from moorage.model.quantities import Quantity
from moorage.model.records import (
    Assignments,
    Demand,
    Explanation,
    Placement,
    Ranked,
    State,
    Summary,
    Until,
    is_waiting_until,
)
from moorage.model.selectors import SelectorLike
from moorage.model.services import Gateway, GatewayState, Service, Traffic
from moorage.model.sharing import TenantShare, Waiting
from moorage.model.tenant import Tenancy, Tenant
from moorage.model.workload import Workload

if TYPE_CHECKING:
    from moorage.fleet.fleet import Fleet

LONGEST_POLL = 20


def _if_used(**given: Any) -> dict[str, Any]:
    """Fields that an older server would refuse, so they are sent only when they are used."""
    return {key: value for key, value in given.items() if value is not None and value is not False}


def _gpus_text(gpus: Sequence[int] | None) -> str | None:
    return None if gpus is None else ",".join(map(str, fields.field("gpus", gpu_indexes, gpus)))


def _text(selector: SelectorLike | None) -> str | None:
    return str(selectors.selector(selector)) or None


def _on_workload(action: str, name: str, **options: Any) -> Steps[Placement]:
    return fetch(Placement, "POST", api_path("workloads/{}/" + action, name), **options)


class Verbs:
    """A verb that is added here is a typed method of both clients."""

    # Placing and asking

    @verb
    def place(self, workload: Workload) -> Steps[Placement]:
        return fetch(Placement, "PUT", api_path("workloads/{}", workload.name), workload)

    @verb
    def place_all(self, gang: Iterable[Workload]) -> Steps[list[Placement]]:
        return fetch_items(Items[Placement], "POST", api_path("gangs"), {"workloads": list(gang)})

    @verb
    def place_gang(self, gang: Gang) -> Steps[GangState]:
        if not isinstance(gang, Gang):
            raise InvalidInput(f"expected a Gang, not {fields.quote(gang)}")
        return fetch(GangState, "PUT", api_path("gangs/{}", gang.name), gang)

    @verb
    def release_gang(
        self,
        name: str,
        *,
        tenant: str | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> Steps[GangState | None]:
        return fetch_optional(
            GangState, "DELETE", api_path("gangs/{}", name), tenant=tenant, cause=cause
        )

    @verb
    def adopt(
        self,
        workload: Workload,
        node: str,
        *,
        state: State = "running",
        gpus: Sequence[int] | None = None,
        gpu_share: int | None = None,
        booked_port: int | None = None,
    ) -> Steps[Placement]:
        body = {"workload": workload, "state": state, "gpus": gpus, "gpu_share": gpu_share}
        body |= _if_used(booked_port=booked_port)
        return fetch(Placement, "POST", api_path("nodes/{}/workloads", node), body)

    @verb
    def peek(self, workload: Workload) -> Steps[Placement]:
        return fetch(Placement, "POST", api_path("peek"), workload)

    @verb
    def peek_gang(self, gang: Gang) -> Steps[list[Placement]]:
        return fetch_items(Items[Placement], "POST", api_path("peek-gang"), gang)

    @verb
    def explain(self, workload: Workload) -> Steps[Explanation]:
        return fetch(Explanation, "POST", api_path("explain"), workload)

    @verb
    def rank(self, workload: Workload) -> Steps[list[Ranked]]:
        return fetch_items(Items[Ranked], "POST", api_path("rank"), workload)

    @verb
    def capacity(self, workload: Workload, *, limit: int | None = None) -> Steps[int | None]:
        return (yield from fetch(Count, "POST", api_path("capacity"), workload, limit=limit)).count

    @verb
    def victims(self, request: Workload | Gang) -> Steps[list[Placement]]:
        """Of another tenant's workload, a tenant is shown only the node and the devices."""
        body = {"gang" if isinstance(request, Gang) else "workload": request}
        return fetch_items(Items[Placement], "POST", api_path("victims"), body)

    @verb
    def stranded(self, workloads: Iterable[Workload], resource: str = "gpu") -> Steps[int]:
        body = {"workloads": list(workloads)}
        found = yield from fetch(Count, "POST", api_path("stranded"), body, resource=resource)
        return found.count or 0

    # A workload's life

    @verb
    def confirm(
        self, name: str, *, tenant: str | None = None, id: int | None = None
    ) -> Steps[Placement]:
        return _on_workload("confirm", name, tenant=tenant, id=id)

    @verb
    def renew(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        ttl: Duration | None = None,
    ) -> Steps[Placement]:
        return _on_workload("renew", name, body=_if_used(ttl=ttl) or None, tenant=tenant, id=id)

    @verb
    def pause(
        self, name: str, *, tenant: str | None = None, id: int | None = None
    ) -> Steps[Placement]:
        return _on_workload("pause", name, tenant=tenant, id=id)

    @verb
    def resume(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        elsewhere: bool = False,
    ) -> Steps[Placement]:
        return _on_workload("resume", name, tenant=tenant, id=id, elsewhere=elsewhere)

    @verb
    def move(
        self,
        name: str,
        to: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        gpus: Sequence[int] = (),
    ) -> Steps[Placement]:
        return _on_workload("move", name, body={"to": to, "gpus": gpus}, tenant=tenant, id=id)

    @verb
    def stop(
        self, name: str, *, tenant: str | None = None, id: int | None = None
    ) -> Steps[Placement]:
        return _on_workload("stop", name, tenant=tenant, id=id)

    @verb
    def release(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> Steps[Placement | None]:
        path = api_path("workloads/{}", name)
        return fetch_optional(Placement, "DELETE", path, tenant=tenant, cause=cause, id=id)

    @verb
    def set_priority(
        self, name: str, priority: int, *, tenant: str | None = None, id: int | None = None
    ) -> Steps[Placement]:
        return _on_workload("priority", name, body={"priority": priority}, tenant=tenant, id=id)

    @verb
    def extend(
        self, name: str, by: Duration, *, tenant: str | None = None, id: int | None = None
    ) -> Steps[Placement]:
        """Only an administrator may."""
        seconds = fields.field("by", life.duration, by)
        return _on_workload("extend", name, body={"by": seconds}, tenant=tenant, id=id)

    @verb
    def wait(
        self,
        name: str,
        *,
        tenant: str | None = None,
        timeout: Duration | None = None,
        until: Until = "placed",
    ) -> Steps[Placement]:
        until = fields.field("until", fields.choice, until, get_args(Until), "state")
        query = {"tenant": tenant, "until": None if until == "placed" else until}
        end = time.monotonic() + fields.field("timeout", life.patience, timeout)
        while True:
            seconds = math.ceil(min(max(end - time.monotonic(), 0), LONGEST_POLL))
            path = api_path("workloads/{}", name)
            found = yield from fetch(
                Placement, "GET", path, **query, wait=seconds, holds_for=seconds
            )
            if not is_waiting_until(found, until) or time.monotonic() >= end:
                return found

    # Nodes

    @verb
    def put_node(self, node: Node) -> Steps[NodeInfo]:
        """Unless the node has `heartbeat=False`, the server expects heartbeats of it."""
        return fetch(NodeInfo, "PUT", api_path("nodes/{}", node.name), node)

    @verb
    def update_node(self, name: str, /, **changes: Any) -> Steps[NodeInfo]:
        return fetch(NodeInfo, "PATCH", api_path("nodes/{}", name), changes)

    @verb
    def join(self, node: Node, credential: str) -> Steps[NodeInfo]:
        """With a join token, add a node and make `credential`, a new secret of its own, its token."""
        body = {"node": node, "credential_sha256": digest(credential)}
        return fetch(NodeInfo, "POST", api_path("nodes/{}/join", node.name), body)

    @verb
    def remove_node(self, name: str, *, force: bool = False) -> Steps[None]:
        return send("DELETE", api_path("nodes/{}", name), force=force)

    @verb
    def report(
        self,
        name: str,
        *,
        status: Status | None = None,
        missed_beats: int | None = None,
        used: Mapping[str, Quantity] | None = None,
        cached: Sequence[str] | None = None,
        used_gpus: DeviceSharesLike | None = None,
    ) -> Steps[NodeInfo]:
        body = {"status": status, "missed_beats": missed_beats, "used": used, "cached": cached}
        body |= _if_used(used_gpus=used_gpus)
        return fetch(NodeInfo, "POST", api_path("nodes/{}/report", name), body)

    @verb
    def heartbeat(
        self,
        name: str,
        *,
        used: Mapping[str, Quantity] | None = None,
        cached: Sequence[str] | None = None,
        workloads: Sequence[str] | None = None,
        starting: Sequence[str] | None = None,
        paused: Sequence[str] | None = None,
        faults: Mapping[str, str] | None = None,
        seen: int = 0,
        used_gpus: DeviceSharesLike | None = None,
        unready: Mapping[str, str] | None = None,
        exits: Mapping[str, Exit] | None = None,
        gpus: Sequence[GpuUse] | None = None,
    ) -> Steps[Assignments]:
        body = {
            "used": used,
            "cached": cached,
            "workloads": workloads,
            "starting": starting,
            "paused": paused,
            "faults": faults,
            "seen": seen,
            **_if_used(used_gpus=used_gpus, unready=unready, exits=exits, gpus=gpus),
        }
        return fetch(Assignments, "POST", api_path("nodes/{}/heartbeat", name), body)

    @verb
    def assignments(
        self, name: str, *, after: int | None = None, wait: int = 0
    ) -> Steps[Assignments]:
        """What belongs on a node. With `wait`, block that long or until it changes after `after`."""
        return fetch(
            Assignments,
            "GET",
            api_path("nodes/{}/assignments", name),
            after=after,
            wait=wait,
            holds_for=wait,
        )

    @verb
    def fence(self, name: str) -> Steps[NodeInfo]:
        """It is recorded with the name of this client's token."""
        return fetch(NodeInfo, "POST", api_path("nodes/{}/fence", name))

    @verb
    def release_brake(self, *, tenant: str | None = None) -> Steps[None]:
        return send("DELETE", api_path("brake"), tenant=tenant)

    # Drains

    @verb
    def drain(
        self,
        name: str,
        *,
        owner: str = "admin",
        reason: str = "",
        deadline: float | str | None = None,
        evict: Eviction | None = None,
        at: float | str | None = None,
        gpus: Sequence[int] | None = None,
    ) -> Steps[DrainStatus]:
        devices = fields.optional("gpus", gpu_indexes, gpus)
        body = {"reason": reason, "deadline": deadline} | _if_used(evict=evict, at=at, gpus=devices)
        return fetch(DrainStatus, "PUT", api_path("nodes/{}/holds/{}", name, owner), body)

    @verb
    def undrain(
        self,
        name: str,
        *,
        owner: str | None = None,
        force: bool = False,
        gpus: Sequence[int] | None = None,
    ) -> Steps[DrainStatus]:
        """With no `owner`, lift the hold that `drain` gives this caller: `admin`, or `TENANT.admin`."""
        if owner is None:
            tenant = (yield from fetch(Token, "GET", api_path("whoami"))).tenant
            owner = f"{tenant}.admin" if tenant else "admin"
        path = api_path("nodes/{}/holds/{}", name, owner)
        return (yield from fetch(DrainStatus, "DELETE", path, force=force, gpus=_gpus_text(gpus)))

    @verb
    def drain_status(self, name: str, *, gpus: Sequence[int] | None = None) -> Steps[DrainStatus]:
        return fetch(DrainStatus, "GET", api_path("nodes/{}/drain", name), gpus=_gpus_text(gpus))

    @verb
    def pick(
        self, count: int, *, selector: SelectorLike | None = None, tenant: str | None = None
    ) -> Steps[list[str]]:
        return fetch_items(
            Items[str],
            "GET",
            api_path("pick"),
            count=count,
            selector=_text(selector),
            tenant=tenant,
        )

    @verb
    def roll(
        self,
        nodes: Sequence[str],
        *,
        owner: str,
        reason: str = "",
        max_unavailable: int = 1,
        max_per: Mapping[str, int] | None = None,
        idle_first: bool = False,
        deadline: Duration | None = None,
        evict: Eviction | None = None,
    ) -> Steps[Rollout]:
        body = {"nodes": nodes, "reason": reason, "max_unavailable": max_unavailable}
        body |= _if_used(max_per=max_per, idle_first=idle_first, deadline=deadline, evict=evict)
        return fetch(Rollout, "PUT", api_path("rollouts/{}", owner), body)

    @verb
    def cancel_rollout(self, owner: str) -> Steps[Rollout]:
        return fetch(Rollout, "DELETE", api_path("rollouts/{}", owner))

    # Services and gateways

    @verb
    def service(
        self, name: str, *, tenant: str | None = None, after: int | None = None, wait: int = 0
    ) -> Steps[Service]:
        """With `wait`, block that long or until its workers change after `after`."""
        path = api_path("services/{}", name)
        return fetch(Service, "GET", path, tenant=tenant, after=after, wait=wait, holds_for=wait)

    @verb
    def services(self, *, tenant: str | None = None) -> Steps[list[Service]]:
        return fetch_pages(Page[Service], api_path("services"), tenant=tenant)

    @verb
    def gateway_heartbeat(
        self,
        name: str,
        service: str,
        *,
        tenant: str | None = None,
        traffic: Sequence[Traffic] = (),
        seen: int = 0,
        instance: str = "",
        queued: Mapping[str, int] | None = None,
    ) -> Steps[Service]:
        body = {"service": service, "traffic": traffic, "seen": seen, "instance": instance}
        body |= _if_used(queued=queued)
        return fetch(Service, "PUT", api_path("gateways/{}", name), body, tenant=tenant)

    @verb
    def sign_off_gateway(
        self, name: str, *, tenant: str | None = None, instance: str = ""
    ) -> Steps[None]:
        return send(
            "DELETE", api_path("gateways/{}", name), tenant=tenant, instance=instance or None
        )

    @verb
    def fence_gateway(self, name: str, *, tenant: str | None = None) -> Steps[Gateway]:
        """It is recorded with the name of this client's token."""
        return fetch(Gateway, "POST", api_path("gateways/{}/fence", name), tenant=tenant)

    @verb
    def gateways(self, *, tenant: str | None = None) -> Steps[list[GatewayState]]:
        return fetch_pages(Page[GatewayState], api_path("gateways"), tenant=tenant)

    # Tenants and tokens

    @verb
    def put_tenant(
        self,
        name: str,
        *,
        tenancy: Tenancy | UnsetType = UNSET,
        locked: bool | UnsetType = UNSET,
        quota: Mapping[str, Quantity] | UnsetType | None = UNSET,
        guarantee: Mapping[str, Quantity] | UnsetType | None = UNSET,
        weight: float | UnsetType | None = UNSET,
        parent: str | UnsetType | None = UNSET,
        max_priority: int | UnsetType | None = UNSET,
        min_run_time: Duration | UnsetType | None = UNSET,
        node_quotas: Mapping[str, Mapping[str, Quantity]] | UnsetType | None = UNSET,
    ) -> Steps[Tenant]:
        given = {
            "tenancy": tenancy,
            "locked": locked,
            "quota": quota,
            "guarantee": guarantee,
            "weight": weight,
            "parent": parent,
            "max_priority": max_priority,
            "min_run_time": min_run_time,
            "node_quotas": node_quotas,
        }
        body = {key: value for key, value in given.items() if value is not UNSET}
        return fetch(Tenant, "PUT", api_path("tenants/{}", name), body)

    @verb
    def create_token(
        self, role: Role, *, name: str = "", tenant: str | None = None, ttl: Duration | None = None
    ) -> Steps[Token]:
        """The one call that is not tried again once sent: its secret is stored nowhere to be repeated."""
        body = {"role": role, "name": name, "tenant": tenant, "ttl": ttl}
        return fetch(Token, "POST", api_path("tokens"), body, repeatable=False)

    @verb
    def revoke_token(self, id: str) -> Steps[Token]:
        return fetch(Token, "DELETE", api_path("tokens/{}", id))

    @verb
    def whoami(self) -> Steps[Token]:
        return fetch(Token, "GET", api_path("whoami"))

    # Looking

    @verb
    def node(self, name: str) -> Steps[NodeInfo]:
        return fetch(NodeInfo, "GET", api_path("nodes/{}", name))

    @verb
    def nodes(
        self, *, selector: SelectorLike | None = None, tenant: str | None = None
    ) -> Steps[list[NodeInfo]]:
        """By name."""
        return fetch_pages(
            Page[NodeInfo], api_path("nodes"), selector=_text(selector), tenant=tenant
        )

    @verb
    def placement(self, name: str, *, tenant: str | None = None) -> Steps[Placement]:
        return fetch(Placement, "GET", api_path("workloads/{}", name), tenant=tenant)

    @verb
    def placements(
        self,
        *,
        tenant: str | None = None,
        node: str | None = None,
        state: State | None = None,
        labels: SelectorLike | None = None,
        ended: bool = False,
    ) -> Steps[list[Placement]]:
        query = {"tenant": tenant, "node": node, "state": state, "labels": _text(labels)}
        return fetch_pages(Page[Placement], api_path("workloads"), **query, **_if_used(ended=ended))

    @verb
    def gang(self, name: str, *, tenant: str | None = None) -> Steps[GangState]:
        return fetch(GangState, "GET", api_path("gangs/{}", name), tenant=tenant)

    @verb
    def gangs(self, *, tenant: str | None = None) -> Steps[list[GangState]]:
        """By tenant and name."""
        return fetch_pages(Page[GangState], api_path("gangs"), tenant=tenant)

    @verb
    def waiting(
        self, name: str | None = None, *, tenant: str | None = None, limit: int = 1_000
    ) -> Steps[list[Waiting]]:
        path = api_path("waiting")
        return fetch_items(Items[Waiting], "GET", path, name=name, tenant=tenant, limit=limit)

    @verb
    def shares(self, *, tenant: str | None = None) -> Steps[list[TenantShare]]:
        return fetch_items(Items[TenantShare], "GET", api_path("shares"), tenant=tenant)

    @verb
    def tenants(self) -> Steps[list[Tenant]]:
        return fetch_pages(Page[Tenant], api_path("tenants"))

    @verb
    def tokens(self) -> Steps[list[Token]]:
        return fetch_pages(Page[Token], api_path("tokens"))

    @verb
    def rollouts(self) -> Steps[list[Rollout]]:
        return fetch_pages(Page[Rollout], api_path("rollouts"))

    @verb
    def queue(self, *, tenant: str | None = None) -> Steps[list[Demand]]:
        return fetch_items(Items[Demand], "GET", api_path("queue"), tenant=tenant)

    @verb
    def summary(self, *, tenant: str | None = None) -> Steps[Summary]:
        return fetch(Summary, "GET", api_path("summary"), tenant=tenant)

    @verb
    def snapshot(self) -> Steps["Fleet"]:
        """A copy of the server's fleet without its queue, to try things on. Its clock stands still."""
        from moorage.fleet import copying

        got = yield from fetch(Snapshot, "GET", api_path("snapshot"))
        values: list[Value] = [*got.tenants, *got.nodes, *got.workloads]
        return copying.fleet_of(values, got.last_change, got.settings)

    @verb
    def last_change(self) -> Steps[int]:
        return (yield from fetch(Page[Tenant], "GET", api_path("tenants"), limit=1)).last_change

    @verb
    def changes(self, after: int = 0) -> Steps[list[Change]]:
        reader = EventReader(after, None, follow=False)
        return [event.change() for event in reader.events((yield reader.request()))]

    # The server

    @verb
    def settings(self) -> Steps[dict[str, Any]]:
        """The fleet's, as `Fleet` takes them."""
        return (yield from fetch(FleetSettings, "GET", api_path("settings"))).settings

    @verb
    def update_settings(self, /, **changes: Any) -> Steps[dict[str, Any]]:
        """Change some for every server. None sets one back to its default."""
        body = FleetSettings(changes)
        return (yield from fetch(FleetSettings, "PATCH", api_path("settings"), body)).settings
