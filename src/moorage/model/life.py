"""The fields of a workload that say what it runs, and govern its life."""

import math
import re
from typing import Any

from msgspec import Struct, structs

from moorage.model import fields, limits, programs
from moorage.model.errors import InvalidInput
from moorage.model.fields import field, optional, quote
from moorage.model.frozen import EMPTY, FrozenMap, shared
from moorage.model.programs import RunMode
from moorage.model.selectors import label_key

Duration = float | str

_DURATION = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+) ?(ms|s|m|h|d)?", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1, None: 1, "m": 60, "h": 3_600, "d": 86_400}


READY_WITHIN = 900  # seconds


class Ready(Struct, frozen=True, gc=False):
    """With no `path` it is ready once its port accepts a connection, or with no port once it runs."""

    path: str | None = None
    within: float = READY_WITHIN

    def written(self) -> dict[str, Any]:
        return ({"path": self.path} if self.path else {}) | {"within": self.within}


class Life(Struct, frozen=True, cache_hash=True, gc=False, kw_only=True):
    ttl: float | None = None
    time_limit: float | None = None
    wait: bool = False
    priority: int = 0
    movable: bool = False
    service: str | None = None
    port: int | None = None
    metadata: FrozenMap[str] = EMPTY
    preemptible: bool = False
    grace: float | None = None
    auto_port: bool = False  # then `port` is None, and its placement has the number
    paused_ttl: float | None = None
    ready: Ready | None = None
    command: tuple[str, ...] = ()
    image: str | None = None
    env: FrozenMap[str] = EMPTY

    @property
    def has_port(self) -> bool:
        return self.auto_port or self.port is not None

    @property
    def runner(self) -> RunMode | None:
        return "container" if self.image else "process" if self.command else None

    @property
    def duration(self) -> float:
        """For how long it can hold its room: its time limit, and the grace that it asked for."""
        return math.inf if self.time_limit is None else self.time_limit + (self.grace or 0)

    @classmethod
    def parse(cls, **given: Any) -> "Life":
        auto_port = isinstance(given["port"], str) and given["port"].strip().lower() == "auto"
        life = cls(
            ttl=optional("ttl", duration, given["ttl"]),
            time_limit=optional("time_limit", duration, given["time_limit"]),
            wait=optional("wait", fields.flag, given["wait"]) or False,
            priority=optional(
                "priority", fields.whole, given["priority"], -limits.PRIORITY, limits.PRIORITY
            )
            or 0,
            movable=optional("movable", fields.flag, given["movable"]) or False,
            service=optional("service", fields.name, given["service"]),
            port=None if auto_port else optional("port", port, given["port"]),
            metadata=field("metadata", metadata, given["metadata"]),
            preemptible=optional("preemptible", fields.flag, given["preemptible"]) or False,
            grace=optional("grace", duration, given["grace"]),
            auto_port=auto_port,
            paused_ttl=optional("paused_ttl", duration, given["paused_ttl"]),
            ready=optional("ready", ready, given["ready"]),
            command=field("command", programs.command, given["command"]),
            image=optional("image", programs.image, given["image"]),
            env=field("env", programs.env, given["env"]),
        )
        if life.ready and life.ready.path and not life.has_port:
            raise InvalidInput("needs the port to ask; add port", ("ready", "path"))
        if life.paused_ttl and not life.ttl:
            raise InvalidInput("stands in for ttl while it is paused; add ttl", ("paused_ttl",))
        if life.service is not None and not life.has_port:
            raise InvalidInput("needs the port that its workers listen on; add port", ("service",))
        return shared(life)

    def written(self) -> dict[str, Any]:
        written = structs.asdict(self)
        del written["auto_port"]
        return written | {
            "port": "auto" if self.auto_port else self.port,
            "metadata": dict(self.metadata),
            "ready": self.ready and self.ready.written(),
            "command": list(self.command),
            "env": dict(self.env),
        }


PLAIN = Life()


def duration(value: object) -> float:
    """Seconds, from a number of them or from text such as `90s`, `5m`, `2h` or `7d`."""
    match = _DURATION.fullmatch(fields.text(value, 64).strip())
    if match is None:
        raise InvalidInput(f"expected seconds, or a time like 90s, 5m or 2h, not {quote(value)}")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if not 0 < seconds <= limits.SECONDS:
        raise InvalidInput(f"must be above 0, and at most {limits.SECONDS // 86_400:,}d")
    return seconds


def port(value: object) -> int:
    return fields.whole(value, 1, 65_535)


def ready(value: object) -> Ready:
    """Text alone is the path."""
    if isinstance(value, Ready):
        return value
    given = fields.record({"path": value} if isinstance(value, str) else value, ("path", "within"))
    return Ready(
        optional("path", _path, given.get("path")),
        field("within", duration, given.get("within", READY_WITHIN)),
    )


def _path(value: object) -> str:
    if not re.fullmatch(r"/[!-~]*", path := fields.text(value)):
        raise InvalidInput(f"expected a path like /health, not {quote(path)}")
    return path


def patience(value: object) -> float:
    """How long to wait. None is without end, and 0 is not at all."""
    if value is None or value == math.inf:
        return math.inf
    return 0 if value in (0, "0") else duration(value)


def moment(value: object) -> float:
    """A time by the fleet's clock, in seconds."""
    match = _DURATION.fullmatch(fields.text(value, 64))
    if match is None or match[2] or float(match[1]) >= 1e11:
        raise InvalidInput(f"expected a time in seconds since 1970, not {quote(value)}")
    return float(match[1])


def metadata(value: object) -> FrozenMap[str]:
    """Free-form text by key. Only a gateway reads into it, and only the keys under `gateway/`."""
    return fields.mapping(value, label_key, lambda _, item: fields.text(item, limits.METADATA))
