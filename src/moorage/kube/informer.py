"""Keeps a copy of one kind of object: list it, and then watch it."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

import structlog

from moorage.backoff import Backoff
from moorage.formats.kubernetes.objects import Resource
from moorage.kube.api import Api, Refused
from moorage.model.errors import MoorageError

R = TypeVar("R", bound=Resource)

FIRST_RETRY = 0.2
LONGEST_RETRY = 5
CATCH_UP_SECONDS = 0.2  # for what was missed between a watch that closed and the next

log = structlog.get_logger()


class Informer(Generic[R]):
    """`items` are by namespace and name. `changed` is told the old and the new, after each change.

    With `unlisted`, a kind that the API server does not have or does not give us counts as empty. That
    function is told why, and None once the kind is listed.
    """

    def __init__(
        self,
        path: str,
        kind: type[R],
        changed: Callable[[R | None, R | None], None],
        unlisted: Callable[[str | None], None] | None = None,
        **query: str,
    ) -> None:
        self.items: dict[tuple[str, str], R] = {}
        self.is_current = asyncio.Event()
        self._path, self._kind, self._changed, self._query = path, kind, changed, query
        self._unlisted = unlisted

    async def follow(self, api: Api) -> None:
        """After a failure it lists again, since nothing says when a resumed watch has caught up."""
        version, backoff = "", Backoff(FIRST_RETRY, LONGEST_RETRY)
        while True:
            try:
                settling = CATCH_UP_SECONDS if version else 0
                version = await self._watch(api, version or await self._list(api), settling)
                backoff.reset()
            except MoorageError as error:
                version, pause = "", backoff.next_delay()
                if not self._counts_as_empty(error):
                    self.is_current.clear()
                    log.warning("watch broken", of=self._path, cause=str(error), retry_in=pause)
                await asyncio.sleep(pause)

    def _counts_as_empty(self, error: MoorageError) -> bool:
        """Not one that was listed and is now refused, since its objects are still there."""
        status = error.status if isinstance(error, Refused) else None
        if self._unlisted is None or not (status == 404 or (status == 403 and not self.items)):
            return False
        for key in list(self.items):
            self._put(key, None)
        self._unlisted("the cluster has no such kind" if status == 404 else "it may not be listed")
        self.is_current.set()
        return True

    def assume(self, item: R) -> None:
        """Take the answer to a call now, so that nothing is decided on what that call has replaced."""
        if _is_older(self.items.get(item.key), item):
            self._put(item.key, item)

    async def _watch(self, api: Api, version: str, settling: float) -> str:
        """Until the server closes it. Returns the version to resume from."""
        timer = None
        try:
            async for item, is_gone, now in api.watch(
                self._path, self._kind, version, **self._query
            ):
                timer = timer or asyncio.get_running_loop().call_later(
                    settling, self.is_current.set
                )
                version = now
                if item is not None and (is_gone or not _is_older(item, self.items.get(item.key))):
                    self._put(item.key, None if is_gone else item)
        finally:
            if timer is not None:
                timer.cancel()
            self.is_current.clear()
        await asyncio.sleep(0.02)
        return version

    async def _list(self, api: Api) -> str:
        """A write that is answered meanwhile may be newer than the listing, and is then kept."""
        before = dict(self.items)
        items, version = await api.list(self._path, self._kind, **self._query)
        self.is_current.clear()
        if self._unlisted is not None:
            self._unlisted(None)
        listed = {item.key: item for item in items}
        for key in self.items.keys() - listed.keys():
            self._put(key, None)
        for count, (key, item) in enumerate(listed.items()):
            known = self.items.get(key)
            if known is before.get(key) or not _is_older(item, known):
                self._put(key, item)
            if not count % 500:
                await asyncio.sleep(0)  # the lease must be renewed meanwhile
        return version

    def _put(self, key: tuple[str, str], new: R | None) -> None:
        old = self.items.pop(key, None)
        if old is not None and new is not None and old.metadata.uid != new.metadata.uid:
            self._changed(old, None)  # a new object has taken the name
            old = None
        if new is not None:
            self.items[key] = new
        if old != new:
            self._changed(old, new)


def _is_older(first: Resource | None, second: Resource | None) -> bool:
    """Of two versions of one object. Their numbers are compared, as kube-scheduler compares them."""
    if first is None or second is None or first.metadata.uid != second.metadata.uid:
        return False
    return int(first.metadata.resource_version) < int(second.metadata.resource_version)
