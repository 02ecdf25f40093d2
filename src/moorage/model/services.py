"""What a fleet knows of services, and of the gateways that route to them."""

from collections.abc import Mapping

from msgspec import Struct

from moorage.model import fields
from moorage.model.errors import InvalidInput


class Endpoint(Struct, frozen=True, kw_only=True):
    """A running workload that gateways may route to. `in_flight` is as they last reported it.

    `healthy` is whether it passes the checks of all that have reported on it, or None if none has.
    """

    workload: str
    node: str
    address: str | None
    port: int
    has_gpu: bool
    metadata: Mapping[str, str]
    in_flight: int
    healthy: bool | None


class Expected(Struct, frozen=True):
    """A deployment gives the service workers for these `models`, or with none for any, `within` seconds."""

    models: tuple[str, ...]
    within: float


class Service(Struct, frozen=True, kw_only=True):
    """A service's workers as of change `last_change`: those that may be sent new requests.

    A gateway holds a request that has no worker now, if one is `expected`.
    """

    name: str
    tenant: str | None
    last_change: int
    workers: tuple[Endpoint, ...]
    expected: tuple[Expected, ...] = ()


class Traffic(Struct, frozen=True):
    """A worker that a gateway uses, or that it has dropped and still has requests open on.

    It `was_used` if it was sent any request since the last report. The counts from `requests` on are since
    the gateway first had it: attempts, those that failed, prompts' blocks, and those thought to be cached.
    """

    worker: str
    node: str
    in_flight: int
    healthy: bool = True
    was_used: bool = False
    requests: int = 0
    errors: int = 0
    blocks: int = 0
    hits: int = 0


class Gateway(Struct, frozen=True, kw_only=True):
    """A gateway, and the `nodes` that it may be sending to, as of `told_change`."""

    name: str
    tenant: str | None
    service: str
    nodes: tuple[str, ...]
    told_change: int
    instance: str = ""
    fenced_by: str | None = None


class GatewayState(Gateway, frozen=True, kw_only=True):
    """A gateway with its last report."""

    silent: bool
    traffic: tuple[Traffic, ...]


def queued(value: object) -> Mapping[str, int]:
    return fields.mapping(value, fields.text, lambda _, count: fields.whole(count, 0, 10**9))


def traffic(value: object) -> Traffic:
    if not isinstance(value, Traffic):
        raise InvalidInput(f"expected a Traffic, not {fields.quote(value)}")
    return Traffic(
        fields.field("worker", fields.name, value.worker),
        fields.field("node", fields.name, value.node),
        fields.field("in_flight", fields.whole, value.in_flight, 0, 10**9),
        fields.field("healthy", fields.flag, value.healthy),
        fields.field("was_used", fields.flag, value.was_used),
        *(
            fields.field(key, fields.whole, getattr(value, key), 0, 2**53)
            for key in ("requests", "errors", "blocks", "hits")
        ),
    )
