"""Health checks of one worker, weighed against the bytes that it sends in reply to requests.

| its checks                 | if it is sending bytes | if it is silent                                 |
|----------------------------|------------------------|-------------------------------------------------|
| get no answer              | in service             | passed over at 10 s; frozen at --health-timeout |
| answer 5xx, twice in a row | passed over            | down                                            |
| are refused, twice         | down                   | down                                            |

A worker that is down gets nothing new, and its cache is forgotten. One that is frozen is down, and
the requests that wait on it move to other workers.
"""

import asyncio
import math
from collections.abc import Callable, Sized
from contextlib import suppress
from itertools import count

import structlog

from moorage.gateway.settings import TICK, Settings
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.pool import probe
from moorage.routing import Router

UNHEALTHY_THRESHOLD = 2  # failed checks in a row; one bad answer from a busy worker proves little
CONNECTS_PER_SECOND = 50  # for the checks of all workers together
RECHECK_SECONDS = 0.5
SENDING_SECONDS = 3  # a worker is sending if a byte came this recently
LATE_SECONDS = 10

log = structlog.get_logger()


class HealthChecker:
    def __init__(
        self,
        backend: Backend,
        path: str,
        settings: Settings,
        router: Router,
        checked: Callable[[Backend], None],
        workers: Sized,
    ) -> None:
        self._workers = workers
        self._backend, self._settings, self._router = backend, settings, router
        self._failures = 0
        self._unanswered: float | None = None  # seconds since the oldest check with no answer
        self._is_down = False
        self.task = asyncio.create_task(self._run(path.encode(), checked))

    async def _run(self, path: bytes, checked: Callable[[Backend], None]) -> None:
        interval = self._settings.health_interval
        for turn in count():
            every = math.ceil(len(self._workers) / (CONNECTS_PER_SECOND * interval)) or 1
            if self._failures or not turn % every or not await self._check_pooled(path):
                await self._check(path)
            checked(self._backend)
            await asyncio.sleep(min(interval, RECHECK_SECONDS) if self._failures else interval)

    async def _check_pooled(self, path: bytes) -> bool:
        """True if it passes on a pooled connection. With many workers, new ones cost too much."""
        self._unanswered = self._unanswered or 0
        with suppress(OSError):
            async with asyncio.timeout(self._settings.connect_timeout):
                if (await self._backend.ask(path))[0] < 500:
                    self._unanswered = None
                    self._mark_up()
                    return True
        return False

    async def _check(self, path: bytes) -> None:
        """Any answer below 500 passes: a 404 or a 401 shows that a server is there, too."""
        backend, settings = self._backend, self._settings
        self._unanswered = self._unanswered or 0
        try:
            async with asyncio.timeout(settings.connect_timeout):
                connection = await backend.pool.open()
        except TimeoutError:
            return self._fail(
                "took no connection in time", is_ignored=backend.silent_for < SENDING_SECONDS
            )
        except OSError as error:
            self._unanswered = None  # not frozen: it may be stopping, and finishing its requests
            return self._fail(str(error), is_ignored=False)
        try:
            async with asyncio.timeout(settings.health_timeout):
                status, _ = await probe(connection, backend.host, path, backend.credentials)
            failure = f"answered {status}" if status >= 500 and status != 501 else None
        except TimeoutError:
            return None  # `tick` decides whether a silent worker is frozen
        except OSError as error:
            failure = str(error)
        self._unanswered = None
        if failure is not None:
            return self._fail(failure, is_ignored=backend.silent_for < SENDING_SECONDS)
        self._failures = 0
        return self._mark_up()

    def _fail(self, cause: str, *, is_ignored: bool) -> None:
        self._failures += 1
        if self._failures >= UNHEALTHY_THRESHOLD and not is_ignored:
            self._mark_down(cause)

    def tick(self) -> None:
        backend = self._backend
        if self._unanswered is not None:
            self._unanswered += TICK
        elif not (self._failures or backend.is_frozen):
            return
        silence = min(self._unanswered or 0, backend.silent_for)
        was_frozen, backend.is_frozen = backend.is_frozen, silence > self._settings.health_timeout
        if backend.is_removed:
            return
        if backend.is_frozen:
            self._mark_down("did not answer in time")
        elif was_frozen and backend.silent_for < SENDING_SECONDS:
            self._mark_up()
        elif not self._is_down and (
            silence > LATE_SECONDS or self._failures >= UNHEALTHY_THRESHOLD
        ):
            self._router.pass_over(backend.name)

    def _mark_up(self) -> None:
        if self._backend.is_removed:
            return
        self._router.checked(self._backend.name, passed=True)
        if self._is_down:
            log.info("worker is healthy", worker=self._backend.name)
        self._is_down = False

    def _mark_down(self, cause: str) -> None:
        if self._backend.is_removed:
            return
        self._router.checked(self._backend.name, passed=False)
        if not self._is_down:
            log.warning("worker fails its checks", worker=self._backend.name, cause=cause)
        self._is_down = True
