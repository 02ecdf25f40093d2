"""What the benchmarks with engines share: their processes, and a client that replays a trace."""

import asyncio
import os
import random
import subprocess
import time
from contextlib import contextmanager, suppress

import aiohttp
import httpx
import msgspec
import psutil

SCALE = 32  # a block of the trace has 512 tokens, and is sent as 16

http = httpx.Client(trust_env=False, timeout=120)


@contextmanager
def started(command, log, **variables):
    with log.open("a") as file:
        process = psutil.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()


def wait_for(condition, seconds):
    for _ in range(5 * seconds):
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.2)
    raise TimeoutError


def wait_for_sources(url, *subjects):
    def are_known():
        workers = http.get(f"{url}/-/workers").json()["workers"]
        return all(own["sources"].get(each) == "vllm" for own in workers for each in subjects)

    wait_for(are_known, 30)


def body_of(request, **more):
    """An engine computes a prompt's last token whatever it holds, so one is added."""
    blocks = (random.Random(each).sample(range(10_000, 49_000), 16) for each in request.hash_ids)
    prompt = [*(token for block in blocks for token in block), 10_000]
    asked = {"model": "m", "prompt": prompt, "max_tokens": max(request.output_length, 1)}
    return msgspec.json.encode(asked | more)


async def replay(requests, bodies, speed, url_of):
    """Sends each at its time, to `url_of(its number)`. Gives its seconds to a first byte, and reply."""

    async def send(number):
        began, url = time.monotonic(), url_of(number) + "/v1/completions"
        async with session.post(url, data=bodies[number]) as reply:
            first = await reply.content.readany()
            wait, text = time.monotonic() - began, first + await reply.content.read()
            assert reply.status == 200, text
            return wait, text

    connector, start, tasks = aiohttp.TCPConnector(limit=0), time.monotonic(), []
    headers = {"content-type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        for number, request in enumerate(requests):
            await asyncio.sleep(start + request.timestamp / 1_000 / speed - time.monotonic())
            tasks.append(asyncio.create_task(send(number)))
        return await asyncio.gather(*tasks)


def hit_rate(requests, answers):
    """The percentage of blocks that the engines say they had."""
    usages = (msgspec.json.decode(text)["usage"] for _, text in answers)
    cached = sum(
        (each.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for each in usages
    )
    return 100 * cached / 16 / sum(len(request.hash_ids) for request in requests)
