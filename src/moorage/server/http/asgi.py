"""The little of ASGI that the server needs: finding a path's handlers, and sending a response.

Routes are declared, parsed and described by `calls.py`, so a framework would only match paths, and add
to the time of every call.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Stream(NamedTuple):
    chunks: AsyncIterator[bytes]


class HttpResponse(NamedTuple):
    status: int
    body: bytes | Stream
    content_type: str = "application/json"
    headers: dict[str, str] | None = None
    verify: bool = False


class Paths(Generic[T]):
    """A tree of patterns such as `/v1/nodes/{name}`. A fixed part goes before one in braces."""

    def __init__(self) -> None:
        self._below: dict[str | None, Paths[T]] = {}  # None stands for any part
        self._name = ""
        self.by_method: dict[str, T] = {}

    def add(self, method: str, pattern: str, handler: T) -> None:
        node = self
        for part in filter(None, pattern.split("/")):
            is_any = part.startswith("{")
            node = node._below.setdefault(None if is_any else part, Paths())
            node._name = part.strip("{}") if is_any else ""
        node.by_method[method] = handler

    def find(self, path: str) -> tuple[dict[str, T], dict[str, str]]:
        """The handlers by method, and the values of the parts in braces."""
        node, values = self, {}
        for part in filter(None, path.split("/")):
            below = node._below.get(part) or node._below.get(None)
            if below is None:
                return {}, {}
            node = below
            if node._name:
                values[node._name] = part
        return node.by_method, values


async def respond(response: HttpResponse, receive: Receive, send: Send) -> None:
    status, body, content_type, extra, _ = response
    headers = [(name.encode(), value.encode()) for name, value in extra.items()] if extra else []
    if isinstance(body, Stream):
        headers.append((b"content-type", b"%b; charset=utf-8" % content_type.encode()))
    elif status != 204:
        headers += (b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if isinstance(body, Stream):
        return await _stream(body.chunks, receive, send)
    return await send({"type": "http.response.body", "body": body})


async def _stream(chunks: AsyncIterator[bytes], receive: Receive, send: Send) -> None:
    """Until the chunks end, or the client leaves."""

    async def write() -> None:
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async with asyncio.TaskGroup() as tasks:
        writing = tasks.create_task(write())
        # That is also sent once the response is whole.
        while (await receive())["type"] != "http.disconnect":
            pass
        writing.cancel()
