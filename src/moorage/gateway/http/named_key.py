"""A key that has a name: what it may reach, and its limits."""

from msgspec import Struct

from moorage.gateway.http import inference_routes

ALL_ROUTES = "all"


class NamedKey(Struct, frozen=True):
    """With no `models` it may use any. `routes` are those that it has beside the inference routes."""

    name: str
    models: frozenset[str] = frozenset()
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    at_once: int | None = None
    routes: frozenset[str] = frozenset()
    pin: bool = False

    def may_reach(self, method: bytes, path: bytes) -> bool:
        return (
            inference_routes.is_open_to_named_keys(method, path)
            or ALL_ROUTES in self.routes
            or path.decode(errors="replace") in self.routes
        )

    def may_use(self, model: str | None) -> bool:
        return not self.models or model in self.models
