"""Asks a worker that declares no models which ones it has, so that an adapter loaded later is found."""

import asyncio
import random
from collections.abc import Callable, Sized
from contextlib import suppress

import msgspec
from msgspec import Struct

from moorage.gateway.body import prompts
from moorage.gateway.upstream.backend import PROBE_SECONDS, Backend
from moorage.model import fields

PATH = b"/v1/models"
INTERVALS = 3  # of the health check, between two listings
UNLISTED_INTERVALS = 150  # after a 404, which shows that it is some other kind of server
LISTINGS_PER_SECOND = 20  # of all workers together
MAX_MODELS = 1_000


class _Model(Struct):
    id: str
    parent: object = None  # of an adapter


class _Listing(Struct):
    data: list[_Model]


async def follow(
    backend: Backend, interval: float, changed: Callable[[Backend], None], workers: Sized
) -> None:
    """Keeps `backend.listed`. A worker that gives no valid answer keeps its last listing."""
    while True:
        status = 0
        if not backend.target.worker.models:
            with suppress(OSError, *prompts.UNREADABLE):
                status, models = await _ask(backend)
                listed = frozenset(fields.text(model.id) for model in models)
                if status < 500 and listed != backend.listed:
                    backend.listed = listed
                    backend.adapters = frozenset(model.id for model in models if model.parent)
                    changed(backend)
        intervals = UNLISTED_INTERVALS if status == 404 else INTERVALS
        pause = max(interval * intervals, len(workers) / LISTINGS_PER_SECOND)
        await asyncio.sleep(pause * random.uniform(0.8, 1))


async def _ask(backend: Backend) -> tuple[int, list[_Model]]:
    async with asyncio.timeout(PROBE_SECONDS):
        status, body = await backend.ask(PATH)
    models = msgspec.json.decode(body, type=_Listing).data if status == 200 else []
    return status, models if len(models) <= MAX_MODELS else []
