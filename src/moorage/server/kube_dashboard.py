"""The dashboard of `moorage kube schedule`: the server's own pages and routes, over the scheduler's fleet.

That fleet calls a workload by its pod's uid, and a gang by a number. Here they get the pod's and the
group's names, on the way in and on the way out. Nothing is stored, so there is no history or usage.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from aiohttp import web

from moorage.fleet.changes import Change
from moorage.formats import wire
from moorage.kube.scheduler import Scheduler
from moorage.model.access import digest
from moorage.model.errors import MoorageError, Unavailable
from moorage.model.records import Placement
from moorage.model.workload import Key
from moorage.server.http import dispatch, pages
from moorage.server.http.asgi import HttpResponse, Message, Stream
from moorage.server.http.calls import READERS, Call, Route
from moorage.server.http.limits import Limits
from moorage.server.leadership import rows
from moorage.server.leadership.feed import EventFeed
from moorage.server.leadership.leader_state import LeaderState
from moorage.server.leadership.stored_state import StoredState
from moorage.server.routes import ROUTES, dashboard_lists
from moorage.server.settings import Settings
from moorage.store.base import Snapshot

EVENTS_KEPT = 10_000
MOST_CALLS = 200  # open at once
NOT_LEADING = "this scheduler does not hold the Lease: another does, or it cannot reach Kubernetes"

# What the pages ask of the API, beside their own routes. None of these changes the fleet.
_OF_THE_API = {
    "GET /v1/whoami", "GET /v1/nodes/{name}", "GET /v1/workloads/{name}", "GET /v1/gangs/{name}",
    "GET /v1/waiting", "GET /v1/shares", "POST /v1/explain",
}  # fmt: skip
_FLEET_NAME = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:/\d+)?|gang#\d+")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class SchedulerState(LeaderState):
    """What the routes read, while one `Scheduler` leads."""

    is_kubernetes = True

    def __init__(self, scheduler: Scheduler, secret: str) -> None:
        stored = StoredState(Settings(events_kept=EVENTS_KEPT), Snapshot(0, [], []))
        stored.fleet = scheduler.fleet
        super().__init__(stored)
        self.tokens.add(digest(secret), name="dashboard", role="read-only")
        self.cluster, scheduler.on_changes = scheduler.cluster, self._add
        self._workloads: dict[Key, str] = {}  # the fleet's name for each that is shown
        self._gangs: dict[Key, str] = {}

    async def wait_committed(self, *, verify: bool = False) -> None:
        if self.feed.closed or not self.cluster.is_current:
            raise Unavailable("the scheduler is not up to date with the cluster; try again")

    def _add(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change.value, Placement) and not change.gone:
                self._learn_names(change.value)
        events = [rows.stored(change, time.time(), 0)[1] for change in changes[-EVENTS_KEPT:]]
        for event in events:
            event.body = self.with_names(event.body.encode()).decode()
        if len(events) < len(changes):  # a feed has no gaps
            self.feed = EventFeed([], events[0].number - 1, EVENTS_KEPT)
        self.publish(changes, events, ())
        self._forget_names()

    def _learn_names(self, placement: Placement) -> None:
        uid, is_placeholder, index = placement.workload.partition("/")
        if pod := self.cluster.cache.pods.get(uid):
            name = _shown(pod.metadata.namespace, pod.metadata.name, placement.tenant)
            name += f"~worker-{index}" if is_placeholder else ""
            self.shown_names[placement.workload] = name
            self._workloads[placement.tenant, name] = placement.workload
            if placement.gang and (group := self.cluster.cache.group_of(pod)):
                name = _shown(group.key.namespace, group.key.name, placement.tenant)
                self.shown_names[placement.gang] = name
                self._gangs[placement.tenant, name] = placement.gang

    def _forget_names(self) -> None:
        tables = self.state.placements, self.state.ended, self.state.gangs
        if len(self.shown_names) > 2 * sum(map(len, tables)) + 1_000:
            kept = {name for table in tables for _, name in table}
            self.shown_names = {own: n for own, n in self.shown_names.items() if own in kept}
            self._workloads = {key: own for key, own in self._workloads.items() if own in kept}
            self._gangs = {key: own for key, own in self._gangs.items() if own in kept}

    def with_names(self, json: bytes) -> bytes:
        def shown(found: re.Match[bytes]) -> bytes:
            name = self.shown_names.get(found[0].decode())
            return found[0] if name is None else wire.encode(name)[1:-1]

        return _FLEET_NAME.sub(shown, json)

    def fleet_name(self, path: str, tenant: str | None, name: str) -> str:
        """A place in line is asked for by the name of a gang or a workload."""
        tables = {"workloads": [self._workloads], "gangs": [self._gangs], "nodes": []}
        asked = tables.get(path.split("/")[2], [self._gangs, self._workloads])
        return next((table[tenant, name] for table in asked if (tenant, name) in table), name)


def _shown(namespace: str, name: str, tenant: str | None) -> str:
    """A tenant may have several namespaces. The name of a Volcano group may be any text."""
    return (name if namespace == tenant else f"{namespace}:{name}").replace("/", ":")


def _blocked(call: Call) -> dict[str, Any]:
    """The pods that are not in line, since they need something that no node can give."""
    assert isinstance(call.leader, SchedulerState)
    cluster, text = call.leader.cluster, call.query.get("q", "").casefold()
    translator, blocked = cluster.cache.translator, cluster.pending.submitter.blocked

    def found() -> Iterator[tuple[str, str, str]]:
        for uid, pod in cluster.cache.pods.items():
            cause = blocked.get(uid)
            if pod.spec.scheduling_gates and pod.spec.scheduler_name == translator.scheduler:
                cause = "has a scheduling gate"
            if cause:
                tenant = translator.tenant(pod.metadata.namespace)
                name = _shown(pod.metadata.namespace, pod.metadata.name, tenant)
                if text in f"{tenant}/{name}".casefold():
                    yield tenant, name, cause

    items = list(islice(found(), dashboard_lists.ROWS + 1))
    return {"items": items[: dashboard_lists.ROWS], "more": len(items) > dashboard_lists.ROWS}


class KubeDashboard:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._leader: SchedulerState | None = None
        self._limits = Limits(MOST_CALLS, MOST_CALLS, Settings().tenant_share, lambda: False)

    def follow(self, scheduler: Scheduler | None) -> None:
        if self._leader is not None:
            self._leader.feed.close()
        self._leader = SchedulerState(scheduler, self._secret) if scheduler else None

    def routes(self) -> list[web.RouteDef]:
        served = [
            route
            for route in ROUTES
            if route.path.startswith("/dashboard/") or f"{route.method} {route.path}" in _OF_THE_API
        ]
        served.append(Route("GET", "/dashboard/blocked", _blocked, READERS, Any, query={"q": str}))
        return [
            *(web.route(route.method, route.path, self._handler(route)) for route in served),
            *(web.get(path, _constant(page)) for path, page in pages.responses().items()),
        ]

    def _handler(self, route: Route) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            try:
                if (leader := self._leader) is None:
                    raise Unavailable(NOT_LEADING)
                response = await self._call(leader, route, request)
            except MoorageError as error:
                return await _respond(request, dispatch.error_response(error))
            return await _respond(request, response, leader.with_names)

        return handler

    async def _call(
        self, leader: SchedulerState, route: Route, request: web.Request
    ) -> HttpResponse:
        path, query = dict(request.match_info), dict(request.query)
        for given in (path, query):
            if "name" in given:
                given["name"] = leader.fleet_name(route.path, query.get("tenant"), given["name"])
        url = request.rel_url.with_query(query)
        scope = {
            "path_params": path,
            "raw_path": url.raw_path.encode(),
            "query_string": url.raw_query_string.encode(),
        }

        async def receive() -> Message:
            return {"type": "http.request", "body": await request.read()}

        headers = {name.lower(): value for name, value in request.raw_headers}
        return await dispatch.handle(leader, self._limits, route, scope, headers, receive)


def _constant(response: HttpResponse) -> Handler:
    return lambda request: _respond(request, response)


async def _respond(
    request: web.Request, response: HttpResponse, rewrite: Callable[[bytes], bytes] = bytes
) -> web.StreamResponse:
    headers = {"content-type": response.content_type, **(response.headers or {})}
    if not isinstance(response.body, Stream):
        return web.Response(body=rewrite(response.body), status=response.status, headers=headers)
    stream = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):
        await stream.prepare(request)
        async for chunk in response.body.chunks:
            await stream.write(rewrite(chunk))
    return stream
