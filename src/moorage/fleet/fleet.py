"""`Fleet`: the one way in. Each method takes the lock, and hands over to one command."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from msgspec import UNSET, UnsetType, structs

from moorage.fleet import applying, summary, tenant_shares
from moorage.fleet.changes import Change, Journal
from moorage.fleet.cycle import Cycle
from moorage.fleet.deployments import commands as deploying
from moorage.fleet.deployments import status as deployment_status
from moorage.fleet.drain import gpus as gpu_drains
from moorage.fleet.drain import holds, rollouts
from moorage.fleet.drain import status as drain_statuses
from moorage.fleet.gangs import commands as gangs
from moorage.fleet.gangs.search import Job
from moorage.fleet.nodes import health, heartbeats, membership
from moorage.fleet.queue import line
from moorage.fleet.services import gateways
from moorage.fleet.state import FleetState, Timing, key_from
from moorage.fleet.tenants import settings as tenant_settings
from moorage.fleet.workloads import adoption, amending, lifecycle, moving, placing, questions
from moorage.model import (
    bulk,
    drains,
    fields,
    life,
    limits,
    profiles,
    programs,
    selectors,
    services,
)
from moorage.model import tenant as tenants
from moorage.model.deployments import Deployment, DeploymentState, Difference, replica_range
from moorage.model.drains import DrainStatus, Eviction, Hold, Rollout
from moorage.model.errors import InvalidInput, MoorageError
from moorage.model.fields import field, optional
from moorage.model.gangs import Gang, GangState
from moorage.model.life import Duration
from moorage.model.node import (
    DeviceSharesLike,
    GpuUse,
    Node,
    Report,
    Status,
    check_report,
    gpu_use,
    parts_of,
)
from moorage.model.profiles import Admission
from moorage.model.programs import Exit
from moorage.model.quantities import Quantity
from moorage.model.records import (
    Assignments,
    Demand,
    Explanation,
    NodeState,
    Placement,
    Ranked,
    State,
    Summary,
    Until,
    is_waiting_until,
)
from moorage.model.selectors import SelectorLike
from moorage.model.services import Gateway, GatewayState, Service, Traffic
from moorage.model.sharing import QueueOrder, SharingSettings, TenantShare, VictimOrder, Waiting
from moorage.model.tenant import Tenancy, Tenant
from moorage.model.workload import Workload, cached_names, key_of
from moorage.placement import strategies
from moorage.placement.engine import Engine
from moorage.placement.node_account import NodeAccount
from moorage.placement.strategies.custom import Scorer

_CAUSES: tuple[Literal["released", "failed", "preempted"], ...] = (
    "released",
    "failed",
    "preempted",
)


class Fleet:
    """Nodes, the workloads on them, and exact accounts of what is free.

    Every method is atomic, also under threads, and one that raises changes nothing. A workload is
    named by `name` and `tenant`. Where `id` is given, the call applies to that placement only.

    `reserved`, `overcommit`, `paused_weight` and `admission` override the profile, resource by
    resource. `history` is how many change records are kept. The times are described in
    `docs/lifecycle.md`, and the arguments from `queue_order` on in `docs/sharing.md`. A `clock` that is
    given also times silence, unless `monotonic` is given too.
    """

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        *,
        strategy: str | Scorer | None = None,
        profile: str = "strict",
        reserved: Mapping[str, Quantity] | None = None,
        overcommit: Mapping[str, Quantity] | None = None,
        paused_weight: Mapping[str, Quantity] | None = None,
        admission: Mapping[str, Admission] | None = None,
        history: int = 10_000,
        heartbeat_interval: Duration = 10,
        down_after: Duration | None = None,
        queue_patience: Duration = 60,
        keep_ended: Duration = 300,
        queue_order: QueueOrder = "arrival",
        queue_aging: Duration = "2d",
        victim_order: VictimOrder = "newest",
        max_grace: Duration = "10m",
        usage_half_life: Duration = "7d",
        default_quota: Mapping[str, Quantity] | None = None,
        declared_tenants_only: bool = False,
        clock: Callable[[], float] | None = None,
        monotonic: Callable[[], float] | None = None,
    ) -> None:
        settings = profiles.profile(
            profile,
            reserved=reserved,
            overcommit=overcommit,
            paused_weight=paused_weight,
            admission=admission,
        )
        chosen = settings.default_strategy if strategy is None else strategy
        interval = field("heartbeat_interval", life.duration, heartbeat_interval)
        joining = fields.listed("nodes", nodes)
        self._state = FleetState(
            Engine(settings, field("strategy", strategies.strategy, chosen), clock or time.time),
            Journal(field("history", fields.whole, history, 0, 10**9)),
            Timing(
                clock=clock or time.time,
                monotonic=monotonic or clock or time.monotonic,
                heartbeat_interval=interval,
                down_after=field("down_after", health.down_after, down_after, interval),
                queue_patience=field("queue_patience", life.duration, queue_patience),
                keep_ended=field("keep_ended", life.duration, keep_ended),
            ),
            SharingSettings.parse(
                queue_order=queue_order,
                queue_aging=queue_aging,
                victim_order=victim_order,
                max_grace=max_grace,
                usage_half_life=usage_half_life,
                default_quota=default_quota,
                declared_tenants_only=declared_tenants_only,
            ),
        )
        self._cycle = Cycle(self._state)
        self._lock = self._state.lock
        self._state.engine.expect(len(joining))
        for index, node in enumerate(joining):
            field(f"nodes[{index}]", parts_of, node)
            if node.name in self._state.engine.accounts:
                raise InvalidInput(f"{node.name!r} is given twice", ("nodes", index, "name"))
            self.put_node(node)

    # Placing

    def place(self, workload: Workload) -> Placement:
        """Book room on the best node, as `reserved`. Raises `Unplaceable` if there is none.

        The same request again gets the same placement. Another under its name is a `Conflict`.
        A workload with `wait` is queued rather than refused.
        """
        with self._cycle as state:
            placement = placing.place(state, workload)
            if placement.state != "queued":
                return placement
            self._cycle.reconcile()  # it may be first in line, and start after all
            return state.placement(workload.name, workload.tenant, None)

    def place_all(self, gang: Iterable[Workload]) -> list[Placement]:
        """Place all of these, or none. They never wait, and are not a `Gang` afterwards."""
        members = fields.listed("gang", gang)
        with self._cycle as state:
            return gangs.place_all(state, members)

    def place_each(self, workloads: Iterable[Workload]) -> list[Placement | MoorageError]:
        """`place` each, in order. One that fails has its error in the list, and stops no other."""
        given = fields.listed("workloads", workloads)
        with self._lock:
            return bulk.each(given, self.place)

    def place_gang(self, gang: Gang) -> GangState:
        """Book room for every member, or for none. A gang with `wait` is queued rather than refused."""
        with self._lock:
            with self._cycle as state:
                gangs.place_gang(state, gang)
            return self.gang(gang.name, tenant=gang.tenant)

    def release_gang(
        self,
        name: str,
        *,
        tenant: str | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> GangState | None:
        """`release` every member. None if the gang was gone already."""
        cause, key = field("cause", fields.choice, cause, _CAUSES, "cause"), key_from(name, tenant)
        with self._lock:
            with self._cycle as state:
                if (record := state.gangs.get(key)) is None:
                    return None
                gangs.release(state, record, cause)
            if key in state.gangs:
                return self.gang(name, tenant=tenant)
            return gangs.shown(state, structs.replace(record, state="ended", cause=cause))

    def adopt(
        self,
        workload: Workload,
        node: str,
        *,
        state: State = "running",
        gpus: Sequence[int] | None = None,
        gpu_share: int | None = None,
        booked_port: int | None = None,
    ) -> Placement:
        """Enter a workload that is on `node` already. It is charged even if that overbooks."""
        with self._cycle:
            return adoption.adopt(self._state, workload, node, state, gpus, gpu_share, booked_port)

    # Asking

    def peek(self, workload: Workload) -> Placement:
        """What `place` would return or raise."""
        with self._lock:
            return questions.peek(self._state, workload)

    def peek_gang(self, gang: Gang) -> list[Placement]:
        """Where the members of one more gang like this would go now. Raises `Unplaceable` if nowhere."""
        with self._lock:
            return gangs.peek(self._state, gang)

    def explain(self, workload: Workload) -> Explanation:
        """Where one more workload like this would go, and what ruled out each other node."""
        with self._lock:
            return questions.explain(self._state, workload)

    def rank(self, workload: Workload) -> list[Ranked]:
        """Every ready node that the tenant may know of, by its `score`, best first."""
        with self._lock:
            return questions.rank(self._state.engine, workload)

    def capacity(self, workload: Workload, *, limit: int | None = None) -> int | None:
        """How many more like this `place` would take now, up to `limit`. None if without end."""
        limit = optional("limit", fields.whole, limit, 1, limits.AMOUNT)
        with self._lock:
            return questions.capacity(self._state, workload, limit)

    def victims(self, request: Workload | Gang) -> list[Placement]:
        """Whom it would preempt if it were queued now. Empty if it fits, or if that would not help."""
        job = Job.of(request) if isinstance(request, Gang) else Job([request])
        with self._lock:
            return line.victims_for(self._state, self._cycle.queue, job)

    def stranded(self, workloads: Iterable[Workload], resource: str = "gpu") -> int:
        """The free `resource` that has no room for a request, averaged over those that want it."""
        sample = fields.listed("workloads", workloads)
        with self._lock:
            return questions.stranded(self._state.engine, sample, resource)

    # A workload's life

    def confirm(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Say that a reserved workload is running. Its `ttl` restarts, and its `time_limit` starts."""
        with self._cycle as state:
            return lifecycle.confirm(state, state.placement(name, tenant, id))

    def confirm_each(
        self, workloads: Iterable[str | Placement | bulk.Named], *, tenant: str | None = None
    ) -> list[Placement | MoorageError]:
        """`confirm` each, as `place_each` places. A `Placement` gives its own tenant and `id`."""
        given = bulk.named(workloads, tenant)
        with self._lock:
            return bulk.each(
                given, lambda own: self.confirm(own.name, tenant=own.tenant, id=own.id)
            )

    def renew(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        ttl: Duration | None = None,
    ) -> Placement:
        """Restart a workload's lease: for its own `ttl`, or this once for the one that is given."""
        seconds = optional("ttl", life.duration, ttl)
        with self._cycle as state:
            return lifecycle.renew(state, state.placement(name, tenant, id), seconds)

    def pause(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Charge a running workload at the profile's paused weights.

        Where the node's agent runs it, it is charged in full until the agent says that it is paused.
        """
        with self._cycle as state:
            return lifecycle.pause(state, state.placement(name, tenant, id))

    def resume(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        elsewhere: bool = False,
    ) -> Placement:
        """Charge a paused workload in full again, or raise `Unplaceable` and leave it paused.

        Where the node's agent runs it, it stays `paused`, with the cause `resuming`, until the agent says
        that it runs. With `elsewhere`, one that its own node refuses gets a new placement on another.
        """
        elsewhere = field("elsewhere", fields.flag, elsewhere)
        with self._cycle as state:
            return lifecycle.resume(state, state.placement(name, tenant, id), elsewhere)

    def move(
        self,
        name: str,
        to: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        gpus: Sequence[int] = (),
    ) -> Placement:
        """Book a `movable` workload's replacement on the node `to`, as a drain would, and return it."""
        devices = field("gpus", fields.items, gpus, lambda i: fields.whole(i, 0, limits.DEVICES))
        with self._cycle as state:
            return moving.move(state, state.placement(name, tenant, id), state.node(to), devices)

    def stop(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Ask for a workload to be stopped. It stays charged until it is released."""
        with self._cycle as state:
            return lifecycle.stop(state, state.placement(name, tenant, id))

    def release(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> Placement | None:
        """Say that a workload is gone, and free its room. None if it was gone already.

        Where the node's agent runs it, it is `stopping` until the agent says that it is gone. With
        the cause `preempted`, a victim that has `wait` goes back to the queue.
        """
        if cause != "released":
            cause = field("cause", fields.choice, cause, _CAUSES, "cause")
        with self._cycle as state:
            placement = state.find(name, tenant, id)
            return placement and lifecycle.release(state, placement, cause)

    def release_each(
        self,
        workloads: Iterable[str | Placement | bulk.Named],
        *,
        tenant: str | None = None,
        cause: Literal["released", "failed", "preempted"] = "released",
    ) -> list[Placement | MoorageError | None]:
        """`release` each, as `confirm_each` confirms."""
        given = bulk.named(workloads, tenant)
        cause = field("cause", fields.choice, cause, _CAUSES, "cause")
        with self._lock:
            return bulk.each(
                given, lambda own: self.release(own.name, tenant=own.tenant, id=own.id, cause=cause)
            )

    def set_priority(
        self, name: str, priority: int, *, tenant: str | None = None, id: int | None = None
    ) -> Placement:
        """Change the priority of a workload that is queued, and of its gang. It keeps its arrival."""
        priority = field("priority", fields.whole, priority, -limits.PRIORITY, limits.PRIORITY)
        with self._lock:
            with self._cycle as state:
                placement = gangs.workload_or_first_member(state, name, tenant, id)
                amending.set_priority(state, placement, priority)
            return self.placement(placement.workload, tenant=tenant)

    def extend(
        self, name: str, by: Duration, *, tenant: str | None = None, id: int | None = None
    ) -> Placement:
        """Move the deadline of a workload that runs, and of its gang. That may delay a reservation."""
        seconds = field("by", life.duration, by)
        with self._cycle as state:
            placement = gangs.workload_or_first_member(state, name, tenant, id)
            amending.extend(state, placement, seconds)
            return self.placement(placement.workload, tenant=tenant)

    def wait(
        self,
        name: str,
        *,
        tenant: str | None = None,
        timeout: Duration | None = None,
        until: Until = "placed",
    ) -> Placement:
        """Block until a workload is `placed`, `running` or `ended`, or never can be. It ticks meanwhile.

        On a timeout it is returned as it is.
        """
        left = field("timeout", life.patience, timeout)
        until = field("until", fields.choice, until, get_args(Until), "state")
        ticks_at = time.monotonic() + 0.25
        with self._lock:
            while (
                is_waiting_until(placement := self.placement(name, tenant=tenant), until)
                and left > 0
            ):
                start = time.monotonic()
                self._state.wait_for_change(min(left, 0.25))
                if (now := time.monotonic()) >= ticks_at:
                    self.tick()
                    ticks_at = now + 0.25
                left -= now - start
            return placement

    # Nodes and tenants

    def put_node(self, node: Node) -> NodeState:
        """Add a node, or describe one anew. Its workloads, holds and place in ties stay."""
        with self._cycle as state:
            return membership.describe(state, node)

    def update_node(self, name: str, /, **changes: Any) -> NodeState:
        """Change some fields of a node, named as `Node` takes them. The others stay as they are.

        A mapping such as `labels` is merged key by key. None removes a field, or a key of a mapping.
        """
        with self._cycle as state:
            return membership.put(state, membership.changed(state.node(name), changes))

    def remove_node(self, name: str, *, force: bool = False) -> None:
        """Remove a node that holds nothing. With `force`, its workloads end as failed."""
        with self._cycle as state:
            membership.remove(state, state.node(name), field("force", fields.flag, force))

    def report(
        self,
        name: str,
        *,
        status: Status | None = None,
        missed_beats: int | None = None,
        used: Mapping[str, Quantity] | None = None,
        cached: Sequence[str] | None = None,
        used_gpus: DeviceSharesLike | None = None,
    ) -> NodeState:
        """Take news of a node. Whatever is left out, a resource of `used` too, stays as it was.

        `used_gpus` are the devices that something unknown to Moorage uses: their indexes, or a mapping
        of each index to the share that is used.
        """
        news = Report.parse(status, missed_beats, used, cached, used_gpus=used_gpus)
        with self._cycle as state:
            return membership.report(state, state.node(name), news)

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
    ) -> Tenant:
        """Declare a tenant, or change its settings. None clears one.

        A call that names any argument from `guarantee` on changes only what it names. Any other call
        replaces all of `tenancy`, `locked` and `quota`, by default with "shared", False and no quota,
        and keeps the rest. A `parent` that was never declared is declared, with no settings.
        """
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
        with self._cycle as state:
            before = state.engine.tenants.get(field("name", fields.name, name))
            tenant = tenants.updated(before or Tenant(name), given)
            known = {*state.engine.columns.free, *(before.quota if before else ())}
            tenant_settings.check(state.engine.tenants, tenant, known)
            for new_parent in tenant_settings.new_parents(state.engine.tenants, tenant):
                state.record(new_parent, "updated")
            return tenant if tenant == before else state.record(tenant, "updated")

    def apply(
        self,
        *,
        nodes: Iterable[Node] | None = None,
        tenants: Iterable[Tenant] | None = None,
        deployments: Iterable[Deployment] | None = None,
        prune: bool = False,
        dry_run: bool = False,
        tenant: str | None = None,
    ) -> list[Difference]:
        """Make the fleet match these, all or nothing, and return what differed. A repeat changes nothing.

        With `prune`, whatever else there is of a kind that is given is removed: of deployments, those of
        the tenants that are named in them. With `tenant`, the deployments are all that tenant's.
        """
        prune, dry_run = field("prune", fields.flag, prune), field("dry_run", fields.flag, dry_run)
        with self._cycle as state:
            steps = applying.steps(
                state, self._cycle.deployments, nodes, tenants, deployments, prune, _tenant(tenant)
            )
            for step in () if dry_run else steps:
                step.take()
            return [step.difference for step in steps]

    # Deployments

    def scale(
        self, name: str, replicas: int | Mapping[str, Duration], *, tenant: str | None = None
    ) -> DeploymentState:
        """Give a deployment a number of replicas, or a range, until it is next applied."""
        bounds = field("replicas", replica_range, replicas)
        with self._lock:
            with self._cycle as state:
                deploying.scale(state, deploying.find(state, key_from(name, tenant)), bounds)
            return self.deployment(name, tenant=tenant)

    def restart(self, name: str, *, tenant: str | None = None) -> DeploymentState:
        """Replace a deployment's replicas as an update would. It also tries a stalled update again."""
        with self._lock:
            with self._cycle as state:
                deploying.restart(state, deploying.find(state, key_from(name, tenant)))
            return self.deployment(name, tenant=tenant)

    def rollback(self, name: str, *, tenant: str | None = None) -> DeploymentState:
        """Return to the revision that the last update started from."""
        key = key_from(name, tenant)
        with self._lock:
            with self._cycle as state:
                record = deploying.find(state, key)
                deploying.roll_back(state, record, self._cycle.deployments.placements_of(key))
            return self.deployment(name, tenant=tenant)

    def remove_deployment(self, name: str, *, tenant: str | None = None) -> None:
        """Forget a deployment, and ask its replicas to stop."""
        key = key_from(name, tenant)
        with self._cycle as state:
            record = deploying.find(state, key)
            deploying.remove(state, record, self._cycle.deployments.placements_of(key))

    def deployment(self, name: str, *, tenant: str | None = None) -> DeploymentState:
        """A deployment with its replicas, and what it waits for."""
        key, cycle = key_from(name, tenant), self._cycle
        with self._lock:
            record, placements = (
                deploying.find(self._state, key),
                cycle.deployments.placements_of(key),
            )
            return deployment_status.shown(self._state, cycle.queue, record, placements)

    def deployments(self, *, tenant: str | None = None) -> list[DeploymentState]:
        """Of everyone, or of one tenant."""
        tenant = _tenant(tenant)
        with self._lock:
            own = (key for key in self._state.deployments if tenant in (None, key[0]))
            return [self.deployment(name, tenant=owner) for owner, name in own]

    # Health

    def tick(self) -> None:
        """Let time act: on silence, drains, and the head of the queue. Call it about once a second."""
        self._cycle.tick()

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
    ) -> Assignments:
        """Say that a node is alive, and perhaps which `workloads` really are there.

        `seen` is the `last_change` of the assignments that were acted on before that list was made.
        An agent that runs them also gives, by handle, those `starting` or `paused`, its `faults`, those
        that fail their `ready` check, and how those that are gone exited. `gpus` is a new reading of each.
        """
        news = Report.parse(None, None, used, cached, used_gpus=used_gpus)
        listing = heartbeats.Listing(
            frozenset(field("workloads", cached_names, workloads, limits.LISTED)),
            frozenset(field("starting", cached_names, starting, limits.LISTED)),
            frozenset(field("paused", cached_names, paused, limits.LISTED)),
            field("faults", fields.mapping, faults, fields.name, lambda _, why: fields.text(why)),
            field("seen", fields.whole, seen, 0, limits.AMOUNT),
            field(
                "unready",
                fields.mapping,
                unready,
                fields.name,
                lambda _, why: fields.text(why),
                limits.LISTED,
            ),
            field(
                "exits", fields.mapping, exits, fields.name, lambda _, own: programs.exit_of(own)
            ),
        )
        readings = optional("gpus", fields.items, gpus, gpu_use, limits.DEVICES)
        with self._cycle as state:
            account = state.node(name)
            check_report(account.machine, news)
            return heartbeats.heartbeat(
                state, account, news, None if workloads is None else listing, readings
            )

    def fence(self, name: str, *, by: str = "admin") -> NodeState:
        """Confirm that a machine is really off. All its workloads end."""
        by = field("by", fields.name, by)
        with self._cycle as state:
            return health.fence(state, state.node(name), by)

    def release_brake(self, *, tenant: str | None = None) -> None:
        """Say that a pool's mass silence is real, so that its unresponsive nodes go down now."""
        with self._cycle as state:
            health.release_brake(state, _tenant(tenant))

    def forgive_silence(self) -> None:
        """Give every node a fresh grace. Call it after you could not receive heartbeats."""
        with self._cycle as state:
            health.forgive_silence(state)

    # Drains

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
    ) -> DrainStatus:
        """Put a hold on a node. At `deadline`, the workloads that are left are asked to stop.

        That is a time by the clock, or a duration as text, such as `"2h"`. `evict` says when the pods of a
        node that is linked to Kubernetes are evicted: see `Hold`. Slurm jobs are never cancelled.

        With `at`, the hold begins only then, and a deadline that is a duration counts from then. Until
        then the node takes only work that ends before it.

        With `gpus`, only those devices are held, apart from any hold on the node, which goes on working.
        """
        now = self._state.timing.clock()
        begins = optional("at", drains.deadline, at, now)
        ends = optional("deadline", drains.deadline, deadline, max(begins or now, now))
        hold = Hold(
            field("owner", fields.name, owner),
            field("reason", fields.text, reason),
            ends,
            optional("evict", drains.eviction, evict, ends),
            begins,
        )
        with self._lock:
            with self._cycle as state:
                account = state.node(name)
                if gpus is None:
                    holds.drain(state, account, hold)
                else:
                    gpu_drains.drain(state, account, gpu_drains.named(account, gpus), hold)
                self._cycle.drains.look_again(state, account)
            # After the command, whose end books the replacements.
            return _drain_status(state, account, gpus)

    def undrain(
        self,
        name: str,
        *,
        owner: str = "admin",
        force: bool = False,
        gpus: Sequence[int] | None = None,
    ) -> DrainStatus:
        """Lift this owner's hold, or with `force` everyone's: on the node, or else on those `gpus`."""
        owner, force = field("owner", fields.name, owner), field("force", fields.flag, force)
        with self._cycle as state:
            account = state.node(name)
            if gpus is None:
                holds.undrain(state, account, owner, force)
                return drain_statuses.status(state, account)
            devices = gpu_drains.named(account, gpus)
            gpu_drains.undrain(state, account, devices, owner, force)
            return drain_statuses.of_gpus(state, account, devices)

    def drain_status(self, name: str, *, gpus: Sequence[int] | None = None) -> DrainStatus:
        """Whether a node, or else those `gpus`, may be switched off now, and if not, what it waits for."""
        with self._lock:
            return _drain_status(self._state, self._state.node(name), gpus)

    def pick(
        self, count: int, *, selector: SelectorLike | None = None, tenant: str | None = None
    ) -> list[str]:
        """The nodes that are cheapest to give up: unhealthy, then idle, then soonest done."""
        count = field("count", fields.whole, count, 0, limits.NODES)
        among = field("selector", selectors.selector, selector)
        with self._lock:
            return holds.pick(self._state, count, among, _tenant(tenant))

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
    ) -> Rollout:
        """Start a rolling drain. `undrain` each node as its owner, and a tick holds the next.

        `max_per={"rack": 1}` keeps at most one node of each rack out. With `idle_first`, the nodes go
        in the order of `pick`. `deadline` is a duration, which starts anew for each node.
        """
        names = tuple(
            dict.fromkeys(field("nodes", fields.items, nodes, fields.name, limits.ROLLED))
        )
        seconds = optional("deadline", life.duration, deadline)
        rollout = Rollout(
            owner=field("owner", fields.name, owner),
            reason=field("reason", fields.text, reason),
            max_unavailable=field("max_unavailable", _node_count, max_unavailable),
            nodes=names,
            pending=names,
            held=(),
            max_per=field(
                "max_per", fields.mapping, max_per, selectors.label_key, lambda _, n: _node_count(n)
            ),
            idle_first=field("idle_first", fields.flag, idle_first),
            deadline=seconds,
            evict=optional("evict", drains.eviction, evict, seconds),
        )
        with self._cycle as state:
            return rollouts.start(state, rollout)

    def cancel_rollout(self, owner: str) -> Rollout:
        """End a rolling drain. The nodes that it holds stay held."""
        with self._cycle as state:
            return rollouts.cancel(state, field("owner", fields.name, owner))

    # Services and gateways

    def service(self, name: str, *, tenant: str | None = None) -> Service:
        """The workers that may be sent new requests. A service that nobody has named has none."""
        with self._lock:
            return gateways.service(self._state, key_from(name, tenant))

    def services(self, *, tenant: str | None = None) -> list[Service]:
        """Those with a workload on a node or a deployment, of everyone or of one tenant."""
        tenant = _tenant(tenant)
        with self._lock:
            known = [*self._state.services.workers, *self._state.services.expected]
            keys = (key for key in dict.fromkeys(known) if tenant in (None, key[0]))
            return [gateways.service(self._state, key) for key in keys]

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
    ) -> Service:
        """Report a gateway's traffic, and get the workers that it may use from now on.

        `seen` is the `last_change` of the answer that it last acted on. `traffic` has each worker of
        that answer, and each other on which it still has requests. Drains wait for those nodes.
        A second `instance` under one name is kept apart, as `NAME~INSTANCE`. `queued` counts the
        requests that wait, by model, with "" for any. Without it no deployment is scaled down.
        """
        key = _tenant(tenant), field("name", fields.name, name)
        service = field("service", fields.name, service)
        traffic = field("traffic", fields.items, traffic, services.traffic, 2 * limits.LISTED)
        seen = field("seen", fields.whole, seen, 0, limits.AMOUNT)
        instance = field("instance", fields.text, instance, 32)
        queued = optional("queued", services.queued, queued)
        with self._cycle as state:
            return gateways.heartbeat(state, key, instance, service, traffic, seen, queued)

    def sign_off_gateway(self, name: str, *, tenant: str | None = None, instance: str = "") -> None:
        """Say, as a gateway, that it has stopped with nothing in flight."""
        with self._cycle as state:
            gateways.sign_off(state, key_from(name, tenant), instance)

    def fence_gateway(self, name: str, *, tenant: str | None = None, by: str = "admin") -> Gateway:
        """Confirm that a gateway is really off."""
        by = field("by", fields.name, by)
        with self._cycle as state:
            return gateways.fence(state, key_from(name, tenant), by)

    def gateways(self, *, tenant: str | None = None) -> list[GatewayState]:
        tenant = _tenant(tenant)
        with self._lock:
            own = (
                gateway
                for gateway in self._state.gateways.values()
                if tenant in (None, gateway.tenant)
            )
            return [gateways.shown(self._state, gateway) for gateway in own]

    # Looking

    def node(self, name: str) -> NodeState:
        with self._lock:
            return self._state.node(name).state()

    def nodes(self) -> list[NodeState]:
        """Every node, in the order of joining."""
        with self._lock:
            return [account.state() for account in self._state.engine.accounts.values()]

    def placement(self, name: str, *, tenant: str | None = None) -> Placement:
        """A workload's placement. One that has ended is kept for a while."""
        with self._lock:
            return self._state.placement(name, tenant, None)

    def placements(
        self, *, labels: SelectorLike | None = None, ended: bool = False
    ) -> list[Placement]:
        """Every tenant's placements, oldest first. With `ended`, also those that ended lately."""
        among, ended = (
            field("labels", selectors.selector, labels),
            field("ended", fields.flag, ended),
        )
        with self._lock:
            return list(questions.listed(self._state, among, ended))

    def gang(self, name: str, *, tenant: str | None = None) -> GangState:
        with self._lock:
            record = gangs.find(self._state, key_from(name, tenant))
            if record.state != "queued":
                return gangs.shown(self._state, record)
            first = self._state.placements[key_of(record.gang.members[0])]
            return gangs.shown(
                self._state, record, line.expected_start(self._state, self._cycle.queue, first)
            )

    def gangs(self, *, tenant: str | None = None) -> list[GangState]:
        """Those that have not ended, of everyone or of one tenant. `gang` also gives the expected start."""
        tenant = _tenant(tenant)
        with self._lock:
            own = (record for key, record in self._state.gangs.items() if tenant in (None, key[0]))
            return [gangs.shown(self._state, record) for record in own]

    def waiting(
        self, name: str | None = None, *, tenant: str | None = None, limit: int = 1_000
    ) -> list[Waiting]:
        """The first `limit` workloads and gangs in line, of everyone or of one tenant, with why they wait.

        With a `name`, only that workload or gang, if it is queued.
        """
        tenant, limit = _tenant(tenant), field("limit", fields.whole, limit, 1, 10_000)
        with self._lock:
            return line.waiting(
                self._state, self._cycle.queue, optional("name", fields.name, name), tenant, limit
            )

    def shares(self, *, tenant: str | None = None) -> list[TenantShare]:
        """What each tenant uses, is guaranteed, borrows and has queued."""
        with self._lock:
            return tenant_shares.shares(self._state, _tenant(tenant))

    def tenants(self) -> list[Tenant]:
        """The tenants that have settings."""
        with self._lock:
            return list(self._state.engine.tenants.values())

    def rollouts(self) -> list[Rollout]:
        """The rolling drains that are under way."""
        with self._lock:
            return list(self._state.rollouts.values())

    def queue(self, *, tenant: str | None = None) -> list[Demand]:
        """What is queued, of everyone or of one tenant: the 1,000 commonest shapes, with why."""
        tenant = _tenant(tenant)
        with self._lock:
            return line.demand(self._state, self._cycle.queue, tenant, 1_000)

    def summary(self, *, tenant: str | None = None) -> Summary:
        """Counts by state, of the whole fleet or of one tenant's own part of it."""
        with self._lock:
            return summary.summary(self._state, _tenant(tenant))

    def changes(self, after: int = 0) -> list[Change]:
        """The change records with a number above `after`. Raises `HistoryGone` if any is lost."""
        with self._lock:
            return self._state.journal.after(field("after", fields.whole, after, 0, limits.AMOUNT))

    def last_change(self) -> int:
        """The number of the newest change record. Read it, then list, then follow `changes`."""
        with self._lock:
            return self._state.journal.last


def _drain_status(
    state: FleetState, account: NodeAccount, gpus: Sequence[int] | None
) -> DrainStatus:
    if gpus is None:
        return drain_statuses.status(state, account)
    return drain_statuses.of_gpus(state, account, gpu_drains.named(account, gpus))


def _node_count(given: object) -> int:
    return fields.whole(given, 1, limits.NODES)


def _tenant(given: object) -> str | None:
    return optional("tenant", fields.name, given)


def state_of(fleet: Fleet) -> FleetState:
    """The inside of a fleet, for Moorage's own layers. It is not part of the public surface."""
    return fleet._state


def cycle_of(fleet: Fleet) -> Cycle:
    """For Moorage's own layers to run a command in: `with cycle_of(fleet) as state:`."""
    return fleet._cycle
