"""What one request asks of the router: its model, its prompt's blocks, and any worker that it names."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import parse_qsl, unquote

from moorage.gateway.body import block_keys, compressed, forms, json_fields, prompts
from moorage.gateway.body.json_fields import Fields
from moorage.gateway.engines import prefill
from moorage.gateway.engines.block_tree import Prompt
from moorage.gateway.engines.caches import Caches
from moorage.gateway.http import headers, inference_routes, local_replies
from moorage.gateway.http.local_replies import LocalReply
from moorage.gateway.http.requests import SESSION, Request
from moorage.gateway.keys import admission
from moorage.gateway.proxy import Proxy
from moorage.gateway.upstream.backend import Backend
from moorage.gateway.upstream.retries import RetryState
from moorage.gateway.usage.meter import Meter
from moorage.routing import Permit, splitting

_ONE_MODEL = b"/v1/models/"


class Route:
    """It reads no more of a body than the policy and the workers call for."""

    # Defaults on the class cost nothing for each request.
    model: str | None = None
    pin: str | None = None
    splittable: Fields | None = None  # its body, while it may be split
    untokenized: bytes | None = None  # the body, until `tokenize` has been called
    _fields: Fields | None = None  # of that body, if `check` has parsed it
    _blocks: Sequence[int] = ()
    _images: Sequence[int] = ()
    _prompt: Prompt | None = None  # if the blocks are of its tokens, and not of its text

    def __init__(self, proxy: Proxy, request: Request) -> None:
        self._proxy, self._request = proxy, request
        settings, backends, body = proxy.settings, proxy.backends, request.body
        if body and not body.startswith(b"{"):
            is_rewritten = backends.have_roles or request.key is not None
            body = compressed.readable_body(request, settings.max_body, is_rewritten=is_rewritten)
        if settings.policy == "device-aware":
            self.model, self._images = prompts.model_and_images(body)
        if settings.policy == "prefix-aware" or backends.have_roles:
            if proxy.caches and body:
                self.model, self.untokenized = prompts.model(body), body
            else:
                self.model, self._blocks = prompts.model_and_blocks(body, settings.block_bytes)
        elif backends.have_models or request.key:
            self.model = self.model or prompts.model(body)
        elif proxy.usage_log:
            self.model = self.model or prompts.model_at_either_end(body) or prompts.model(body)
        if not body and request.target.startswith(_ONE_MODEL):
            self.model = unquote(request.path.removeprefix(_ONE_MODEL))
        elif request.is_websocket:
            query = request.target.partition(b"?")[2].decode(errors="replace")
            self.model = dict(parse_qsl(query)).get("model")

    def check(self, meter: Meter | None) -> LocalReply | None:
        """Admit a named key's request, read the pin, and remove a client's transfer fields."""
        proxy, request, fields = self._proxy, self._request, None
        if meter is not None and (key := request.key):
            admitted = admission.admit(request, key, proxy.limiters[key.name], meter)
            if isinstance(admitted, LocalReply):
                return admitted
            fields = admitted
        if headers.WORKER in request.consumed:
            self.pin = unquote(request.consumed[headers.WORKER].decode(errors="replace"))
            # A service's workers come and go, so there the answer is a 503 and not a 404.
            if self.pin not in proxy.backends.by_name and not proxy.settings.service:
                return local_replies.error(404, "worker_not_found", "no worker has that name")
        if proxy.backends.have_roles and request.body:
            try:
                fields = fields or json_fields.read(request.body)
                self.splittable = prefill.prepare(request, fields)
            except prompts.UNREADABLE as error:
                may_be_json = b"{" in request.body and not forms.boundary(request.body)
                if may_be_json or request.path in inference_routes.GENERATING:
                    return local_replies.not_json(error)
        if self.untokenized:
            self._fields = fields
        return None

    async def tokenize(self, caches: Caches) -> None:
        request, body, fields = self._request, self.untokenized or b"", self._fields
        self.untokenized = self._fields = None
        if inference_routes.is_completion(request.method, request.path):
            with suppress(*prompts.UNREADABLE):
                fields = fields or json_fields.read(body)
                self._prompt = await caches.prompt(request, fields, self.model)
        if self._prompt is None:
            _, self._blocks = prompts.model_and_blocks(body, self._proxy.settings.block_bytes)
        else:
            self._blocks = self._prompt.keys

    @property
    def routed_model(self) -> str | None:
        return self.model if self._proxy.backends.have_models else None

    def acquire(self, retries: RetryState) -> Permit:
        proxy, split_over = self._proxy, None
        if self.splittable is not None:
            settings = proxy.settings
            split_over = settings.split_tokens * block_keys.BYTES_PER_TOKEN // settings.block_bytes
        return proxy.router.acquire(
            model=self.routed_model,
            prefix=self._blocks,
            items=self._images,
            pin=self.pin,
            session=self._request.consumed.get(SESSION),
            avoid=retries.tried,
            retry_of=retries.last_permit,
            estimated=self._prompt is None,
            split_over=split_over,
        )

    def backend(self, permit: Permit) -> Backend:
        """The permit's worker, with the request counted there."""
        proxy, hits = self._proxy, permit.cache_hits
        backend = proxy.backends.by_name[permit.worker.name]
        backend.stats.requests += 1
        if keys := self._images or self._blocks:
            if self._prompt is not None and proxy.caches:
                hits = proxy.caches.sent(backend, self._prompt, hits)
            backend.stats.blocks += len(keys)
            backend.stats.hits += hits
        return backend

    def prefill_failed(self, permit: Permit) -> None:
        splitting.unsplit(permit, self._blocks)

    def forget_prompt(self) -> None:
        self._blocks = self._images = ()
        self._prompt = self.splittable = None
