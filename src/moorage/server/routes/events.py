"""The change records, as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from moorage.fleet.changes import HistoryGone
from moorage.formats import wire
from moorage.model import fields
from moorage.server.http import privacy
from moorage.server.http.asgi import Stream
from moorage.server.http.calls import READERS, TENANT, Call, route
from moorage.server.leadership.feed import ANY_CHANGE, TenantKey
from moorage.store.base import StoredEvent

CHUNK = 256  # events
QUIET_SECONDS = 5  # between keep-alive frames


@route("GET /v1/events", READERS, Stream, query=TENANT | {"after": int, "follow": bool})
def changes(call: Call) -> Stream:
    """Follow the changes after `after` or Last-Event-ID, or else from now. 410 if some are gone.

    With `follow=false` the stream ends at the newest.
    """
    resumed = call.headers.get(b"last-event-id", b"").decode("latin-1") or None
    after = fields.optional("Last-Event-ID", fields.whole, resumed, 0, 2**53)
    if after is None:
        after = call.query.get("after", call.leader.feed.last)
    call.leader.feed.after(after, 0)
    return Stream(_follow(call, after, call.tenant, call.query.get("follow", True)))


def _frame(call: Call, event: StoredEvent) -> str:
    reader = call.caller.tenant
    body = event.body if reader is None else privacy.event_as_seen_by(reader, event.body)
    return f"id: {event.number}\ndata: {wire.without_secrets(body.encode()).decode()}\n\n"


async def _follow(
    call: Call, after: int, tenant: str | None, forever: bool
) -> AsyncIterator[bytes]:
    """A frame with an id and no data moves a reader on, past events that are not for it."""
    feed = call.leader.feed
    yield b"id: %d\n\n" % after
    while not feed.closed and call.leader.tokens.find(call.secret):
        try:
            events = feed.after(after, CHUNK)
        except HistoryGone:
            return  # it has stalled for too long. When it asks again it gets the 410
        if events:
            after = events[-1].number
            frames = [_frame(call, event) for event in events if tenant in (None, event.tenant)]
            yield "".join(frames).encode() or b"id: %d\n\n" % after
            await asyncio.sleep(0)  # a long backlog must not keep other callers waiting
        elif not forever:
            return
        else:
            after = await feed.wait(
                ANY_CHANGE if tenant is None else TenantKey(tenant), QUIET_SECONDS
            )
            if feed.last == after:
                yield b"id: %d\n\n" % after
