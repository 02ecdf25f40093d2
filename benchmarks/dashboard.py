"""Placements a second on 5,000 nodes, with ten dashboards open and with none, in turns.

    python benchmarks/dashboard.py      # chromium must be on the PATH

"feeds" reads what ten browsers elsewhere would be sent. "browsers" has ten real pages, which draw on
the same cores as the server.
"""

import asyncio
import random
import shutil
import time
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from itertools import count
from statistics import median

import uvloop
from harness import TOKEN, database, drive, server
from playwright.async_api import async_playwright

NODES, LIVE, OPEN, ROUNDS, SECONDS = 5_000, 8_000, 10, 7, 6


@asynccontextmanager
async def feeds(port):
    loop = asyncio.get_running_loop()
    readers = [
        await loop.create_connection(asyncio.Protocol, "127.0.0.1", port) for _ in range(OPEN)
    ]
    for transport, _ in readers:
        head = f"GET /dashboard/feed HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n\r\n"
        transport.write(head.encode())
    yield
    for transport, _ in readers:
        assert not transport.is_closing()
        transport.close()


@asynccontextmanager
async def browsers(port):
    async with AsyncExitStack() as stack:
        chromium = (await stack.enter_async_context(async_playwright())).chromium
        browser = await chromium.launch(executable_path=shutil.which("chromium"))
        pages = [await browser.new_page() for _ in range(OPEN)]
        for page in pages:
            await page.goto(f"http://127.0.0.1:{port}/#token={TOKEN}")
            await page.wait_for_selector("canvas")
        await pages[0].evaluate(
            """window.longest = 0;
            new PerformanceObserver((seen) => seen.getEntries().forEach((task) => {
              window.longest = Math.max(window.longest, task.duration);
            })).observe({ type: "longtask" })"""
        )
        yield
        browsers.longest.append(await pages[0].evaluate("window.longest"))
        assert await pages[-1].locator("#lost").is_hidden()
        await browser.close()


browsers.longest = []


async def rate(port, watchers, numbers):
    """Each placement comes with the release of an old one, so the fleet stays as full."""
    wanted, placed = {"cpu": 4, "memory": "16Gi", "gpu": 0.5}, []

    def calls(end):
        while time.perf_counter() < end:
            placed.append(number := next(numbers))
            yield 201, "PUT", f"/v1/workloads/w{number}", wanted
            if number >= LIVE:
                yield 200, "DELETE", f"/v1/workloads/w{number - LIVE}"

    async with watchers:
        await asyncio.sleep(1)
        await drive(port, calls(time.perf_counter() + SECONDS))
    return len(placed) / SECONDS


async def measure(port):
    node = {"cpu": 64, "memory": "512Gi", "gpu": 8, "heartbeat": False}
    nodes = (
        (201, "PUT", f"/v1/nodes/n{i}", node | {"labels": {"zone": i % 4}}) for i in range(NODES)
    )
    await drive(port, nodes)
    cases = {"none": lambda _: nullcontext(), "feeds": feeds, "browsers": browsers}
    rates = {name: [] for name in cases}
    numbers = count()
    for _ in range(3):  # until the history that a server keeps has stopped growing
        await rate(port, nullcontext(), numbers)
    for _ in range(ROUNDS):
        for name in random.sample(list(cases), len(cases)):
            rates[name].append(await rate(port, cases[name](port), numbers))
    for name, found in rates.items():
        ratio = median(a / b for a, b in zip(found, rates["none"], strict=True))
        print(
            f"| {name} | {median(found):,.0f} ({min(found):,.0f} to {max(found):,.0f}) | {ratio:.2f} |"
        )
    print(f"a page's longest task in each round, in ms, or 0 if under 50: {browsers.longest}")


if __name__ == "__main__":
    with database("sqlite") as db, server(db, "--strategy", "least-loaded") as (port, _, _):
        uvloop.run(measure(port))
