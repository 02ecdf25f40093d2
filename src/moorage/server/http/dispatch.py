"""One call on the leader: authenticate, run the route, wait for the commit, respond."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from msgspec import structs

from moorage.formats import wire
from moorage.formats.bodies import Items, NodeInfo, Result
from moorage.model.access import Role, Token
from moorage.model.deployments import DeploymentState
from moorage.model.drains import DrainStatus
from moorage.model.errors import Denied, InvalidInput, MoorageError, Unavailable
from moorage.model.gangs import GangState
from moorage.model.records import Placement
from moorage.server.http import privacy, problems, requests
from moorage.server.http.asgi import HttpResponse, Receive, Scope, Stream
from moorage.server.http.calls import Call, Reply, Route
from moorage.server.http.limits import Limits, Ticket
from moorage.server.http.problems import Unauthenticated
from moorage.server.leadership import idempotency
from moorage.server.leadership.idempotency import StoredReply
from moorage.server.leadership.leader_state import LeaderState

COMMIT_SECONDS = 50e-6  # that a change takes to be stored, after its call has run

Headers = Mapping[bytes, bytes]


def error_response(error: MoorageError) -> HttpResponse:
    problem = problems.of(error)
    return HttpResponse(
        problem.status,
        wire.encode(problem),
        problems.CONTENT_TYPE,
        problems.headers(error),
    )


def authenticate(leader: LeaderState, headers: Headers) -> tuple[Token, str]:
    scheme, _, secret = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    token = leader.tokens.find(secret.strip()) if scheme.lower() == "bearer" else None
    if token is None:
        raise Unauthenticated("this needs a valid token, as 'Authorization: Bearer TOKEN'")
    return token, secret.strip()


def authorize(caller: Token, roles: tuple[Role, ...]) -> None:
    if caller.role not in roles:
        raise Denied(f"a token of the role {caller.role} may not do this")


async def handle(
    leader: LeaderState,
    limits: Limits,
    route: Route,
    scope: Scope,
    headers: Headers,
    receive: Receive,
) -> HttpResponse:
    try:
        caller, _ = authenticate(leader, headers)  # so that no body is read without a valid token
    except Unauthenticated:
        await leader.wait_committed()
        raise
    ticket = limits.ticket(caller, is_essential=route.is_essential)
    await ticket.check()
    with ticket:
        try:
            result = await _run(leader, ticket, route, scope, headers, receive)
        except MoorageError as error:
            result = error_response(error)
        await leader.wait_committed(verify=result.verify)
    return result


async def _run(
    leader: LeaderState,
    ticket: Ticket,
    route: Route,
    scope: Scope,
    headers: Headers,
    receive: Receive,
) -> HttpResponse:
    raw = await requests.raw_body(scope, receive, headers)
    await ticket.begin(len(raw))
    caller, secret = authenticate(leader, headers)  # it may have been revoked meanwhile
    authorize(caller, route.roles)
    if b"%2f" in scope["raw_path"].lower():
        raise InvalidInput("a name cannot have /")
    if route.writes and not leader.writable:
        raise Unavailable("the store takes no writes; nothing was changed")
    began, before = monotonic(), leader.state.journal.last
    try:
        query, body = requests.query(route, scope["query_string"]), requests.body(route, raw)
        call = Call(leader, caller, secret, scope["path_params"], query, headers, body, ticket)
        if not route.waits:
            result = _run_idempotent(call, route, scope, raw)
    finally:
        numbers = range(before + 1, leader.state.journal.last + 1)
        ticket.charge(monotonic() - began + COMMIT_SECONDS * len(numbers))
    if route.waits:
        result = await ticket.charging(_run_held(call, route))
    elif numbers:
        leader.history.note_call(numbers, call.caller_label, caller.tenant, route.function.__name__)
    return result._replace(verify=True) if call.verify else result


async def _run_held(call: Call, route: Route) -> HttpResponse:
    return _encode(call, await route.function(call))


def _run_idempotent(call: Call, route: Route, scope: Scope, raw: bytes) -> HttpResponse:
    """Nothing is awaited here, so a reply is stored in the same commit as its call's changes."""
    leader, caller, headers = call.leader, call.caller, call.headers
    if not (route.idempotency_key and b"idempotency-key" in headers):
        return _encode(call, route.function(call))
    key = (
        f"{caller.tenant or ''}/{idempotency.fingerprint(caller.role, headers[b'idempotency-key'])}"
    )
    request = idempotency.fingerprint(
        route.method, scope["path"], scope["query_string"], headers.get(b"if-match", b""), raw
    )
    if earlier := leader.replies.find(key, request):
        return _replay(call, route, earlier)
    result = _encode(call, route.function(call))
    assert isinstance(result.body, bytes)
    leader.replies.add(key, request, result.body)
    return result


def _encode(call: Call, result: Any) -> HttpResponse:
    if isinstance(result, Stream):
        result = Stream(call.ticket.stream(result.chunks))
        return HttpResponse(200, result, "text/event-stream", {"cache-control": "no-store"})
    value, status = result if isinstance(result, Reply) else (result, 200)
    if value is None:
        return HttpResponse(204, b"")
    if call.caller.tenant is not None:
        value = privacy.as_seen_by(call.caller.tenant, value)
    tag = {"etag": f'"{value.id}"'} if isinstance(value, Placement) and value.id else None
    body = wire.encode(value)
    if call.caller.role == "read-only":  # any other is sent only what is its own
        body = wire.without_secrets(body)
    return HttpResponse(status, body, headers=tag)


def _replay(call: Call, route: Route, earlier: StoredReply) -> HttpResponse:
    """The stored reply, brought up to date: acting on a stale placement could overbook its node."""
    if not earlier.body:
        return _encode(call, None)
    value = wire.decode(earlier.body, route.returns)
    if isinstance(value, Placement):
        value = _current_placement(call.leader, value)
    elif isinstance(value, Items):
        value = Items([_current_item(call.leader, item) for item in value.items])
    elif isinstance(value, GangState):
        value = _current_gang(call.leader, value)
    elif isinstance(value, DeploymentState):
        value = call.fleet.deployment(value.name, tenant=value.tenant)
    elif isinstance(value, DrainStatus):
        value = call.verify_if_drained(call.fleet.drain_status(value.node, gpus=value.gpus or None))
    elif isinstance(value, NodeInfo):
        value = call.node_info(call.fleet.node(value.name))
    return _encode(call, Reply(value, 202 if getattr(value, "state", "") == "queued" else 200))


def _current_item(leader: LeaderState, then: Placement | Result) -> Placement | Result:
    if isinstance(then, Placement):
        return _current_placement(leader, then)
    return Result(_current_placement(leader, then.placement)) if then.placement else then


def _current_gang(leader: LeaderState, then: GangState) -> GangState:
    if (then.tenant, then.name) in leader.state.gangs:
        now = leader.fleet.gang(then.name, tenant=then.tenant)
        if {member.id for member in now.placements} & {member.id for member in then.placements}:
            return now
    return structs.replace(then, state="ended", placements=(), expected_start=None)


def _current_placement(leader: LeaderState, then: Placement) -> Placement:
    key = then.tenant, then.workload
    now = leader.state.placements.get(key) or leader.state.ended.get(key)
    return now if now is not None and now.id == then.id else structs.replace(then, state="ended")
