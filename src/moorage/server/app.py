"""The Litestar application: the declared routes, and the few that are about the server itself."""

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from litestar import Litestar, Request, Response
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler
from litestar.response.streaming import ASGIStreamingResponse
from litestar.types import ASGIApp, HTTPScope, Receive, Scope, Send

from moorage.formats import wire
from moorage.formats.bodies import Health
from moorage.model.access import Token
from moorage.model.errors import MoorageError, Unavailable
from moorage.server import metrics
from moorage.server.http import dispatch, openapi, pages, problems, requests
from moorage.server.http.calls import Route, Stream
from moorage.server.http.dispatch import Headers, HttpResponse
from moorage.server.http.forwarding import Forwarder
from moorage.server.http.limits import Limits
from moorage.server.leadership.elector import LeaderElector
from moorage.server.routes import API, ROUTES

Handler = Callable[[HTTPScope, Headers, Receive], Awaitable[HttpResponse]]

log = structlog.get_logger()


class Handlers:
    def __init__(self, elector: LeaderElector, limits: Limits) -> None:
        self._elector, self._limits = elector, limits
        self.forwarder = Forwarder(elector.settings.tls_ca)

    def of(self, route: Route) -> Handler:
        async def handler(scope: HTTPScope, headers: Headers, receive: Receive) -> HttpResponse:
            leader = self._elector.leader
            if leader is not None:
                return await dispatch.handle(leader, self._limits, route, scope, headers, receive)
            body = await requests.raw_body(receive, headers)
            target = scope["raw_path"] + (
                b"?" + scope["query_string"] if scope["query_string"] else b""
            )
            return await self._forward(route.method, target, headers, body)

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

    async def healthz(self, scope: HTTPScope, headers: Headers, receive: Receive) -> HttpResponse:
        return HttpResponse(200, wire.encode(Health("alive")))

    async def readyz(self, scope: HTTPScope, headers: Headers, receive: Receive) -> HttpResponse:
        """This needs no token, so the cause of a failure is only in the log."""
        elector = self._elector
        if elector.leader is not None and elector.leader.writable and not elector.stopping:
            await elector.leader.wait_committed()
            return HttpResponse(200, wire.encode(Health("leading")))
        if elector.leader_url is not None and not elector.stopping:
            return HttpResponse(200, wire.encode(Health("standing by")))
        raise Unavailable("this server cannot take calls just now; its log says why")

    async def metrics(self, scope: HTTPScope, headers: Headers, receive: Receive) -> HttpResponse:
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


def _litestar_route(
    elector: LeaderElector, method: Any, path: str, handler: Handler
) -> HTTPRouteHandler:
    """Litestar only routes, and hands over the raw ASGI call: its parsing and rendering are slower."""

    async def respond(scope: Any, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        try:
            response = await handler(scope, dict(scope["headers"]), receive)
        except MoorageError as error:
            response = dispatch.error_response(error)
        seconds = time.perf_counter() - started
        elector.metrics.answered(method, path, response.status, seconds)
        if elector.settings.access_log:
            log.info(
                "call",
                method=method,
                path=scope["path"],
                status=response.status,
                seconds=round(seconds, 6),
            )
        await _send(response, scope, receive, send)

    async def handle() -> ASGIApp:
        return respond

    return HTTPRouteHandler(
        re.sub(r"\{(\w+)\}", r"{\1:str}", path), http_method=method, status_code=200
    )(handle)


async def _send(response: HttpResponse, scope: Scope, receive: Receive, send: Send) -> None:
    status, body, content_type, extra, _ = response
    if isinstance(body, Stream):
        stream = ASGIStreamingResponse(iterator=body.chunks, media_type=content_type, headers=extra)
        return await stream(scope, receive, send)
    headers = [(name.encode(), value.encode()) for name, value in extra.items()] if extra else []
    if status != 204:
        headers += (b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    return await send({"type": "http.response.body", "body": body, "more_body": False})


def _constant(response: HttpResponse) -> Handler:
    async def handler(scope: HTTPScope, headers: Headers, receive: Receive) -> HttpResponse:
        return response

    return handler


def _on_exception(request: Request[Any, Any, Any], error: Exception) -> Response[bytes]:
    """For an unknown route or method, or else a bug."""
    if isinstance(error, HTTPException) and error.status_code < 500:
        code = "not_found" if error.status_code == 404 else "invalid_input"
        problem = problems.plain(
            error.status_code, code, f"{error.detail}; /openapi.json has the routes"
        )
    else:
        log.error("call failed", path=request.scope["path"], exc_info=error)
        problem = problems.plain(
            500, "internal", "this is a fault in Moorage; the log has the details"
        )
    headers = getattr(error, "headers", None)
    return Response(
        wire.encode(problem),
        status_code=problem.status,
        media_type=problems.CONTENT_TYPE,
        headers=headers,
    )


def application(elector: LeaderElector, limits: Limits) -> Litestar:
    handlers = Handlers(elector, limits)
    own = {
        "/healthz": handlers.healthz,
        "/readyz": handlers.readyz,
        "/metrics": handlers.metrics,
        "/openapi.json": _constant(HttpResponse(200, wire.encode(openapi.description(API)))),
        **{path: _constant(response) for path, response in pages.responses().items()},
    }
    return Litestar(
        [
            *(
                _litestar_route(elector, route.method, route.path, handlers.of(route))
                for route in ROUTES
            ),
            *(_litestar_route(elector, "GET", path, handler) for path, handler in own.items()),
        ],
        exception_handlers={Exception: _on_exception, HTTPException: _on_exception},
        on_shutdown=[handlers.forwarder.close],
        openapi_config=None,  # ours is made from the same declarations, with the constructors' fields
        logging_config=None,
    )
