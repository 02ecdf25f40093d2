"""A simulated LLM server, and callers that keep streams open through a gateway."""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import closing, suppress

import httpx

from moorage.demo.machines import SERVICE

_WORDS = "This answer is simulated, and so is the machine that it comes from."
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
_DONE = "data: [DONE]\n\n"


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with (
        closing(writer),
        suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError),
    ):
        length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
        body = await reader.readexactly(int(length[1]) if length else 0)
        writer.write(_HEAD)
        for word in _WORDS.split() if body else ():
            chunk = {"choices": [{"index": 0, "delta": {"content": f"{word} "}}]}
            writer.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await writer.drain()
            await asyncio.sleep(random.uniform(0.05, 0.4))
        writer.write(_DONE.encode())


async def keep_calling(http: httpx.AsyncClient, outcomes: Counter[str]) -> None:
    question = {"role": "user", "content": f"A long document, number {random.random()}. " * 30}
    chat = {"model": SERVICE, "messages": [question], "stream": True}
    while True:
        await asyncio.sleep(random.random())
        try:
            is_whole = (await http.post("/v1/chat/completions", json=chat)).text.endswith(_DONE)
        except httpx.HTTPError:
            is_whole = False
        outcomes["served" if is_whole else "failed"] += 1
