"""Follows a service on a server: takes its workers, and reports what is still in flight where.

While the server is away the last known workers stay in use, and a drain waits for this gateway.
The server records one service for each gateway's name, so each `ServiceWatcher` has its own name.
"""

import asyncio
from collections import Counter
from contextlib import suppress

import structlog

from moorage.backoff import LogOnce
from moorage.client import AsyncClient
from moorage.gateway.proxy import Proxy
from moorage.gateway.upstream import targets
from moorage.gateway.upstream.backend import Backend, WorkerStats
from moorage.model.errors import Denied, InvalidInput, MoorageError
from moorage.model.services import Service, Traffic

REPORT_SECONDS = 2
DRAINING_SECONDS = 0.2  # between reports, while a drain may be waiting for the next
RETRY_SECONDS = 0.5
MOST_MODELS = 256  # with queued requests, in one report
SIGN_OFF_SECONDS = 8
OTHER_MODEL = " "  # stands for any that no deployment declares, since a client may name anything

log = structlog.get_logger()


def watchers(proxy: Proxy, name: str, instance: str) -> list["ServiceWatcher"]:
    """The first has the gateway's name, so that adding a service leaves no old record to fence."""
    return [
        ServiceWatcher(proxy, f"{name}+{service}" if index else name, instance, service)
        for index, service in enumerate(proxy.settings.service)
    ]


async def start(watchers: list["ServiceWatcher"]) -> None:
    """If one is refused, those before it sign off: their records would block drains."""
    for index, watcher in enumerate(watchers):
        try:
            await watcher.start()
        except MoorageError:
            await asyncio.gather(*(earlier.sign_off() for earlier in watchers[:index]))
            raise


class ServiceWatcher:
    def __init__(self, proxy: Proxy, name: str, instance: str, service: str) -> None:
        self._proxy, self._name, self._service = proxy, name, service
        self._instance = instance
        self._tenant = proxy.settings.tenant
        self._client = AsyncClient(retry_for=0)
        self._seen = 0
        self._assigned: list[tuple[str, str]] = []  # each worker's name and node
        self._skipped: LogOnce[tuple[str, str]] = LogOnce()
        self._errors: LogOnce[str] = LogOnce()
        self._requests: dict[Backend, int] = {}  # that each had been sent at the last report
        self._has_held = asyncio.Event()
        proxy.on_held.append(self._has_held.set)

    async def start(self) -> None:
        """Raises for a wrong token, but not for a server that cannot be reached."""
        try:
            await self._report()
        except (Denied, InvalidInput):
            raise
        except MoorageError as error:
            self._log_error(error)

    async def run(self) -> None:
        while True:
            try:
                if await self._report():
                    await asyncio.sleep(0.02)
                elif self._proxy.backends.unchecked or any(b.is_removed for b in self._in_flight()):
                    await asyncio.sleep(DRAINING_SECONDS)
                else:
                    await self._wait_for_change()
            except Exception as error:  # whatever it is, the traffic must go on
                self._log_error(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _wait_for_change(self) -> None:
        """Until the service changes, or a request needs a replica woken."""
        change = asyncio.ensure_future(
            self._client.service(
                self._service, tenant=self._tenant, after=self._seen, wait=REPORT_SECONDS
            )
        )
        held = asyncio.ensure_future(self._has_held.wait())
        try:
            await asyncio.wait((change, held), return_when=asyncio.FIRST_COMPLETED)
            await (change if change.done() else asyncio.sleep(0.02))
        finally:
            change.cancel()
            held.cancel()

    async def _report(self) -> bool:
        """Send a heartbeat and apply its reply. True if that changed what the next one will say."""
        self._has_held.clear()
        traffic, requests = self._traffic(), self._requests_sent()
        service = await self._client.gateway_heartbeat(
            self._name,
            self._service,
            tenant=self._tenant,
            traffic=traffic,
            seen=self._seen,
            instance=self._instance,
            queued=self._queued(),
        )
        self._requests = requests
        self._apply(service)
        is_first, self._seen = self._service not in self._proxy.following, service.last_change
        if is_first:
            self._proxy.following.add(self._service)
            self._errors.reset()
            log.info("following", service=self._service, name=self._name)
        before, after = (
            {(t.worker, t.node) for t in report} for report in (traffic, self._traffic())
        )
        return is_first or before != after

    def _in_flight(self) -> list[Backend]:
        return [b for b in self._proxy.in_flight() if b.target.service == self._service]

    def _traffic(self) -> list[Traffic]:
        """Every worker in the server's last list, and every other with requests still open."""
        counts = Counter(dict.fromkeys(self._assigned, 0))
        counts.update((backend.name, backend.target.node or "") for backend in self._in_flight())
        healthy = {
            w.worker.name for w in self._proxy.router.workers() if w.ready and not w.inhibited
        }
        used = {
            b.name
            for b, count in self._requests_sent().items()
            if count != self._requests.get(b, 0)
        }
        return [
            Traffic(name, node, count, name in healthy, name in used, *self._totals(name))
            for (name, node), count in counts.items()
        ]

    def _totals(self, name: str) -> tuple[int, int, int, int]:
        backend = self._proxy.backends.by_name.get(name)
        stats = backend.stats if backend else WorkerStats()
        return stats.requests, stats.errors.total(), stats.blocks, stats.hits

    def _requests_sent(self) -> dict[Backend, int]:
        return {
            backend: backend.stats.requests for backend in self._proxy.backends.by_name.values()
        }

    def _queued(self) -> dict[str, int] | None:
        """Only for a service with a deployment, since an older server would refuse the field."""
        if not (expected := self._proxy.backends.expected.get(self._service)):
            return None
        known, queued = (
            {model for deployment in expected for model in deployment.models},
            Counter[str](),
        )
        for (model, *_), count in self._proxy.queue.lengths().items():
            queued[model if model in known else OTHER_MODEL if model else ""] += count
        return dict(queued.most_common(MOST_MODELS))

    def _apply(self, service: Service) -> None:
        usable, skipped = [], set()
        for endpoint in service.workers:
            try:
                usable.append(targets.from_service(endpoint, self._service, self._proxy.settings))
            except InvalidInput as error:
                skipped.add((endpoint.workload, str(error)))
        for workload, cause in self._skipped.new_among(skipped):
            log.warning("worker skipped", worker=workload, cause=cause)
        self._assigned = [(worker.workload, worker.node) for worker in service.workers]
        self._proxy.backends.set_service(self._service, usable, service.expected)

    def _log_error(self, error: Exception) -> None:
        self._proxy.following.discard(self._service)
        if self._errors.is_new(str(error)):
            log.error("not following; the last known workers stay in use", cause=str(error))

    async def sign_off(self) -> None:
        """Call it once nothing is in flight, even if no report was answered: one may be stored."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SIGN_OFF_SECONDS), self._client:
                while True:
                    try:
                        return await self._client.sign_off_gateway(
                            self._name, tenant=self._tenant, instance=self._instance
                        )
                    except Denied:
                        break
                    except MoorageError:
                        if not self._seen:
                            break
                        await asyncio.sleep(RETRY_SECONDS)
        log.error("could not sign off; drains may wait until it is back or fenced", name=self._name)
        return None
