"""`--cache-events`: finds where each worker's events are, and follows them for as long as it serves."""

import asyncio
from time import monotonic

from moorage.backoff import Backoff
from moorage.gateway.body import block_keys, prompts
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.engines import sglang, vllm
from moorage.gateway.engines.block_tree import Prompt
from moorage.gateway.engines.cache_view import CacheView
from moorage.gateway.engines.dialect import Dialect, EventPorts, Events, NoEvents
from moorage.gateway.engines.tokenizer import Tokenizer
from moorage.gateway.http.requests import Request
from moorage.gateway.upstream.backend import PROBE_SECONDS, Backend
from moorage.model.errors import InvalidInput
from moorage.routing import Router

DIALECTS = (vllm.DIALECT, sglang.DIALECT)
MAX_PAUSE_SECONDS = 15  # between two tries to subscribe


class Caches:
    def __init__(self, router: Router, adapters: set[str]) -> None:
        try:
            from moorage.gateway.engines import subscription
        except ImportError:
            raise InvalidInput(
                "needs the extra 'events'; pip install '.[events]'", ("--cache-events",)
            ) from None
        self._router, self._subscribe = router, subscription.run
        self._views: dict[Backend, CacheView] = {}
        self._adapters = adapters
        self.tokenizer = Tokenizer()

    async def prompt(self, request: Request, fields: Fields, model: str | None) -> Prompt | None:
        """None if its tokens cannot be had. An engine always computes the last, so that has no key."""
        tokens = await self.tokenizer.tokens(request, fields, model)
        if tokens is None:
            return None
        tokens = tokens[: prompts.MAX_PROMPT]
        root = block_keys.of_text(model if model in self._adapters else None)
        return Prompt(
            tokens, root, block_keys.of_tokens(tokens[: -block_keys.BYTES_PER_TOKEN], root)
        )

    def sent(self, backend: Backend, prompt: Prompt, hits: int) -> int:
        """Returns how many of the `hits` the engine will have."""
        if view := self._views.get(backend):
            hits = view.sent(prompt, hits, monotonic())
            if not view.is_trusted:
                backend.sources.mark_estimated(
                    "cache", "its events lack the prompts that it is sent"
                )
        return hits

    async def follow(self, backend: Backend) -> None:
        backoff = Backoff(0.25, MAX_PAUSE_SECONDS)
        backend.sources.shown["cache"] = "estimate: its events have not been found yet"
        while True:
            began = monotonic()
            try:
                await self._follow_once(backend)
            except (NoEvents, OSError) as error:
                backend.sources.mark_estimated("cache", str(error) or "it did not answer in time")
            finally:
                self.tokenizer.remove(backend)
                if self._views.pop(backend, None) and not backend.is_removed:
                    self._router.restarted(backend.name)
            if monotonic() - began > MAX_PAUSE_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    async def _follow_once(self, backend: Backend) -> None:
        dialect, events, ports = await _discover(backend)
        losses = backend.stats.event_losses

        def begin() -> CacheView:
            self._views[backend] = CacheView(self._router, backend.name, events, self._adapters)
            self.tokenizer.add(backend, dialect.name)
            return self._views[backend]

        def check(view: CacheView) -> None:
            if backend.is_removed:  # another worker may have its name by now
                raise NoEvents("it has left")
            backend.stats.event_losses = losses + view.losses
            if view.is_trusted:
                backend.sources.mark_reported("cache", dialect.name)

        await self._subscribe(backend.pool.host, ports, begin, check)


async def _discover(backend: Backend) -> tuple[Dialect, Events, EventPorts]:
    """Ports that the worker's entry gives are taken to have vLLM's events."""
    target = backend.target
    if target.events_port:
        return vllm.DIALECT, vllm.EVENTS, EventPorts(target.events_port, target.replay_port)
    for dialect in DIALECTS:
        assert dialect.events is not None
        async with asyncio.timeout(PROBE_SECONDS):
            status, reply = await backend.ask(dialect.events.path)
        if status == 200:
            try:
                return dialect, dialect.events, dialect.events.ports(reply)
            except prompts.UNREADABLE as error:
                raise NoEvents(
                    f"{dialect.events.path.decode()} is not as expected: {error}"
                ) from None
        if status != 404:
            raise NoEvents(f"{dialect.events.path.decode()} answered {status}")
    raise NoEvents("it does not say where its events are; give it an events_port")
