"""Reads each worker's own gauges, and passes them on to the router."""

import asyncio
import random
import re
from collections.abc import Sized

from moorage.gateway.engines import llamacpp, sglang, vllm
from moorage.gateway.upstream.backend import Backend
from moorage.routing import LoadReport, Router

DIALECTS = (vllm.DIALECT, sglang.DIALECT, llamacpp.DIALECT)
READS_PER_SECOND = 100  # of all workers together
TIMEOUT_SECONDS = 2
NO_ENGINE_INTERVALS = 60  # after an answer with no gauges in it
MAX_PAGE = 4 * 2**20

# A page has a thousand lines, of which five are wanted. A full parser would take 100 times as long.
_SAMPLES = {
    dialect.name: re.compile(
        rb"\n(%b)(\{[^\n]*\})? +(\S+)" % "|".join(dialect.gauges[:5]).encode(), re.ASCII
    )
    for dialect in DIALECTS
}


class NoGauges(ValueError):
    """The worker is some other kind of server."""


def read_page(page: bytes) -> tuple[str, LoadReport]:
    """The engine's name and its load, or `ValueError`.

    A rank repeats its figures under other labels, such as for each priority and each part of a
    model. So the highest figure of each rank counts.
    """
    page = b"\n" + page
    for dialect in DIALECTS:
        gauges = dialect.gauges
        if b"\n" + gauges.running.encode() not in page:
            continue
        by_rank: dict[str, dict[bytes, float]] = {name: {} for name in gauges[:5]}
        for name, labels, value in _SAMPLES[dialect.name].findall(page):
            found = re.search(rb'[{,]%b="([^"]*)"' % gauges.rank.encode(), labels)
            figures, rank = by_rank[name.decode()], found[1] if found else b""
            figures[rank] = max(float(value), figures.get(rank, 0))
        running, waiting, used, tokens, seconds = (ranks.values() for ranks in by_rank.values())
        try:
            return dialect.name, LoadReport(
                running=int(sum(running)),
                waiting=int(sum(waiting)),
                cache_used=max(used, default=0),
                tokens=sum(tokens),
                seconds=sum(seconds),
            )
        except (ValueError, OverflowError):
            raise ValueError("its gauges are out of range") from None
    raise NoGauges("it has no gauges of a known engine")


async def follow(
    backend: Backend, router: Router, path: bytes, interval: float, workers: Sized
) -> None:
    await asyncio.sleep(random.random() * len(workers) / READS_PER_SECOND)
    while True:
        report, intervals = None, 1
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status, page = await backend.ask(path, most=MAX_PAGE)
            if status >= 500:
                raise ConnectionError(f"it answered {status}")
            if status != 200:
                raise NoGauges(f"it answered {status}")
            engine, report = read_page(page)
            backend.sources.mark_reported("load", engine)
        except OSError as error:
            backend.sources.mark_estimated("load", str(error) or "it did not answer in time")
        except ValueError as error:
            backend.sources.mark_estimated("load", str(error)[:200])
            intervals = NO_ENGINE_INTERVALS if isinstance(error, NoGauges) else 1
        router.report_load(backend.name, report)
        pause = max(interval, len(workers) / READS_PER_SECOND)
        await asyncio.sleep(pause * intervals * random.uniform(0.8, 1))
