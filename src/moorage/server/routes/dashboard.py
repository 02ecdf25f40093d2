"""The dashboard's feed. It is no part of the API, and changes with the dashboard."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from moorage.formats import wire
from moorage.model.errors import Unavailable
from moorage.server.http import privacy
from moorage.server.http.asgi import Stream
from moorage.server.http.calls import READERS, Call, route
from moorage.server.overview import Overview

_OPEN: WeakValueDictionary[tuple[int, str | None], Overview] = WeakValueDictionary()


@route("GET /dashboard/feed", READERS, Stream, query={"follow": bool})
def overview(call: Call) -> Stream:
    """The fleet, and then what has changed."""
    shared = _OPEN.setdefault((id(call.leader), call.tenant), Overview(call.leader, call.tenant))
    return Stream(_follow(call, shared))


def _as_seen_by(tenant: str | None, frame: bytes) -> bytes:
    if tenant is None or privacy.PREEMPTED.encode() not in frame:
        return frame
    parts = wire.decode(frame.removeprefix(b"data: "), dict[str, msgspec.Raw])
    bodies = (bytes(event).decode() for event in wire.decode(parts["events"], list[msgspec.Raw]))
    events = [msgspec.Raw(privacy.event_as_seen_by(tenant, body)) for body in bodies]
    return b"data: %b\n\n" % wire.encode({**parts, "events": events})


async def _follow(call: Call, shared: Overview) -> AsyncIterator[bytes]:
    had = None
    with suppress(Unavailable):
        while not call.leader.feed.closed and call.leader.tokens.find(call.secret):
            number, frame = await shared.frame(had)
            if number != had:
                yield _as_seen_by(call.caller.tenant, frame)
            if not call.query.get("follow", True):
                return
            had = number
            await asyncio.sleep(min(max(shared.due - time.monotonic(), 0.01), 1))
