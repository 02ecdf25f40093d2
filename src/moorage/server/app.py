"""The ASGI application: the declared routes, and the few that are about the server itself."""

import time
from collections.abc import Awaitable, Callable, Collection

import structlog

from moorage.formats import wire
from moorage.formats.bodies import Health
from moorage.model.access import Token
from moorage.model.errors import MoorageError, Unavailable
from moorage.server import metrics
from moorage.server.http import asgi, dispatch, openapi, pages, problems, requests
from moorage.server.http.asgi import HttpResponse, Paths, Receive, Scope, Send
from moorage.server.http.calls import Route
from moorage.server.http.dispatch import Headers
from moorage.server.http.forwarding import Forwarder
from moorage.server.http.limits import Limits
from moorage.server.leadership.elector import LeaderElector
from moorage.server.routes import API, ROUTES

Handler = Callable[[Scope, Headers, Receive], Awaitable[HttpResponse]]

log = structlog.get_logger()


class Handlers:
    def __init__(self, elector: LeaderElector, limits: Limits) -> None:
        self._elector, self._limits = elector, limits
        self.forwarder = Forwarder(elector.settings.tls_ca)

    def of(self, route: Route) -> Handler:
        async def handler(scope: Scope, headers: Headers, receive: Receive) -> HttpResponse:
            leader = self._elector.leader
            if leader is not None:
                return await dispatch.handle(leader, self._limits, route, scope, headers, receive)
            query = b"?" + scope["query_string"] if scope["query_string"] else b""
            with self._limits.passing_on(is_essential=route.is_essential):
                body = await requests.raw_body(scope, receive, headers)
                return await self._forward(route.method, scope["raw_path"] + query, headers, body)

        return handler

    async def _forward(
        self, method: str, target: bytes, headers: Headers, body: bytes
    ) -> HttpResponse:
        elector = self._elector
        if elector.leader_url is None:
            raise Unavailable("no server leads just now; try again")
        return await self.forwarder.forward(
            elector.leader_url, elector.leader_gone, method, target, headers, body
        )

    async def healthz(self, scope: Scope, headers: Headers, receive: Receive) -> HttpResponse:
        return HttpResponse(200, wire.encode(Health("alive")))

    async def readyz(self, scope: Scope, headers: Headers, receive: Receive) -> HttpResponse:
        """This needs no token, so the cause of a failure is only in the log."""
        elector = self._elector
        if elector.leader is not None and elector.leader.writable and not elector.stopping:
            await elector.leader.wait_committed()
            return HttpResponse(200, wire.encode(Health("leading")))
        if elector.leader_url is not None and not elector.stopping:
            return HttpResponse(200, wire.encode(Health("standing by")))
        raise Unavailable("this server cannot take calls just now; its log says why")

    async def metrics(self, scope: Scope, headers: Headers, receive: Receive) -> HttpResponse:
        """Each server reports its own metrics. A standby asks the leader to check the token."""
        if (leader := self._elector.leader) is not None:
            caller, _ = dispatch.authenticate(leader, headers)
        else:
            who = await self._forward("GET", b"/v1/whoami", headers, b"")
            if who.status != 200 or not isinstance(who.body, bytes):
                return who
            caller = wire.decode(who.body, Token)
        dispatch.authorize(caller, ("admin", "read-only"))
        text = self._elector.metrics.text()
        if leader is not None:
            await leader.wait_committed()
        return HttpResponse(200, text, metrics.CONTENT_TYPE)


def _constant(response: HttpResponse) -> Handler:
    async def handler(scope: Scope, headers: Headers, receive: Receive) -> HttpResponse:
        return response

    return handler


def _problem(
    status: int, code: str, detail: str, headers: dict[str, str] | None = None
) -> HttpResponse:
    body = wire.encode(problems.plain(status, code, detail))
    return HttpResponse(status, body, problems.CONTENT_TYPE, headers)


def _no_route(method: str, allowed: Collection[str]) -> HttpResponse:
    hint, allow = (
        "/openapi.json has the routes",
        {"allow": ", ".join(sorted([*allowed, "OPTIONS"]))},
    )
    if not allowed:
        return _problem(404, "not_found", f"Not Found; {hint}")
    if method == "OPTIONS":
        return HttpResponse(204, b"", headers=allow)
    return _problem(405, "invalid_input", f"Method Not Allowed; {hint}", allow)


class Application:
    def __init__(self, elector: LeaderElector, limits: Limits) -> None:
        self._elector, handlers = elector, Handlers(elector, limits)
        self.close = handlers.forwarder.close
        own = {
            "/healthz": handlers.healthz,
            "/readyz": handlers.readyz,
            "/metrics": handlers.metrics,
            "/openapi.json": _constant(HttpResponse(200, wire.encode(openapi.description(API)))),
            **{path: _constant(response) for path, response in pages.responses().items()},
        }
        self._paths: Paths[tuple[str, Handler]] = Paths()
        for route in ROUTES:
            self._paths.add(route.method, route.path, (route.path, handlers.of(route)))
        for path, handler in own.items():
            self._paths.add("GET", path, (path, handler))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, started = scope["method"], time.perf_counter()
        by_method, scope["path_params"] = self._paths.find(scope["path"])
        if method not in by_method:
            return await asgi.respond(_no_route(method, by_method), receive, send)
        pattern, handler = by_method[method]
        try:
            response = await handler(scope, dict(scope["headers"]), receive)
        except MoorageError as error:
            response = dispatch.error_response(error)
        except Exception:
            log.exception("call failed", path=scope["path"])
            response = _problem(
                500, "internal", "this is a fault in Moorage; the log has the details"
            )
        seconds = time.perf_counter() - started
        self._elector.metrics.answered(method, pattern, response.status, seconds)
        if self._elector.settings.access_log:
            seconds = round(seconds, 6)
            log.info(
                "call", method=method, path=scope["path"], status=response.status, seconds=seconds
            )
        return await asgi.respond(response, receive, send)
