"""Keeps a copy of one kind of object: list, then watch, and list again once the watch is gone."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

import structlog

from moorage.formats.kube_objects import Resource
from moorage.kube.api import Api, Refused
from moorage.model.errors import MoorageError

R = TypeVar("R", bound=Resource)

FIRST_RETRY = 0.2
LONGEST_RETRY = 5

log = structlog.get_logger()


class Mirror(Generic[R]):
    """`items` are by namespace and name. `changed` is told the old and the new, after each change."""

    def __init__(
        self, path: str, kind: type[R], changed: Callable[[R | None, R | None], None], **query: str
    ) -> None:
        self.items: dict[tuple[str, str], R] = {}
        self.is_current = asyncio.Event()
        self._path, self._kind, self._changed, self._query = path, kind, changed, query

    def get(self, name: str, namespace: str = "default") -> R | None:
        return self.items.get((namespace, name))

    async def follow(self, api: Api) -> None:
        version, pause = "", FIRST_RETRY
        while True:
            try:
                version = version or await self._list(api)
                async for item, is_gone, now in api.watch(
                    self._path, self._kind, version, **self._query
                ):
                    self.is_current.set()
                    if item is not None:
                        self._put(_key(item), None if is_gone else item)
                    if now != version:
                        version, pause = now, FIRST_RETRY
                rest = FIRST_RETRY / 4
            except MoorageError as error:
                if isinstance(error, Refused) and error.status == 410:
                    version = ""
                log.warning("watch broken", of=self._path, cause=str(error), retry_in=pause)
                rest, pause = pause, min(2 * pause, LONGEST_RETRY)
            self.is_current.clear()
            await asyncio.sleep(rest)

    async def _list(self, api: Api) -> str:
        items, version = await api.list(self._path, self._kind, **self._query)
        listed = {_key(item): item for item in items}
        for key in self.items.keys() - listed.keys():
            self._put(key, None)
        for count, (key, item) in enumerate(listed.items()):
            self._put(key, item)
            if not count % 500:
                await asyncio.sleep(0)  # the lease must be renewed meanwhile
        return version

    def _put(self, key: tuple[str, str], new: R | None) -> None:
        old = self.items.pop(key, None)
        if old is not None and new is not None and old.metadata.uid != new.metadata.uid:
            self._changed(old, None)  # another of the same name
            old = None
        if new is not None:
            self.items[key] = new
        if old != new:
            self._changed(old, new)


def _key(item: Resource) -> tuple[str, str]:
    return item.metadata.namespace, item.metadata.name
