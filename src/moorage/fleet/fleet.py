"""`Fleet`: the one way in. Each method takes the lock, and hands over to one command."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from moorage.fleet import lifecycle, nodes, placing, questions
from moorage.fleet.changes import Change, Journal
from moorage.fleet.state import FleetState
from moorage.model import fields, limits, profiles
from moorage.model import tenant as tenants
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional
from moorage.model.node import Node, Report, Status, parts_of
from moorage.model.profiles import Admission
from moorage.model.quantities import Quantity
from moorage.model.records import Explanation, Hold, NodeState, Placement, Ranked, State
from moorage.model.tenant import Tenancy, Tenant
from moorage.model.workload import Workload
from moorage.placement import strategies
from moorage.placement.engine import Engine
from moorage.placement.strategies.custom import Scorer


class Fleet:
    """Nodes, the workloads on them, and exact books of what is free.

    Every method is atomic, also under threads, and one that raises changes nothing. A workload is
    named by `name` and `tenant`. Where `id` is given, the call applies to that placement only.

    `reserved`, `overcommit`, `paused_weight` and `admission` override the profile, resource by
    resource. `history` is how many change records are kept.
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
    ) -> None:
        settings = profiles.profile(
            profile,
            reserved=reserved,
            overcommit=overcommit,
            paused_weight=paused_weight,
            admission=admission,
        )
        chosen = settings.default_strategy if strategy is None else strategy
        joining = list(nodes)
        self._state = FleetState(
            Engine(settings, field("strategy", strategies.strategy, chosen)),
            Journal(field("history", fields.whole, history, 0, 10**9)),
        )
        self._lock = self._state.lock
        self._state.engine.expect(len(joining))
        for index, node in enumerate(joining):
            field(f"nodes[{index}]", parts_of, node)
            if node.name in self._state.engine.books:
                raise InvalidInput(f"{node.name!r} is given twice", ("nodes", index, "name"))
            self.put_node(node)

    # Placing

    def place(self, workload: Workload) -> Placement:
        """Book room on the best node, as `reserved`. Raises `Unplaceable` if there is none.

        The same request again gets the same placement. Another under its name is a `Conflict`.
        """
        with self._lock:
            return placing.place(self._state, workload)

    def place_all(self, gang: Iterable[Workload]) -> list[Placement]:
        """Place a gang, whole or not at all."""
        members = list(gang)
        with self._lock:
            return placing.place_all(self._state, members)

    def adopt(
        self,
        workload: Workload,
        node: str,
        *,
        state: State = "running",
        gpus: Sequence[int] | None = None,
        gpu_share: int | None = None,
    ) -> Placement:
        """Enter a workload that is on `node` already. It is charged even if that overbooks."""
        with self._lock:
            return placing.adopt(self._state, workload, node, state, gpus, gpu_share)

    # Asking

    def peek(self, workload: Workload) -> Placement:
        """What `place` would return or raise."""
        with self._lock:
            return questions.peek(self._state, workload)

    def explain(self, workload: Workload) -> Explanation:
        """Where one more workload like this would go, and what ruled out each other node."""
        with self._lock:
            return questions.explain(self._state.engine, workload)

    def rank(self, workload: Workload) -> list[Ranked]:
        """Every ready node that the tenant may know of, by its `score`, best first."""
        with self._lock:
            return questions.rank(self._state.engine, workload)

    def capacity(self, workload: Workload, *, limit: int | None = None) -> int | None:
        """How many more like this `place` would take now, up to `limit`. None if without end."""
        limit = optional("limit", fields.whole, limit, 1, limits.AMOUNT)
        with self._lock:
            return questions.capacity(self._state, workload, limit)

    def stranded(self, workloads: Iterable[Workload], resource: str = "gpu") -> int:
        """The free `resource` that has no room for a request, averaged over those that want it."""
        sample = list(workloads)
        with self._lock:
            return questions.stranded(self._state.engine, sample, resource)

    # A workload's life

    def confirm(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Say that a reserved workload is running."""
        return self._apply("confirm", name, tenant, id)

    def pause(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Charge a running workload at the profile's paused weights."""
        return self._apply("pause", name, tenant, id)

    def resume(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        elsewhere: bool = False,
    ) -> Placement:
        """Charge a paused workload in full again, or raise `Unplaceable` and leave it paused.

        With `elsewhere`, one that its own node refuses gets a new placement on another.
        """
        with self._lock:
            return lifecycle.resume(self._state, self._state.placement(name, tenant, id), elsewhere)

    def stop(self, name: str, *, tenant: str | None = None, id: int | None = None) -> Placement:
        """Ask for a workload to be stopped. It stays charged until it is released."""
        return self._apply("stop", name, tenant, id)

    def release(
        self,
        name: str,
        *,
        tenant: str | None = None,
        id: int | None = None,
        cause: Literal["released", "failed"] = "released",
    ) -> Placement | None:
        """Say that a workload is gone, and free its room. None if it was gone already."""
        if cause != "released":
            cause = field("cause", fields.choice, cause, ("released", "failed"), "cause")
        with self._lock:
            placement = self._state.find(name, tenant, id)
            return placement and lifecycle.end(self._state, placement, cause)

    def _apply(self, verb: str, name: str, tenant: str | None, id: int | None) -> Placement:
        with self._lock:
            return lifecycle.apply(self._state, verb, self._state.placement(name, tenant, id))

    # Nodes and tenants

    def put_node(self, node: Node) -> NodeState:
        """Add a node, or describe one anew. Its workloads, holds and place in ties stay."""
        with self._lock:
            return nodes.put(self._state, node)

    def remove_node(self, name: str, *, force: bool = False) -> None:
        """Remove a node that holds nothing. With `force`, its workloads end as failed."""
        with self._lock:
            nodes.remove(self._state, self._state.book(name), force)

    def report(
        self,
        name: str,
        *,
        status: Status | None = None,
        missed_beats: int | None = None,
        used: Mapping[str, Quantity] | None = None,
        cached: Sequence[str] | None = None,
    ) -> NodeState:
        """Take news of a node. Whatever is left out, a resource of `used` too, stays as it was."""
        news = Report.parse(status, missed_beats, used, cached)
        with self._lock:
            return nodes.report(self._state, self._state.book(name), news)

    def drain(self, name: str, *, owner: str = "admin", reason: str = "") -> NodeState:
        """Put a hold on a node, so that nothing new is placed there."""
        hold = Hold(field("owner", fields.name, owner), field("reason", fields.text, reason))
        with self._lock:
            return nodes.drain(self._state, self._state.book(name), hold)

    def undrain(self, name: str, *, owner: str = "admin", force: bool = False) -> NodeState:
        """Lift this owner's hold, or with `force` everyone's."""
        with self._lock:
            return nodes.undrain(self._state, self._state.book(name), owner, force)

    def put_tenant(self, name: str, *, tenancy: Tenancy = "shared", locked: bool = False) -> Tenant:
        """Set the default tenancy of a tenant's workloads. If `locked`, it overrules their own."""
        tenant = Tenant(
            field("name", fields.name, name),
            field("tenancy", tenants.tenancy, tenancy),
            field("locked", fields.flag, locked),
        )
        with self._lock:
            if self._state.engine.tenants.get(tenant.name) != tenant:
                self._state.engine.tenants[tenant.name] = tenant
                self._state.journal.add("updated", tenant)
        return tenant

    # Looking

    def node(self, name: str) -> NodeState:
        with self._lock:
            return self._state.book(name).state()

    def nodes(self) -> list[NodeState]:
        """Every node, in the order of joining."""
        with self._lock:
            return [book.state() for book in self._state.engine.books.values()]

    def placement(self, name: str, *, tenant: str | None = None) -> Placement:
        with self._lock:
            return self._state.placement(name, tenant, None)

    def placements(self) -> list[Placement]:
        """Every tenant's placements, oldest first."""
        with self._lock:
            return list(self._state.placements.values())

    def tenants(self) -> list[Tenant]:
        """The tenants that have settings."""
        with self._lock:
            return list(self._state.engine.tenants.values())

    def changes(self, after: int = 0) -> list[Change]:
        """The change records with a number above `after`. Raises `HistoryGone` if any is lost."""
        with self._lock:
            return self._state.journal.after(after)

    @property
    def last_change(self) -> int:
        """The number of the newest change record. Read it, then list, then follow `changes`."""
        with self._lock:
            return self._state.journal.last


def state_of(fleet: Fleet) -> FleetState:
    """The inside of a fleet, for Moorage's own layers. It is not part of the public surface."""
    return fleet._state
