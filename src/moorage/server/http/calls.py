"""What a route is, and what its function is given: one call, with the caller's rights applied."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from moorage.fleet.drain import external
from moorage.fleet.fleet import Fleet
from moorage.formats.bodies import NodeInfo
from moorage.model import fields
from moorage.model.access import Role, Token
from moorage.model.drains import DrainStatus
from moorage.model.errors import Denied, InvalidInput, NotFound
from moorage.model.fields import quote
from moorage.model.records import NodeState
from moorage.server.http.limits import Ticket
from moorage.server.leadership.leader_state import LeaderState

F = TypeVar("F", bound=Callable[..., Any])

ADMIN: tuple[Role, ...] = ("admin",)
OWNERS: tuple[Role, ...] = ("admin", "tenant")
READERS: tuple[Role, ...] = ("admin", "tenant", "read-only")

TENANT = {"tenant": str}  # the query by which an administrator names one
MAX_WAIT = 60  # seconds of a long poll


class Reply(NamedTuple):
    """What a route returns to choose a status other than 200."""

    value: Any
    status: int = 200


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    function: Callable[["Call"], Any]
    roles: tuple[Role, ...]
    returns: Any
    body: Any = None
    query: Mapping[str, type] = field(default_factory=dict)
    statuses: tuple[int, ...] = (200,)
    writes: bool = False
    idempotency_key: bool = False  # a repeat with the same Idempotency-Key gets the stored reply
    if_match: bool = False
    is_essential: bool = False  # limited apart from the caller's other calls: see `limits.py`
    waits: bool = False


ROUTES: list[Route] = []


def route(request: str, roles: tuple[Role, ...], returns: Any, **options: Any) -> Callable[[F], F]:
    """Declare `"METHOD /path"`. The app, the OpenAPI description and the tests all read this."""
    method, path = request.split()

    def declare(function: F) -> F:
        options.setdefault("writes", method != "GET")
        options.setdefault("idempotency_key", options["writes"])
        waits = inspect.iscoroutinefunction(function)
        ROUTES.append(Route(method, path, function, roles, returns, waits=waits, **options))
        return function

    return declare


@dataclass(slots=True)
class Call:
    leader: LeaderState
    caller: Token
    secret: str
    path: Mapping[str, str]
    query: Mapping[str, Any]
    headers: Mapping[bytes, bytes]
    body: Any
    ticket: Ticket
    verify: bool = False  # the answer must not come from a server that has been deposed

    @property
    def fleet(self) -> Fleet:
        return self.leader.fleet

    def verify_if_drained(self, status: DrainStatus) -> DrainStatus:
        """Pass every drain status through here: only a confirmed leader may report "drained"."""
        self.verify |= status.state == "drained"
        return status

    def node_info(self, node: NodeState) -> NodeInfo:
        state = self.leader.state
        drain = self.verify_if_drained(self.fleet.drain_status(node.name)) if node.holds else None
        heard = state.agents.last_heartbeat.get(node.name) if node.holds else None
        return NodeInfo(
            **structs.asdict(node),
            credential=self.leader.tokens.credential(node.name),
            drain=drain,
            links=tuple(external.links(state, state.node(node.name))),
            heard_at=heard and state.timing.wall_time(heard),
        )

    def hold_owners(self, name: str) -> set[str]:
        """Of every hold that lifting or removing could end, whether or not it has begun."""
        node = self.fleet.node(name)
        return {hold.owner for hold in (*node.holds, *node.planned_holds)} | {
            hold.owner for hold in node.gpu_holds
        }

    @property
    def caller_label(self) -> str:
        """The caller's token, as it is recorded with a fence."""
        return f"{self.caller.name[:200]} ({self.caller.id})"

    @property
    def is_tenant_scoped(self) -> bool:
        """Whether the caller may see only its own part of the fleet."""
        return self.caller.role not in ("admin", "read-only")

    @property
    def tenant(self) -> str | None:
        """A tenant's token implies its tenant. An administrator passes one."""
        return self.own_tenant(self.query.get("tenant"))

    def own_tenant(self, named: str | None) -> str | None:
        if not self.is_tenant_scoped:
            return named
        if named not in (None, self.caller.tenant):
            raise Denied(f"this token is not of the tenant {quote(named)}")
        return self.caller.tenant

    def tenant_of(self, named: str | None) -> str | None:
        """The tenant of a call whose body names one, which must agree with the query and token."""
        if named is not None and self.own_tenant(named) != (self.tenant or named):
            raise InvalidInput("differs from the tenant in the query; give one", ("tenant",))
        return self.tenant or named

    @property
    def id(self) -> int | None:
        """The placement that `If-Match` asks for."""
        given = self.headers.get(b"if-match", b"*").decode("latin-1").strip()
        return (
            None
            if given == "*"
            else fields.field("If-Match", fields.whole, given.strip('"'), 0, 2**53)
        )

    def node_name(self) -> str:
        """The full name of the node in the path. A tenant's own start with `<tenant>.`."""
        name, tenant = self.path["name"], self.caller.tenant
        if tenant is None or name.startswith(f"{tenant}."):
            return name
        account = self.leader.state.engine.accounts.get(name)
        return (
            name if account is not None and account.machine.tenant == tenant else f"{tenant}.{name}"
        )

    def node(self) -> str:
        """The node in the path. Raises `NotFound` also for one that the caller may not see."""
        name = self.node_name()
        if self.caller.role == "node" and name != self.caller.node:
            raise Denied("a node's credential is good for that node only")
        account = self.leader.state.engine.accounts.get(name)
        if account is None or (
            self.caller.role == "tenant" and account.machine.tenant != self.caller.tenant
        ):
            raise NotFound(f"there is no node {quote(name)}")
        return name
