"""The watches that fill the cache, and writes that are sent only while all of them are current."""

import asyncio
from functools import partial
from typing import Any, TypeVar

import structlog

from moorage.formats.kubernetes import objects as kube
from moorage.formats.kubernetes import storage_objects as storage
from moorage.formats.kubernetes.translation import REFERENCED
from moorage.kube.api import Api, decode
from moorage.kube.cluster_cache import ClusterCache
from moorage.kube.informer import Informer
from moorage.kube.lease import Lease
from moorage.kube.pending_pods import PendingPods

R = TypeVar("R", bound=kube.Resource)

# A cluster may lack any other kind, or keep it from us. Only the pods that need it then stay pending.
REQUIRED = (kube.Namespace, storage.VolumeClaim, storage.PersistentVolume, kube.Node, kube.Pod)

log = structlog.get_logger()


class Cluster:
    """`changed` is set by each change."""

    def __init__(self, api: Api, lease: Lease, cache: ClusterCache, pending: PendingPods) -> None:
        self.api, self.cache, self.pending, self._lease = api, cache, pending, lease
        self.changed = asyncio.Event()
        self._informers: dict[type, Informer[Any]] = {
            kind: Informer(
                kind.KIND.path(),
                kind,
                self._put,
                None if kind in REQUIRED else partial(self._note_unlisted, kind),
            )
            for kind in (*REFERENCED, kube.Node, kube.Pod)
        }

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in self._informers.values():
                group.create_task(informer.follow(self.api))

    def _put(self, old: kube.Resource | None, new: kube.Resource | None) -> None:
        self.cache.put(old, new)
        self.changed.set()

    def _note_unlisted(self, kind: type[kube.Resource], cause: str | None) -> None:
        unlisted = self.cache.references.unlisted
        if cause is None:
            unlisted.pop(kind, None)
        elif unlisted.get(kind) != cause:
            log.info("not watched", of=kind.KIND.path(), cause=cause)
            unlisted[kind] = cause

    @property
    def is_current(self) -> bool:
        return all(informer.is_current.is_set() for informer in self._informers.values())

    async def settle(self) -> None:
        """Returns, with no pause before its caller goes on, once the fleet is as the cluster is."""
        while True:
            for informer in self._informers.values():
                if not informer.is_current.is_set():
                    await informer.is_current.wait()
                    break
            else:
                if self._lease.is_held and self.pending.catch_up():
                    return
                await asyncio.sleep(0 if self._lease.is_held else 1)

    async def write(self, method: str, item: R, body: dict[str, Any], part: str = "") -> None:
        """A patch. The cache has its result at once."""
        answer = await self.api.call(method, item.path + part, body)
        self._informers[type(item)].assume(decode(answer, type(item)))

    async def write_if_unchanged(self, item: R, body: dict[str, Any], part: str = "") -> None:
        """A merge patch, which fails with a 409 if the object has changed since we saw it."""
        seen = {"uid": item.metadata.uid, "resourceVersion": item.metadata.resource_version}
        await self.write("MERGE", item, body | {"metadata": body.get("metadata", {}) | seen}, part)

    def is_latest(self, item: kube.Resource) -> bool:
        """Whether the cache has no later version of it, and has not seen it deleted."""
        return self._informers[type(item)].items.get(item.key) is item

    async def read_again(self, item: R) -> R:
        now = await self.api.get(item.path, type(item))
        self._informers[type(item)].assume(now)
        return now
