"""The requests that the gateway answers itself: those under `/-/`, and the list of models."""

import asyncio
from typing import Any

import msgspec
from msgspec import Struct

from moorage.gateway import metrics
from moorage.gateway.body import prompts
from moorage.gateway.http import headers, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.requests import Request
from moorage.gateway.proxy import Proxy
from moorage.gateway.upstream import model_listings
from moorage.gateway.upstream.backend import Backend
from moorage.routing import WorkerState

MODELS = model_listings.PATH
PREFIXES = (b"/-/", MODELS)
MAX_PROBED = 64  # workers, for their models


class _Listing(Struct):
    data: list[dict[str, Any]]


def is_local(request: Request) -> bool:
    is_listing = request.path == MODELS and request.method in (b"GET", b"HEAD")
    return request.path.startswith(b"/-/") or (
        is_listing and headers.WORKER not in request.consumed
    )


async def serve(proxy: Proxy, request: Request) -> LocalReply:
    if request.method not in (b"GET", b"HEAD"):
        return local_replies.error(405, "method_not_allowed", "use GET", b"allow: GET, HEAD\r\n")
    match request.path:
        case b"/-/healthz":
            return local_replies.json({"status": "alive"})
        case b"/-/readyz":
            has_worker = any(
                state.ready and not state.inhibited and state.worker.role != "prefill"
                for state in proxy.router.workers()
            )
            if has_worker or proxy.backends.hold_for(None):  # at zero replicas, a request wakes one
                return local_replies.json({"status": "ready"})
            return local_replies.error(503, "no_worker", "no worker is in service")
        case b"/-/workers":
            backends, states = proxy.backends.by_name, proxy.router.workers()
            return local_replies.json(
                {"workers": [_status(state, backends[state.worker.name]) for state in states]}
            )
        case b"/-/metrics":
            return LocalReply(200, metrics.text(proxy), metrics.CONTENT_TYPE)
        case b"/v1/models":
            return await _models(proxy, request)
    return local_replies.error(
        404, "not_found", "under /-/ there are healthz, readyz, workers and metrics"
    )


def _status(state: WorkerState, backend: Backend) -> dict[str, object]:
    if state.ejected:
        health = "ejected"
    elif state.inhibited or not state.ready:
        health = "down"
    else:
        health = "passed over" if state.overloaded else "healthy"
    return {
        "name": state.worker.name,
        "health": health,
        "in_flight": state.in_flight,
        "recent_errors": state.recent_errors,
        "ejections": state.ejections,
        "role": state.worker.role,
        "others": state.others,
        "slowness": state.slowness,
        "sources": backend.sources.shown,
    }


async def _models(proxy: Proxy, request: Request) -> LocalReply:
    """The declared models, and those that each worker with none declared lists when it is asked."""
    workers = proxy.router.workers()
    merged: dict[str, dict[str, Any]] = {
        model: {"id": model, "object": "model", "created": 0, "owned_by": "moorage"}
        for models in (
            *(worker.worker.models for worker in workers),
            proxy.backends.expected_models(),
        )
        for model in models
    }
    undeclared = [worker for worker in workers if worker.ready and not worker.worker.models]
    probed = [state for state in undeclared if not state.inhibited] or undeclared
    backends = [proxy.backends.by_name[state.worker.name] for state in probed[:MAX_PROBED]]
    results = await asyncio.gather(*(_list_models(backend, request) for backend in backends))
    for _, models in results:
        merged |= {
            m["id"]: m for m in models if isinstance(m.get("id"), str) and m["id"] not in merged
        }
    statuses = {status for status, _ in results}
    if merged or 200 in statuses:
        shown = [m for id, m in merged.items() if not request.key or request.key.may_use(id)]
        return local_replies.json({"object": "list", "data": shown})
    if statuses & {401, 403}:
        return local_replies.error(401, "invalid_api_key", "the workers refused the key")
    if not results:
        return local_replies.error(503, "no_worker", "no worker is in service")
    return local_replies.error(
        404 if 404 in statuses else 502, "no_models", "no worker listed its models"
    )


async def _list_models(backend: Backend, request: Request) -> tuple[int, list[dict[str, Any]]]:
    try:
        status, body = await backend.get(MODELS, request)
        return status, msgspec.json.decode(body, type=_Listing).data if status == 200 else []
    except (OSError, *prompts.UNREADABLE):
        return 502, []
