"""Passes requests for logs to agents, and their answers back. Nothing is stored.

An agent keeps a long poll open, so a node needs no open port.
"""

import asyncio
import secrets
from collections import deque
from contextlib import suppress

from moorage.formats.bodies import LogAnswer, LogRequest
from moorage.model.errors import Unavailable
from moorage.model.programs import Log
from moorage.model.records import Placement
from moorage.server.leadership.feed import EventFeed

ANSWER_SECONDS = 4


class LogRelay:
    def __init__(self, feed: EventFeed) -> None:
        self._feed = feed
        self._unsent: dict[str, deque[LogRequest]] = {}  # by node
        self._awaited: dict[tuple[str, str], asyncio.Future[Log]] = {}  # by node and request

    async def ask(self, node: str, placement: Placement, after: int | None) -> Log:
        request = LogRequest(secrets.token_hex(8), placement.id, placement.booked_at, after)
        unsent = self._unsent.setdefault(node, deque())
        answer = self._awaited[node, request.id] = asyncio.Future[Log]()
        unsent.append(request)
        self._feed.wake((LogRelay, node))
        try:
            return await asyncio.wait_for(answer, ANSWER_SECONDS)
        except TimeoutError:
            raise Unavailable("the agent of its node does not answer") from None
        finally:
            del self._awaited[node, request.id]
            with suppress(ValueError):
                unsent.remove(request)

    async def exchange(self, node: str, answer: LogAnswer | None, wait: float) -> list[LogRequest]:
        """An agent gives its last answer, and gets the next request if one comes in time."""
        if answer and (awaited := self._awaited.get((node, answer.id))) and not awaited.done():
            awaited.set_result(answer.log)
        if not self._unsent.get(node):
            await self._feed.wait((LogRelay, node), wait)
        return [self._unsent[node].popleft()] if self._unsent.get(node) else []
