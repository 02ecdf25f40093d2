"""The server's settings: defaults, then a YAML or JSON file, then flags."""

import inspect
import ipaddress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from moorage import listening
from moorage.fleet.fleet import Fleet
from moorage.formats.text import disk, yaml_json
from moorage.model import fields, life, profiles, quantities
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, quote
from moorage.model.sharing import SharingSettings
from moorage.slurm import rules

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

FLEET = (
    "strategy",
    "profile",
    *profiles.SETTINGS,
    "heartbeat_interval",
    "down_after",
    "queue_patience",
    "keep_ended",
    *SharingSettings.__struct_fields__,
)


DEFAULTS = {key: inspect.signature(Fleet).parameters[key].default for key in FLEET}


class Settings(Struct, frozen=True, kw_only=True):
    db: str = "moorage.db"
    listen: tuple[str, int] = ("127.0.0.1", 7447)
    advertise: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    allowed_networks: tuple[Network, ...] = ()
    events_kept: int = 50_000
    keep_history: float = 30 * 86_400
    keep_usage: float = 400 * 86_400
    tenants_in_metrics: int = 200
    max_connections: int = 50_000
    tenant_calls: int = 5_000
    tenant_share: float = 0.25
    access_log: bool = False
    slurm: str | None = None  # "scontrol", or slurmrestd's URL
    slurm_token_file: str | None = None
    kubeconfig: str | None = None  # or "in-cluster"
    drain_owner: str = "server"
    fleet: dict[str, Any] = {}


def _url(value: object) -> str:
    url = fields.name(value)
    if not url.startswith(("http://", "https://")) or not urlsplit(url).netloc:
        raise InvalidInput(f"expected a URL such as https://host:7447, not {quote(url)}")
    return url.rstrip("/")


def _network(value: object) -> Network:
    try:
        return ipaddress.ip_network(fields.name(value))
    except ValueError:
        raise InvalidInput(f"expected a network such as 10.0.0.0/8, not {quote(value)}") from None


def _share(value: object) -> float:
    if not 0 < (share := quantities.ratio(value)) <= 1:
        raise InvalidInput("must be above 0 and at most 1, such as 1/4")
    return float(share)


def _file(value: object) -> str:
    path = fields.name(value, 4_096)
    if not Path(path).is_file():
        raise InvalidInput(f"there is no file {quote(path)}")
    return path


_PARSERS: dict[str, Any] = {
    "db": lambda value: fields.name(value, 4_096),
    "listen": listening.host_and_port,
    "advertise": _url,
    "tls_cert": _file,
    "tls_key": _file,
    "tls_ca": _file,
    "allowed_networks": lambda value: fields.items(value, _network),
    "events_kept": lambda value: fields.whole(value, 1, 10**7),
    "keep_history": life.duration,
    "keep_usage": life.duration,
    "tenants_in_metrics": lambda value: fields.whole(value, 0, 10_000),
    "max_connections": lambda value: fields.whole(value, 10, 10**7),
    "tenant_calls": lambda value: fields.whole(value, 1, 10**7),
    "tenant_share": _share,
    "access_log": fields.flag,
    "slurm": lambda value: fields.name(value, 4_096),
    "slurm_token_file": _file,
    "kubeconfig": lambda value: value if value == "in-cluster" else _file(value),
    "drain_owner": rules.owner,
}


def check_fleet(given: object) -> dict[str, Any]:
    """Those that are not None."""
    values = fields.record(given, FLEET)
    Fleet(**values)
    return values


def _parse(given: object) -> dict[str, Any]:
    values = fields.record(given, (*_PARSERS, *FLEET))
    check_fleet({key: value for key, value in values.items() if key in FLEET})
    return {
        key: value if key in FLEET else field(key, _PARSERS[key], value)
        for key, value in values.items()
    }


def settings(path: Path | None, flags: dict[str, Any]) -> Settings:
    values: dict[str, Any] = {}
    if path is not None:
        document = yaml_json.read_yaml(str(path), disk.read_text(path))
        with document.blame():
            values = _parse(document.data)
    values |= _parse(flags)
    if ("tls_cert" in values) != ("tls_key" in values):
        raise InvalidInput("TLS needs both a certificate and its key; give tls_cert and tls_key")
    if (values.get("slurm", "scontrol") != "scontrol") != ("slurm_token_file" in values):
        raise InvalidInput("slurm is scontrol, or else a URL together with slurm_token_file")
    return Settings(fleet={key: values.pop(key) for key in FLEET if key in values}, **values)
