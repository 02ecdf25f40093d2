"""What the commands that talk to a server share. They read MOORAGE_URL and MOORAGE_TOKEN."""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Option

from moorage.cli import display
from moorage.formats import wire
from moorage.model.errors import InvalidInput
from moorage.model.fields import quote

if TYPE_CHECKING:
    from moorage.client import Client

RETRY_SECONDS = 10  # long enough for a failover

TenantName = Annotated[str | None, Option("--tenant", help="For an administrator: whose it is.")]
Timeout = Annotated[
    str | None, Option(metavar="TIME", help="Give up waiting after this, such as 10m.")
]


def client(**options: Any) -> "Client":
    from moorage.client import Client

    return Client(retry_for=RETRY_SECONDS, **options)


def split_name(given: str, tenant: str | None) -> tuple[str, str | None]:
    """The name and the tenant in `name`, or in `tenant/name` as listings print it.

    A server's names have no slash, though a tenant's name may.
    """
    prefix, _, name = given.rpartition("/")
    if not (prefix and name):
        return given, tenant
    if tenant not in (None, prefix):
        raise InvalidInput(f"differs from the tenant in {quote(given)}; give one", ("--tenant",))
    return name, prefix


def print_json(value: object) -> None:
    """As the HTTP API gives it."""
    display.print_json(msgspec.json.decode(wire.encode(value)))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Those that have a value."""
    rows = [[name, str(value)] for name, value in fields if value not in (None, "")]
    table = display.table(["field", "value"], rows)
    table.show_header = False
    display.console().print(table)


def moment(at: float | str | None) -> str:
    """In local time, with how far off it is."""
    if at is None or isinstance(at, str):
        return at or ""
    left = round(at - time.time())
    span = display.rounded_duration(abs(left))
    distance = f"in {span}" if left > 0 else f"{span} ago"
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S} ({distance})"
