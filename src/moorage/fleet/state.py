"""What a fleet holds, and how one change is applied to it.

A command checks everything first and records its changes last, so one that raises leaves no trace.
Each change updates the indexes here, and is then shown to the controllers.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Condition, RLock
from typing import Any, NamedTuple, TypeVar, get_args

from moorage.fleet import kinds
from moorage.fleet.changes import Change, Journal
from moorage.fleet.kinds import Value
from moorage.fleet.reports import AgentReports, ExternalReports, GatewayReport
from moorage.fleet.service_index import ServiceIndex
from moorage.fleet.tenants.guarantees import Guarantees
from moorage.fleet.tenants.quotas import Quotas
from moorage.fleet.tenants.tree import Tree
from moorage.model import fields, limits
from moorage.model.deployments import DeploymentRecord, deployment_of
from moorage.model.drains import GpuHold, Hold, Rollout
from moorage.model.errors import NotFound, Superseded
from moorage.model.fields import quote
from moorage.model.gangs import GangRecord
from moorage.model.node import Machine, Status, parts_of
from moorage.model.records import NodeState, Placement, State, spec_in
from moorage.model.services import Gateway
from moorage.model.sharing import SharingSettings
from moorage.model.tenant import Tenant
from moorage.model.workload import Key, WorkloadSpec, key_of
from moorage.placement.engine import Engine
from moorage.placement.node_account import NodeAccount

MOST_ENDED = 10_000

V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class Timing:
    """`clock` gives the wall time that deadlines are stored in. Silence is timed by `monotonic`."""

    clock: Callable[[], float]
    monotonic: Callable[[], float]
    heartbeat_interval: float
    down_after: float
    queue_patience: float
    keep_ended: float

    def overdue_before(self) -> float:
        """A workload that should have been gone before this time is no longer waited for."""
        return self.clock() - self.queue_patience

    def wall_time(self, monotonic: float) -> float:
        """To a tenth of a second, so that it reads the same each time."""
        return round(self.clock() - self.monotonic() + monotonic, 1)


class RecordedNode(NamedTuple):
    """The part of a node's last change record that its next is compared with."""

    machine: Machine
    status: Status
    holds: tuple[Hold, ...]
    planned: tuple[Hold, ...]
    untracked: Mapping[str, int]
    gpu_holds: tuple[GpuHold, ...]


class Aged(NamedTuple):
    """A waiter that its tenant's younger workloads must leave enough quota and guarantee for."""

    id: int
    spec: WorkloadSpec
    total: Mapping[str, int]


class Controller:
    """Something that a fleet does by itself. `cycle.py` lists them, and runs them in order.

    The `_changed`, `_freed` and `_reported` methods only take note, and record nothing. One that
    adds the controller to `state.woken` has it reconciled at the end of the same command.
    """

    def placement_changed(self, state: "FleetState", old: Placement | None, new: Placement) -> None:
        pass

    def node_changed(
        self, state: "FleetState", account: NodeAccount, old: RecordedNode | None
    ) -> None:
        """A node has joined, has changed, or is no longer in `state.engine.accounts`."""

    def value_changed(self, state: "FleetState", value: Value) -> None:
        """A value of any other kind has changed."""

    def room_freed(
        self, state: "FleetState", account: NodeAccount, amounts: Mapping[str, int] | None
    ) -> None:
        """A node has more room, though no placement has changed. None is an unknown amount."""

    def items_freed(self, state: "FleetState") -> None:
        """There are more volumes or devices to claim, though no placement has changed."""

    def gateway_reported(self, state: "FleetState", service: Key) -> None:
        """A gateway of that service has reported, or is gone."""

    def followed(self, state: "FleetState") -> None:
        """The changes so far were another fleet's, which has acted on them: drop the notes of them."""

    def reconcile(self, state: "FleetState") -> None:
        """Act on what it has noted."""

    def tick(self, state: "FleetState") -> None:
        """Act on the time that has passed, and on what it has noted."""
        self.reconcile(state)


