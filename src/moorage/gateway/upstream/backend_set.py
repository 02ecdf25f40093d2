"""All of a gateway's workers. Keeps the router in step with a list of targets, and runs the checks."""

import asyncio
import ssl
from collections.abc import Callable, Coroutine, Iterable
from itertools import chain, islice

import structlog

from moorage.gateway.settings import Settings
from moorage.gateway.upstream import model_listings
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.health_checks import HealthChecker
from moorage.gateway.upstream.targets import Target
from moorage.model.services import Expected
from moorage.routing import Router

MAX_MODELS = 10_000

log = structlog.get_logger()


class BackendSet:
    """`changed` is called whenever a worker may have become available.

    Each of `followers` is run for each worker, as a task, until that worker is removed.
    """

    def __init__(
        self, settings: Settings, router: Router, tls: ssl.SSLContext, changed: Callable[[], None]
    ) -> None:
        self.by_name: dict[str, Backend] = {}
        self.unchecked: set[Backend] = set()  # their first health check is under way
        self.have_models = self.have_roles = False
        self.followers: list[Callable[[Backend], Coroutine[None, None, None]]] = []
        self.adapters: set[str] = set()  # models that some worker has said to be such
        self.known_models: dict[str, None] = {}  # also those whose workers are all drained
        self.expected: dict[str, tuple[Expected, ...]] = {}  # by service
        self._draining: set[Backend] = set()  # removed, with requests still in flight
        self._checkers: dict[Backend, HealthChecker] = {}
        self._following: dict[Backend, list[asyncio.Task[None]]] = {}
        self._by_service: dict[str, list[Target]] = {}
        self._settings, self._router, self._tls, self._changed = settings, router, tls, changed
        if settings.health_path is not None:
            self.followers.append(
                lambda backend: model_listings.follow(
                    backend, settings.health_interval, self._listed, self.by_name
                )
            )

    def set(self, targets: Iterable[Target]) -> None:
        """A worker that is not among `targets` gets no new requests, and finishes those it has."""
        wanted = {target.worker.name: target for target in targets}
        for name, backend in list(self.by_name.items()):
            old, new = backend.target, wanted.get(name)
            if new is None or new.identity != old.identity:
                self._remove(backend)
        for name, target in wanted.items():
            if name not in self.by_name:
                self._add(target)
            elif target != self.by_name[name].target:
                self.by_name[name].update(target)
                self._router.put_worker(target.worker)
        self._note_models()
        self.have_roles = any(target.worker.role != "both" for target in wanted.values())
        if self._settings.service:
            served = (model for target in wanted.values() for model in target.worker.models)
            self.known_models = dict.fromkeys(islice(chain(served, self.known_models), MAX_MODELS))
        self._changed()

    def _note_models(self) -> None:
        """While all workers have the same models, no body need be read for its model."""
        backends = self.by_name.values()
        self.have_models = (
            bool(self.expected_models())
            or any(backend.target.worker.models for backend in backends)
            or len({backend.listed for backend in backends if backend.listed}) > 1
        )

    def _listed(self, backend: Backend) -> None:
        self.adapters.update(islice(backend.adapters, max(MAX_MODELS - len(self.adapters), 0)))
        self._router.listed(backend.name, backend.listed)
        self._note_models()
        self._changed()

    def set_service(
        self, service: str, targets: list[Target], expected: tuple[Expected, ...]
    ) -> None:
        self._by_service[service], self.expected[service] = targets, expected
        self.set(chain.from_iterable(self._by_service.values()))

    def expected_models(self) -> list[str]:
        return [model for e in chain(*self.expected.values()) for model in e.models]

    def hold_for(self, model: str | None) -> float:
        """For how many seconds a request with no worker may wait for a deployment to start one."""
        expected = chain(*self.expected.values())
        serving = (e for e in expected if not (model and e.models) or model in e.models)
        return max((e.within for e in serving), default=0)

    def tick(self, in_flight: Iterable[Backend]) -> None:
        """A removed worker is checked until it is idle, since it may freeze before then."""
        if self._draining:
            for backend in self._draining.difference(in_flight):
                self._draining.remove(backend)
                if checker := self._checkers.pop(backend, None):
                    checker.task.cancel()
        for backend in chain(self.by_name.values(), self._draining):
            backend.tick()
        for checker in self._checkers.values():
            checker.tick()

    def _add(self, target: Target) -> None:
        settings, path = self._settings, self._settings.health_path
        backend = Backend(
            target, self._tls, checks_keys=settings.keys is not None, is_checked=path is not None
        )
        self.by_name[backend.name] = backend
        self._router.put_worker(target.worker)
        if path is not None:
            self.unchecked.add(backend)
            self._checkers[backend] = HealthChecker(
                backend, path, settings, self._router, self._checked, self.by_name
            )
        self._following[backend] = [asyncio.create_task(run(backend)) for run in self.followers]
        for task in self._following[backend]:
            task.add_done_callback(_log_fault)
        log.info("worker joined", worker=backend.name, url=target.url)

    def _remove(self, backend: Backend) -> None:
        del self.by_name[backend.name]
        self._router.remove_worker(backend.name)
        self.unchecked.discard(backend)
        for task in self._following.pop(backend):
            task.cancel()
        backend.is_removed = True
        backend.pool.close()
        backend.own_pool.close()
        self._draining.add(backend)
        log.info("worker left", worker=backend.name)

    def _checked(self, backend: Backend) -> None:
        self.unchecked.discard(backend)
        self._changed()


def _log_fault(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("a worker is no longer followed", exc_info=task.exception())
