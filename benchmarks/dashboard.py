"""What ten open dashboards cost the server, and the pages' longest tasks, on a large fleet.

    python benchmarks/dashboard.py      # chromium must be on the PATH

Ten pages are open, each a different one. So that their drawing takes no time from the server, their
requests are first recorded from a real browser, and then made by a lean client at the pages' own pace.
"""

import asyncio
import random
import shutil
import time
from contextlib import asynccontextmanager, nullcontext
from itertools import count
from statistics import median
from urllib.parse import urlsplit

import uvloop
from harness import TOKEN, Connection, cpu_seconds, database, drive, server
from playwright.async_api import async_playwright

NODES, LIVE, ROUNDS, SECONDS = 10_000, 100_000, 9, 10
WANTED = {"cpu": 4, "memory": "16Gi", "gpu": 0.5}
PAGES = (
    *("", "workloads", "queue", "timeline", "teams", "services", "drains", "events"),
    *("node/n1", "search?q=w77"),
)
PAUSES, LONGEST = 200, 30  # as in polling.js
UNSLOWED = ("/nodes/", "node=", "/drains")  # asked for at the same pace, however slow the answer

WATCH = """window.longest = 0;
new PerformanceObserver((seen) => seen.getEntries().forEach((task) => {
  window.longest = Math.max(window.longest, task.duration);
})).observe({ type: "longtask" })"""


async def visit(port):
    """Each page's longest task in ms, and the requests that it repeats."""
    longest, repeated = {}, []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked = await browser.new_page(), []
        await page.add_init_script(WATCH)
        page.on(
            "request", lambda own: asked.append(urlsplit(own.url)._replace(scheme="", netloc=""))
        )
        for address in (f"token={TOKEN}", *(f"/{own}" for own in PAGES[1:])):
            asked.clear()
            await page.goto(f"http://127.0.0.1:{port}/#{address}")
            await asyncio.sleep(4)
            longest[address if address[0] == "/" else "/"] = await page.evaluate("window.longest")
            await page.evaluate("window.longest = 0")
            once = ("/v1/whoami", "/v1/usage", "/dashboard/feed", "/dashboard/search", "/")
            repeated += {u.geturl() for u in asked if u.path not in once and "." not in u.path}
        await browser.close()
    return longest, repeated


@asynccontextmanager
async def open_pages(port, repeated):
    async def keep_asking(target):
        with await Connection.open(port) as connection:
            await asyncio.sleep(random.random())
            while True:
                began = time.monotonic()
                assert (await connection.call("GET", target))[0] == 200
                longest = 1 if any(part in target for part in UNSLOWED) else LONGEST
                await asyncio.sleep(max(1, min(PAUSES * (time.monotonic() - began), longest)))

    loop, head = asyncio.get_running_loop(), f"host: x\r\nauthorization: Bearer {TOKEN}\r\n\r\n"
    feeds = [(await loop.create_connection(asyncio.Protocol, "127.0.0.1", port))[0] for _ in PAGES]
    for feed in feeds:
        feed.write(f"GET /dashboard/feed HTTP/1.1\r\n{head}".encode())
    await asyncio.sleep(3)  # for their first, whole frames
    tasks = [asyncio.create_task(keep_asking(target)) for target in repeated]
    yield
    for task in tasks:
        assert task.cancel()
    for feed in feeds:
        assert not feed.is_closing()
        feed.close()


async def microseconds(port, process, watchers, numbers):
    """Each placement comes with the release of an old one, so the fleet stays as full.

    Returns the CPU of the server and of the clients. Theirs shows how fast the machine was just then.
    """

    def calls(end):
        while time.perf_counter() < end:
            yield 201, "PUT", f"/v1/workloads/w{(number := next(numbers))}", WANTED
            yield 200, "DELETE", f"/v1/workloads/w{number - LIVE}"

    async with watchers:
        before, own = cpu_seconds(process), time.process_time()
        placed = len(await drive(port, calls(time.perf_counter() + SECONDS))) / 2
        spent = cpu_seconds(process) - before, time.process_time() - own
        return [1e6 * seconds / placed for seconds in spent]


async def measure(port, process):
    node = {"cpu": 64, "memory": "512Gi", "gpu": 8, "heartbeat": False}
    nodes = (
        (201, "PUT", f"/v1/nodes/n{i}", node | {"labels": {"zone": i % 4}}) for i in range(NODES)
    )
    await drive(port, nodes)
    batches = (
        {"workloads": [WANTED | {"name": f"w{i}"} for i in range(first, first + 1_000)]}
        for first in range(0, LIVE, 1_000)
    )
    await drive(port, ((200, "POST", "/v1/bulk/place", body) for body in batches), 2)
    longest, repeated = await visit(port)
    print(f"each page's longest task, in ms, or 0 if under 50: {longest}")
    numbers, rounds = count(LIVE), []
    await microseconds(port, process, nullcontext(), numbers)
    for _ in range(ROUNDS):
        alone = await microseconds(port, process, nullcontext(), numbers)
        rounds.append(
            (alone, await microseconds(port, process, open_pages(port, repeated), numbers))
        )
    print(
        f"server CPU to place and release one: {median(a[0] for a, _ in rounds):.0f} microseconds"
    )
    for name, ratios in {
        "with ten pages open": [watched[0] / alone[0] for alone, watched in rounds],
        "the same, over the clients' CPU": [(w[0] / w[1]) / (a[0] / a[1]) for a, w in rounds],
    }.items():
        print(f"{name}: {median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    with database("sqlite") as db, server(db, "--strategy", "least-loaded") as (port, process, _):
        uvloop.run(measure(port, process))