class FleetState:
    def __init__(
        self, engine: Engine, journal: Journal, timing: Timing, sharing: SharingSettings
    ) -> None:
        self.lock = RLock()
        self._changed, self._waiters = Condition(self.lock), 0
        self.engine = engine
        self.journal = journal
        self.timing = timing
        self.sharing = sharing
        self.woken: set[Controller] = set()
        self.set_controllers(())

        # Stored: only `apply` and the `record` methods change these. The nodes are in the engine.
        self._tables: dict[type, dict[Any, Any]] = {kind.type: {} for kind in kinds.KINDS}
        self.placements: dict[Key, Placement] = self.table(Placement)  # in the order of their ids
        self.ended: OrderedDict[Key, Placement] = OrderedDict()  # oldest first
        self.rollouts: Mapping[str, Rollout] = self.table(Rollout)
        self.gateways: Mapping[Key, Gateway] = self.table(Gateway)
        self.gangs: Mapping[Key, GangRecord] = self.table(GangRecord)
        self.deployments: Mapping[Key, DeploymentRecord] = self.table(DeploymentRecord)
        engine.tenants = self.table(Tenant)

        # Indexes of those.
        self.tree = Tree(engine.tenants)
        self.quotas = Quotas(self.tree, sharing.default_quota)
        self.guarantees = Guarantees(self.tree, engine)
        self.guarantees.is_counting = sharing.queue_order == "fair"
        self.time_limited = 0  # placements on nodes that have a time limit
        self.services = ServiceIndex()
        self.count_by_state: dict[State, int] = dict.fromkeys(get_args(State), 0)  # of `placements`
        self.queued_by_tenant: Counter[str | None] = Counter()
        self.recorded: dict[str, RecordedNode] = {}
        self.held: dict[str, int] = {}  # nodes with a hold, and the change that made the first
        # Nodes with a held GPU, and the last change of those holds.
        self.gpus_held: dict[str, int] = {}
        self.down: set[str] = set()  # nodes

        # Known only in memory.
        self.started_at = timing.monotonic()
        self.agents = AgentReports()
        self.gateway_reports: dict[Key, GatewayReport] = {}
        self.external = ExternalReports()
        self.aged: dict[str | None, Aged] = {}  # by tenant
        self.tried_id: float = math.inf  # of the waiter that is being tried. A request is younger.
        self.failed_on: dict[int, set[str]] = {}  # by id: the nodes where its replacements failed
        self.disruptions_left: Counter[str] = Counter()  # by budget: how many may be preempted

    def set_controllers(self, controllers: Sequence[Controller]) -> None:
        self._controllers, ignores = controllers, Controller.placement_changed
        self._watching_placements = [
            c.placement_changed for c in controllers if type(c).placement_changed is not ignores
        ]

    def wait_for_change(self, seconds: float) -> None:
        """With the lock held, wait until a placement changes or that time has passed."""
        self._waiters += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._waiters -= 1

    # Finding

    def table(self, kind: type[V]) -> dict[Any, V]:
        """The values of one kind, by key."""
        return self._tables[kind]

    def node(self, name: str) -> NodeAccount:
        account = self.engine.accounts.get(name if type(name) is str else fields.name(name))
        if account is None:
            raise NotFound(f"there is no node {quote(name)}")
        return account

    def find(self, name: str, tenant: str | None, id: int | None) -> Placement | None:
        placement = self.placements.get(key_from(name, tenant))
        if id is not None:
            id = fields.field("id", fields.whole, id, -limits.AMOUNT, limits.AMOUNT)
            if placement is not None and placement.id != id:
                raise Superseded(f"{quote(name)} is now placement {placement.id}, not {id}")
        return placement

    def placement(self, name: str, tenant: str | None, id: int | None) -> Placement:
        """The live placement of that name, or else the one that ended lately."""
        placement = self.find(name, tenant, id) or self.ended.get(key_from(name, tenant))
        if placement is None:
            owner = "" if tenant is None else f" of tenant {quote(tenant)}"
            raise NotFound(f"there is no workload {quote(name)}{owner}")
        return placement

    def members_of(self, record: GangRecord) -> list[Placement]:
        """Those that have not ended."""
        found = (self.placements.get(key_of(member)) for member in record.gang.members)
        return [member for member in found if member and member.gang == record.gang.name]

    def next_change(self) -> int:
        """A placement's id is the number of the change that made it, so none comes twice."""
        return self.journal.last + 1

    # Changing

    def record(self, value: V, cause: str) -> V:
        """Make one change."""
        self.apply(self.journal.add(cause, value))
        return value

    def record_booked(self, placement: Placement, cause: str) -> None:
        """`record`, for a placement that a transaction has charged already."""
        self.journal.add(cause, placement)
        self.engine.learn(placement)
        self._index_placement(
            self.placements.get((placement.tenant, placement.workload)), placement
        )

    def record_node(
        self, account: NodeAccount, cause: str, now: NodeState | None = None
    ) -> NodeState:
        """`record`, for a node that a command has changed through the engine already."""
        self.journal.add(cause, now := now or account.state())
        self._index_node(account)
        return now

    def apply(self, change: Change) -> None:
        """Take a change record, whether this fleet has just made it, stored it, or follows another."""
        value, self.journal.last = change.value, change.number
        if isinstance(value, Placement):
            self._apply_placement(value)
        elif isinstance(value, NodeState):
            self._apply_node(value, is_gone=change.gone)
        else:
            table, key = self._tables[type(value)], kinds.BY_TYPE[type(value)].key(value)
            old, table[key] = table.get(key), value
            if isinstance(value, Tenant):
                self._index_tenant(old or Tenant(value.name), value)
            if change.gone:
                del table[key]
            for controller in self._controllers:
                controller.value_changed(self, value)

    def charge(self, placement: Placement) -> None:
        """Take room and quota. Only a transaction and `apply` call this, and `refund`."""
        self.engine.charge(placement)
        if placement.tenant is not None or self.guarantees.is_counting:
            self._count(placement, 1)

    def refund(self, placement: Placement) -> None:
        self.engine.refund(placement)
        if placement.tenant is not None or self.guarantees.is_counting:
            self._count(placement, -1)

    def describe_node(self, account: NodeAccount, machine: Machine) -> None:
        """Its labels and its tenant decide what its workloads count for."""
        has_moved = machine.address != account.machine.address
        with self._recounting(account):
            self.engine.update_node(account, machine)
        if has_moved:
            self.items_freed()  # its ports, for the other nodes at its old address

    @contextmanager
    def _recounting(self, account: NodeAccount) -> Iterator[None]:
        for placement in account.placements.values():
            self._count(placement, -1)
        yield
        for placement in account.placements.values():
            self._count(placement, 1)

    def _count(self, placement: Placement, sign: int) -> None:
        machine = self.engine.account_of(placement).machine
        # A replica that is lost with its node leaves its quota to its replacement.
        is_spared = placement.node in self.down and deployment_of(placement)
        if placement.tenant is not None and not is_spared:
            self.quotas.count(placement, machine.labels, sign)
        # Guarantees are shares of the shared nodes, and shrink when one is down. So does the use of them.
        if (
            self.guarantees.is_counting
            and machine.tenant is None
            and placement.node not in self.down
        ):
            self.guarantees.count(placement, sign)

    def _index_tenant(self, old: Tenant, new: Tenant) -> None:
        quotas, guarantees = self.quotas, self.guarantees
        self.tree.has_parents |= new.parent is not None
        if new.node_quotas:
            quotas.has_node_quotas, self.engine.quota_filters = True, quotas.node_filters
        guarantees.settings_changed()
        is_regrouped = (old.parent, old.node_quotas.keys()) != (new.parent, new.node_quotas.keys())
        if (new.guarantee and not guarantees.is_counting) or (
            is_regrouped and (quotas.held[new.name] or guarantees.use[new.name])
        ):
            guarantees.is_counting |= bool(new.guarantee)
            quotas.clear()
            guarantees.clear()
            for account in self.engine.accounts.values():
                for placement in account.placements.values():
                    self._count(placement, 1)

    def room_freed(self, account: NodeAccount, amounts: Mapping[str, int] | None) -> None:
        for controller in self._controllers:
            controller.room_freed(self, account, amounts)

    def items_freed(self) -> None:
        for controller in self._controllers:
            controller.items_freed(self)

    def gateway_reported(self, service: Key) -> None:
        for controller in self._controllers:
            controller.gateway_reported(self, service)

    def _apply_placement(self, new: Placement) -> None:
        old = self.placements.get((new.tenant, new.workload))
        is_charged = new.node is not None and new.state != "ended"
        if old is None or old.node is None:
            if is_charged:
                self.engine.columns.track(new.request.resources)
                self.charge(new)
                self.engine.learn(new)
        elif is_charged and (new.gpu_share, new.preempted_by) == (old.gpu_share, old.preempted_by):
            self.engine.update(old, new)
        else:
            self.refund(old)
            if is_charged:
                self.charge(new)
        self._index_placement(old, new)

    def _index_placement(self, old: Placement | None, new: Placement) -> None:
        key = new.tenant, new.workload
        if old is None:
            self.ended.pop(key, None)
        else:
            self.count_by_state[old.state] -= 1
            if old.state == "queued":
                self.queued_by_tenant[old.tenant] -= 1
                if not self.queued_by_tenant[old.tenant]:
                    del self.queued_by_tenant[old.tenant]
            if self._waiters:
                self._changed.notify_all()
        if new.state == "ended":
            self.placements.pop(key, None)
            self.ended[key] = new
            if (new.port or new.rank) and (account := self.engine.accounts.get(new.node or "")):
                self.engine.ports.note_freed(new, account)
            if len(self.ended) > MOST_ENDED:
                self.ended.popitem(last=False)
        else:
            self.placements[key] = new
            self.count_by_state[new.state] += 1
            if new.state == "queued":
                self.queued_by_tenant[new.tenant] += 1
        life = spec_in(new).life
        if life.time_limit is not None and new.node is not None:
            self.time_limited += (new.state != "ended") - (old is not None and old.node is not None)
        if life.service is not None:
            self.services.update((new.tenant, life.service), new, self.journal.last)
        for placement_changed in self._watching_placements:
            placement_changed(self, old, new)

    def _apply_node(self, node: NodeState, *, is_gone: bool) -> None:
        engine, machine = self.engine, parts_of(node.node)[0]
        engine.check_resource_limit(machine.capacity)
        account = engine.accounts.get(node.name) or engine.add_node(node.name, machine)
        if machine != account.machine:
            self.describe_node(account, machine)
        engine.load_condition(account, node)
        if is_gone:
            engine.remove_node(account)
        self._index_node(account)

    def _index_node(self, account: NodeAccount) -> None:
        name, is_there = account.name, account.name in self.engine.accounts
        old = self.recorded.pop(name, None)
        if is_there:
            self.recorded[name] = RecordedNode(
                account.machine,
                account.status,
                account.holds,
                account.planned,
                account.untracked,
                account.gpu_holds,
            )
        else:
            self.agents.listed_as_of.pop(name, None)
            self.agents.foreign_gpu_use.pop(name, None)
        if (is_there and account.status == "down") != (name in self.down):
            with self._recounting(account):
                self.down ^= {name}
        if is_there and account.holds:
            self.held.setdefault(name, self.journal.last)
        else:
            self.held.pop(name, None)
        if not (is_there and account.gpu_holds):
            self.gpus_held.pop(name, None)
        elif old is None or old.gpu_holds != account.gpu_holds:
            self.gpus_held[name] = self.journal.last
        if is_there and account.heartbeat and account.status != "down":
            self.agents.last_heartbeat.setdefault(name, self.timing.monotonic())
        else:
            self.agents.last_heartbeat.pop(name, None)
        self.services.node_changed(account.placements.values(), self.journal.last)
        for controller in self._controllers:
            controller.node_changed(self, account, old)


def key_from(name: object, tenant: object) -> Key:
    """Read as a `Workload` reads them, or a release by the number 7 would miss the name "7"."""
    if type(name) is str and (tenant is None or type(tenant) is str):
        return tenant, name
    return fields.optional("tenant", fields.name, tenant), fields.field("name", fields.name, name)
