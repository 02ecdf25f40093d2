"""Workloads' logs, which stay on their nodes."""

from moorage.formats.bodies import Items, LogAnswers, LogRequest
from moorage.model.errors import Conflict
from moorage.model.fields import quote
from moorage.model.programs import Log
from moorage.server.http.calls import MAX_WAIT, OWNERS, TENANT, Call, route


@route("GET /v1/workloads/{name}/logs", OWNERS, Log, query=TENANT | {"after": int}, if_match=True)
async def logs(call: Call) -> Log:
    """The end of a workload's output, or with `after` what follows that offset."""
    state = call.leader.state
    found = state.placement(call.path["name"], call.tenant, call.id)
    if found.node is None:
        return Log("", 0, found.state == "ended")
    if (account := state.engine.accounts.get(found.node)) is None or not account.machine.runner:
        raise Conflict(f"{quote(found.workload)} has no log: only an agent with --run keeps one")
    log = await call.leader.logs.ask(account.name, found, call.query.get("after"))
    return Log(log.text, log.next, log.is_over and found.state == "ended")


@route(
    "POST /v1/nodes/{name}/logs",
    ("node",),
    Items[LogRequest],
    body=LogAnswers,
    query={"wait": int},
    writes=False,
)
async def serve_logs(call: Call) -> Items[LogRequest]:
    """For an agent: answer the last request for a log, and wait for the next."""
    wait = min(call.query.get("wait", 0), MAX_WAIT)
    return Items(await call.leader.logs.exchange(call.node(), call.body.answer, wait))
