"""The scheduler's settings file, and the tenants that follow from it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from moorage.fleet.fleet import Fleet, state_of
from moorage.fleet.state import FleetState
from moorage.formats import entries, fleet_sections
from moorage.model import fields, quantities
from moorage.model.errors import InvalidInput
from moorage.model.tenant import Tenant, check_quota

PRIORITY = 2**31 - 1  # Kubernetes' limit, either way from 0


@dataclass(frozen=True)
class Settings:
    tenants: Mapping[str, Tenant] = field(default_factory=dict)  # parents before their children
    default_quota: Mapping[str, str | int] = field(default_factory=dict)


class SettingsFile:
    """With no `path` there are no settings. A file that cannot be used raises `InvalidInput`."""

    def __init__(self, path: str | None, *, preempt: bool) -> None:
        self._path, self._preempt = path, preempt
        self._stamp = self._stamp_now()
        self.current = Settings() if path is None else _read(path, preempt=preempt)

    def _stamp_now(self) -> object:
        with suppress(OSError):
            if self._path is not None:
                status = os.stat(self._path)
                return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    def reload(self) -> bool:
        """True if the settings have changed. A bad edit changes nothing, and raises only once."""
        before, stamp = self.current, self._stamp_now()
        if self._path is not None and stamp != self._stamp:
            self._stamp = stamp
            self.current = _read(self._path, preempt=self._preempt)
        return self.current != before


def _read(path: str, *, preempt: bool) -> Settings:
    document, scratch = entries.open_tree(path), Fleet()
    with document.blame():
        given = fields.record(document.data, ("tenants", "default_quota"))
    with document.blame("default_quota"):
        check_quota(default_quota := quantities.amounts(given.get("default_quota")))
    listed, caps = given.get("tenants"), {}
    for index, item in enumerate(listed if isinstance(listed, list) else ()):
        with document.blame("tenants", index):
            if isinstance(item, dict):
                caps[str(item.get("name"))] = _check(item, preempt=preempt)
    fleet_sections.add_tenants(scratch, document)
    tree = state_of(scratch).tree
    by_depth = sorted(tree.tenants.values(), key=lambda tenant: len(tree.chain(tenant.name)))
    tenants = {own.name: structs.replace(own, max_priority=caps.get(own.name)) for own in by_depth}
    return Settings(tenants, quantities.write_all(default_quota))


def _check(tenant: dict[str, object], *, preempt: bool) -> int | None:
    """Takes out its `max_priority`, which has Kubernetes' range here, and returns it."""
    if tenant.get("guarantee") and not preempt:
        cause = "needs --preempt, since only preemption can call in what others have borrowed"
        raise InvalidInput(cause, ("guarantee",))
    if stray := next((key for key in ("tenancy", "locked") if key in tenant), None):
        raise InvalidInput("has no meaning in Kubernetes; use taints for dedicated nodes", (stray,))
    fields.field(
        "quota", check_quota, fields.field("quota", quantities.amounts, tenant.get("quota"))
    )
    cap = tenant.pop("max_priority", None)
    return fields.optional("max_priority", fields.whole, cap, -PRIORITY, PRIORITY)


class Tenants:
    """Each is declared when its first pod is seen.

    In Kubernetes a priority preempts in every namespace. In a fleet that takes a cap, so each has one.
    """

    def __init__(self, state: FleetState, *, preempt: bool) -> None:
        self._state, self._settings = state, Settings()
        self._cap = PRIORITY if preempt else None

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        for name in dict.fromkeys([*settings.tenants, *self._state.engine.tenants]):
            self._put(name)

    def declare(self, name: str | None) -> None:
        if name is not None and name not in self._state.engine.tenants:
            self._put(name)

    def _put(self, name: str) -> None:
        settings = self._settings
        tenant = settings.tenants.get(name) or Tenant(name, quota=settings.default_quota)
        if tenant.max_priority is None:
            tenant = structs.replace(tenant, max_priority=self._cap)
        if tenant != self._state.engine.tenants.get(name):
            self._state.record(tenant, "updated")
